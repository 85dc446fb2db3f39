// Random graphs of few shapes and many stored values, so that most kernels have several that they might join.
#include <gtest/gtest.h>

#include <array>
#include <random>

#include "harness.h"
#include "ir/builder.h"

namespace flyback {
namespace {

class RandomGraph {
 public:
  explicit RandomGraph(int seed) : random_(seed), is_symbolic_(seed % 3 == 0) {
    // Every value is a square, or a row or a column that broadcasts to one.
    side_ = is_symbolic_ ? Expr::symbol(0, {.low = 0}, 4) : std::array{1, 2, 3, 4, 4, 6}[below(6)];
    square_ = {side_, side_};
    graph_.symbol_count = is_symbolic_ ? 1 : 0;
    for (int i = 0; i < 3; ++i) {
      values_.push_back(b_.input({DType::Float32, Device::Cpu, {square_, any_strides(square_), 0}}));
      graph_.inputs.push_back({Binding::Kind::Tensor, values_.back(), 0});
    }
  }

  [[nodiscard]] std::vector<std::vector<std::int64_t>> runs() const {
    return is_symbolic_ ? std::vector<std::vector<std::int64_t>>{{3}, {1}, {0}}
                        : std::vector<std::vector<std::int64_t>>{{}};
  }

  Graph finish() && {
    for (int left = 3 + below(20); left > 0; --left) values_.push_back(step());
    for (int left = 1 + below(3); left > 0; --left) {
      const NodeId value = any();
      const NodeId stored = b_.fresh_store(value, any_strides(b_[value].sizes));
      graph_.outputs.emplace_back(TensorRef{stored, b_[stored].layout()});
    }
    for (const Binding& input : graph_.inputs) {
      if (below(2) == 0) b_.update(input.buffer, below(3) == 0 ? scatter(input.buffer) : square());
    }
    graph_.nodes = std::move(b_).finish();
    return std::move(graph_);
  }

 private:
  int below(std::size_t count) { return static_cast<int>(random_() % count); }

  std::vector<Expr> any_strides(const Shape& sizes) {
    return dense_strides(sizes, below(4) == 0 ? std::array{1, 0} : std::array{0, 1});
  }

  NodeId any() { return values_.rbegin()[below(below(2) == 0 ? 3 : values_.size())]; }
  NodeId square() { return b_.broadcast(any(), square_); }
  NodeId stored(NodeId x) { return b_[x].in_memory() && below(2) == 0 ? x : b_.store(x, any_strides(b_[x].sizes)); }

  // Keeps every value a small integer.
  NodeId bounded(NodeId x) { return b_.map(Op::Rem, {x, b_.constant(11.0, DType::Float32, Device::Cpu, b_[x].sizes)}); }

  NodeId positions() {
    const NodeId numbers = b_.cast(b_.map(Op::Abs, {square()}), DType::Int64);
    return b_.check_index(b_.map(Op::Rem, {numbers, b_.index(side_, Device::Cpu, square_)}), side_, false);
  }

  NodeId scatter(NodeId base) {
    const NodeId values = square();
    if (below(2) == 0) {
      const std::vector at{Expr::loaded(2, side_), Expr::axis(1, side_)};
      return bounded(b_.scatter(base, values, at, std::array{positions()}, true));
    }
    const Expr rows = floor_div(side_, 2);
    if (rows == 0) return base;
    return b_.scatter(base, b_.slice(values, 0, 0, rows), {2 * Expr::axis(0, rows) + 1, Expr::axis(1, side_)});
  }

  // Works on the square cut another way, so that axes have to be split to line up.
  NodeId regrouped(NodeId x) {
    const Expr all = side_ * side_;
    std::vector<Shape> shapes{{all}, {side_, 1, side_}};
    if (const auto half = exact_div(side_, 2)) {
      shapes.insert(shapes.end(), {{2, *half * side_}, {*half * side_, 2}, {2, *half, side_}, {side_, *half, 2}});
    }
    const Shape& sizes = shapes[below(shapes.size())];
    x = b_.reshape(x, sizes);
    const int dim = below(sizes.size());
    if (below(4) == 0) return b_.reshape(bounded(b_.scan(Reduction::Sum, x, dim)), square_);
    const NodeId sums = b_.broadcast(b_.reduce(Reduction::Sum, x, {dim}), sizes);
    return b_.reshape(b_.store(bounded(b_.map(Op::Sub, {x, sums})), contiguous_strides(sizes)), square_);
  }

  NodeId host_call(bool aliases) {
    const NodeId operand = stored(any());
    const Layout layout = b_[operand].layout();
    const HostCall call{0,
                        aliases ? "alias" : "negate",
                        !aliases && below(2) == 0,
                        {TensorRef{operand, layout}},
                        {{Binding::Kind::Tensor, b_.next_id() + 1, 0}}};
    const std::vector<NodeId> shared(aliases ? 1 : 0, operand);
    return b_.result(b_.call(call, Device::Cpu, {operand}), {DType::Float32, Device::Cpu, layout}, shared);
  }

  NodeId step() {
    const std::vector<Expr> at = coordinates(square_);
    const NodeId x = square();
    switch (below(18)) {
      case 0: return b_.permute(any(), std::array{1, 0});
      case 1: return b_.view(x, square_, {at[0], side_ - 1 - at[1]});
      case 2: return b_.select(at[1] - 1, b_.view(x, square_, {at[0], at[1] - 1}), square());
      case 3: return b_.view(x, square_, {Expr::loaded(1, side_), at[1]}, std::array{positions()});
      case 4: return scatter(x);
      case 5: return host_call(below(3) == 0);
      case 6: return bounded(b_.scan(Reduction::Sum, x, below(2)));
      case 7: return bounded(b_.reduce(Reduction::Sum, x, {0, 1}));
      case 8:
      case 9:
      case 10: return bounded(b_.reduce(Reduction::Sum, below(4) == 0 ? any() : x, {below(3) == 0 ? 0 : 1}));
      case 11: return stored(b_.map(Op::Neg, {any()}));
      case 12: return stored(any());
      case 13: return stored(bounded(b_.map(Op::Sub, {x, square()})));
      case 14:
      case 15: return regrouped(x);
      default: return bounded(b_.map(Op::Add, {x, square()}));
    }
  }

  std::mt19937 random_;
  bool is_symbolic_;
  Expr side_;
  Shape square_;
  GraphBuilder b_;
  Graph graph_;
  std::vector<NodeId> values_;
};

// For a longer search, pass --gtest_shuffle and --gtest_repeat: each round then starts at another seed.
TEST(RandomGraphs, EveryPassKeepsTheValues) {
  constexpr int kGraphs = 400;
  const int first = GTEST_FLAG_GET(shuffle) ? testing::UnitTest::GetInstance()->random_seed() * kGraphs : 0;
  for (int seed = first; seed < first + kGraphs && !HasFailure(); ++seed) {
    RandomGraph random(seed);
    const auto runs = random.runs();
    const Graph graph = std::move(random).finish();
    SCOPED_TRACE(testing::Message() << "seed " << seed << "\n" << to_string(graph));
    EXPECT_NO_THROW(check_passes(graph, runs));
  }
}

}  // namespace
}  // namespace flyback
