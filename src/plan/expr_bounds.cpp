// What can be proved about the values of an Expr.
#include <algorithm>

#include "plan/expr.h"
#include "plan/expr_internal.h"
#include "plan/integer.h"

namespace flyback {
namespace {

constexpr std::int64_t kLowest = Interval{}.low;
constexpr std::int64_t kHighest = Interval{}.high;

bool is_unbounded(std::int64_t end) { return end == kLowest || end == kHighest; }

std::int64_t saturating_mul(std::int64_t a, std::int64_t b) {
  if (a == 0 || b == 0) return 0;
  std::int64_t result = 0;
  if (is_unbounded(a) || is_unbounded(b) || __builtin_mul_overflow(a, b, &result)) {
    return (a < 0) == (b < 0) ? kHighest : kLowest;
  }
  return result;
}

// `outward` is the unbounded end on the side that is being bounded.
std::int64_t saturating_add(std::int64_t a, std::int64_t b, std::int64_t outward) {
  std::int64_t result = 0;
  return a == outward || b == outward || __builtin_add_overflow(a, b, &result) ? outward : result;
}

Interval times(Interval a, Interval b) {
  const auto [low, high] = std::minmax({saturating_mul(a.low, b.low), saturating_mul(a.low, b.high),
                                        saturating_mul(a.high, b.low), saturating_mul(a.high, b.high)});
  return {low, high};
}

enum class Side : bool { Lower, Upper };

std::optional<Expr> size_bound(const Expr& e, Side side);

std::optional<Expr> size_bound(const Atom& atom, Side side) {
  if (atom.is_leaf()) return side == Side::Upper ? atom.left - 1 : Expr();
  if (atom.kind == AtomKind::Min || atom.kind == AtomKind::Max) {
    const auto left = size_bound(atom.left, side);
    const auto right = size_bound(atom.right, side);
    if (!left || !right) return std::nullopt;
    return simplified_atom(atom.kind, *left, *right);
  }
  if (!atom.right.is_size() || atom.right.range().low < 0) return std::nullopt;
  if (atom.kind == AtomKind::Mod) return side == Side::Upper ? atom.right - 1 : Expr();
  const auto left = size_bound(atom.left, side);
  if (!left) return std::nullopt;
  return floor_div(*left, atom.right);
}

// A bound that is made of symbols alone.
std::optional<Expr> size_bound(const Expr& e, Side side) {
  Expr total = e.constant();
  for (const Term& term : e.terms()) {
    const Side wanted = (side == Side::Upper) == (term.coefficient > 0) ? Side::Upper : Side::Lower;
    const auto varying = std::ranges::count_if(term.factors, [](const AtomPtr& factor) { return !factor->is_size; });
    Expr value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      // A factor may be negative only if nothing else in its term is replaced.
      if (factor->range.low < 0 && varying > (factor->is_size ? 0 : 1)) return std::nullopt;
      const auto bound = factor->is_size ? Expr::of(factor) : size_bound(*factor, wanted);
      if (!bound) return std::nullopt;
      value *= *bound;
    }
    total += value;
  }
  return total;
}

// Counts each atom from its lowest value, after which a polynomial with no negative coefficient cannot be negative.
bool is_nonnegative_from_lowest(const Expr& e) {
  constexpr std::int64_t kSafeFromOverflow = std::int64_t{1} << 60;
  Expr shifted = e.constant();
  for (const Term& term : e.terms()) {
    Expr value = term.coefficient;
    std::int64_t largest = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      const std::int64_t low = factor->range.low;
      if (is_unbounded(low)) return false;
      largest = saturating_mul(largest, std::abs(low) + 1);
      value *= Expr::of(factor) + low;
    }
    if (largest > kSafeFromOverflow || largest < -kSafeFromOverflow) return false;
    shifted += value;
  }
  return shifted.constant() >= 0 &&
         std::ranges::all_of(shifted.terms(), [](const Term& term) { return term.coefficient > 0; });
}

