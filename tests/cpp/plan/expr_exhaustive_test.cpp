// Tries every small index of the forms that views make, at every point of its domain. The fuzzer builds deeper
// expressions but samples their points, so it could miss a rule that is wrong at one edge alone.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <vector>

#include "plan/expr.h"

namespace flyback {
namespace {

// An integer with Expr's operators, so that one formula gives both an expression and its true value.
struct Plain {
  Plain(std::int64_t from) : value(from) {}  // NOLINT(google-explicit-constructor): as Expr's

  friend Plain operator+(Plain a, Plain b) { return a.value + b.value; }
  friend Plain operator*(Plain a, Plain b) { return a.value * b.value; }
  friend Plain mod(Plain a, Plain b) { return ((a.value % b.value) + b.value) % b.value; }
  friend Plain floor_div(Plain a, Plain b) { return (a.value - mod(a, b).value) / b.value; }
  friend Plain min(Plain a, Plain b) { return std::min(a.value, b.value); }
  friend Plain max(Plain a, Plain b) { return std::max(a.value, b.value); }

  std::int64_t value;
};

// The size `n` is the extent of the axis `j`.
constexpr std::int64_t kRows = 3;
constexpr std::int64_t kLargestSize = 5;

struct Choice {
  std::int64_t row_step;  // in rows of n
  std::int64_t step;
  std::int64_t offset;
  std::int64_t divisor;
  bool scaled_by_size;
};

template <class T>
std::array<T, 8> indices(const Choice& choice, const T& n, const T& i, const T& j) {
  const T flat = (choice.row_step * n * i) + (choice.step * j) + choice.offset;
  const T d = choice.scaled_by_size ? choice.divisor * n : T(choice.divisor);
  const T high = floor_div(flat, d);
  const T low = mod(flat, d);
  return {high,
          low,
          floor_div(high, 2) + mod(high, 3),
          floor_div(low, 2) + mod(low, 2),
          (d * high) + low,
          (d * mod(high, 2)) + low,
          floor_div((2 * low) + high, n),
          min(max(flat, 0), d)};
}

std::vector<Choice> every_choice() {
  std::vector<Choice> choices;
  for (const std::int64_t row_step : {-1, 0, 1, 2}) {
    for (const std::int64_t step : {-1, 1, 2}) {
      for (const std::int64_t offset : {-3, 0, 1, 4}) {
        for (const std::int64_t divisor : {-2, 1, 2, 3, 4, 6}) {
          choices.push_back({row_step, step, offset, divisor, false});
          if (divisor <= 2) choices.push_back({row_step, step, offset, divisor, true});
        }
      }
    }
  }
  return choices;
}

void check_every_point(const Choice& choice, const Expr& size, Interval sizes) {
  const auto built = indices<Expr>(choice, size, Expr::axis(0, kRows), Expr::axis(1, size));
  for (std::size_t form = 0; form < built.size(); ++form) {
    const Expr joined = recombine(built[form]);
    const Interval range = built[form].range();
    for (std::int64_t n = sizes.low; n <= sizes.high; ++n) {
      for (std::int64_t point = 0; point < kRows * n; ++point) {
        const std::array axes{point / n, point % n};
        const std::function leaf = [&](const Atom& atom) {
          return atom.kind == AtomKind::Symbol ? n : axes.at(static_cast<std::size_t>(atom.id));
        };
        const std::int64_t value = indices<Plain>(choice, n, axes[0], axes[1])[form].value;
        ASSERT_TRUE(built[form].evaluate_with(leaf) == value && joined.evaluate_with(leaf) == value &&
                    range.low <= value && value <= range.high)
            << "form " << form << " became " << to_string(built[form]) << " in [" << range.low << ", " << range.high
            << "] and then " << to_string(joined) << ", but is " << value << " at n=" << n << " i0=" << axes[0]
            << " i1=" << axes[1];
      }
    }
  }
}

TEST(ExprExhaustive, StaticSizes) {
  for (const Choice& choice : every_choice()) {
    for (std::int64_t n = 1; n <= kLargestSize && !HasFailure(); ++n) check_every_point(choice, n, {n, n});
  }
}

TEST(ExprExhaustive, SymbolicSizes) {
  for (const Choice& choice : every_choice()) {
    for (const Interval range : {Interval{1, kLargestSize}, Interval{2, Interval{}.high}}) {
      if (!HasFailure()) check_every_point(choice, Expr::symbol(0, range, 3), {range.low, kLargestSize});
    }
  }
}

}  // namespace
}  // namespace flyback
