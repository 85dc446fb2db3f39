#include "ir/positions.h"

#include <algorithm>
#include <utility>

#include "ir/kernel_builder.h"

namespace flyback {
namespace {

// Keeps a search to constant time.
constexpr int kMostVisits = 256;

using Found = std::optional<Expr>;
using Coordinates = std::vector<Expr>;

std::optional<bool> settled(const Found& margin) {
  if (margin && proves_le(0, *margin)) return true;
  if (margin && proves_lt(*margin, 0)) return false;
  return std::nullopt;
}

Found as_margin(std::optional<bool> truth) { return truth ? Found(*truth ? 0 : -1) : std::nullopt; }
Found negation(const Found& margin) { return margin ? Found(-1 - *margin) : std::nullopt; }

Found both(const Found& a, const Found& b) {
  if (!a || !b) return std::nullopt;
  if (settled(a) == true || settled(b) == false) return b;
  if (settled(b) == true || settled(a) == false) return a;
  return min(*a, *b);
}

Found either(const Found& a, const Found& b) { return negation(both(negation(a), negation(b))); }

// Far from where a tensor's arithmetic would wrap.
Found if_small(const Expr& value) {
  const auto is_small = [](std::int64_t number) { return Assumptions::of(number).fits_32_bits; };
  const bool has_small_terms = std::ranges::all_of(value.terms(), is_small, &Term::coefficient);
  return has_small_terms && is_small(value.constant()) ? Found(value) : std::nullopt;
}

// One formula for a Select, where one side has a single place and the other's formula gives its value there too.
Found continued(const Expr& condition, const Expr& if_not_negative, const Expr& otherwise) {
  const Expr gap = if_not_negative - otherwise;
  if (gap == 0 || (proves_le(-1, condition) && is_multiple(gap, condition + 1))) return if_not_negative;
  if (proves_le(condition, 0) && is_multiple(gap, condition)) return otherwise;
  return std::nullopt;
}

class Search {
 public:
  explicit Search(const GraphBuilder& graph, FloatTruth truth = {}) : graph_(graph), truth_(std::move(truth)) {}

  // Of an i64 value.
  Found index(NodeId x, const Coordinates& at) {
    const Node& node = graph_[x];
    if (node.dtype != DType::Int64 || ++visits_ > kMostVisits) return std::nullopt;
    const Found found = derive_index(node, at);
    return found ? if_small(*found) : std::nullopt;
  }

  Found margin(NodeId x, const Coordinates& at) {
    const Node& node = graph_[x];
    const bool is_bool = node.dtype == DType::Bool;
    if (!(is_bool || (is_float(node.dtype) && truth_)) || ++visits_ > kMostVisits) return std::nullopt;
    switch (node.kind) {
      case NodeKind::Constant:
        return as_margin(is_bool ? std::get<std::int64_t>(node.value) != 0 : truth_(std::get<double>(node.value)));
      case NodeKind::View: {
        const std::optional<Coordinates> inner = beneath(node, at);
        return inner ? margin(node.operands[0], *inner) : std::nullopt;
      }
      case NodeKind::Cast:
      case NodeKind::Relax:
        return !is_bool && is_float(graph_[node.operands[0]].dtype) ? margin(node.operands[0], at) : std::nullopt;
      case NodeKind::Select:
        return choice(node.index[0].substitute(replace_axes(at)), node.operands[0], node.operands[1], at);
      case NodeKind::Map: return margin_of_map(node, at);
      default: return std::nullopt;
    }
  }

  Found comparison(Op op, NodeId a, NodeId b, const Coordinates& at) {
    const Found left = index(a, at);
    const Found right = left ? index(b, at) : std::nullopt;
    if (!right) return std::nullopt;
    const Expr gap = *right - *left;
    if (op == Op::Le || op == Op::Lt) return op == Op::Le ? gap : gap - 1;
    const Found equal = both(gap, -gap);
    return op == Op::Eq ? equal : negation(equal);
  }

