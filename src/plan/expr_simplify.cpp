// Division, remainder and bounds, simplified as they are built.
#include <algorithm>
#include <numeric>

#include "plan/expr.h"
#include "plan/expr_internal.h"
#include "plan/integer.h"

namespace flyback {
namespace {

bool precedes(const AtomPtr& a, const AtomPtr& b) { return compare(*a, *b) < 0; }

// The term of the highest degree; a constant is a term with no factors.
Term leading_term(const Expr& e) {
  Term leading{e.constant(), {}};
  for (const Term& term : e.terms()) {
    if (term.factors.size() >= leading.factors.size()) leading = term;
  }
  return leading;
}

bool is_monomial(const Expr& e) { return e.is_constant() || (e.constant() == 0 && e.terms().size() == 1); }

std::optional<Term> divide(const Term& a, const Term& b) {
  if (b.coefficient == 0 || integer::floor_mod(a.coefficient, b.coefficient) != 0 ||
      !std::ranges::includes(a.factors, b.factors, precedes)) {
    return std::nullopt;
  }
  Term quotient{integer::floor_div(a.coefficient, b.coefficient), {}};
  std::ranges::set_difference(a.factors, b.factors, std::back_inserter(quotient.factors), precedes);
  return quotient;
}

struct Division {
  Expr quotient;
  Expr rest;  // a == quotient * b + rest
};

// Takes out of `a` the whole multiples of `b` that its form shows.
Division take_multiples(const Expr& a, const Expr& b) {
  if (is_monomial(b)) {
    const Term divisor = leading_term(b);
    Expr quotient = b.is_constant() ? integer::floor_div(a.constant(), b.constant()) : 0;
    for (const Term& term : a.terms()) {
      if (const auto part = divide(term, divisor)) quotient += Expr::of(*part);
    }
    return {quotient, quotient == 0 ? a : a - quotient * b};
  }
  // Long division, keeping the shortest remainder that it passes.
  constexpr int kMostSteps = 12;
  const Term divisor = leading_term(b);
  const auto length = [](const Expr& e) { return 2 * e.terms().size() + (e.constant() != 0 ? 1 : 0); };
  Division best{0, a};
  Division current = best;
  for (int step = 0; step < kMostSteps; ++step) {
    std::optional<Term> next;
    for (const Term& term : current.rest.terms()) {
      auto part = divide(term, divisor);
      if (part && (!next || part->factors.size() >= next->factors.size())) next = std::move(part);
    }
    if (!next) break;
    current = {current.quotient + Expr::of(*next), current.rest - Expr::of(*next) * b};
    if (length(current.rest) < length(best.rest)) best = current;
  }
  return best;
}

// floor(a / b), if ranges alone settle it.
std::optional<Expr> settled_quotient(const Expr& a, const Expr& b) {
  if (b.is_constant()) {
    const Interval quotient = range_of(AtomKind::FloorDiv, a.range(), b.range());
    if (quotient.low == quotient.high) return quotient.low;
  }
  if (proves_le(0, a)) {
    if (proves_lt(a, b)) return 0;
  } else if (proves_lt(a, 0) && proves_le(-b, a)) {
    return -1;
  }
  return std::nullopt;
}

// a == factor * coarse + fine and b == factor * divisor, with 0 <= fine < factor.
struct CommonFactor {
  Expr factor, coarse, fine, divisor;
};

std::optional<CommonFactor> common_factor(const Expr& a, const Expr& b) {
  Term content = leading_term(b);
  if (!is_monomial(b)) {
    content = {b.constant(), {}};
    for (const Term& term : b.terms()) content.coefficient = std::gcd(content.coefficient, term.coefficient);
  }
  for (const Term& term : a.terms()) {
    Term shared{std::gcd(term.coefficient, content.coefficient), {}};
    std::ranges::set_intersection(term.factors, content.factors, std::back_inserter(shared.factors), precedes);
    const Expr factor = Expr::of(shared);
    if (factor == 1 || factor.range().low < 0) continue;
    const auto [coarse, fine] = take_multiples(a, factor);
    if (const auto carry = settled_quotient(fine, factor)) {
      return CommonFactor{factor, coarse + *carry, fine - *carry * factor, take_multiples(b, factor).quotient};
    }
  }
  return std::nullopt;
}

bool is_plain_divisor(const Expr& b) { return b.is_size() && b.range().low >= 0 && b != 0; }

const Atom* as_division(const Expr& e, AtomKind kind) {
  const Atom* atom = e.as_atom();
  return atom != nullptr && atom->kind == kind && is_plain_divisor(atom->right) ? atom : nullptr;
}

std::size_t count_divisions(const Expr& e) {
  std::size_t count = 0;
  e.for_each_atom([&](const Atom& atom) { count += atom.is_leaf() || atom.is_size ? 0 : 1; });
  return count;
}

// Rewrites one remainder so that fewer divisions are left, if there is one that allows it.
std::optional<Expr> recombine_once(const Expr& e) {
  const std::size_t before = count_divisions(e);
  for (const Term& term : e.terms()) {
    for (std::size_t i = 0; i < term.factors.size(); ++i) {
      const Atom& low = *term.factors[i];
      if (low.kind != AtomKind::Mod || !is_plain_divisor(low.right)) continue;
      const Expr scale = without_factor(term, i);
      const Expr quotient = floor_div(low.left, low.right);
      const Expr others = e - Expr::of(term);
      if (Expr joined = others + scale * (low.left - low.right * quotient); count_divisions(joined) < before) {
        return joined;
      }
      // n * mod(a / n, m) + mod(a, n) is mod(a, n * m).
      for (const Term& other : others.terms()) {
        const Atom& high = *other.factors.back();
        if (high.kind != AtomKind::Mod || !is_plain_divisor(high.right)) continue;
        Expr joined = others + scale * (mod(low.left, low.right * high.right) - low.right * mod(quotient, high.right));
        if (count_divisions(joined) < before) return joined;
      }
    }
  }
  return std::nullopt;
}

Expr bound(AtomKind kind, const Expr& a, const Expr& b) {
  if (proves_le(a, b)) return kind == AtomKind::Min ? a : b;
  if (proves_le(b, a)) return kind == AtomKind::Min ? b : a;
  return compare(a, b) < 0 ? raw_atom(kind, b, a) : raw_atom(kind, a, b);
}

}  // namespace

std::optional<Expr> exact_div(const Expr& a, const Expr& b) {
  if (b == 0) return std::nullopt;
  if (a == b) return 1;
  const auto [quotient, rest] = take_multiples(a, b);
  if (rest != 0) return std::nullopt;
  return quotient;
}

Expr floor_div(const Expr& a, const Expr& b) {
  if (b == 1) return a;
  if (b == 0) return 0;
  if ((a.is_constant() && b.is_constant()) || !is_plain_divisor(b)) return raw_atom(AtomKind::FloorDiv, a, b);
  const auto [whole, rest] = take_multiples(a, b);
  if (rest == 0) return whole;
  if (const auto settled = settled_quotient(rest, b)) return whole + *settled;
  if (const auto common = common_factor(rest, b)) return whole + floor_div(common->coarse, common->divisor);
  if (const Atom* inner = as_division(rest, AtomKind::FloorDiv))
    return whole + floor_div(inner->left, inner->right * b);
  if (const Atom* inner = as_division(rest, AtomKind::Mod)) {
    if (const auto count = exact_div(inner->right, b)) return whole + mod(floor_div(inner->left, b), *count);
  }
  // A dividend that cannot be negative divides faster, so do not trade it for one that can.
  if (whole != 0 && !rest.is_size() && rest.range().low < 0 && proves_le(0, a) && !proves_le(0, rest)) {
    return raw_atom(AtomKind::FloorDiv, a, b);
  }
  return whole + raw_atom(AtomKind::FloorDiv, rest, b);
}

Expr mod(const Expr& a, const Expr& b) {
  if (b == 1 || b == 0) return 0;
  if ((a.is_constant() && b.is_constant()) || !is_plain_divisor(b)) return raw_atom(AtomKind::Mod, a, b);
  const Expr rest = take_multiples(a, b).rest;
  if (rest == 0) return 0;
  if (const auto settled = settled_quotient(rest, b)) return rest - *settled * b;
  if (const auto common = common_factor(rest, b)) {
    return common->factor * mod(common->coarse, common->divisor) + common->fine;
  }
  for (const Term& term : rest.terms()) {
    const Atom& inner = *term.factors.back();
    if (inner.kind != AtomKind::Mod || !is_plain_divisor(inner.right)) continue;
    const Expr scale = without_factor(term, term.factors.size() - 1);
    if (is_multiple(scale * inner.right, b)) return mod(rest - Expr::of(term) + scale * inner.left, b);
  }
  return raw_atom(AtomKind::Mod, rest, b);
}

Expr ceil_div(const Expr& a, const Expr& b) {
  return is_plain_divisor(b) ? floor_div(a + b - 1, b) : -floor_div(-a, b);
}

Expr min(const Expr& a, const Expr& b) { return bound(AtomKind::Min, a, b); }
Expr max(const Expr& a, const Expr& b) { return bound(AtomKind::Max, a, b); }

Expr simplified_atom(AtomKind kind, const Expr& left, const Expr& right) {
  if (kind == AtomKind::FloorDiv) return floor_div(left, right);
  if (kind == AtomKind::Mod) return mod(left, right);
  return bound(kind, left, right);
}

Expr recombine(const Expr& e) {
  Expr result = e;
  if (count_divisions(e) < 2) return result;
  while (const auto shorter = recombine_once(result)) result = *shorter;
  return result;
}

}  // namespace flyback
