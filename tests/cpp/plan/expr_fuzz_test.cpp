// Builds random expressions beside their values at random points, which plain arithmetic works out.
// --gtest_random_seed=N tries other seeds.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <random>

#include "ir/parse.h"
#include "plan/expr.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr std::size_t kSymbols = 4;
constexpr std::size_t kPoints = 12;
constexpr std::int64_t kLargest = 1 << 20;

// A value is missing after a division by zero, or once it grows large.
struct Sample {
  Expr expr;
  std::string recipe;
  std::array<std::optional<std::int64_t>, kPoints> values;
};

std::optional<std::int64_t> arithmetic(int op, std::int64_t a, std::int64_t b) {
  if ((op == 3 || op == 4) && b == 0) return std::nullopt;
  const std::int64_t floor = b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
  const std::array results{a + b, a - b, a * b, floor, a - floor * b, std::min(a, b), std::max(a, b)};
  const std::int64_t result = results[static_cast<std::size_t>(op)];
  return std::abs(result) <= kLargest ? std::optional(result) : std::nullopt;
}

Sample combine(int op, const Sample& a, const Sample& b) {
  using Build = Expr (*)(const Expr&, const Expr&);
  static const std::array<std::pair<const char*, Build>, 7> kBuilds{{
      {"add", [](const Expr& x, const Expr& y) { return x + y; }},
      {"sub", [](const Expr& x, const Expr& y) { return x - y; }},
      {"mul", [](const Expr& x, const Expr& y) { return x * y; }},
      {"div", floor_div},
      {"mod", mod},
      {"min", min},
      {"max", max},
  }};
  const auto [name, build] = kBuilds[static_cast<std::size_t>(op)];
  Sample result{build(a.expr, b.expr), concat(name, '(', a.recipe, ", ", b.recipe, ')'), {}};
  for (std::size_t p = 0; p < kPoints; ++p) {
    if (a.values[p] && b.values[p]) result.values[p] = arithmetic(op, *a.values[p], *b.values[p]);
  }
  return result;
}

class Fuzzer {
 public:
  explicit Fuzzer(std::uint64_t seed) : random_(seed) {
    constexpr std::int64_t kOpen = Interval{}.high;
    for (const Interval range : {Interval{2, kOpen}, Interval{1, 6}, Interval{0, kOpen}, Interval{-4, 5}}) {
      add_leaf(Expr::symbol(static_cast<int>(leaves_.size()), range, 3),
               [&](std::size_t) { return pick(range.low, std::min(range.high, range.low + 9)); });
    }
    const Expr s0 = leaves_[0].expr;
    const Expr s1 = leaves_[1].expr;
    for (int id = 0; const Expr& extent : {Expr(pick(2, 4)), Expr(4 * pick(1, 6)), s0, s0 * s1, 2 * s1 + 1}) {
      add_leaf(Expr::axis(id++, extent), [&](std::size_t p) {
        const std::int64_t last = at(extent, p) - 1;
        return std::clamp(pick(-1 - last / 2, last + 1 + last / 2), std::int64_t{0}, last);  // favours the ends
      });
    }
    Sample& i1 = leaves_[kSymbols + 1];
    replacement_ = mod(atoms_[kSymbols + 3] + 3 * atoms_[kSymbols], i1.expr.as_atom()->left);
    for (std::size_t p = 1; p < kPoints; p += 2) i1.values[p] = at(replacement_, p);
  }

