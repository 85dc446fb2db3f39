#include "codegen/cuda/emit_matmul.h"

#include <algorithm>
#include <array>
#include <limits>
#include <ranges>
#include <utility>

#include "codegen/cuda/draws.h"
#include "codegen/cuda/emit_epilogue.h"
#include "schedule/candidates.h"
#include "schedule/hopper_products.h"

namespace flyback {
namespace cuda {
namespace {

// Where the ranges of a dynamic number of rows end, and a number that is typical of each.
struct RowRange {
  std::int64_t last;
  std::int64_t typical;
};
constexpr std::array<RowRange, 3> kRowRanges{{{64, 16}, {768, 256}, {std::numeric_limits<std::int64_t>::max(), 4096}}};

// By Groups.
struct GroupNames {
  const char* in_source;
  const char* in_schedule;
};
constexpr std::array<GroupNames, 4> kGroupNames{{{"None", ""},
                                                 {"OfRows", ", grouped by rows"},
                                                 {"OfColumns", ", grouped by columns"},
                                                 {"OfDepth", ", grouped by depth"}}};

class MatmulWriter {
 public:
  MatmulWriter(const ProductParts& parts, Interval rows, const Program& program, const Specialiser& known)
      : parts_(parts),
        range_(rows),
        program_(program),
        known_(known),
        first_(parts.tasks[0].products[0]),
        axes_(parts.tasks[0].kernel()->axes),
        work_(work_of(parts.tasks, program, known)),
        call_(emitted_, program.buffers) {
    work_.most_rows = rows.high;
    if (work_.groups != Groups::OfRows && (work_.rows < rows.low || work_.rows > rows.high)) {
      const auto& range = *std::ranges::lower_bound(kRowRanges, rows.high, {}, &RowRange::last);
      const std::int64_t traced = std::exchange(work_.rows, std::clamp(range.typical, rows.low, rows.high));
      work_.epilogue_bytes *= static_cast<double>(work_.rows) / static_cast<double>(traced);
    }
  }

  EmittedTemplate write(const std::string& name, const Target& target, int candidate) && {
    const std::vector<ProductSchedule> schedules = schedules_for_product(work_, target);
    for (const ProductSchedule& each : schedules | std::views::take(kCandidates))
      emitted_.candidates += to_string(each);
    s_ = schedules.at(candidate < std::ssize(schedules) ? candidate : 0);
    emitted_.code = {name, Device::Cuda, {}, s_.threads(), {}};
    emitted_.code.needs = {s_.shared_bytes(), {s_.sharers * s_.split, 1, 1}, false, true, true};
    emitted_.launch.work = blocks(target);
    emitted_.schedule = describe();

    CodeWriter functions;
    CodeWriter body;
    body.open();
    write_left(body);
    write_parts(body);
    body.open("Product::run(left, parts, [&](const Product::Staged& tile)");
    for (std::size_t part = 0; part < parts_.tasks.size(); ++part) {
      body.line(parts_.tasks.size() > 1 ? concat("if (tile.part == ", part, ") ") : "", finish(part, functions), ";");
    }
    body.close(");");
    body.close();

    CodeWriter head;
    head.line("// ", emitted_.schedule);
    head.line("#include \"flyback/matmul.cuh\"");
    if (std::ranges::any_of(parts_.epilogues, has_draws, &Specialised::kernel))
      head.line("#include \"flyback/random.cuh\"");
    head.line();
    write_tiling(head);
    emitted_.source = concat(head.text(), functions.text(), "\nextern \"C\" __global__ void __launch_bounds__(",
                             s_.threads(), ", ", s_.resident, ") ", name, "(", call_.declarations(), ") ", body.text());
    return std::move(emitted_);
  }

 private:
  [[nodiscard]] int width() const { return work_.is_paired ? s_.columns / 2 : s_.columns; }
  [[nodiscard]] DType dtype_of(const TensorRef& tensor) const { return program_.buffers[tensor.buffer].dtype; }
  [[nodiscard]] TmaMatrix matrix(const TensorRef& tensor) const {
    return as_tma_matrix(tensor.layout, dtype_of(tensor));
  }

