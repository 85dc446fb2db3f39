// A CPU kernel's entry point and loops. BodyWriter fills them.
#include <algorithm>
#include <array>
#include <functional>
#include <optional>
#include <set>
#include <span>

#include "codegen/cpu/body_writer.h"
#include "codegen/emit.h"
#include "schedule/cpu_schedule.h"
#include "support/error.h"

namespace flyback {
namespace {

// A long float sum adds this many values to a plain accumulator before it moves that to its total.
constexpr std::int64_t kBlockSteps = 32;

// A pass that costs less than this for each reduction would wait on its accumulators, so it gets four of each.
constexpr int kInterleavedCost = 8;
constexpr std::int64_t kShortestInterleavedRow = 8;  // in vectors
constexpr int kUnrolledCost = 8;

using Fill = std::function<void()>;

bool needs_math_header(Op op) {
  return (op >= Op::Exp && op <= Op::Y1) || op == Op::Pow || op == Op::Atan2 || op == Op::Hypot;
}

bool needs_rounding_header(Op op) {
  return (op >= Op::Floor && op <= Op::Rint) || op == Op::Sqrt || op == Op::Rsqrt || op == Op::Rem || op == Op::Fma;
}

constexpr const char* kEntry = "extern \"C\" __attribute__((visibility(\"default\"))) int ";
constexpr const char* kParameters = "(void* const* arguments, i64 begin, i64 end, void* scratch)";

std::string preamble(const Kernel& kernel, const std::string& description, int vector_bytes, bool has_tiles) {
  const auto uses = [&](bool (*wanted)(Op)) {
    return std::ranges::any_of(kernel.body,
                               [&](const Instr& instr) { return instr.kind == InstrKind::Apply && wanted(instr.op); });
  };
  CodeWriter code;
  code.line("// ", description);
  code.line("#define FB_VECTOR_BYTES ", vector_bytes);
  const bool adds_logs = std::ranges::count(kernel.body, Reduction::LogSumExp, &Instr::reduction) > 0;
  const bool folds = std::ranges::count(kernel.body, InstrKind::Reduce, &Instr::kind) > 0 || kernel.has_scan();
  if (uses(needs_math_header) || adds_logs) code.line("#include \"flyback/math.h\"");
  code.line("#include \"flyback/memory.h\"");
  if (folds || std::ranges::any_of(kernel.writes, &Write::accumulates)) code.line("#include \"flyback/reduce.h\"");
  if (uses(needs_rounding_header)) code.line("#include \"flyback/rounding.h\"");
  if (has_tiles) code.line("#include \"flyback/transpose.h\"");
  code.line();
  code.line("using namespace fb::types;");
  return code.text();
}

class Emitter {
 public:
  Emitter(const Kernel& kernel, const CpuSchedule& schedule)
      : kernel_(kernel), schedule_(schedule), body_(kernel, schedule, code_) {}

  std::string run(const Specialisation& parameters, const std::string& declaration) && {
    code_.line("constexpr int N = ", schedule_.lanes, ";");
    code_.line("template <class T>");
    code_.line("using V = fb::Vec<T, N>;");
    code_.line();
    body_.open(declaration, kParameters);
    unpack(parameters);
    code_.line("if (begin >= end) return fb::kOk;");
    name_scratch();
    body_.hoist(early_needs());
    for_items([&] { for_axes(schedule_.serial_axes, early_needs(), [&] { write_item(); }); });
    code_.line("return fb::kOk;");
    body_.close();
    return code_.text();
  }

 private:
  [[nodiscard]] const Expr& extent(int axis) const { return kernel_.axes[axis].extent; }
  [[nodiscard]] std::string text(const Expr& index) const { return body_.index(index); }
  [[nodiscard]] bool may_be_empty() const { return kernel_.points(true).range().low < 1; }

  [[nodiscard]] bool is_cut(int axis) const {
    return std::ranges::any_of(schedule_.item_axes, [&](ItemAxis item) { return item.axis == axis && item.step > 1; });
  }
  [[nodiscard]] std::string first(int axis) const { return is_cut(axis) ? concat("first", axis) : "0"; }
  [[nodiscard]] std::string last(int axis) const { return is_cut(axis) ? concat("last", axis) : text(extent(axis)); }