  void check_one() {
    const Sample a = pick(0, 3) == 0 ? reshaped() : nest(static_cast<int>(pick(1, 4)), false);
    const Sample b = nest(static_cast<int>(pick(0, 2)), pick(0, 1) == 0);
    SCOPED_TRACE(concat("a = ", a.recipe, " = ", a.expr, "; b = ", b.recipe, " = ", b.expr));
    const Expr joined = recombine(a.expr);
    const Expr bound = magnitude(a.expr);
    const Interval range = a.expr.range();
    const bool a_le_b = proves_le(a.expr, b.expr);
    const bool b_le_a = proves_le(b.expr, a.expr);
    const Expr dividend = pick(0, 1) == 0 ? a.expr : a.expr * b.expr;
    const std::optional<Expr> quotient = exact_div(dividend, b.expr);
    const Expr read = parse_expr(to_string(a.expr), atoms_);
    const Expr substituted = a.expr.substitute([&](const Atom& atom) {
      return atom.kind == AtomKind::Axis && atom.id == 1 ? std::optional(replacement_) : std::nullopt;
    });
    ASSERT_TRUE(bound.is_size());
    ASSERT_TRUE(read == a.expr) << to_string(read);

    for (std::size_t p = 0; p < kPoints; ++p) {
      if (!a.values[p]) continue;
      const std::int64_t value = *a.values[p];
      ASSERT_EQ(at(a.expr, p), value) << where(p);
      ASSERT_EQ(at(joined, p), value) << where(p) << to_string(joined);
      ASSERT_TRUE(range.low <= value && value <= range.high) << where(p);
      ASSERT_GE(at(bound, p), std::abs(value)) << where(p) << to_string(bound);
      a.expr.for_each_atom([&](const Atom& atom) {
        EXPECT_GE(at(bound, p), std::max(std::abs(at(atom.right, p)), atom.is_leaf() ? 0 : std::abs(at(atom.left, p))))
            << where(p) << to_string(bound);
      });
      ASSERT_TRUE(p % 2 == 0 || at(substituted, p) == value) << where(p) << to_string(substituted);
      if (!b.values[p]) continue;
      ASSERT_TRUE((!a_le_b || value <= *b.values[p]) && (!b_le_a || *b.values[p] <= value)) << where(p);
      ASSERT_TRUE(!quotient || at(*quotient, p) * *b.values[p] == at(dividend, p)) << where(p);
    }

    // Fixing the symbols rewrites the axes' extents too.
    if (!a.values[0]) return;
    const Expr fixed = a.expr.substitute([&](const Atom& atom) {
      return atom.kind == AtomKind::Symbol ? std::optional<Expr>(leaf_at(atom, 0)) : std::nullopt;
    });
    ASSERT_EQ(at(fixed, 0), *a.values[0]) << where(0) << to_string(fixed);
  }

 private:
  std::int64_t pick(std::int64_t low, std::int64_t high) {
    return low + static_cast<std::int64_t>(random_() % static_cast<std::uint64_t>(high - low + 1));
  }

  template <class Value>
  void add_leaf(const Expr& atom, Value value) {
    Sample leaf{atom, to_string(atom), {}};
    for (std::size_t p = 0; p < kPoints; ++p) leaf.values[p] = value(p);
    leaves_.push_back(leaf);
    atoms_.push_back(atom);
  }

  [[nodiscard]] std::int64_t leaf_at(const Atom& atom, std::size_t p) const {
    return *leaves_[static_cast<std::size_t>(atom.id) + (atom.kind == AtomKind::Axis ? kSymbols : 0)].values[p];
  }
  [[nodiscard]] std::int64_t at(const Expr& e, std::size_t p) const {
    return e.evaluate_with([&](const Atom& atom) { return leaf_at(atom, p); });
  }
  [[nodiscard]] std::string where(std::size_t p) const {
    return join(leaves_, "", [&](const Sample& leaf) {
      return concat(leaf.recipe, '=', *leaf.values[p], '/', leaf.expr.as_atom()->left, ' ');
    });
  }

  Sample nest(int depth, bool is_size) {
    if (depth > 0 && pick(0, 5) != 0) {
      const int op = static_cast<int>(pick(0, 9) % 7);
      const bool scales = op >= 2 && op <= 4 && pick(0, 4) != 0;
      const Sample left = nest(depth - 1, is_size);
      return combine(op, left, nest(scales ? std::min(depth - 1, 1) : depth - 1, is_size || scales));
    }
    if (pick(0, is_size ? 1 : 3) != 0) return leaves_[random_() % (is_size ? kSymbols : leaves_.size())];
    const std::int64_t value = pick(0, 3) == 0 ? pick(-6, 1) : pick(2, 8);
    Sample constant{value, std::to_string(value), {}};
    constant.values.fill(value);
    return constant;
  }

  // n * div(a, n) + mod(a, n), or the same with the quotient wrapped: what recombine looks for.
  Sample reshaped() {
    const Sample a = nest(2, false);
    const Sample n = nest(static_cast<int>(pick(0, 1)), true);
    Sample high = combine(3, a, n);
    if (pick(0, 1) == 0) high = combine(4, high, nest(0, true));
    return combine(0, combine(2, high, n), combine(4, a, n));
  }

  std::mt19937_64 random_;
  std::vector<Sample> leaves_;  // the symbols, then the axes
  std::vector<Expr> atoms_;
  Expr replacement_;  // equal to i1 at the odd points
};

TEST(ExprFuzz, AgreesWithPlainArithmetic) {
  constexpr std::uint64_t kSeeds = 150;
  const std::uint64_t first = kSeeds * static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed));
  for (std::uint64_t seed = first; seed < first + kSeeds && !HasFailure(); ++seed) {
    SCOPED_TRACE(concat("seed ", seed));
    Fuzzer fuzzer(seed);
    for (int k = 0; k < 20 && !HasFailure(); ++k) fuzzer.check_one();
  }
}

}  // namespace
}  // namespace flyback
