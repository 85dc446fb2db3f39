#include "schedule/inliner.h"

#include <algorithm>

#include "ir/dependence.h"
#include "support/error.h"

namespace flyback {
namespace {

std::vector<Axis> axes_over(const Shape& sizes, std::span<const int> reduced_dims) {
  std::vector<Axis> axes;
  for (int dim = 0; dim < std::ssize(sizes); ++dim) {
    if (sizes[dim] != 1) axes.push_back({sizes[dim], std::ranges::count(reduced_dims, dim) > 0});
  }
  return axes;
}

bool may_leave_range(Op op) {
  return op == Op::Neg || op == Op::Abs || op == Op::Not || op == Op::Add || op == Op::Sub || op == Op::Mul ||
         op == Op::Div || op == Op::Shl;
}

// min(a, b) >= 0 is two conditions, each of which may be known, or be the same for all of a vector's lanes.
void add_conjuncts(const Expr& condition, std::vector<Expr>& conjuncts) {
  const Atom* atom = condition.as_atom();
  if (atom == nullptr || atom->kind != AtomKind::Min) return conjuncts.push_back(condition);
  add_conjuncts(atom->left, conjuncts);
  add_conjuncts(atom->right, conjuncts);
}

}  // namespace

Inliner::Inliner(const Graph& graph, std::span<const std::optional<TensorRef>> homes, Device device, const Shape& sizes,
                 std::span<const int> reduced_dims)
    : graph_(graph), homes_(homes), builder_(device, axes_over(sizes, reduced_dims)) {
  std::vector<Expr> at;
  int axis = 0;
  for (const Expr& size : sizes) at.push_back(size == 1 ? 0 : Expr::axis(axis++, size));
  add_site(std::move(at), {});
}

int Inliner::add_site(std::vector<Expr> at, std::vector<Expr> guard) {
  sites_.push_back({std::move(at), std::move(guard)});
  return static_cast<int>(sites_.size()) - 1;
}

// What does not vary along a reduced axis is computed even if that axis is empty, and fusion may make any axis reduced.
std::vector<Expr> Inliner::check_guard(int site) const {
  std::vector<Expr> guard = sites_[site].guard;
  for (const Axis& axis : builder_.kernel().axes) {
    if (std::ranges::count(guard, axis.extent - 1) == 0) guard.push_back(axis.extent - 1);
  }
  return guard;
}

int Inliner::load(const TensorRef& from, DType storage, const Expr& index, int site) {
  if (is_apart_from_guard(index, from.layout, site)) return builder_.load(from.buffer, storage, index);
  bool gathers = false;
  index.for_each_atom([&](const Atom& atom) { gathers |= atom.kind == AtomKind::Loaded; });
  return builder_.load(from.buffer, storage, index, gathers ? check_guard(site) : sites_[site].guard);
}

// Whether a load is in range everywhere and takes no part in the guard, as a channel's scale does under padding.
// Without the guard it is made once for all of a pooling window's places.
bool Inliner::is_apart_from_guard(const Expr& index, const Layout& whole, int site) const {
  const std::vector<Expr>& guard = sites_[site].guard;
  bool is_apart = !guard.empty();
  index.for_each_atom([&](const Atom& atom) {
    is_apart = is_apart && atom.kind != AtomKind::Loaded && std::ranges::none_of(guard, [&](const Expr& condition) {
                 return atom.kind == AtomKind::Axis && condition.mentions(atom.kind, atom.id);
               });
  });
  return is_apart && proves_le(1, product(whole.sizes)) && proves_le(0, index) && proves_lt(index, span_of(whole));
}

int Inliner::value(NodeId id, int site) {
  if (const auto known = values_.find({id, site}); known != values_.end()) return known->second;
  const Node& node = graph_[id];
  int result = 0;
  if (const auto& home = homes_[id]) {
    result = load(*home, node.dtype, address(home->layout, sites_[site].at), site);
  } else {
    result = compute(node, site);
    if (node.kind != NodeKind::View && node.kind != NodeKind::Strided) origins_.push_back(node.origin);
  }
  values_.emplace(std::pair(id, site), result);
  return result;
}

std::vector<Expr> Inliner::index(const Node& node, int site) {
  const auto leaf = [&](const Atom& atom) -> std::optional<Expr> {
    if (atom.kind == AtomKind::Axis) return sites_[site].at[atom.id];
    if (atom.kind == AtomKind::Loaded) return Expr::loaded(value(node.operands[atom.id], site), atom.left);
    return std::nullopt;
  };
  std::vector<Expr> result;
  result.reserve(node.index.size());
  for (const Expr& part : node.index) result.push_back(recombine(part.substitute(leaf)));
  return result;
}

int Inliner::compute(const Node& node, int site) {
  const DType type = compute_type(node.dtype);
  switch (node.kind) {
    case NodeKind::Constant: return builder_.constant(node.value, type);
    case NodeKind::Undefined: return builder_.constant(std::int64_t{0}, type);
    case NodeKind::Index: {
      Instr instr;
      instr.kind = InstrKind::Index;
      instr.type = DType::Int64;
      instr.index = index(node, site)[0];
      return instr.index.is_constant() ? builder_.constant(instr.index.constant(), type) : builder_.add(instr);
    }
    case NodeKind::Random: {
      Instr instr;
      instr.kind = InstrKind::Random;
      instr.type = type;
      instr.index = index(node, site)[0];
      instr.draw = node.draw;
      return builder_.add(std::move(instr));
    }
    case NodeKind::Map: return map(node, site);
    case NodeKind::Relax: return value(node.operands[0], site);
    case NodeKind::Cast: {
      const DType from = graph_[node.operands[0]].dtype;
      const int operand = value(node.operands[0], site);
      return builder_.round(builder_.convert(is_half(from) ? builder_.round(operand, from) : operand, type),
                            node.dtype);
    }
    case NodeKind::View: return view(node, site);
    case NodeKind::Strided: return load(homes_[node.operands[0]].value(), node.dtype, index(node, site)[0], site);
    case NodeKind::Select: return select(node, site);
    case NodeKind::CheckIndex:
      return builder_.check_index(value(node.operands[0], site), node.index[0], node.wraps, check_guard(site));
    default: throw InternalError("flyback bug: a node that needs a buffer is read before it has one");
  }
}

int Inliner::map(const Node& node, int site) {
  std::vector<int> operands;
  for (const NodeId operand : node.operands) {
    const DType dtype = graph_[operand].dtype;
    const int computed = value(operand, site);
    operands.push_back(is_half(dtype) && info(node.op).is_discontinuous ? builder_.round(computed, dtype) : computed);
  }
  const bool divides_integers = (node.op == Op::Div || node.op == Op::Rem) && is_integer(node.dtype);
  if (divides_integers && builder_.kernel().device == Device::Cpu) {
    const Instr& divisor = builder_.kernel().body[operands[1]];
    if (divisor.kind != InstrKind::Constant || divisor.value == Scalar(std::int64_t{0})) {
      Instr check;
      check.kind = InstrKind::CheckDivisor;
      check.type = divisor.type;
      check.operands = {operands[1]};
      check.guard = check_guard(site);
      operands[1] = builder_.add(std::move(check));
    }
  }
  const int result = builder_.apply(node.op, std::move(operands));
  return is_integer(node.dtype) && may_leave_range(node.op) ? builder_.round(result, node.dtype) : result;
}

int Inliner::view(const Node& node, int site) {
  int result = value(node.operands[0], add_site(index(node, site), sites_[site].guard));
  // A bad index is an error even where every index would give the same value, as in a table of one row.
  for (std::size_t k = 1; k < node.operands.size(); ++k) {
    const int check = value(node.operands[k], site);
    if (depends_on(result, check)) continue;
    const int passed = builder_.apply(Op::Eq, {check, check});
    result = builder_.apply(Op::Where, {passed, result, result});
  }
  return result;
}

bool Inliner::depends_on(int value, int earlier) const {
  if (value < earlier) return false;
  std::vector<bool> reached(static_cast<std::size_t>(value - earlier) + 1);
  reached.back() = true;
  for (int id = value; id > earlier; --id) {
    if (!reached[id - earlier]) continue;
    for (const int input : inputs_of(builder_.kernel().body[id])) {
      if (input >= earlier) reached[input - earlier] = true;
    }
  }
  return reached.front();
}

int Inliner::select(const Node& node, int site) {
  const Site& here = sites_[site];
  std::vector<Expr> tests;
  add_conjuncts(index(node, site)[0], tests);
  if (std::ranges::any_of(tests, [](const Expr& test) { return proves_lt(test, 0); }))
    return value(node.operands[1], site);
  std::erase_if(tests, [&](const Expr& test) {
    return proves_le(0, test) ||
           std::ranges::any_of(here.guard, [&](const Expr& known) { return proves_le(known, test); });
  });
  if (tests.empty()) return value(node.operands[0], site);

  const auto side = [&](NodeId operand, const std::vector<Expr>& holding) {
    std::vector<Expr> guard = here.guard;
    for (const Expr& holds : holding) {
      std::erase_if(guard, [&](const Expr& weaker) { return proves_le(holds, weaker); });
      guard.push_back(holds);
    }
    return value(operand, add_site(here.at, std::move(guard)));
  };
  int all = builder_.test(tests.front());
  for (const Expr& test : std::span(tests).subspan(1)) all = builder_.apply(Op::And, {all, builder_.test(test)});
  const int taken = side(node.operands[0], tests);
  // A guard cannot say "not all of these", and the other side is in range everywhere, so it may go without.
  const int other = tests.size() == 1 ? side(node.operands[1], {-tests.front() - 1}) : value(node.operands[1], site);
  return builder_.apply(Op::Where, {all, taken, other});
}

}  // namespace flyback