  [[nodiscard]] std::vector<int> outer_reduced_axes() const {
    std::vector<int> axes;
    for (int axis = 0; axis < std::ssize(kernel_.axes); ++axis) {
      if (kernel_.axes[axis].reduced && axis != schedule_.vector_axis) axes.push_back(axis);
    }
    return axes;
  }

  // What may be computed ahead of the passes. A pass with no points must load and check nothing.
  [[nodiscard]] std::vector<int> early_needs() const {
    std::vector<int> needs = final_needs_of(kernel_, schedule_);
    if (may_be_empty()) return needs;
    for (const CpuPass& pass : schedule_.passes) std::ranges::copy(needs_of(kernel_, pass), std::back_inserter(needs));
    return needs;
  }

  void unpack(const Specialisation& parameters) {
    int passed = 0;
    for (std::size_t i = 0; i < parameters.size(); ++i) {
      const Parameter& parameter = parameters[i];
      if (parameter.passed_bytes() == 0) continue;
      const std::string argument = concat("(arguments[", passed++, "]);");
      if (parameter.kind == Parameter::Kind::Size) {
        code_.line("const i64 s", i, " = fb::read<i", 8 * parameter.passed_bytes(), ">", argument);
      } else {
        const std::string pointer = concat(parameter.written ? "" : "const ", parameter.dtype, "*");
        const char* how = parameter.kind == Parameter::Kind::Pointer ? "fb::read<" : "static_cast<";
        code_.line(pointer, " const p", i, " = ", how, pointer, ">", argument);
      }
    }
  }

  void name_scratch() {
    const auto name = [&](const std::string& variable, DType type, const Expr& place) {
      code_.line(type, "* const ", variable, " = reinterpret_cast<", type, "*>(static_cast<u8*>(scratch) + ",
                 text(place), ");");
    };
    for (const auto& [instr, place] : schedule_.kept_values) name(concat("kept", instr), schedule_.held[instr], place);
    for (const auto& [instr, place] : schedule_.load_tiles) {
      name(concat("tile", instr), kernel_.body[instr].storage, place);
    }
    for (const auto& [write, place] : schedule_.write_tiles) {
      name(concat("out_tile", write), kernel_.writes[write].storage, place);
    }
  }

  // The loop over work items. Their coordinates are divided out once, and from then on counted like an odometer's.
  void for_items(const Fill& fill) {
    const std::vector<ItemAxis>& digits = schedule_.item_axes;
    if (digits.empty()) return fill();
    const auto name = [](ItemAxis digit) { return concat(digit.step == 1 ? "i" : "piece", digit.axis); };
    const auto count = [&](ItemAxis digit) { return ceil_div(extent(digit.axis), digit.step); };
    const auto grouped = [&](const Expr& e) { return e.terms().empty() ? text(e) : concat("(", text(e), ")"); };
    std::string rest = "begin";
    for (std::size_t i = digits.size(); i-- > 0;) {
      code_.line("i64 ", name(digits[i]), " = ", rest, i == 0 ? "" : " % " + grouped(count(digits[i])), ";");
      rest += " / " + grouped(count(digits[i]));
    }

    const ItemAxis inner = digits.back();
    const bool has_runs = inner.step > 1 && schedule_.longest_run != 1;
    body_.open("for (i64 left = end - begin; left > 0;)");
    if (has_runs) {
      const std::string most =
          schedule_.longest_run == 0 ? "left" : concat("fb::index_min(left, ", schedule_.longest_run, ")");
      code_.line("const i64 run = fb::index_min(", most, ", ", text(count(inner)), " - ", name(inner), ");");
    }
    const std::string run = has_runs ? "run" : "1";
    for (const ItemAxis digit : digits) {
      if (digit.step == 1) {
        body_.enter_axis(digit.axis);
        continue;
      }
      code_.line("const i64 first", digit.axis, " = ", digit.step, " * ", name(digit), ";");
      code_.line("const i64 last", digit.axis, " = fb::index_min(first", digit.axis, " + ", digit.step,
                 has_runs ? " * run, " : ", ", text(extent(digit.axis)), ");");
    }
    body_.hoist(early_needs());
    fill();
    code_.line("left -= ", run, ";");
    code_.line(name(inner), " += ", run, ";");
    for (std::size_t i = digits.size() - 1; i > 0; --i) {
      code_.line("if (", name(digits[i]), " == ", text(count(digits[i])), ") ", name(digits[i]), " = 0, ++",
                 name(digits[i - 1]), ";");
    }
    body_.close();
  }

