// The polynomial normal form, and walks over it.
#include "plan/expr.h"

#include <algorithm>
#include <iterator>

#include "plan/expr_internal.h"
#include "plan/integer.h"
#include "support/text.h"

namespace flyback {
namespace {

using integer::wrapping_add;
using integer::wrapping_mul;

std::size_t mix(std::size_t seed, std::size_t value) { return (seed ^ value) * 0x9E3779B97F4A7C15ULL + (seed >> 29); }

std::strong_ordering compare_factors(const Term& a, const Term& b) {
  return std::lexicographical_compare_three_way(a.factors.begin(), a.factors.end(), b.factors.begin(), b.factors.end(),
                                                [](const AtomPtr& x, const AtomPtr& y) { return compare(*x, *y); });
}

// Adds up the like terms of a sorted list.
std::vector<Term> collect(std::vector<Term> terms) {
  std::size_t kept = 0;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (kept > 0 && compare_factors(terms[kept - 1], terms[i]) == 0) {
      terms[kept - 1].coefficient = wrapping_add(terms[kept - 1].coefficient, terms[i].coefficient);
    } else if (kept++ != i) {
      terms[kept - 1] = std::move(terms[i]);
    }
  }
  terms.resize(kept);
  std::erase_if(terms, [](const Term& term) { return term.coefficient == 0; });
  return terms;
}

bool precedes(const Term& a, const Term& b) { return compare_factors(a, b) < 0; }

Expr finish(Atom atom) {
  atom.hash = mix(mix(mix(static_cast<std::size_t>(atom.kind), static_cast<std::size_t>(atom.id)), atom.left.hash()),
                  atom.right.hash());
  return Expr::of(std::make_shared<const Atom>(std::move(atom)));
}

Expr coordinate(AtomKind kind, int id, const Expr& extent) {
  const std::int64_t most = extent.range().high;
  Atom atom;
  atom.kind = kind;
  atom.id = id;
  atom.left = extent;
  atom.range = {0, most == Interval{}.high ? most : std::max<std::int64_t>(most, 1) - 1};
  return finish(std::move(atom));
}

std::int64_t combine(AtomKind kind, std::int64_t left, std::int64_t right) {
  switch (kind) {
    case AtomKind::FloorDiv: return integer::floor_div(left, right);
    case AtomKind::Mod: return integer::floor_mod(left, right);
    case AtomKind::Min: return std::min(left, right);
    default: return std::max(left, right);
  }
}

template <class AtomValue>
std::int64_t sum_terms(const Expr& e, const AtomValue& value_of) {
  std::int64_t total = e.constant();
  for (const Term& term : e.terms()) {
    std::int64_t value = term.coefficient;
    for (const AtomPtr& factor : term.factors) value = wrapping_mul(value, value_of(*factor));
    total = wrapping_add(total, value);
  }
  return total;
}

template <class Leaf>
std::int64_t evaluate_leaves(const Expr& e, const Leaf& leaf) {
  return sum_terms(e, [&](const Atom& atom) -> std::int64_t {
    if (atom.is_leaf()) return leaf(atom);
    return combine(atom.kind, evaluate_leaves(atom.left, leaf), evaluate_leaves(atom.right, leaf));
  });
}

// Nothing if the atom stays as it is.
std::optional<Expr> substitute_atom(const Atom& atom, const Expr::Substitution& leaf) {
  if (atom.is_leaf()) {
    if (auto replaced = leaf(atom)) return replaced;
  }
  const Expr left = atom.left.substitute(leaf);
  const Expr right = atom.right.substitute(leaf);
  if (left == atom.left && right == atom.right) return std::nullopt;
  if (atom.kind == AtomKind::Axis) return Expr::axis(atom.id, left);
  if (atom.kind == AtomKind::Loaded) return Expr::loaded(atom.id, left);
  return simplified_atom(atom.kind, left, right);
}

std::string atom_text(const AtomPtr& atom) {
  static constexpr const char* kNames[] = {"s", "i", "v", "div", "mod", "min", "max"};
  const char* name = kNames[static_cast<int>(atom->kind)];
  return atom->is_leaf() ? concat(name, atom->id) : concat(name, "(", atom->left, ", ", atom->right, ")");
}

std::int64_t evaluate_noting_overflow(const Expr& e, std::span<const std::int64_t> symbols, bool& overflows) {
  const auto value_of = [&](const Atom& atom) {
    if (atom.is_leaf()) return symbols[static_cast<std::size_t>(atom.id)];
    const std::int64_t left = evaluate_noting_overflow(atom.left, symbols, overflows);
    const std::int64_t right =
        atom.right.is_constant() ? atom.right.constant() : evaluate_noting_overflow(atom.right, symbols, overflows);
    overflows |= atom.kind == AtomKind::FloorDiv && right == -1 && left == Interval().low;
    return combine(atom.kind, left, right);
  };
  std::int64_t sum = e.constant();
  for (const Term& term : e.terms()) {
    std::int64_t value = term.coefficient;
    for (const AtomPtr& factor : term.factors) {
      const std::int64_t next = value_of(*factor);
      overflows |= __builtin_mul_overflow(value, next, &value);
    }
    overflows |= __builtin_add_overflow(sum, value, &sum);
  }
  return sum;
}

}  // namespace

