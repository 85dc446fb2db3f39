// Integer expressions for sizes and indices.
//
// An Expr is an immutable polynomial over atoms, kept in one normal form, so == finds most equalities. Atoms carry
// their ranges, and every constructor simplifies with them. Division floors and a remainder takes the divisor's sign.
// This algebra is for indices alone: it never touches the values in a tensor.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace flyback {

struct Atom;
using AtomPtr = std::shared_ptr<const Atom>;

struct Term {
  std::int64_t coefficient = 0;
  std::vector<AtomPtr> factors;  // sorted, never empty
};

// The ends of the type stand for "unbounded".
struct Interval {
  std::int64_t low = std::numeric_limits<std::int64_t>::min();
  std::int64_t high = std::numeric_limits<std::int64_t>::max();
};

enum class AtomKind : std::uint8_t {
  Symbol,  // a size that is known when the plan runs: "s3"
  Axis,    // a coordinate in [0, extent): "i0"
  Loaded,  // an index in [0, extent) that was read from a tensor: "v7"
  FloorDiv,
  Mod,
  Min,
  Max,
};

class Expr {
 public:
  Expr(std::int64_t value = 0) : constant_(value) {}  // NOLINT(google-explicit-constructor): integers are expressions

  // The hint is a typical value. It steers choices, and never decides what is correct.
  static Expr symbol(int id, Interval range, std::int64_t hint);
  static Expr axis(int id, const Expr& extent);  // 0 if the extent is 1
  static Expr loaded(int id, const Expr& extent);
  static Expr of(const AtomPtr& atom);
  static Expr of(const Term& term);

  [[nodiscard]] bool is_constant() const { return !terms_; }
  [[nodiscard]] std::int64_t constant() const { return constant_; }  // the constant term
  [[nodiscard]] std::span<const Term> terms() const { return terms_ ? std::span(*terms_) : std::span<const Term>(); }
  [[nodiscard]] const Atom* as_atom() const;  // null unless the expression is one bare atom
  [[nodiscard]] bool is_size() const;         // made of symbols and constants only

  [[nodiscard]] std::int64_t hint() const;  // with symbols at their hints, and coordinates at 0
  [[nodiscard]] Interval range() const;
  [[nodiscard]] std::size_t hash() const;

  // For sizes: `symbols` is indexed by id. Division by zero gives 0, since only an empty tensor leads to it.
  [[nodiscard]] std::int64_t evaluate(std::span<const std::int64_t> symbols) const {
    return terms_ ? evaluate_terms(symbols) : constant_;
  }
  // The same, but nothing if any step leaves 64 bits, where evaluate() wraps around.
  [[nodiscard]] std::optional<std::int64_t> evaluate_exactly(std::span<const std::int64_t> symbols) const;
  // For any expression: `leaf` gives the value of each Symbol, Axis and Loaded atom.
  [[nodiscard]] std::int64_t evaluate_with(const std::function<std::int64_t(const Atom&)>& leaf) const;

  // Replaces the leaves for which `leaf` returns a value, all at once, and simplifies. The extent of a leaf that
  // stays is rewritten too.
  using Substitution = std::function<std::optional<Expr>(const Atom&)>;
  [[nodiscard]] Expr substitute(const Substitution& leaf) const;

  // Calls `visit` on every atom, inner ones first. Extents are not entered.
  void for_each_atom(const std::function<void(const Atom&)>& visit) const;
  [[nodiscard]] bool mentions(AtomKind kind, int id) const;

  friend Expr operator+(const Expr& a, const Expr& b);
  friend Expr operator*(const Expr& a, const Expr& b);
  friend Expr operator-(const Expr& a) { return a * -1; }
  friend Expr operator-(const Expr& a, const Expr& b) { return a + -b; }
  Expr& operator+=(const Expr& other) { return *this = *this + other; }
  Expr& operator*=(const Expr& other) { return *this = *this * other; }

  // Sameness of form. Unequal expressions may still have equal values.
  friend bool operator==(const Expr& a, const Expr& b);

 private:
  Expr(std::int64_t constant, std::vector<Term> terms);
  [[nodiscard]] std::int64_t evaluate_terms(std::span<const std::int64_t> symbols) const;

  std::int64_t constant_ = 0;
  std::shared_ptr<const std::vector<Term>> terms_;
};

struct Atom {
  AtomKind kind = AtomKind::Symbol;
  int id = 0;  // of a leaf
  Expr left;   // the extent of an Axis or Loaded
  Expr right;
  Interval range;
  std::int64_t hint = 0;
  bool is_size = false;
  std::size_t hash = 0;

  [[nodiscard]] bool is_leaf() const { return kind <= AtomKind::Loaded; }
};

// A divisor that cannot be negative is taken to be positive: where it is 0 the tensor is empty and nothing is indexed.
Expr floor_div(const Expr& a, const Expr& b);
Expr mod(const Expr& a, const Expr& b);
Expr ceil_div(const Expr& a, const Expr& b);
Expr min(const Expr& a, const Expr& b);
Expr max(const Expr& a, const Expr& b);
Expr product(std::span<const Expr> factors);

// a / b, where that is a polynomial.
std::optional<Expr> exact_div(const Expr& a, const Expr& b);
inline bool is_multiple(const Expr& a, const Expr& b) { return exact_div(a, b).has_value(); }

// True only if a <= b for every value of the atoms. False means "not proved".
bool proves_le(const Expr& a, const Expr& b);
inline bool proves_lt(const Expr& a, const Expr& b) { return proves_le(a + 1, b); }

// Joins the pieces that a reshape took apart: n * floor_div(a, n) + mod(a, n) is a.
Expr recombine(const Expr& e);

// A size no smaller than the magnitude of `e` or of any part of it.
Expr magnitude(const Expr& e);

// As "768*i0 + mod(i1, 4) - s2", with div, mod, min and max as calls.
std::string to_string(const Expr& e);

}  // namespace flyback