  // A nest of plain loops, each of which starts with what it can compute of `needs`.
  void for_axes(const std::vector<int>& axes, const std::vector<int>& needs, const Fill& fill) {
    for (const int axis : axes) {
      body_.open("for (i64 i", axis, " = ", first(axis), "; i", axis, " < ", last(axis), "; ++i", axis, ")");
      body_.enter_axis(axis);
      body_.hoist(needs);
    }
    fill();
    for (std::size_t i = 0; i < axes.size(); ++i) body_.close();
  }

  struct VectorLoop {
    int unroll = 1;
    std::int64_t block = 0;  // if set, `after_block` runs after every so many vectors
    Fill after_block = {};
  };

  // The whole vectors of the vector axis, and then its tail.
  void for_vectors(const VectorLoop& loop, const Fill& fill) {
    const int axis = schedule_.vector_axis;
    const int lanes = schedule_.lanes;
    const std::string i = concat("i", axis);
    // Pieces start at whole vectors, so only the axis's own end can leave a tail.
    const Expr rest = mod(extent(axis), lanes);
    const std::string whole = rest == 0      ? last(axis)
                              : is_cut(axis) ? concat("(", last(axis), " & -N)")
                                             : text(extent(axis) - rest);
    if (extent(axis).range().high >= lanes) {
      std::string from = first(axis);
      std::string to = whole;
      if (loop.block != 0) {
        body_.open("for (i64 block = ", from, "; block < ", to, "; block += ", loop.block, " * N)");
        code_.line("const i64 block_end = fb::index_min(block + ", loop.block, " * N, ", to, ");");
        from = "block";
        to = "block_end";
      }
      if (loop.unroll > 1) code_.line("#pragma GCC unroll ", loop.unroll);
      body_.open("for (i64 ", i, " = ", from, "; ", i, " < ", to, "; ", i, " += N)");
      body_.enter_axis(axis);
      fill();
      body_.close();
      if (loop.block != 0) {
        // The last block needs no ending, and a short row has no other.
        code_.line("if (block_end == ", whole, ") break;");
        loop.after_block();
        body_.close();
      }
    }
    if (rest == 0) return;
    if (rest.is_constant() && !is_cut(axis)) {
      body_.open();
    } else {
      body_.open("if (", whole, " < ", last(axis), ")");
    }
    code_.line("const i64 ", i, " = ", whole, ";");
    body_.enter_axis(axis);
    body_.enter_tail(text(rest));
    fill();
    body_.close();
  }

  void write_item() {
    if (schedule_.vector_axis < 0) return write_passes();
    switch (schedule_.loops) {
      case CpuLoops::Pointwise: return for_vectors({.unroll = schedule_.unroll}, [&] { finish(); });
      case CpuLoops::Transposed:
        return between_transposes(
            [&] { for_axes({schedule_.transposed_axis}, early_needs(), [&] { for_vectors({}, [&] { finish(); }); }); });
      case CpuLoops::ShortRows: return between_transposes([&] { for_vectors({}, [&] { write_passes(); }); });
      case CpuLoops::Rows: return write_passes();
      case CpuLoops::Columns: return for_vectors({}, [&] { write_passes(); });
      case CpuLoops::ColumnTiles: return write_column_tile();
    }
  }

  void prefetch(const std::vector<Prefetch>& places) {
    for (const Prefetch& place : places)
      code_.line("__builtin_prefetch(", body_.address(place.buffer, place.index), ");");
  }

