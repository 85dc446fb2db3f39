#include "plan/expr.h"

#include <gtest/gtest.h>

#include "plan/layout.h"

namespace flyback {
namespace {

const Expr s0 = Expr::symbol(0, {.low = 2}, 8);
const Expr s1 = Expr::symbol(1, {.low = 2}, 5);

void expect_same(const Expr& a, const Expr& b) { EXPECT_TRUE(a == b) << to_string(a) << " is not " << to_string(b); }

TEST(Expr, SplitsWhatAReshapeMerged) {
  for (const Expr& n : {Expr(12), s0, 4 * s0, s0 * s1, s0 + 1}) {
    const Expr row = Expr::axis(0, s1);
    const Expr column = Expr::axis(1, n);
    expect_same(floor_div(n * row + column, n), row);
    expect_same(mod(n * row + column, n), column);
  }
}

TEST(Expr, EvaluatesExactlyOrNotAtAll) {
  const std::vector<std::int64_t> symbols{std::int64_t{1} << 62, 2};
  EXPECT_EQ((s0 - 1 + floor_div(s0, s1) * 2).evaluate_exactly(symbols), Interval().high);
  EXPECT_EQ((-2 * s0).evaluate_exactly(symbols), Interval().low);
  for (const Expr& size : {s0 * s1, s0 + symbols[0], min(s0 * s0, s1 + 7), floor_div(4 * s0 + 1, s1)}) {
    EXPECT_EQ(size.evaluate_exactly(symbols), std::nullopt) << to_string(size);
  }
}

TEST(Expr, MergesWhatAReshapeSplit) {
  for (const Shape& sizes : {Shape{2, 3, 4}, Shape{s0, 12, 64}, Shape{3, s0, s1}}) {
    const Expr flat = Expr::axis(0, product(sizes));
    const std::vector<Expr> strides = contiguous_strides(sizes);
    std::vector<Expr> at;
    for (std::size_t d = 0; d < sizes.size(); ++d) at.push_back(mod(floor_div(flat, strides[d]), sizes[d]));
    expect_same(address({sizes, strides, 0}, at), flat);
  }
}

TEST(Expr, SimplifiesWithRanges) {
  const Expr i = Expr::axis(0, s0);
  expect_same(floor_div(floor_div(i, 4), 3), floor_div(i, 12));
  expect_same(mod(mod(i, 12), 4), mod(i, 4));
  expect_same(min(i, s0 - 1), i);
  expect_same(ceil_div(4 * s0, 4), s0);
  expect_same(floor_div(-7, 2), -4);
  expect_same(mod(7, -2), -1);
  expect_same(exact_div(6 * s0 * s1 + 3 * s0, 3 * s0).value(), 2 * s1 + 1);
  EXPECT_FALSE(is_multiple(s0, 2));
  EXPECT_TRUE(proves_lt(s1 * i + Expr::axis(1, s1), s0 * s1));
  EXPECT_FALSE(proves_le(s0, s1));
}

TEST(Layout, StridesAndOrder) {
  const Shape sizes{2, s0, 3};
  EXPECT_EQ(contiguous_strides(sizes), (Shape{3 * s0, 3, 1}));
  const std::vector<int> order{0, 2, 1};
  EXPECT_EQ(dense_strides(sizes, order), (Shape{3 * s0, 1, s0}));
  EXPECT_EQ(stride_order(dense_strides(sizes, order)), order);
  EXPECT_EQ(stride_order(Shape{1, 1, 4}), (std::vector{2, 0, 1}));
}

TEST(Layout, PlacesAndSpans) {
  EXPECT_TRUE(same_places({{1, 4}, {4, 1}, 0}, {{1, 4}, {99, 1}, 0}));
  EXPECT_FALSE(same_places({{2, 4}, {4, 1}, 0}, {{2, 4}, {4, 1}, 1}));
  EXPECT_TRUE(is_dense({{4, s0}, {1, 4}, 0}));
  EXPECT_FALSE(is_dense({{4, 3}, {4, 1}, 0}));
  EXPECT_FALSE(is_dense({{4, 3}, {0, 1}, 0}));
  const Layout layout{{4, s0}, {s0, 1}, 8};
  expect_same(span_of(layout), 4 * s0 + 8);
  EXPECT_EQ(to_string(layout), "[4, s0]:[s0, 1]+8");
}

}  // namespace
}  // namespace flyback
