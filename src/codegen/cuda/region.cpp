#include "codegen/cuda/region.h"

#include <algorithm>
#include <utility>

#include "codegen/cuda/draws.h"
#include "support/error.h"

namespace flyback::cuda {
namespace {

std::string both(const std::string& a, const std::string& b) { return a.empty() || b.empty() ? a + b : a + " && " + b; }

std::string or_true(const std::string& condition) { return condition.empty() ? "true" : condition; }

const char* infix(Op op, DType type) {
  switch (op) {
    case Op::Add: return is_float(type) ? " + " : nullptr;
    case Op::Sub: return is_float(type) ? " - " : nullptr;
    case Op::Mul: return is_float(type) ? " * " : nullptr;
    case Op::Div: return is_float(type) ? " / " : nullptr;
    case Op::And: return " & ";
    case Op::Or: return " | ";
    case Op::Xor: return " ^ ";
    case Op::Eq: return " == ";
    case Op::Ne: return " != ";
    case Op::Lt: return " < ";
    case Op::Le: return " <= ";
    default: return nullptr;
  }
}

std::vector<int> roots_of(const Kernel& kernel, const Work& work) {
  std::vector<int> roots = work.needs;
  for (const int write : work.writes) {
    for (const int input : inputs_of(kernel.writes[write])) roots.push_back(input);
  }
  return roots;
}

}  // namespace

std::string type_name(DType dtype) { return dtype == DType::Bool ? "bool" : concat("fb::", dtype); }

RegionWriter::RegionWriter(CodeWriter& code, const CudaSchedule& schedule, const Specialisation& parameters,
                           Divisors& divisors)
    : code_(code),
      schedule_(schedule),
      kernel_(schedule.kernel),
      parameters_(parameters),
      divisors_(divisors),
      lanes_(kernel_, schedule.vector_axis, schedule.lanes, schedule.shift),
      transposed_lanes_(kernel_, schedule.transposed_axis, schedule.transposed_axis < 0 ? 1 : schedule.unroll),
      values_(kernel_.body.size()) {
  for (int id = 0; id < std::ssize(kernel_.body); ++id) {
    const Instr& instr = kernel_.body[id];
    if (instr.kind == InstrKind::Constant) {
      const std::string literal = c_literal(instr.value, instr.type);
      values_[id].name = instr.type == DType::Int64 ? concat("fb::i64{", literal, "}")
                         : literal.starts_with('-') ? concat("(", literal, ")")
                                                    : literal;
    } else if (instr.kind == InstrKind::Load && parameters[instr.buffer].kind == Parameter::Kind::Scalar) {
      values_[id].name = concat("fb::widen(b", instr.buffer, ")");
    }
  }
}

void RegionWriter::define(int instr, bool has_lanes) { values_[instr] = {concat("v", instr), false, has_lanes}; }

void RegionWriter::supply(const std::function<std::string(int)>& name_of, bool as_arrays) {
  for (int id = 0; id < std::ssize(values_); ++id) {
    const Instr& instr = kernel_.body[id];
    if (instr.kind == InstrKind::Supplied)
      values_[id] = {name_of(static_cast<int>(std::get<std::int64_t>(instr.value))), as_arrays, as_arrays};
  }
}

void RegionWriter::forget(const std::function<bool(int)>& is_gone) {
  for (int id = 0; id < std::ssize(values_); ++id) {
    if (is_gone(id)) values_[id] = {};
  }
}

void RegionWriter::expect(const Work& work) { expected_.push_back(roots_of(kernel_, work)); }

std::string RegionWriter::value(int instr) const {
  const Value& v = values_[instr];
  FLYBACK_ASSERT(!v.name.empty(), "v", instr, " is used before it is computed");
  const std::string u = v.by_vector ? concat("[", point_.u, "]") : "";
  const std::string l = v.by_lane ? concat("[", point_.l, "]") : "";
  const std::string text = concat(v.name, v.is_transposed ? l + u : u + l);
  return v.is_raw ? concat("fb::widen(", text, ")") : text;
}

std::string RegionWriter::leaf(const Atom& atom) const {
  if (atom.kind == AtomKind::Symbol) return concat("s", atom.id);
  if (atom.kind == AtomKind::Loaded) return concat("index(", value(atom.id), ")");
  const bool by_vector = schedule_.form == CudaSchedule::Form::Pointwise || kernel_.axes[atom.id].reduced;
  const std::string name = concat("i", atom.id, by_vector ? "[u]" : "");
  const std::string step = atom.id == schedule_.vector_axis       ? point_.l
                           : atom.id == schedule_.transposed_axis ? point_.u
                                                                  : "0";
  return step == "0" ? name : concat("(", name, " + ", step, ")");
}

std::string RegionWriter::index(const Expr& index) const {
  return c_index(index, [&](const Atom& atom) { return leaf(atom); }, std::ref(divisors_));
}

std::string RegionWriter::condition(const std::vector<Expr>& guard) const {
  return c_guard(guard, [&](const Atom& atom) { return leaf(atom); }, std::ref(divisors_));
}

std::string RegionWriter::wanted(const std::vector<Expr>& guard) const {
  if (!region_.masks_lanes) return both(region_.wanted, condition(guard));
  // What is the same in all lanes is wanted if any of them is.
  return both(point_.l == "0" ? region_.wanted + " != 0" : concat("fb::has(", region_.wanted, ", l)"),
              condition(guard));
}

// The lanes of the current vector that are in range and pass `guard`, each of whose tests is one for all or a bound.
std::string RegionWriter::lane_mask(const std::vector<Expr>& guard, const std::string& also) const {
  std::vector<std::string> masks;
  if (region_.masks_lanes) masks.push_back(region_.wanted);
  std::vector<Expr> uniform;
  for (const Expr& test : guard) {
    if (lanes_.is_uniform(std::vector{test})) {
      uniform.push_back(test);
    } else if (lanes_.use(test) == LaneUse::Contiguous) {
      masks.push_back(concat("fb::lanes_from<V>(", index(-test), ")"));
    } else {
      masks.push_back(concat("fb::lanes_before<V>(", index(test + 1), ")"));
    }
  }
  const std::string mask = masks.empty() ? "fb::kAllLanes<V>" : join(masks, " & ");
  const std::string holds = both(both(region_.masks_lanes ? "" : region_.wanted, also), condition(uniform));
  return holds.empty() ? mask : concat(holds, " ? ", mask, " : 0");
}

std::string RegionWriter::loops(bool over_lanes) const {
  return concat(region_.has_vectors ? "FB_EACH(u, U) " : "", over_lanes ? "FB_EACH(l, V) " : "");
}

std::string RegionWriter::shape(bool with_lanes) const {
  return concat(region_.has_vectors ? "[U]" : "", with_lanes ? "[V]" : "");
}

int RegionWriter::piece(int buffer, const Expr& index, const std::vector<Expr>& guard, bool transposed) const {
  if (!transposed) return region_.has_lanes ? vector_piece(lanes_, parameters_[buffer], index, guard) : 0;
  if (schedule_.transposed_axis < 0 || !guard.empty()) return 0;
  return vector_piece(transposed_lanes_, parameters_[buffer], index);
}

std::string RegionWriter::vector_access(const char* verb, const std::string& arguments, const std::vector<Expr>& guard,
                                        const std::string& also) const {
  if (region_.masks_lanes || !lanes_.is_uniform(guard)) {
    return concat("fb::", verb, "_some", arguments, ", ", lane_mask(guard, also), ");");
  }
  return concat("fb::", verb, arguments, ", ", or_true(both(region_.wanted, both(also, condition(guard)))), ");");
}

void RegionWriter::realign_loads() {
  for (const int id : std::exchange(unaligned_, {})) {
    const char* u = region_.has_vectors ? "[u]" : "";
    code_.line("fb::Pack<", type_name(kernel_.body[id].storage), ", V> v", id, shape(false), ";");
    code_.line(loops(false), "v", id, u, " = around", id, u, ".lanes();");
  }
}

void RegionWriter::load(int id) {
  const Instr& instr = kernel_.body[id];
  const std::string type = type_name(instr.storage);
  const std::string name = concat("v", id);
  Value result{name, region_.has_vectors, true};
  const std::string slot = name + (region_.has_vectors ? "[u]" : "");
  if (region_.has_lanes && schedule_.form != CudaSchedule::Form::Tiles &&
      loads_unaligned(lanes_, parameters_[instr.buffer], instr.index, instr.guard)) {
    point_ = {};
    std::string left = index(lanes_.extent() - kernel_.axis(schedule_.vector_axis));
    for (const Expr& bound : instr.guard) left = concat("fb::index_min(", left, ", ", index(bound + 1), ")");
    code_.line("fb::Unaligned<", type, "> around", id, shape(false), ";");
    code_.line(loops(false), "around", id, region_.has_vectors ? "[u]" : "", ".load(b", instr.buffer, " + (",
               index(instr.index), "), ", lane_mask(instr.guard), ", ", left, ");");
    unaligned_.push_back(id);
  } else if (const int along = piece(instr.buffer, instr.index, instr.guard, false)) {
    point_ = {};
    code_.line("fb::Pack<", type, ", V> ", name, shape(false), ";");
    code_.line(loops(false), slot, " = ",
               vector_access("load", concat("<V, ", along, ">(b", instr.buffer, " + (", index(instr.index), ")"),
                             instr.guard));
  } else if (const int across = piece(instr.buffer, instr.index, instr.guard, true)) {
    point_ = {"0", "l"};
    result.is_transposed = true;
    code_.line("fb::Pack<", type, ", U> ", name, "[V];");
    code_.line("FB_EACH(l, V) ", name, "[l] = fb::load<U, ", across, ">(b", instr.buffer, " + (", index(instr.index),
               "), true);");
  } else {
    result.by_lane = region_.has_lanes && !lanes_.is_uniform(id);
    result.is_raw = instr.storage != instr.type;
    point_ = {"u", result.by_lane ? "l" : "0"};
    const std::string element = concat("b", instr.buffer, "[", index(instr.index), "]");
    const std::string holds = wanted(instr.guard);
    code_.line(type, " ", name, shape(result.by_lane), ";");
    code_.line(loops(result.by_lane), slot, result.by_lane ? "[l]" : "", " = ",
               holds.empty() ? element : concat(holds, " ? ", element, " : ", type, "{}"), ";");
  }
  values_[id] = std::move(result);
}

std::string RegionWriter::application(const Instr& instr) const {
  const auto operand = [&](std::size_t k) { return value(instr.operands[k]); };
  const DType type = kernel_.body[instr.operands.back()].type;
  if (instr.op == Op::Where) return concat(operand(0), " ? ", operand(1), " : ", operand(2));
  if (instr.op == Op::Neg && is_float(type)) return "-" + operand(0);
  if (const char* sign = infix(instr.op, type)) return concat(operand(0), sign, operand(1));
  return concat("fb::", instr.op, "(", join(instr.operands, ", ", [&](int id) { return value(id); }), ")");
}

std::string RegionWriter::position(const Instr& random) const {
  const Expr& at = random.index;
  int step =
      point_.l != "0" && lanes_.use(at) == LaneUse::Contiguous ? std::min(random.draw->widest, lanes_.count()) : 1;
  while (step > 1 && !lanes_.starts_at_multiple(at, step)) step /= 2;
  const std::string own = concat("count(", index(at), ")");
  return step == 1 ? own : concat("fb::lane_position<", step, ">(", own, " - l, l)");
}

std::string RegionWriter::formula(const Instr& instr) const {
  switch (instr.kind) {
    case InstrKind::Index: return index(instr.index);
    case InstrKind::Test: return index(instr.index) + " >= 0";
    case InstrKind::Random: return draw_formula(kernel_, instr, position(instr));
    case InstrKind::Apply: return application(instr);
    case InstrKind::Convert: return concat(type_name(instr.type), "(", value(instr.operands[0]), ")");
    case InstrKind::Round:
      return concat("fb::round_to<", type_name(instr.storage), ">(", value(instr.operands[0]), ")");
    case InstrKind::CheckIndex:
      return concat("fb::check_index<", instr.wraps ? "true" : "false", ">(", value(instr.operands[0]), ", ",
                    index(instr.index), ", ", or_true(wanted(instr.guard)),
                    std::ranges::count(parameters_, Parameter::Kind::Faults, &Parameter::kind) > 0 ? ", faults)" : ")");
    case InstrKind::Scan:
      return concat("fb::scan_row<", schedule_.reduced_threads, ">(carry, ", value(instr.operands[0]), ", ",
                    or_true(wanted()), ", shared)");
    default: throw InternalError("flyback bug: an instruction that has no CUDA formula");
  }
}

void RegionWriter::store_lane(int number) {
  const Write& write = kernel_.writes[number];
  if (write.pieces > 0)
    return code_.line("if (", or_true(wanted()), ") sums", number, "[u][l] += ", value(write.value), ";");
  if (piece(write.buffer, write.index, {}, false) > 0)
    return code_.line("w", number, "[l] = ", value(write.value), ";");
  if (piece(write.buffer, write.index, {}, true) > 0)
    return code_.line("w", number, "[", point_.l, "][u] = ", value(write.value), ";");
  const std::string holds = both(region_.may_write, wanted());
  const std::string when = holds.empty() ? "" : concat("if (", holds, ") ");
  if (write.accumulates) {
    code_.line(when, "fb::", op_of(write.reduction), "_atomically(b", write.buffer, " + (", index(write.index), "), ",
               value(write.value), ");");
  } else {
    code_.line(when, "b", write.buffer, "[", index(write.index), "] = fb::narrow<", type_name(write.storage), ">(",
               value(write.value), ");");
  }
}

void RegionWriter::store_vector(int number) {
  const Write& write = kernel_.writes[number];
  const int along = piece(write.buffer, write.index, {}, false);
  code_.line(vector_access("store", concat("<", along, ">(b", write.buffer, " + (", index(write.index), "), w", number),
                           {}, region_.may_write));
}

// One loop over the vectors: the values that are the same in all lanes, then a loop over the lanes for the rest.
void RegionWriter::compute(const std::vector<int>& group, const std::vector<bool>& kept, const Work* last) {
  std::vector<int> along;
  std::vector<int> across;
  for (const int number : last != nullptr ? last->writes : std::vector<int>()) {
    const Write& write = kernel_.writes[number];
    if (write.pieces > 0) continue;
    if (piece(write.buffer, write.index, {}, false) > 0) {
      along.push_back(number);
    } else if (piece(write.buffer, write.index, {}, true) > 0) {
      across.push_back(number);
    }
  }
  const auto varies = [&](int id) { return region_.has_lanes && !lanes_.is_uniform(id); };
  const auto is_array = [&](int id) { return kept[id] && (region_.has_vectors || varies(id)); };
  const auto assign = [&](int id) {
    const std::string text = formula(kernel_.body[id]);
    values_[id] = {concat("v", id), is_array(id) && region_.has_vectors, is_array(id) && varies(id)};
    code_.line(is_array(id) ? "" : concat("const ", type_name(kernel_.body[id].type), " "), value(id), " = ", text,
               ";");
  };
  const auto declare = [&](int number, const char* dims) {
    code_.line(type_name(compute_type(kernel_.writes[number].storage)), " w", number, dims, ";");
  };

  for (const int id : group) {
    if (is_array(id)) code_.line(type_name(kernel_.body[id].type), " v", id, shape(varies(id)), ";");
  }
  for (const int number : across) declare(number, "[V][U]");
  if (region_.has_vectors) code_.open("FB_EACH(u, U)");
  point_ = {};
  for (const int id : group) {
    if (!varies(id)) assign(id);
  }
  for (const int number : along) declare(number, "[V]");
  const bool over_lanes = region_.has_lanes && (last != nullptr || std::ranges::any_of(group, varies));
  if (over_lanes) {
    code_.open("FB_EACH(l, V)");
    point_.l = "l";
  }
  for (const int id : group) {
    if (varies(id)) assign(id);
  }
  if (last != nullptr) {
    if (last->per_lane) last->per_lane();
    for (const int number : last->writes) store_lane(number);
  }
  if (over_lanes) code_.close();
  point_ = {};
  for (const int number : along) store_vector(number);
  if (region_.has_vectors) code_.close();
  point_ = {"0", "l"};
  for (const int number : across) {
    const Write& write = kernel_.writes[number];
    code_.line("FB_EACH(l, V) fb::store<", piece(write.buffer, write.index, {}, true), ">(b", write.buffer, " + (",
               index(write.index), "), w", number, "[l], true);");
  }
}

std::vector<int> RegionWriter::missing(const Work& work) const {
  std::vector<bool> needed(values_.size());
  for (const int root : roots_of(kernel_, work)) needed[root] = true;
  std::vector<int> ids;
  for (int id = static_cast<int>(values_.size()); id-- > 0;) {
    if (!needed[id] || !values_[id].name.empty()) continue;
    ids.push_back(id);
    if (kernel_.body[id].kind == InstrKind::Reduce) continue;
    for (const int input : inputs_of(kernel_.body[id])) needed[input] = true;
  }
  std::ranges::reverse(ids);
  return ids;
}

void RegionWriter::write(const Region& region, const Work& work) {
  region_ = region;
  const std::vector<int> ids = missing(work);

  // A load that needs a computed index starts a new stage.
  std::vector<int> stage(values_.size(), -1);
  int last_stage = 0;
  for (const int id : ids) {
    int after = -1;
    for (const int input : inputs_of(kernel_.body[id])) after = std::max(after, stage[input]);
    stage[id] = kernel_.body[id].kind == InstrKind::Load ? after + 1 : std::max(after, 0);
    last_stage = std::max(last_stage, stage[id]);
  }

  // A value is kept in an array if a later stage uses it, or if anything outside this work might.
  std::vector<bool> kept(values_.size(), !region.has_vectors);
  for (const int root : roots_of(kernel_, work)) kept[root] = kept[root] || stage[root] != last_stage;
  for (const int id : ids) {
    for (const int input : inputs_of(kernel_.body[id])) kept[input] = kept[input] || stage[input] != stage[id];
  }
  std::vector<bool> needed_later(values_.size());
  if (region.has_vectors && !expected_.empty()) expected_.erase(expected_.begin());
  for (const std::vector<int>& roots : expected_) {
    for (const int root : roots) needed_later[root] = true;
  }
  for (int id = static_cast<int>(values_.size()); id-- > 0;) {
    if (!needed_later[id] || !values_[id].name.empty()) continue;
    if (stage[id] >= 0) {
      kept[id] = true;
    } else if (kernel_.body[id].kind != InstrKind::Reduce) {
      for (const int input : inputs_of(kernel_.body[id])) needed_later[input] = true;
    }
  }

  for (int current = 0; current <= last_stage; ++current) {
    std::vector<int> group;
    for (const int id : ids) {
      if (stage[id] != current) continue;
      if (kernel_.body[id].kind == InstrKind::Load) {
        load(id);
      } else {
        group.push_back(id);
      }
    }
    realign_loads();
    const bool finishes = current == last_stage && (work.per_lane || !work.writes.empty());
    if (finishes || !group.empty()) compute(group, kept, finishes ? &work : nullptr);
  }
  forget([&](int id) { return stage[id] >= 0 && !kept[id] && kernel_.body[id].kind != InstrKind::Load; });
}

}  // namespace flyback::cuda