  // All loads come before any write, since a kernel may work in place.
  void finish() {
    if (body_.in_tail() && schedule_.passes.empty()) prefetch(schedule_.tail_prefetches);
    body_.compute(final_needs_of(kernel_, schedule_));
    for (const int write : schedule_.final_writes) body_.write(write);
  }

  void between_transposes(const Fill& fill) {
    const int row = schedule_.transposed_axis;
    const int column = schedule_.vector_axis;
    code_.line("const i64 rows = ", last(row), " - ", first(row), ", columns = ", last(column), " - ", first(column),
               ";");
    const auto in_memory = [&](int buffer, const Expr& index) {
      const std::string corner = c_index(index, [&](const Atom& atom) {
        if (atom.kind == AtomKind::Symbol) return concat("s", atom.id);
        return atom.id == row || atom.id == column ? first(atom.id) : concat("i", atom.id);
      });
      return concat("p", buffer, " + (", corner, "), ", text(*stride_along(index, column)));
    };
    for (const auto& [instr, place] : schedule_.load_tiles) {
      const Instr& load = kernel_.body[instr];
      code_.line("fb::transpose(tile", instr, ", ", schedule_.tile_pitch, ", ", in_memory(load.buffer, load.index),
                 ", columns, rows);");
    }
    fill();
    for (const auto& [number, place] : schedule_.write_tiles) {
      const Write& write = kernel_.writes[number];
      code_.line("fb::transpose(", in_memory(write.buffer, write.index), ", out_tile", number, ", ",
                 schedule_.tile_pitch, ", rows, columns);");
    }
  }

  [[nodiscard]] bool accumulates_vectors(int instr) const {
    return schedule_.loops == CpuLoops::Rows ? schedule_.lanes > 1 : body_.is_vector(instr);
  }

  [[nodiscard]] bool is_interleaved(const CpuPass& pass) const {
    return schedule_.loops == CpuLoops::Rows && pass.reduces.size() <= 2 &&
           pass.cost < kInterleavedCost * std::ssize(pass.reduces) &&
           extent(schedule_.vector_axis).hint() >= kShortestInterleavedRow * schedule_.lanes;
  }

  [[nodiscard]] std::int64_t block_steps(const CpuPass& pass) const {
    return kBlockSteps * (is_interleaved(pass) ? 4 : 1);
  }

  [[nodiscard]] bool is_long_sum(const CpuPass& pass, int instr) const {
    const Instr& reduce = kernel_.body[instr];
    if (reduce.kind != InstrKind::Reduce || reduce.reduction != Reduction::Sum || !is_float(reduce.type)) return false;
    if (schedule_.loops == CpuLoops::ShortRows) return false;
    Expr steps = schedule_.loops == CpuLoops::Rows ? ceil_div(extent(schedule_.vector_axis), schedule_.lanes) : 1;
    for (const int axis : outer_reduced_axes()) steps *= extent(axis);
    return steps.range().high > block_steps(pass);
  }

  [[nodiscard]] bool has_long_sums(const CpuPass& pass) const {
    return std::ranges::any_of(pass.reduces, [&](int instr) { return is_long_sum(pass, instr); });
  }

  [[nodiscard]] std::string accumulator_type(const CpuPass& pass, int instr) const {
    const Reduction reduction = kernel_.body[instr].reduction;
    const char* operation = BodyWriter::operation_name(reduction);
    const std::string values = BodyWriter::type_name(body_.accumulated_type(instr), accumulates_vectors(instr));
    if (gives_position(reduction)) {
      const std::string positions = BodyWriter::type_name(schedule_.held[instr], accumulates_vectors(instr));
      return concat("fb::Position<", operation, ", ", values, ", ", positions, ">");
    }
    const char* fold = is_interleaved(pass) ? "fb::Interleaved" : "fb::Fold";
    return is_long_sum(pass, instr) ? concat("fb::LongSum<", fold, ", ", values, ">")
                                    : concat(fold, "<", operation, ", ", values, ">");
  }

