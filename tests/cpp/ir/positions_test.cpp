// Builds random values out of positions, each beside a table of what it holds, and compares the two.
#include "ir/positions.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <numeric>
#include <random>

namespace flyback {
namespace {

constexpr int kSide = 5;

struct Known {
  NodeId id;
  std::array<std::array<std::int64_t, kSide>, kSide> at;
};

class Maker {
 public:
  explicit Maker(unsigned seed) : random_(seed) {}

  Known integer(int depth) {
    switch (depth == 0 ? pick(3) : 3 + pick(6)) {
      case 0: {
        const int value = pick(5) - 2;
        return known(graph.constant(std::int64_t{value}, DType::Int64, Device::Cpu, sizes_),
                     [&](int, int) { return value; });
      }
      case 1: return known(graph.index(row_, Device::Cpu, sizes_), [](int i, int) { return i; });
      case 2: return known(graph.index(column_, Device::Cpu, sizes_), [](int, int j) { return j; });
      case 3: return apply(pick(2) == 0 ? Op::Add : Op::Sub, integer(depth - 1), integer(pick(depth)));
      case 4: {
        const Known x = truth(depth - 1);
        return {graph.cast(x.id, DType::Int64), x.at};
      }
      case 5: {
        const Known x = integer(depth - 1);
        return known(graph.scan(Reduction::Sum, x.id, 1), [&](int i, int j) {
          return std::accumulate(x.at[i].begin(), x.at[i].begin() + j + 1, std::int64_t{0});
        });
      }
      case 6: return gathered(integer(depth - 1), integer(pick(depth)));
      default: return joined(integer(depth - 1), integer(pick(depth)), integer(0));
    }
  }

  Known truth(int depth) {
    switch (depth == 0 ? 0 : pick(6)) {
      case 0:
      case 1:
        return apply(std::array{Op::Eq, Op::Ne, Op::Lt, Op::Le}[pick(4)], integer(depth), integer(pick(depth + 1)));
      case 2: return apply(pick(2) == 0 ? Op::And : Op::Or, truth(depth - 1), truth(pick(depth)));
      case 3: {
        const Known x = truth(depth - 1);
        return known(graph.map(Op::Not, {x.id}), [&](int i, int j) { return 1 - x.at[i][j]; });
      }
      case 4: {
        const std::array x{truth(0), truth(depth - 1), truth(0)};
        return known(graph.map(Op::Where, {x[0].id, x[1].id, x[2].id}),
                     [&](int i, int j) { return x[x[0].at[i][j] != 0 ? 1 : 2].at[i][j]; });
      }
      default: return joined(truth(depth - 1), truth(0), truth(0));
    }
  }

  GraphBuilder graph;

 private:
  int pick(int count) { return static_cast<int>(random_() % count); }

  template <class Element>
  static Known known(NodeId id, const Element& element) {
    Known x{id, {}};
    for (int k = 0; k < kSide * kSide; ++k) x.at[k / kSide][k % kSide] = element(k / kSide, k % kSide);
    return x;
  }

  Known apply(Op op, const Known& a, const Known& b) {
    return known(graph.map(op, {a.id, b.id}), [&](int i, int j) -> std::int64_t {
      const std::int64_t x = a.at[i][j];
      const std::int64_t y = b.at[i][j];
      switch (op) {
        case Op::Add: return x + y;
        case Op::Sub: return x - y;
        case Op::And: return x & y;
        case Op::Or: return x | y;
        case Op::Eq: return x == y ? 1 : 0;
        case Op::Ne: return x != y ? 1 : 0;
        case Op::Lt: return x < y ? 1 : 0;
        default: return x <= y ? 1 : 0;
      }
    });
  }

  // Transposed too. An index may count from the end.
  Known gathered(const Known& x, const Known& places) {
    const auto is_outside = [](std::int64_t place) { return place < -kSide || place >= kSide; };
    for (const auto& row : places.at) {
      if (std::ranges::any_of(row, is_outside)) return x;
    }
    const std::array checks{graph.check_index(places.id, kSide, true)};
    return known(graph.view(x.id, sizes_, {Expr::loaded(1, kSide), row_}, checks),
                 [&](int i, int j) { return x.at[(places.at[i][j] + kSide) % kSide][i]; });
  }

  // The first columns of `a`, and `b` moved along after them. Between the two, `gap` may show.
  Known joined(const Known& a, const Known& b, const Known& gap) {
    const int width = 1 + pick(kSide - 1);
    const int start = width + pick(3) / 2;
    const NodeId rest = graph.select(column_ - start, graph.view(b.id, sizes_, {row_, column_ - start}), gap.id);
    return known(graph.select(width - 1 - column_, a.id, rest), [&](int i, int j) {
      if (j < width) return a.at[i][j];
      return j < start ? gap.at[i][j] : b.at[i][j - start];
    });
  }

  std::mt19937 random_;
  Shape sizes_{kSide, kSide};
  Expr row_ = Expr::axis(0, kSide);
  Expr column_ = Expr::axis(1, kSide);
};

TEST(Positions, AMarginIsNegativeExactlyWhereTheValueIsFalse) {
  constexpr unsigned kSeeds = 6000;
  unsigned found = 0;
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    Maker maker(seed);
    const Known mask = maker.truth(1 + static_cast<int>(seed % 3));
    const std::optional<Expr> margin = margin_of(maker.graph, mask.id, {});
    if (!margin) continue;
    ++found;
    for (int k = 0; k < kSide * kSide; ++k) {
      const std::array at{k / kSide, k % kSide};
      const std::int64_t value = margin->evaluate_with([&](const Atom& axis) { return at.at(axis.id); });
      ASSERT_EQ(value >= 0, mask.at[at[0]][at[1]] != 0) << "seed " << seed << ": " << to_string(*margin);
    }
  }
  EXPECT_GT(found, kSeeds / 4);
}

TEST(Positions, AnIndexThatMayBeOutOfRangeKeepsItsCheck) {
  GraphBuilder graph;
  const Expr at = Expr::axis(0, kSide);
  const NodeId positions = graph.index(at, Device::Cpu, {kSide});
  const auto is_settled = [&](int shift) {
    const std::array checks{graph.check_index(graph.index(at + shift, Device::Cpu, {kSide}), kSide, false)};
    return settled_comparison(graph, Op::Le, positions,
                              graph.view(positions, {kSide}, {Expr::loaded(1, kSide)}, checks));
  };
  EXPECT_EQ(is_settled(0), true);
  EXPECT_EQ(is_settled(1), std::nullopt);
}

}  // namespace
}  // namespace flyback