  [[nodiscard]] Expr batches() const {
    return first_.group_ends ? first_.group_ends->layout.sizes[0] : axes_[0].extent;
  }
  [[nodiscard]] const GroupNames& group_names() const { return kGroupNames[static_cast<std::size_t>(work_.groups)]; }

  [[nodiscard]] std::string describe() const {
    const Interval all = axes_[kRowAxis].extent.range();
    return concat(s_, work_.is_paired ? ", a gated pair" : "", first_.scales_a ? ", float8" : "",
                  group_names().in_schedule,
                  parts_.tasks.size() > 1 ? concat(", ", parts_.tasks.size(), " products") : "",
                  range_.low > all.low ? concat(", from ", range_.low, " rows") : "",
                  range_.high < all.high ? concat(", up to ", range_.high, " rows") : "");
  }

  [[nodiscard]] Expr blocks(const Target& target) const {
    const Expr& rows = axes_[kRowAxis].extent;
    Expr across;
    for (const Task& task : parts_.tasks) across += ceil_div(task.kernel()->axes[kColumnAxis].extent, width());
    const Expr down = ceil_div(rows, s_.rows * s_.sharers);
    // Each group may end within a tile.
    Expr turns = batches() * down * across;
    if (work_.groups == Groups::OfRows) turns = min(down + batches(), rows) * across;
    if (work_.groups == Groups::OfColumns) turns = down * min(across + batches(), axes_[kColumnAxis].extent);
    if (s_.split == 1) turns = min(turns, std::max(target.multiprocessors * s_.resident / s_.sharers, 1));
    const auto if_positive = [](const Expr& margin) { return max(min(margin, 1), 0); };
    if (range_.low > rows.range().low) turns *= if_positive(rows - range_.low + 1);
    if (range_.high < rows.range().high) turns *= if_positive(range_.high + 1 - rows);
    return turns * s_.sharers * s_.split;
  }

  std::string map(const std::string& name, const TensorRef& tensor, const TmaMatrix& x, int box_rows, int box_columns,
                  bool is_written = false) {
    return call_.map(name, tensor, {1, x.batches, x.rows, x.columns}, {x.batch_stride, x.batch_stride, x.row_stride},
                     box_rows, box_columns, is_written);
  }

  // A box has `side` rows or columns of the result, unless its memory runs along them.
  std::string operand(const std::string& name, const TensorRef& tensor, bool is_across, int side) {
    const int bytes = bytes_of(dtype_of(tensor));
    TmaMatrix x = matrix(tensor);
    if (work_.groups == Groups::OfDepth) {  // a matrix for each place where a group can start
      x.batches = is_across ? x.rows : ceil_div(x.columns, 16 / bytes);
      x.batch_stride = is_across ? x.row_stride : 16 / bytes;
    }
    return map(name, tensor, x, is_across ? 64 : side, kStepBytes / bytes);
  }

  std::string pointer_or_null(const std::string& name, const std::optional<TensorRef>& tensor) {
    return tensor ? call_.pointer(name, *tensor) : "nullptr";
  }

  void write_left(CodeWriter& code) {
    std::vector<std::string> fields{operand("a", first_.a, work_.across_a, s_.loaded_rows),
                                    call_.extents({batches(), axes_[kRowAxis].extent, first_.a.layout.sizes.back()})};
    if (!first_.has_library()) {
      fields.push_back(pointer_or_null("scales_a", first_.scales_a));
      fields.push_back(pointer_or_null("group_ends", first_.group_ends));
    }
    code.line("const Product::Left left{", join(fields), "};");
  }

  void write_parts(CodeWriter& code) {
    const int box = s_.columns / (work_.is_paired || s_.sharers > 1 ? 2 : 1);
    code.open("const Product::Part parts[] =");
    int number = 0;
    for (const Task& task : parts_.tasks) {
      std::vector<std::string> maps;
      std::vector<std::string> biases;
      for (const MatMul& product : task.products) {
        maps.push_back(operand(concat("b", number), product.b, work_.across_b, box));
        biases.push_back(pointer_or_null(concat("bias", number), product.bias));
        has_bias_ |= product.bias.has_value();
        ++number;
      }
      const std::string columns = call_.extents({task.kernel()->axes[kColumnAxis].extent});
      code.line("{", columns, ", {", join(maps), "}, {", join(biases), "}",
                first_.scales_b ? ", " + call_.pointer("scales_b", *first_.scales_b) : "", "},");
    }
    code.close(";");
  }