Expr::Expr(std::int64_t constant, std::vector<Term> terms) : constant_(constant) {
  if (!terms.empty()) terms_ = std::make_shared<const std::vector<Term>>(std::move(terms));
}

Expr Expr::symbol(int id, Interval range, std::int64_t hint) {
  Atom atom;
  atom.id = id;
  atom.range = range;
  atom.hint = hint;
  atom.is_size = true;
  return finish(std::move(atom));
}

Expr Expr::axis(int id, const Expr& extent) { return extent == 1 ? Expr() : coordinate(AtomKind::Axis, id, extent); }

// Kept even for an extent of 1, since using the atom is what makes its check run.
Expr Expr::loaded(int id, const Expr& extent) { return coordinate(AtomKind::Loaded, id, extent); }

Expr Expr::of(const AtomPtr& atom) { return {0, {Term{1, {atom}}}}; }

Expr Expr::of(const Term& term) {
  if (term.factors.empty() || term.coefficient == 0) return term.coefficient;
  return {0, {term}};
}

Expr raw_atom(AtomKind kind, const Expr& left, const Expr& right) {
  if (left.is_constant() && right.is_constant()) return combine(kind, left.constant(), right.constant());
  Atom atom;
  atom.kind = kind;
  atom.left = left;
  atom.right = right;
  atom.range = range_of(kind, left.range(), right.range());
  atom.hint = combine(kind, left.hint(), right.hint());
  atom.is_size = left.is_size() && right.is_size();
  return finish(std::move(atom));
}

Expr without_factor(const Term& term, std::size_t position) {
  Term rest = term;
  rest.factors.erase(rest.factors.begin() + static_cast<std::ptrdiff_t>(position));
  return Expr::of(rest);
}

const Atom* Expr::as_atom() const {
  if (constant_ != 0 || terms().size() != 1) return nullptr;
  const Term& term = terms().front();
  return term.coefficient == 1 && term.factors.size() == 1 ? term.factors.front().get() : nullptr;
}

bool Expr::is_size() const {
  return std::ranges::all_of(terms(), [](const Term& term) {
    return std::ranges::all_of(term.factors, [](const AtomPtr& factor) { return factor->is_size; });
  });
}

std::int64_t Expr::hint() const {
  return sum_terms(*this, [](const Atom& atom) { return atom.hint; });
}

std::size_t Expr::hash() const {
  auto hash = static_cast<std::size_t>(constant_);
  for (const Term& term : terms()) {
    hash = mix(hash, static_cast<std::size_t>(term.coefficient));
    for (const AtomPtr& factor : term.factors) hash = mix(hash, factor->hash);
  }
  return hash;
}

std::int64_t Expr::evaluate_terms(std::span<const std::int64_t> symbols) const {
  return evaluate_leaves(*this, [&](const Atom& atom) { return symbols[static_cast<std::size_t>(atom.id)]; });
}

std::optional<std::int64_t> Expr::evaluate_exactly(std::span<const std::int64_t> symbols) const {
  bool overflows = false;
  const std::int64_t value = evaluate_noting_overflow(*this, symbols, overflows);
  return overflows ? std::nullopt : std::optional(value);
}

std::int64_t Expr::evaluate_with(const std::function<std::int64_t(const Atom&)>& leaf) const {
  return evaluate_leaves(*this, leaf);
}