bool is_nonnegative_size(const Expr& e, int cases_left) {
  const Interval range = e.range();
  if (range.low >= 0) return true;
  if (range.high < 0) return false;
  if (is_nonnegative_from_lowest(e)) return true;
  if (cases_left == 0) return false;
  const auto holds = [&](const Expr& relaxed) { return is_nonnegative_size(relaxed, cases_left - 1); };
  for (const Term& term : e.terms()) {
    const Atom& atom = *term.factors.back();
    const Expr scale = without_factor(term, term.factors.size() - 1);
    const bool adds = scale.range().low >= 0;
    if (atom.is_leaf() || (!adds && scale.range().high > 0)) continue;
    const Expr rest = e - Expr::of(term);
    if (atom.kind == AtomKind::Min || atom.kind == AtomKind::Max) {
      const bool either_will_do = adds == (atom.kind == AtomKind::Max);
      if (holds(rest + scale * atom.left) == either_will_do) return either_will_do;
      return holds(rest + scale * atom.right);
    }
    if (atom.right.range().low <= 0) continue;
    if (atom.kind == AtomKind::Mod) return holds(adds ? rest : rest + scale * (atom.right - 1));
    return holds(rest * atom.right + scale * (adds ? atom.left - atom.right + 1 : atom.left));
  }
  return false;
}

// A bound on |e|; `largest_part` grows to cover what is computed on the way.
Expr absolute_bound(const Expr& e, Expr& largest_part) {
  Expr total = max(e.constant(), -Expr(e.constant()));
  for (const Term& term : e.terms()) {
    Expr value = max(term.coefficient, -Expr(term.coefficient));
    for (const AtomPtr& factor : term.factors) {
      Expr bound;
      if (factor->kind == AtomKind::Symbol) {
        bound = max(Expr::of(factor), -Expr::of(factor));
      } else if (factor->is_leaf()) {
        bound = factor->left - 1;
      } else {
        const Expr left = absolute_bound(factor->left, largest_part);
        const Expr right = absolute_bound(factor->right, largest_part);
        largest_part = max(largest_part, max(left, right));
        if (factor->kind == AtomKind::FloorDiv) {
          bound = factor->right.is_size() && factor->right.range().low > 0 ? ceil_div(left, factor->right) : left;
        } else {
          bound = factor->kind == AtomKind::Mod ? right : max(left, right);
        }
      }
      value *= max(bound, 1);
    }
    total += value;
  }
  return total;
}

}  // namespace

Interval range_of(AtomKind kind, Interval left, Interval right) {
  if (kind == AtomKind::Min) return {std::min(left.low, right.low), std::min(left.high, right.high)};
  if (kind == AtomKind::Max) return {std::max(left.low, right.low), std::max(left.high, right.high)};
  if (right.low < 0) return {};
  const std::int64_t least = std::max<std::int64_t>(right.low, 1);
  const std::int64_t most = std::max<std::int64_t>(right.high, 1);
  if (kind == AtomKind::Mod) {
    const std::int64_t high = most == kHighest ? most : most - 1;
    return {0, left.low >= 0 ? std::min(high, left.high) : high};
  }
  return {left.low == kLowest ? kLowest : integer::floor_div(left.low, left.low < 0 ? least : most),
          left.high == kHighest ? kHighest : integer::floor_div(left.high, left.high < 0 ? most : least)};
}

Interval Expr::range() const {
  Interval total{constant_, constant_};
  for (const Term& term : terms()) {
    Interval value{term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors) value = times(value, factor->range);
    total = {saturating_add(total.low, value.low, kLowest), saturating_add(total.high, value.high, kHighest)};
  }
  return total;
}

bool proves_le(const Expr& a, const Expr& b) {
  const Interval left = a.range();
  const Interval right = b.range();
  if (a.is_constant() && b.is_constant()) return a.constant() <= b.constant();
  if (left.high <= right.low) return true;
  if (left.low > right.high) return false;
  // A constant at the type's end, such as the end of an open slice, would wrap in the subtraction.
  constexpr std::int64_t kHuge = std::int64_t{1} << 62;
  const auto is_huge = [](const Expr& e) { return e.constant() > kHuge || e.constant() < -kHuge; };
  if (is_huge(a) || is_huge(b)) return false;
  const Expr gap = b - a;
  if (gap.range().low >= 0) return true;
  const auto least = gap.is_size() ? gap : size_bound(gap, Side::Lower);
  return least && is_nonnegative_size(*least, 3);
}

Expr magnitude(const Expr& e) {
  Expr largest_part;
  const Expr whole = absolute_bound(e, largest_part);
  return max(whole, largest_part);
}

}  // namespace flyback