  std::string finish(std::size_t part, CodeWriter& functions) {
    if (const std::optional<TensorRef> out = plain_store_of(parts_.tasks[part])) {
      const std::string name = concat("out", part);
      if (can_tma_store(*out, program_, known_))
        return concat("tile.store(",
                      map(name, *out, matrix(*out), s_.loaded_rows, s_.columns % 64 == 0 ? 64 : 32, true), ")");
      const std::vector<std::string> arguments{call_.pointer(name, *out, {}, true), call_.size(out->layout.strides[0]),
                                               call_.size(out->layout.strides[1])};
      return concat("tile.store(", join(arguments), ")");
    }
    const std::string name = concat("finish", part);
    write_epilogue(functions, name, parts_.epilogues[part]);
    return concat(name, "(tile, ", join(call_.arguments_for(parts_.epilogues[part])), ")");
  }

  void write_tiling(CodeWriter& code) const {
    code.open("struct Tiling : fb::ProductDefaults");
    code.line("using A = ", call_.type_of(first_.a), ";");
    code.line("using B = ", call_.type_of(first_.b), ";");
    code.line("using Out = ", call_.type_of(first_.out), ";");
    const auto number = [&](const char* name, int value, int usual) {
      if (value != usual) code.line("static constexpr int ", name, " = ", value, ";");
    };
    number("kRows", s_.rows, 0);
    number("kColumns", s_.columns, 0);
    number("kStages", s_.stages, 0);
    number("kLoadedRows", s_.loaded_rows, s_.rows);
    number("kFinishers", s_.finishers, 3);
    number("kSharers", s_.sharers, 1);
    number("kSplit", s_.split, 1);
    number("kMultiplierRegisters", s_.multiplier_registers, 0);
    number("kHelperRegisters", s_.helper_registers, 0);
    number("kPrefetchedSteps", s_.prefetched_steps, 0);
    const auto flag = [&](const char* name, bool holds) {
      if (holds) code.line("static constexpr bool ", name, " = true;");
    };
    flag("kAcrossA", work_.across_a);
    flag("kAcrossB", work_.across_b);
    flag("kBatchedA", matrix(first_.a).batches != 1);
    flag("kBatchedB", matrix(first_.b).batches != 1);
    flag("kPaired", work_.is_paired);
    flag("kHasBias", has_bias_);
    flag("kPromotes", work_.promotes);
    if (first_.group_ends)
      code.line("static constexpr fb::Groups kGroups = fb::Groups::", group_names().in_source, ";");
    if (first_.scales_a) {
      code.line("static constexpr fb::Scales kScales = fb::Scales::",
                first_.scales_a->layout.sizes.empty() ? "OfTensors;" : "OfRows;");
    }
    code.close(";");
    code.line("using Product = fb::Matmul<Tiling>;");
    code.line("static_assert(Product::kThreads == ", s_.threads(), " && Product::kSharedBytes == ", s_.shared_bytes(),
              ");");
  }

  const ProductParts& parts_;
  Interval range_;
  const Program& program_;
  const Specialiser& known_;
  const Product& first_;
  const std::vector<Axis>& axes_;
  ProductWork work_;
  ProductSchedule s_;
  bool has_bias_ = false;
  EmittedTemplate emitted_;
  TemplateCall call_;
};

}  // namespace
}  // namespace cuda

std::vector<Interval> ranges_of_rows(const Task& task) {
  Interval left = task.kernel()->axes[kRowAxis].extent.range();
  if (task.products[0].groups() == Groups::OfRows) return {left};
  std::vector<Interval> ranges;
  for (const auto& [last, typical] : cuda::kRowRanges) {
    if (left.low > last) continue;
    ranges.push_back({left.low, std::min(left.high, last)});
    if (left.high <= last) break;
    left.low = last + 1;
  }
  return ranges;
}

EmittedTemplate emit_matmul(const ProductParts& parts, Interval rows, const std::string& name, const Program& program,
                            const Specialiser& known, const Target& target, int candidate) {
  return cuda::MatmulWriter(parts, rows, program, known).write(name, target, candidate);
}

}  // namespace flyback