  // One point of a pass. Accumulator K is aK followed by `subscript`.
  void write_step(const CpuPass& pass, const std::string& subscript) {
    const std::string kept_at = concat(" + (", text(schedule_.kept_index), ")");
    if (!body_.in_tail()) prefetch(pass.prefetches);
    if (body_.in_tail() && &pass == schedule_.passes.data()) prefetch(schedule_.tail_prefetches);
    // Users come first, so that a kept value hides those that only it needed.
    for (auto kept = earlier_kept_.rbegin(); kept != earlier_kept_.rend(); ++kept) {
      if (!std::ranges::binary_search(body_.missing(needs_of(kernel_, pass)), *kept)) continue;
      body_.define(*kept, concat("fb::load<N>(kept", *kept, kept_at, ")"));
    }
    body_.compute(needs_of(kernel_, pass));
    for (const int kept : pass.kept) code_.line("fb::store(kept", kept, kept_at, ", v", kept, ");");
    for (const int instr : pass.reduces) {
      const Instr& reduce = kernel_.body[instr];
      const bool as_vector = accumulates_vectors(instr);
      std::string operands = body_.value(reduce.operands[0], body_.accumulated_type(instr), as_vector);
      if (gives_position(reduce.reduction))
        operands += ", " + body_.index(reduce.index, schedule_.held[instr], as_vector);
      if (schedule_.loops == CpuLoops::Rows && body_.in_tail()) operands += ", live";
      code_.line("a", instr, subscript, ".add(", operands, ");");
    }
    for (const int write : pass.writes) body_.write(write);
  }

  void end_blocks(const CpuPass& pass, const std::string& subscript) {
    for (const int instr : pass.reduces) {
      if (is_long_sum(pass, instr)) code_.line("a", instr, subscript, ".end_block();");
    }
  }

  // The loops over the reduced axes, the vector axis aside. `end_block` runs after every `period` turns, if that is
  // set.
  void for_reduced(const CpuPass& pass, std::int64_t period, const Fill& fill, const Fill& end_block) {
    const std::vector<int> needs = needs_of(kernel_, pass);
    if (may_be_empty()) {
      body_.open("if (", text(kernel_.points(true)), " > 0)");
    } else {
      body_.hoist(needs);
      body_.open();
    }
    body_.hoist(needs);
    if (period > 1) code_.line("u64 steps = 0;");
    // Hoisting into the innermost loop would compute again what an earlier pass has kept.
    for_axes(outer_reduced_axes(), schedule_.loops == CpuLoops::ShortRows ? std::vector<int>() : needs, [&] {
      fill();
      if (period > 1) body_.open("if (++steps % ", period, " == 0)");
      if (period > 0) end_block();
      if (period > 1) body_.close();
    });
    body_.close();
  }

  void sweep_row(const CpuPass& pass) {
    const Fill end_block = [&] { end_blocks(pass, ""); };
    VectorLoop loop;
    const Expr vectors = ceil_div(extent(schedule_.vector_axis), schedule_.lanes);
    if (pass.cost <= kUnrolledCost && vectors.hint() >= kShortestInterleavedRow && schedule_.lanes > 1) loop.unroll = 4;
    std::int64_t period = 0;
    if (has_long_sums(pass)) {
      const std::int64_t rows_in_block = block_steps(pass) / std::max<std::int64_t>(vectors.range().high, 1);
      if (rows_in_block == 0) loop = {loop.unroll, block_steps(pass), end_block};
      if (!outer_reduced_axes().empty()) period = std::max<std::int64_t>(rows_in_block, 1);
    }
    for_reduced(pass, period, [&] { for_vectors(loop, [&] { write_step(pass, ""); }); }, end_block);
  }

  // The passes of one row, or of one vector of columns.
  void write_passes() {
    const bool by_rows = schedule_.loops == CpuLoops::Rows;
    earlier_kept_.clear();
    for (const CpuPass& pass : schedule_.passes) {
      std::vector<int> folds = pass.reduces;
      std::ranges::copy_if(body_.missing(needs_of(kernel_, pass)), std::back_inserter(folds),
                           [&](int instr) { return kernel_.body[instr].kind == InstrKind::Scan; });
      for (const int instr : folds) {
        code_.line(accumulator_type(pass, instr), " a", instr, ";");
        code_.line("a", instr, ".reset();");
      }
      if (by_rows) {
        sweep_row(pass);
      } else {
        for_reduced(
            pass, has_long_sums(pass) ? kBlockSteps : 0, [&] { write_step(pass, ""); }, [&] { end_blocks(pass, ""); });
      }
      for (const int instr : pass.reduces) body_.define(instr, concat("a", instr, by_rows ? ".total()" : ".lanes()"));
      earlier_kept_.insert(pass.kept.begin(), pass.kept.end());
    }
    finish();
  }