 private:
  Found derive_index(const Node& node, const Coordinates& at) {
    switch (node.kind) {
      case NodeKind::Constant: return std::get<std::int64_t>(node.value);
      case NodeKind::Index: return node.index[0].substitute(replace_axes(at));
      case NodeKind::View: {
        const std::optional<Coordinates> inner = beneath(node, at);
        return inner ? index(node.operands[0], *inner) : std::nullopt;
      }
      case NodeKind::CheckIndex: {
        const Found value = index(node.operands[0], at);
        return value && proves_le(0, *value) && proves_lt(*value, node.index[0]) ? value : std::nullopt;
      }
      case NodeKind::Cast: {
        if (graph_[node.operands[0]].dtype != DType::Bool) return std::nullopt;
        const std::optional<bool> truth = settled(margin(node.operands[0], at));
        return truth ? Found(*truth ? 1 : 0) : std::nullopt;
      }
      case NodeKind::Scan: {
        if (node.reduction != Reduction::Sum) return std::nullopt;
        const Found each = index(node.operands[0], coordinates(node.sizes));
        return each && each->is_constant() ? Found(*each * (at[node.dims[0]] + 1)) : std::nullopt;
      }
      case NodeKind::Select: {
        const Expr condition = node.index[0].substitute(replace_axes(at));
        if (const std::optional<bool> taken = settled(condition)) return index(node.operands[*taken ? 0 : 1], at);
        const Found first = index(node.operands[0], at);
        const Found second = first ? index(last_resort(node), at) : std::nullopt;
        return second ? continued(condition, *first, *second) : std::nullopt;
      }
      case NodeKind::Map: {
        const Found left = node.op == Op::Add || node.op == Op::Sub ? index(node.operands[0], at) : std::nullopt;
        const Found right = left ? index(node.operands[1], at) : std::nullopt;
        return right ? Found(node.op == Op::Add ? *left + *right : *left - *right) : std::nullopt;
      }
      default: return std::nullopt;
    }
  }

  // The pieces of a `cat` are nested Selects, and the last is taken wherever the one before it is not.
  [[nodiscard]] NodeId last_resort(const Node& select) const {
    const Node& rest = graph_[select.operands[1]];
    const bool is_covered = rest.kind == NodeKind::Select && proves_le(-1 - select.index[0], rest.index[0]);
    return is_covered ? rest.operands[0] : select.operands[1];
  }

  Found margin_of_map(const Node& node, const Coordinates& at) {
    const auto operand = [&](int number) { return margin(node.operands[number], at); };
    switch (node.op) {
      case Op::Where: return choice(operand(0), node.operands[1], node.operands[2], at);
      case Op::Not: return negation(operand(0));
      case Op::And: return both(operand(0), operand(1));
      case Op::Or: return either(operand(0), operand(1));
      case Op::Eq:
      case Op::Ne:
      case Op::Lt:
      case Op::Le: return comparison(node.op, node.operands[0], node.operands[1], at);
      default: return std::nullopt;
    }
  }

  Found choice(const Found& condition, NodeId if_true, NodeId otherwise, const Coordinates& at) {
    if (!condition) return std::nullopt;
    if (const std::optional<bool> taken = settled(condition)) return margin(*taken ? if_true : otherwise, at);
    return either(both(condition, margin(if_true, at)), both(negation(condition), margin(otherwise, at)));
  }

  // Where a view reads its operand. Each index that it loads must be known, and so proved to be in range.
  std::optional<Coordinates> beneath(const Node& view, const Coordinates& at) {
    Coordinates loaded(view.operands.size());
    for (std::size_t k = 1; k < loaded.size(); ++k) {
      const Found value = index(view.operands[k], at);
      if (!value) return std::nullopt;
      loaded[k] = *value;
    }
    Coordinates inner;
    for (const Expr& coordinate : view.index) {
      inner.push_back(recombine(coordinate.substitute([&](const Atom& leaf) -> Found {
        if (leaf.kind == AtomKind::Symbol) return std::nullopt;
        return (leaf.kind == AtomKind::Axis ? at : loaded)[leaf.id];
      })));
    }
    return inner;
  }

  const GraphBuilder& graph_;
  FloatTruth truth_;
  int visits_ = 0;
};

}  // namespace

std::optional<bool> settled_comparison(const GraphBuilder& graph, Op op, NodeId a, NodeId b) {
  if (graph[a].dtype != DType::Int64) return std::nullopt;
  return settled(Search(graph).comparison(op, a, b, coordinates(graph[a].sizes)));
}

std::optional<Expr> margin_of(const GraphBuilder& graph, NodeId x, const FloatTruth& truth) {
  return Search(graph, truth).margin(x, coordinates(graph[x].sizes));
}

}  // namespace flyback
