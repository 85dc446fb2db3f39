#include "runtime/limit.h"

#include <algorithm>
#include <utility>

#include "plan/integer.h"

namespace flyback {
namespace {

using Bound = Limit::Bound;
__extension__ using Wide = __int128;

constexpr Interval kAnyValue;
constexpr Interval kNotNegative{0, kAnyValue.high};

std::optional<Interval> narrow_interval(Wide low, Wide high) {
  if (low < kAnyValue.low || high > kAnyValue.high) return std::nullopt;
  return Interval{static_cast<std::int64_t>(low), static_cast<std::int64_t>(high)};
}

std::optional<Interval> times(Interval a, Interval b) {
  const auto [low, high] =
      std::minmax({Wide{a.low} * b.low, Wide{a.low} * b.high, Wide{a.high} * b.low, Wide{a.high} * b.high});
  return narrow_interval(low, high);
}

bool lies_within(Interval inner, Interval outer) { return inner.low >= outer.low && inner.high <= outer.high; }

// Moves the constant term and the sign into the range, so that 7 - s >= 0 and s <= 7 are the same bound.
Bound bound_of(const Expr& value, Interval range) {
  if (value.is_constant()) return {Formula(value), range};
  const bool is_negated = value.terms().front().coefficient == -1 && value.terms().size() == 1;
  Wide low = Wide{range.low} - value.constant();
  Wide high = Wide{range.high} - value.constant();
  if (is_negated) low = -std::exchange(high, -low);
  const bool is_possible = low <= kAnyValue.high && high >= kAnyValue.low;
  if (!is_possible || value.constant() == kAnyValue.low) return {Formula(value), range};
  const Expr rest = value - value.constant();
  return {Formula(is_negated ? -rest : rest),
          {static_cast<std::int64_t>(std::max<Wide>(low, kAnyValue.low)),
           static_cast<std::int64_t>(std::min<Wide>(high, kAnyValue.high))}};
}

// The margins that `margin` is the least of, or the greatest of, by `kind`.
void split(const Expr& margin, AtomKind kind, std::vector<Expr>& parts) {
  const Atom* atom = margin.as_atom();
  if (atom == nullptr || atom->kind != kind) {
    parts.push_back(margin);
    return;
  }
  split(atom->left, kind, parts);
  split(atom->right, kind, parts);
}

}  // namespace

Formula::Formula(Expr size) : size_(std::move(size)) {
  if (const Atom* atom = size_.as_atom(); atom != nullptr && atom->is_leaf()) symbol_ = atom->id;
}

void LimitList::add_condition(const Expr& margin, const std::string& text) {
  std::vector<Expr> all;
  split(margin, AtomKind::Min, all);
  for (const Expr& part : all) {
    std::vector<Expr> any;
    split(part, AtomKind::Max, any);
    Limit limit{{}, part, text};
    for (const Expr& choice : any) limit.bounds.push_back(bound_of(choice, kNotNegative));
    // A bound from below comes first, since one from above is most often the exception for a size of 0 or 1.
    std::ranges::stable_sort(limit.bounds, {}, [](const Bound& bound) {
      return std::pair(!bound.value.is_simple(), bound.range.high != kAnyValue.high);
    });
    add(std::move(limit));
  }
}

void LimitList::add_range(const Expr& value, Interval range, const std::string& text) {
  add({{bound_of(value, range)}, value, text});
}

void LimitList::add_multiple_of_16(const Expr& value, const std::string& text) {
  add({{{Formula(value), kAnyValue, true}}, value, text});
}

void LimitList::add(Limit limit) {
  if (std::ranges::any_of(limit.bounds, [&](const Bound& bound) { return is_implied(bound); })) return;
  const Bound& first = limit.bounds.front();
  if (const Atom* atom = first.value.size().as_atom(); limit.bounds.size() == 1 && atom != nullptr && atom->is_leaf()) {
    Interval& range = narrowed_.try_emplace(atom->id, atom->range).first->second;
    range = {std::max(range.low, first.range.low), std::min(range.high, first.range.high)};
  }
  limits_.push_back(std::move(limit));
}

bool LimitList::is_implied(const Bound& bound) const {
  const Expr& size = bound.value.size();
  const std::optional<Interval> known = known_range(size);
  if (known && lies_within(*known, bound.range) && (!bound.multiple_of_16 || is_multiple(size, 16))) return true;
  return std::ranges::any_of(limits_, [&](const Limit& earlier) {
    const Bound& other = earlier.bounds.front();
    return earlier.bounds.size() == 1 && lies_within(other.range, bound.range) &&
           (other.multiple_of_16 || !bound.multiple_of_16) && other.value.size() == size;
  });
}

std::optional<Interval> LimitList::known_range(const Expr& size) const {
  std::optional<Interval> sum = Interval{size.constant(), size.constant()};
  for (const Term& term : size.terms()) {
    std::optional<Interval> value = Interval{term.coefficient, term.coefficient};
    for (const AtomPtr& factor : term.factors) {
      const std::optional<Interval> next = known_range(*factor);
      value = value && next ? times(*value, *next) : std::nullopt;
    }
    if (!sum || !value) return std::nullopt;
    sum = narrow_interval(Wide{sum->low} + value->low, Wide{sum->high} + value->high);
  }
  return sum;
}

std::optional<Interval> LimitList::known_range(const Atom& atom) const {
  if (atom.is_leaf()) return narrowed_.contains(atom.id) ? narrowed_.at(atom.id) : atom.range;
  const std::optional<Interval> a = known_range(atom.left);
  const std::optional<Interval> b = known_range(atom.right);
  if (!a || !b) return std::nullopt;
  if (atom.kind == AtomKind::Min) return Interval{std::min(a->low, b->low), std::min(a->high, b->high)};
  if (atom.kind == AtomKind::Max) return Interval{std::max(a->low, b->low), std::max(a->high, b->high)};
  if (b->low != b->high || b->low <= 0) return std::nullopt;
  if (atom.kind == AtomKind::Mod) return Interval{0, b->low - 1};
  return Interval{integer::floor_div(a->low, b->low), integer::floor_div(a->high, b->low)};
}

}  // namespace flyback