Expr Expr::substitute(const Substitution& leaf) const {
  std::vector<Term> kept;
  Expr replaced_terms;
  for (const Term& term : terms()) {
    Term rest{term.coefficient, {}};
    std::optional<Expr> replaced;
    for (const AtomPtr& factor : term.factors) {
      if (const auto value = substitute_atom(*factor, leaf)) {
        replaced = replaced ? *replaced * *value : *value;
      } else {
        rest.factors.push_back(factor);
      }
    }
    if (replaced) {
      replaced_terms += *replaced * of(rest);
    } else {
      kept.push_back(std::move(rest));
    }
  }
  return kept.size() == terms().size() ? *this : Expr(constant_, std::move(kept)) + replaced_terms;
}

void Expr::for_each_atom(const std::function<void(const Atom&)>& visit) const {
  for (const Term& term : terms()) {
    for (const AtomPtr& factor : term.factors) {
      if (!factor->is_leaf()) {
        factor->left.for_each_atom(visit);
        factor->right.for_each_atom(visit);
      }
      visit(*factor);
    }
  }
}

bool Expr::mentions(AtomKind kind, int id) const {
  bool found = false;
  for_each_atom([&](const Atom& atom) { found |= atom.kind == kind && atom.id == id; });
  return found;
}

Expr operator+(const Expr& a, const Expr& b) {
  const std::int64_t constant = wrapping_add(a.constant_, b.constant_);
  if (a.is_constant() || b.is_constant()) {
    Expr sum = a.is_constant() ? b : a;
    sum.constant_ = constant;
    return sum;
  }
  std::vector<Term> terms;
  terms.reserve(a.terms().size() + b.terms().size());
  std::ranges::merge(a.terms(), b.terms(), std::back_inserter(terms), precedes);
  return {constant, collect(std::move(terms))};
}

Expr operator*(const Expr& a, const Expr& b) {
  if (b == 1) return a;
  if (a == 1) return b;
  std::vector<Term> terms;
  const auto scale = [&](const Expr& e, std::int64_t by) {
    if (by == 0) return;
    for (const Term& term : e.terms()) terms.push_back({wrapping_mul(term.coefficient, by), term.factors});
  };
  scale(a, b.constant_);
  scale(b, a.constant_);
  for (const Term& x : a.terms()) {
    for (const Term& y : b.terms()) {
      Term& term = terms.emplace_back(Term{wrapping_mul(x.coefficient, y.coefficient), {}});
      std::ranges::merge(x.factors, y.factors, std::back_inserter(term.factors),
                         [](const AtomPtr& p, const AtomPtr& q) { return compare(*p, *q) < 0; });
    }
  }
  if (!a.is_constant() && !b.is_constant()) std::ranges::sort(terms, precedes);
  return {wrapping_mul(a.constant_, b.constant_), collect(std::move(terms))};
}

Expr product(std::span<const Expr> factors) {
  Expr result = 1;
  for (const Expr& factor : factors) result *= factor;
  return result;
}

std::strong_ordering compare(const Atom& a, const Atom& b) {
  if (&a == &b) return std::strong_ordering::equal;
  if (const auto order = std::pair(a.kind, a.id) <=> std::pair(b.kind, b.id); order != 0) return order;
  if (const auto order = compare(a.left, b.left); order != 0) return order;
  return compare(a.right, b.right);
}

std::strong_ordering compare(const Expr& a, const Expr& b) {
  const auto x = a.terms();
  const auto y = b.terms();
  if (x.data() != y.data()) {
    const auto order = std::lexicographical_compare_three_way(
        x.begin(), x.end(), y.begin(), y.end(), [](const Term& p, const Term& q) {
          const auto factors = compare_factors(p, q);
          return factors != 0 ? factors : p.coefficient <=> q.coefficient;
        });
    if (order != 0) return order;
  }
  return a.constant() <=> b.constant();
}

bool operator==(const Expr& a, const Expr& b) {
  return a.constant_ == b.constant_ && (a.terms_ == b.terms_ || (a.terms_ && b.terms_ && compare(a, b) == 0));
}

std::string to_string(const Expr& e) {
  std::string text;
  const auto add = [&](std::int64_t coefficient, const std::string& factors) {
    std::string number = std::to_string(coefficient);
    if (coefficient < 0) number.erase(0, 1);
    text += text.empty() ? (coefficient < 0 ? "-" : "") : (coefficient < 0 ? " - " : " + ");
    text += factors.empty() ? number : number == "1" ? factors : concat(number, "*", factors);
  };
  for (const Term& term : e.terms()) add(term.coefficient, join(term.factors, "*", atom_text));
  if (e.constant() != 0 || text.empty()) add(e.constant(), "");
  return text;
}

}  // namespace flyback
