#include "codegen/triton/values.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <utility>

#include "codegen/triton/operations.h"
#include "ir/dependence.h"
#include "support/error.h"

namespace flyback::triton {
namespace {

// A value that is used once, and is spelled in no more characters than this, needs no name.
constexpr std::size_t kLongestUnnamed = 32;

std::string stem_of(const Instr& instr) {
  switch (instr.kind) {
    case InstrKind::Load: return "x";
    case InstrKind::Index:
    case InstrKind::CheckIndex: return "at";
    case InstrKind::Test: return "test";
    case InstrKind::Random: return "random";
    case InstrKind::Apply: return to_string(instr.op);
    case InstrKind::Round: return "rounded";
    case InstrKind::Reduce: return concat("row_", instr.reduction);
    case InstrKind::Scan: return concat("running_", instr.reduction);
    default: return "cast";
  }
}

bool is_pure(InstrKind kind) {
  return kind == InstrKind::Index || kind == InstrKind::Test || kind == InstrKind::Apply ||
         kind == InstrKind::Convert || kind == InstrKind::Round;
}

}  // namespace

std::string Block::shape(Dims dims) const {
  const std::string first = (dims & kDown) != 0 ? down : "1";
  return across.empty() ? concat('[', first, ']') : concat('[', first, ", ", (dims & kAcross) != 0 ? across : "1", ']');
}

ValueWriter::ValueWriter(PythonWriter& code, const Kernel& kernel, const Specialisation& parameters,
                         std::span<const std::string> names, Block block)
    : code_(code),
      kernel_(kernel),
      parameters_(parameters),
      names_(names),
      block_(std::move(block)),
      speller_{parameters, [this](const Atom& atom) { return name_of(atom); }},
      coordinates_(kernel.axes.size()),
      uses_(kernel.body.size()) {
  scope_.values.resize(kernel.body.size());
  for (const Write& write : kernel.writes) {
    for (const int input : inputs_of(write)) ++uses_[input == write.value ? stored_value(write) : input];
  }
  for (std::size_t id = kernel.body.size(); id-- > 0;) {
    if (uses_[id] == 0) continue;
    for (const int input : inputs_of(kernel.body[id])) ++uses_[input];
  }
}

void ValueWriter::place_axis(int axis, const Code& coordinate, const Code& mask) {
  coordinates_[axis] = coordinate;
  if (coordinate.dims != 0) masks_[coordinate.dims] = mask;
}

void ValueWriter::defer(int id, std::vector<int> needs, std::function<Code()> finish) {
  deferred_[id] = {std::move(needs), std::move(finish)};
}

void ValueWriter::scoped(const std::function<void()>& write_body) {
  Scope outer = scope_;
  write_body();
  scope_ = std::move(outer);
}

Code ValueWriter::value(int id) const {
  FLYBACK_ASSERT(!scope_.values[id].empty(), "v", id, " is used before it is computed");
  return scope_.values[id];
}

Code ValueWriter::mask(Dims dims) const {
  Code all;
  for (const auto& [dim, mask] : masks_) {
    if ((dims & dim) != 0) all = both(all, mask);
  }
  return all;
}

Code ValueWriter::spread(const Code& x, Dims dims) const {
  if ((dims & ~x.dims) == 0) return x;
  return call("tl.broadcast_to", {x, {block_.shape(dims | x.dims), dims}});
}

std::string ValueWriter::fresh(const std::string& stem) {
  return concat(stem, std::isdigit(static_cast<unsigned char>(stem.back())) != 0 ? "_" : "", counts_[stem]++);
}

Code ValueWriter::assign(const std::string& stem, const Code& value) {
  Code name{fresh(stem), value.dims};
  code_.line(name, " = ", value);
  return name;
}

Code ValueWriter::name_of(const Atom& atom) {
  if (atom.kind == AtomKind::Symbol) return {names_[atom.id]};
  if (atom.kind == AtomKind::Axis) return coordinates_[atom.id];
  if (atom.kind == AtomKind::Loaded) return value(atom.id);
  if (atom.is_size) return {};
  const Expr whole = Expr::of(std::make_shared<const Atom>(atom));
  const auto known = std::ranges::find(scope_.atoms, whole, &std::pair<Expr, Code>::first);
  if (known != scope_.atoms.end()) return known->second;
  const Code name = assign("i", speller_.compound(atom));
  scope_.atoms.emplace_back(whole, name);
  return name;
}

void ValueWriter::compute(const std::vector<int>& roots, const std::function<bool(int)>& chosen) {
  std::vector<bool> is_missing(kernel_.body.size());
  const auto need = [&](const std::vector<int>& ids) {
    for (const int id : ids) is_missing[id] = scope_.values[id].empty();
  };
  need(roots);
  for (int id = static_cast<int>(is_missing.size()); id-- > 0;) {
    if (is_missing[id]) need(deferred_.contains(id) ? deferred_[id].needs : inputs_of(kernel_.body[id]));
  }
  for (int id = 0; id < std::ssize(is_missing); ++id) {
    if (is_missing[id] && (!chosen || chosen(id))) define(id);
  }
}

void ValueWriter::define(int id) {
  const Instr& instr = kernel_.body[id];
  Code formula;
  switch (instr.kind) {
    case InstrKind::Constant: scope_.values[id] = typed_literal(instr.value, instr.type); return;
    case InstrKind::Index: formula = cast(index(instr.index), instr.type); break;
    case InstrKind::Test: formula = speller_.holds(instr.index); break;
    case InstrKind::Random: formula = draw(instr); break;
    case InstrKind::Load: formula = load(instr); break;
    case InstrKind::CheckIndex: formula = check_index(instr); break;
    case InstrKind::Reduce:
    case InstrKind::Scan: formula = deferred_.at(id).finish(); break;
    default: formula = operation(kernel_, instr, [this](int operand) { return value(operand); });
  }
  const bool needs_no_name = is_pure(instr.kind) && uses_[id] == 1 && formula.text.size() <= kLongestUnnamed;
  scope_.values[id] = needs_no_name ? formula : assign(stem_of(instr), formula);
}

// The points that are in range and pass `guard`, for something that extends along `dims`.
Code ValueWriter::wanted(Dims dims, const std::vector<Expr>& guard) {
  Code passes;
  for (const Expr& test : guard) passes = both(passes, speller_.holds(test));
  return both(mask(dims | passes.dims), passes);
}

Code ValueWriter::address(int buffer, const Code& offset, Dims dims) const {
  const Code base{names_[buffer]};
  return spread(offset.text == "0" ? base : infix(base, "+", offset), dims);
}

Code ValueWriter::passed_scalar(const Instr& instr) const {
  const Code passed{names_[instr.buffer]};
  if (instr.storage == DType::Bool) return infix(cast(passed, DType::Int32), "!=", {"0"});
  if (!is_half(instr.storage)) return cast(passed, instr.type);
  return cast({concat(cast(passed, DType::Int16), ".to(", type_name(instr.storage), ", bitcast=True)")}, instr.type);
}

Code ValueWriter::load(const Instr& instr) {
  if (parameters_[instr.buffer].kind == Parameter::Kind::Scalar) return passed_scalar(instr);
  const Code offset = index(instr.index);
  const Code holds = wanted(offset.dims, instr.guard);
  std::vector<Code> arguments{address(instr.buffer, offset, holds.dims)};
  if (!holds.empty()) arguments.push_back(holds);
  if (!instr.guard.empty()) arguments.push_back({is_float(instr.type) ? "other=0.0" : "other=0"});
  const Code stored = call("tl.load", arguments);
  if (instr.storage == DType::Bool) return infix(stored, "!=", {"0"});  // an old Triton loads bytes
  return instr.storage == instr.type ? stored : cast(stored, instr.type);
}

Code ValueWriter::check_index(const Instr& instr) {
  const Code extent = index(instr.index);
  Code at = value(instr.operands[0]);
  if (instr.wraps) at = call("fb.from_end_if_negative", {at, extent});
  const Code holds = wanted(at.dims, instr.guard);
  std::vector<Code> arguments{at, extent, holds.empty() ? Code{"True"} : holds};
  const auto faults = std::ranges::find(parameters_, Parameter::Kind::Faults, &Parameter::kind);
  if (faults == parameters_.end()) return call("fb.check_index", arguments);
  arguments.push_back({names_[faults - parameters_.begin()]});
  return call("fb.report_bad_index", arguments);
}

Code ValueWriter::draw(const Instr& instr) {
  const Draw& draw = *instr.draw;
  auto stream = std::ranges::find(scope_.streams, draw, &std::pair<Draw, Code>::first);
  if (stream == scope_.streams.end()) {
    const Code names{concat(fresh("key"), ", ", fresh("counter"))};
    code_.line(
        names, " = ",
        call("fb.open_stream", {index(draw.seed), index(draw.offset), index(draw.captured), index(draw.skipped)}));
    stream = scope_.streams.emplace(stream, draw, names);
  }
  std::vector<Code> arguments{stream->second, index(draw.threads), index(instr.index)};
  if (draw.distribution == Distribution::Uniform) {
    const bool is_known = draw.count.is_constant() || draw.widest == 1;
    arguments.push_back(is_known ? Code{concat(std::gcd(draw.count.constant(), draw.widest))}
                                 : call("fb.common_run", {index(draw.count), {concat(draw.widest)}}));
  }
  arguments.push_back({draw.distribution == Distribution::Integer
                           ? concat(values_per_block(draw, instr.type), ", ", draw.range)
                           : type_name(instr.type)});
  return call(concat("fb.", kDistributions[static_cast<std::size_t>(draw.distribution)]), arguments);
}

// A store rounds anyway.
int ValueWriter::stored_value(const Write& write) const {
  const Instr& instr = kernel_.body[write.value];
  return instr.kind == InstrKind::Round && instr.storage == write.storage ? instr.operands[0] : write.value;
}

void ValueWriter::write(const Write& write, Dims dims) {
  const Code stored = value(stored_value(write));
  const Code offset = index(write.index);
  dims |= stored.dims | offset.dims;
  std::vector<Code> arguments{address(write.buffer, offset, dims), stored};
  if (const Code holds = mask(dims); !holds.empty()) arguments.push_back(holds);
  if (write.accumulates) arguments.push_back({R"(sem="relaxed")"});
  code_.line(call(write.accumulates ? concat("tl.atomic_", op_of(write.reduction)) : "tl.store", arguments));
}

void ValueWriter::store(const std::vector<int>& writes, const std::function<Dims(const Write&)>& dims_of) {
  std::vector<int> roots;
  bool overwrites = false;
  for (const int number : writes) {
    Write write = kernel_.writes[number];
    write.value = stored_value(write);
    std::ranges::copy(inputs_of(write), std::back_inserter(roots));
    overwrites |= std::ranges::count(kernel_.body, write.buffer, &Instr::buffer) > 0;
  }
  compute(roots);
  // Triton may give an element's load and its store to different threads. A lone write waits for its own operands.
  if (overwrites && kernel_.writes.size() > 1) code_.line("tl.debug_barrier()  # all have read what is overwritten");
  for (const int number : writes) write(kernel_.writes[number], dims_of(kernel_.writes[number]));
}

}  // namespace flyback::triton