  // Each vector of a run of columns has a slot in an array for each accumulator, and for each value that a pass takes
  // from those before it.
  void write_column_tile() {
    const int axis = schedule_.vector_axis;
    const std::int64_t most_columns =
        is_cut(axis) ? schedule_.longest_run * schedule_.item_axes.back().step : extent(axis).range().high;
    const std::int64_t slots = (most_columns + schedule_.lanes - 1) / schedule_.lanes;
    code_.line("const i64 slots = (", last(axis), " - ", first(axis), " + N - 1) / N;");
    const std::string each_slot = "for (i64 slot = 0; slot < slots; ++slot)";

    std::set<int> finished;  // Reduces
    std::set<int> stored;
    const auto for_slots = [&](const std::vector<int>& needs, int unroll, const Fill& fill) {
      for_vectors({.unroll = unroll}, [&] {
        code_.line("const u64 slot = u64(i", axis, " - ", first(axis), ") / N;");
        for (auto instr = stored.rbegin(); instr != stored.rend(); ++instr) {
          if (std::ranges::binary_search(body_.missing(needs), *instr))
            body_.define(*instr, concat("r", *instr, "[slot]"));
        }
        for (const int instr : body_.missing(needs)) {
          if (finished.contains(instr)) body_.define(instr, concat("a", instr, "[slot].lanes()"));
        }
        fill();
      });
    };

    for (const CpuPass& pass : schedule_.passes) {
      const std::vector<int> needs = needs_of(kernel_, pass);
      std::vector<int> carried = carried_into(needs);
      std::erase_if(carried, [&](int instr) { return stored.contains(instr); });
      if (!carried.empty()) {
        for (const int instr : carried) code_.line(body_.type_of(instr), " r", instr, "[", slots, "];");
        // Only the passes themselves read the arrays of a kernel that may have no points.
        if (may_be_empty()) body_.open("if (", text(kernel_.points(true)), " > 0)");
        for_slots(carried, 1, [&] {
          body_.compute(carried);
          for (const int instr : carried) code_.line("r", instr, "[slot] = v", instr, ";");
        });
        if (may_be_empty()) body_.close();
        stored.insert(carried.begin(), carried.end());
      }
      for (const int instr : pass.reduces) {
        code_.line(accumulator_type(pass, instr), " a", instr, "[", slots, "];");
        code_.line(each_slot, " a", instr, "[slot].reset();");
      }
      for_reduced(
          pass, has_long_sums(pass) ? kBlockSteps : 0,
          [&] { for_slots(needs, 1, [&] { write_step(pass, "[slot]"); }); },
          [&] {
            body_.open(each_slot);
            end_blocks(pass, "[slot]");
            body_.close();
          });
      finished.insert(pass.reduces.begin(), pass.reduces.end());
    }
    if (may_be_empty()) stored.clear();
    const std::vector<int> needs = final_needs_of(kernel_, schedule_);
    if (!needs.empty()) for_slots(needs, 1, [&] { finish(); });
  }

  // The values that a pass reads at each point, that differ only by column and that take more than a load.
  [[nodiscard]] std::vector<int> carried_into(const std::vector<int>& needs) const {
    const Dependence& dependence = body_.dependence();
    std::set<int> read(needs.begin(), needs.end());
    for (const int instr : body_.missing(needs)) {
      if (dependence.varies_in_pass(instr))
        std::ranges::copy(inputs_of(kernel_.body[instr]), std::inserter(read, read.end()));
    }
    std::vector<int> carried;
    std::ranges::copy_if(read, std::back_inserter(carried), [&](int instr) {
      const bool by_column =
          dependence.depth(instr) > 0 || (dependence.axes(instr) & axis_bit(schedule_.vector_axis)) != 0;
      return by_column && !dependence.varies_in_pass(instr) && !inputs_of(kernel_.body[instr]).empty();
    });
    return carried;
  }

