#include "codegen/cpu/body_writer.h"

#include <algorithm>
#include <array>
#include <set>

#include "support/error.h"

namespace flyback {
namespace {

std::string cast(const std::string& text, DType from, DType to) {
  return from == to ? text : concat("fb::cast<", to, ">(", text, ")");
}

std::string splat(const std::string& text) { return concat("fb::splat<N>(", text, ")"); }

const char* infix(Op op, DType type) {
  switch (op) {
    case Op::Add: return " + ";
    case Op::Sub: return " - ";
    case Op::Mul: return " * ";
    case Op::Div:
    case Op::Quotient: return is_float(type) ? " / " : nullptr;
    case Op::And: return " & ";
    case Op::Or: return " | ";
    case Op::Xor: return " ^ ";
    default: return nullptr;
  }
}

}  // namespace

BodyWriter::BodyWriter(const Kernel& kernel, const CpuSchedule& schedule, CodeWriter& code)
    : kernel_(kernel),
      schedule_(schedule),
      code_(code),
      dependence_(kernel),
      lanes_(kernel, schedule.vector_axis, schedule.lanes),
      is_defined_(kernel.body.size()) {}

void BodyWriter::close() {
  for (; values_.size() > scopes_.back().first_value; values_.pop_back()) is_defined_[values_.back()] = false;
  scopes_.pop_back();
  code_.close();
}

void BodyWriter::enter_tail(const std::string& count) {
  scopes_.back().is_tail = true;
  code_.line("const int count = ", count, ";");
  code_.line("const V<bool> live = fb::first_lanes<N>(count);");
}

bool BodyWriter::in_vector_loop() const {
  return schedule_.lanes > 1 && (scopes_.back().axes & axis_bit(schedule_.vector_axis)) != 0;
}

std::vector<int> BodyWriter::missing(const std::vector<int>& needs) const {
  std::vector<int> found;
  for (std::set<int> pending(needs.begin(), needs.end()); !pending.empty();) {
    const int instr = pending.extract(std::prev(pending.end())).value();
    if (is_defined_[instr]) continue;
    found.push_back(instr);
    if (kernel_.body[instr].kind == InstrKind::Reduce) continue;
    for (const int input : inputs_of(kernel_.body[instr])) pending.insert(input);
  }
  std::ranges::reverse(found);
  return found;
}

void BodyWriter::compute(const std::vector<int>& needs) {
  for (const int instr : missing(needs)) emit(instr);
}

void BodyWriter::hoist(const std::vector<int>& needs) {
  for (const int instr : missing(needs)) {
    const Instr& candidate = kernel_.body[instr];
    const bool is_ready = (dependence_.axes(instr) & ~scopes_.back().axes) == 0 &&
                          candidate.kind != InstrKind::Reduce &&
                          std::ranges::all_of(inputs_of(candidate), [&](int input) { return is_defined_[input]; });
    if (is_ready) emit(instr);
  }
}

void BodyWriter::define(int instr, const std::string& text) {
  code_.line(kernel_.body[instr].kind == InstrKind::CheckIndex ? "" : "const ", type_of(instr), " v", instr, " = ",
             text, ";");
  is_defined_[instr] = true;
  values_.push_back(instr);
}

std::string BodyWriter::type_name(DType type, bool as_vector) {
  return as_vector ? concat("V<", type, ">") : to_string(type);
}

std::string BodyWriter::value(int instr, DType type, bool as_vector) const {
  FLYBACK_ASSERT(is_defined_[instr] && (as_vector || !is_vector(instr)), "v", instr, " is used out of its place");
  const std::string text = cast(concat("v", instr), schedule_.held[instr], type);
  return as_vector && !is_vector(instr) ? splat(text) : text;
}

std::string BodyWriter::scalar_leaf(const Atom& atom) const {
  if (atom.kind == AtomKind::Loaded) return concat("i64(v", atom.id, is_vector(atom.id) ? "[0])" : ")");
  return concat(atom.kind == AtomKind::Axis ? "i" : "s", atom.id);
}

std::string BodyWriter::index(const Expr& index) const {
  return c_index(index, [&](const Atom& atom) { return scalar_leaf(atom); });
}

std::string BodyWriter::vector_index(const Expr& index) const {
  const DType type = schedule_.index_type;
  return c_index(index, [&](const Atom& atom) {
    if (atom.kind == AtomKind::Loaded && is_vector(atom.id)) return value(atom.id, type, true);
    if (atom.kind == AtomKind::Axis && atom.id == schedule_.vector_axis) {
      return concat("fb::count_from<", type, ", N>(i", atom.id, ")");
    }
    return type == DType::Int64 ? scalar_leaf(atom) : concat(type, "(", scalar_leaf(atom), ")");
  });
}

std::string BodyWriter::index(const Expr& index, DType type, bool as_vector) const {
  if (as_vector && lanes_.use(index) != LaneUse::Uniform) return cast(vector_index(index), schedule_.index_type, type);
  const std::string text = concat(type, "(", this->index(index), ")");
  return as_vector ? splat(text) : text;
}

std::string BodyWriter::vector_test(const Expr& test) const {
  const auto step = lane_step(kernel_, lanes_, schedule_.vector_axis, test);
  return step ? concat("fb::not_negative<N>(", index(test), ", ", *step, ")")
              : concat("fb::not_negative(", vector_index(test), ")");
}

// A pointer, and each lane's distance from it.
std::string BodyWriter::scattered_places(int buffer, const Expr& index) const {
  const auto step = lane_step(kernel_, lanes_, schedule_.vector_axis, index);
  return step ? concat(address(buffer, index), ", ", *step, " * fb::count_from<i32, N>(0)")
              : concat("p", buffer, ", ", vector_index(index));
}

// The tests of `guard` that all lanes pass or fail together; empty if there are none.
std::string BodyWriter::uniform_condition(const std::vector<Expr>& guard) const {
  std::vector<Expr> tests;
  std::ranges::copy_if(guard, std::back_inserter(tests),
                       [&](const Expr& test) { return lanes_.is_uniform(std::vector{test}); });
  return tests.empty() ? "" : c_guard(tests, [&](const Atom& atom) { return scalar_leaf(atom); });
}

// The lanes that are in use and pass the other tests; empty if that is all of them.
std::string BodyWriter::lane_mask(const std::vector<Expr>& guard) const {
  std::vector<std::string> masks;
  if (in_tail()) masks.emplace_back("live");
  for (const Expr& test : guard) {
    if (!lanes_.is_uniform(std::vector{test})) masks.push_back(vector_test(test));
  }
  return join(masks, " & ");
}

// That all lanes pass the tests which differ by lane; empty if there are none, or if scalars cannot tell.
std::string BodyWriter::whole_vector_condition(const std::vector<Expr>& guard) const {
  if (in_tail()) return "";
  std::vector<std::string> conditions;
  for (const Expr& test : guard) {
    if (lanes_.is_uniform(std::vector{test})) continue;
    const auto step = lane_step(kernel_, lanes_, schedule_.vector_axis, test);
    if (!step) return "";
    conditions.push_back(concat("fb::none_negative<N>(", index(test), ", ", *step, ")"));
  }
  return join(conditions, " && ");
}

std::string BodyWriter::address(int buffer, const Expr& index) const {
  if (index == 0) return concat("p", buffer);
  return index.as_atom() != nullptr ? concat("p", buffer, " + ", this->index(index))
                                    : concat("p", buffer, " + (", this->index(index), ")");
}

std::string BodyWriter::tile_address(const std::string& tile) const {
  const int row = schedule_.transposed_axis;
  const int column = schedule_.vector_axis;
  const std::string in_tile = kernel_.axes[row].reduced ? concat("i", row) : concat("(i", row, " - first", row, ")");
  return concat(tile, " + (", in_tile, " * ", schedule_.tile_pitch, " + i", column, " - first", column, ")");
}

const char* BodyWriter::operation_name(Reduction reduction) {
  constexpr std::array kNames{"fb::Sum", "fb::Prod", "fb::Min", "fb::Max", "fb::Min", "fb::Max", "fb::LogSumExp"};
  return kNames[static_cast<std::size_t>(reduction)];
}

DType BodyWriter::accumulated_type(int instr) const {
  const Instr& fold = kernel_.body[instr];
  const DType type = kernel_.body[fold.operands[0]].type;
  const bool rounds = fold.reduction != Reduction::Min && fold.reduction != Reduction::Max;
  // As eager's cumsum and cumprod do.
  return fold.kind == InstrKind::Scan && rounds && is_float(type) ? DType::Float64 : type;
}

std::string BodyWriter::apply(int instr) const {
  const Instr& op = kernel_.body[instr];
  const DType type = working_type(kernel_, schedule_, instr);
  std::vector<std::string> operands;
  for (const int operand : op.operands) {
    const bool is_condition = op.op == Op::Where && operands.empty();
    operands.push_back(is_condition ? concat("v", operand) : value(operand, type, is_vector(instr)));
  }
  if (op.op == Op::Neg) return "-" + operands[0];
  if (const char* symbol = infix(op.op, type)) return join(operands, symbol);
  return concat("fb::", op.op, "(", join(operands), ")");
}

std::string BodyWriter::convert(int instr) const {
  const int operand = kernel_.body[instr].operands[0];
  const DType from = schedule_.held[operand];
  const DType to = schedule_.held[instr];
  if (from != to && from == DType::Bool) return concat("fb::from_bool<", to, ">(v", operand, ")");
  if (from != to && to == DType::Bool) return concat("fb::to_bool(v", operand, ")");
  return value(operand, to, is_vector(instr));
}

std::string BodyWriter::load(int instr) const {
  const Instr& access = kernel_.body[instr];
  const bool is_staged = schedule_.load_tiles.contains(instr);
  const std::string mask = lane_mask(access.guard);
  std::string text;
  if (!is_vector(instr)) {
    text = concat("fb::load<1>(", address(access.buffer, access.index), ")");
  } else if (is_staged || lanes_.use(access.index) == LaneUse::Contiguous) {
    const std::string from = is_staged ? tile_address(concat("tile", instr)) : address(access.buffer, access.index);
    text = concat("fb::load<N>(", from, mask.empty() ? "" : ", ", mask, ")");
    if (const std::string whole = whole_vector_condition(access.guard); !whole.empty()) {
      text = concat("(", whole, " ? fb::load<N>(", from, ") : ", text, ")");
    }
  } else {
    text = concat("fb::gather(", scattered_places(access.buffer, access.index), ", ",
                  mask.empty() ? splat("true") : mask, ")");
  }
  const std::string condition = uniform_condition(access.guard);
  return condition.empty() ? text : concat(condition, " ? ", text, " : ", type_of(instr), "{}");
}

void BodyWriter::emit_check(int instr) {
  const Instr& check = kernel_.body[instr];
  std::string active = uniform_condition(check.guard);
  if (active.empty()) active = "true";
  if (is_vector(instr)) {
    const std::string mask = lane_mask(check.guard);
    active = concat(splat(active), mask.empty() ? "" : " & ", mask);
  }
  define(instr, value(check.operands[0], schedule_.held[instr], is_vector(instr)));
  if (check.kind == InstrKind::CheckDivisor) {
    code_.line("if (!fb::check_divisor(v", instr, ", ", active, ")) return fb::kDivisionByZero;");
  } else {
    code_.line("if (!fb::check_index<", check.wraps ? "true" : "false", ">(v", instr, ", ", index(check.index), ", ",
               active, ")) return fb::kIndexOutOfRange;");
  }
}

// An integer divisor that no CheckDivisor has seen is checked at every point.
void BodyWriter::check_bare_divisor(int instr) {
  const Instr& op = kernel_.body[instr];
  if ((op.op != Op::Div && op.op != Op::Rem) || is_float(op.type)) return;
  const int divisor = op.operands[1];
  const Instr& source = kernel_.body[divisor];
  if (source.kind == InstrKind::CheckDivisor) return;
  if (source.kind == InstrKind::Constant && source.value != Scalar(std::int64_t{0})) return;
  const std::string active = !is_vector(divisor) ? "true" : in_tail() ? "live" : splat("true");
  code_.line("if (!fb::check_divisor(v", divisor, ", ", active, ")) return fb::kDivisionByZero;");
}

void BodyWriter::emit(int instr) {
  const Instr& step = kernel_.body[instr];
  const DType type = schedule_.held[instr];
  switch (step.kind) {
    case InstrKind::Constant: return define(instr, c_literal(step.value, type));
    case InstrKind::Index: return define(instr, index(step.index, type, is_vector(instr)));
    case InstrKind::Test:
      return define(instr, is_vector(instr) ? vector_test(step.index) : concat(index(step.index), " >= 0"));
    case InstrKind::Load: return define(instr, load(instr));
    case InstrKind::Apply: check_bare_divisor(instr); return define(instr, apply(instr));
    case InstrKind::Convert: return define(instr, convert(instr));
    case InstrKind::Round:
      return define(instr,
                    concat("fb::round_to<", step.storage, ">(", value(step.operands[0], type, is_vector(instr)), ")"));
    case InstrKind::CheckIndex:
    case InstrKind::CheckDivisor: return emit_check(instr);
    case InstrKind::Scan:
      code_.line("a", instr, ".add(", value(step.operands[0], accumulated_type(instr), false), ");");
      return define(instr, cast(concat("a", instr, ".total()"), accumulated_type(instr), type));
    case InstrKind::Random:
    case InstrKind::Supplied:
    case InstrKind::Reduce: break;
  }
  FLYBACK_ASSERT(false, "v", instr, " is needed before its pass has run");
}

void BodyWriter::write(int number) {
  const Write& access = kernel_.writes[number];
  const std::string verb = access.accumulates ? concat("accumulate<", operation_name(access.reduction), ">") : "store";
  const std::string stored = value(access.value, compute_type(access.storage), in_vector_loop());
  const bool is_staged = schedule_.write_tiles.contains(number);
  if (!in_vector_loop() || is_staged || lanes_.use(access.index) == LaneUse::Contiguous) {
    const std::string to = is_staged ? tile_address(concat("out_tile", number)) : address(access.buffer, access.index);
    code_.line("fb::", verb, "(", to, ", ", stored, in_tail() ? ", count);" : ");");
  } else {
    code_.line("fb::scatter_", verb, "(", scattered_places(access.buffer, access.index), ", ", stored,
               in_tail() ? ", count);" : ", N);");
  }
}

}  // namespace flyback