  const Kernel& kernel_;
  const CpuSchedule& schedule_;
  CodeWriter code_;
  BodyWriter body_;
  std::set<int> earlier_kept_;
};

Expr replace(const Expr& size, int symbol, const Expr& value) {
  return size.substitute([&](const Atom& atom) { return atom.id == symbol ? std::optional(value) : std::nullopt; });
}

Emitted emit_both(const Kernel& kernel, const CpuSchedule& schedule, const ShortCase& special,
                  const CpuSchedule& when_short, const Specialisation& parameters, const std::string& name) {
  const int symbol = special.length.as_atom()->id;
  const std::string description = concat(when_short, "; for rows over ", special.longest, ": ", schedule);
  const auto body = [&](const char* scope, const Kernel& version, const CpuSchedule& loops) {
    return concat("\nnamespace ", scope, " {\n", Emitter(version, loops).run(parameters, "static int run"), "}\n");
  };
  const auto before = std::span(parameters).first(symbol);
  const auto argument = std::ranges::count_if(before, [](const Parameter& p) { return p.passed_bytes() != 0; });
  CodeWriter entry;
  entry.line();
  entry.open(kEntry, name, kParameters);
  entry.line("const i64 length = fb::read<i", 8 * parameters[symbol].passed_bytes(), ">(arguments[", argument, "]);");
  entry.line("return (length <= ", special.longest,
             " ? short_rows::run : long_rows::run)(arguments, begin, end, scratch);");
  entry.close();

  const Expr is_short = min(max(special.longest + 1 - special.length, 0), 1);
  const auto either = [&](Expr CpuSchedule::* size) {
    // By way of another id, since the bounded symbol equals the unbounded one, and so would be left in place.
    const int other = static_cast<int>(parameters.size());
    const Expr unbounded =
        replace(replace(when_short.*size, symbol, Expr::symbol(other, {}, 1)), other, special.length);
    return is_short * unbounded + (1 - is_short) * (schedule.*size);
  };
  const bool has_tiles = schedule.transposed_axis >= 0 || when_short.transposed_axis >= 0;
  return {.source =
              concat(preamble(kernel, description, schedule.vector_bytes, has_tiles),
                     body("short_rows", special.kernel, when_short), body("long_rows", kernel, schedule), entry.text()),
          .schedule = description,
          .work = either(&CpuSchedule::work),
          .grain = either(&CpuSchedule::grain),
          .scratch_bytes = either(&CpuSchedule::scratch_bytes)};
}

}  // namespace

Emitted emit_cpu(const Kernel& kernel, const Specialisation& parameters, const std::string& name, const Target& target,
                 int candidate) {
  // An access takes its width from its pointer's type.
  const auto agrees = [&](const auto& access) {
    return access.buffer < 0 || parameters.at(access.buffer).dtype == access.storage;
  };
  FLYBACK_ASSERT(std::ranges::all_of(kernel.body, agrees) && std::ranges::all_of(kernel.writes, agrees), name,
                 " accesses a buffer as another type than its parameter's");
  const CpuSchedule schedule = cpu_schedule(kernel, parameters, target.isa, candidate);
  if (const std::optional<ShortCase> special = short_case(kernel, target.isa, candidate)) {
    const CpuSchedule when_short = cpu_schedule(special->kernel, parameters, target.isa, candidate);
    return emit_both(kernel, schedule, *special, when_short, parameters, name);
  }
  return {.source = preamble(kernel, to_string(schedule), schedule.vector_bytes, schedule.transposed_axis >= 0) +
                    Emitter(kernel, schedule).run(parameters, kEntry + name),
          .schedule = to_string(schedule),
          .work = schedule.work,
          .grain = schedule.grain,
          .scratch_bytes = schedule.scratch_bytes};
}

}  // namespace flyback
