#include "ops/lower.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "ir/builder.h"
#include "ir/interpret.h"

namespace flyback {
namespace {

using ::testing::DoubleNear;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::Pointwise;

NamedArgument use(int value, std::string name = "") { return {std::move(name), {ValueRef{value}}}; }
NamedArgument integer(std::int64_t value, std::string name = "") { return {std::move(name), {value}}; }

NamedArgument integers(std::initializer_list<std::int64_t> values, std::string name = "") {
  Argument::List list;
  for (std::int64_t value : values) list.push_back({value});
  return {std::move(name), {list}};
}

GraphValue floats(std::vector<std::int64_t> sizes, const std::vector<double>& elements) {
  return TensorValue{DType::Float32, std::move(sizes), {elements.begin(), elements.end()}};
}

std::vector<double> elements_of(const GraphValue& value) {
  std::vector<double> elements;
  for (const Scalar& element : std::get<TensorValue>(value).elements) {
    elements.push_back(std::visit([](auto x) { return static_cast<double>(x); }, element));
  }
  return elements;
}

class LowerTest : public ::testing::Test {
 protected:
  int fresh(const Shape& sizes, DType dtype = DType::Float32) {
    const int id = static_cast<int>(aten_.values.size());
    aten_.values.push_back(
        {AtenValue::Kind::Tensor, dtype, Device::Cpu, {sizes, contiguous_strides(sizes), 0}, id, {}});
    return id;
  }

  int alias(int of, Layout layout) {
    const int id = fresh({});
    aten_.values[id].layout = std::move(layout);
    aten_.values[id].storage = aten_.values[of].storage;
    return id;
  }

  int input(const Shape& sizes, DType dtype = DType::Float32) { return aten_.inputs.emplace_back(fresh(sizes, dtype)); }

  int op(const std::string& name, std::vector<NamedArgument> arguments, int result) {
    aten_.nodes.push_back({"aten." + name, std::move(arguments), {result}, name.find("_.") != std::string::npos});
    return result;
  }

  Lowered finish(std::initializer_list<int> outputs) {
    for (int value : outputs) aten_.outputs.push_back({ValueRef{value}});
    Lowered lowered = lower(aten_);
    verify(lowered.graph);
    return lowered;
  }

  static int buffer_of(const Lowered& lowered, int output) {
    return std::get<TensorRef>(lowered.graph.outputs[output]).buffer;
  }

  AtenGraph aten_;
};

TEST(GraphBuilder, SharesEqualNodesButTellsZerosApart) {
  GraphBuilder builder;
  const NodeId x = builder.input({DType::Float32, Device::Cpu, {{4}, {1}, 0}});
  auto plus = [&](double zero) {
    return builder.map(Op::Add, {x, builder.constant(zero, DType::Float32, Device::Cpu, {4})});
  };
  EXPECT_EQ(plus(0.0), plus(0.0));
  EXPECT_NE(plus(0.0), plus(-0.0));
  EXPECT_NE(plus(0.0), x);
}

TEST(GraphBuilder, ReshapeDividesOnlyWhereDimsMerge) {
  GraphBuilder builder;
  const Expr batch = Expr::symbol(0, {2, 1000}, 5);
  const Shape sizes{batch, 3, 4, 7};
  const NodeId x = builder.input({DType::Float32, Device::Cpu, {sizes, contiguous_strides(sizes), 0}});
  const Shape merged{batch, 12, 7};
  const std::vector<Expr> at = coordinates(merged);
  const NodeId y = builder.reshape(x, merged);
  EXPECT_THAT(builder[y].index, ElementsAre(at[0], floor_div(at[1], 4), mod(at[1], 4), at[2]));
  EXPECT_EQ(builder.placement(y), (TensorRef{x, {merged, {84, 7, 1}, 0}}));
}

TEST_F(LowerTest, DistinctOutputsNeverShareMemory) {
  const int x = input({4});
  const Lowered lowered =
      finish({op("neg.default", {use(x)}, fresh({4})), op("neg.default", {use(x)}, fresh({4})),
              op("clone.default", {use(x)}, fresh({4})), op("alias.default", {use(x)}, alias(x, {{4}, {1}, 0}))});
  EXPECT_NE(buffer_of(lowered, 0), buffer_of(lowered, 1));
  EXPECT_EQ(lowered.graph[buffer_of(lowered, 2)].kind, NodeKind::Store);
  EXPECT_EQ(buffer_of(lowered, 3), lowered.graph.inputs[0].buffer);
}

TEST_F(LowerTest, ReadsAfterACopyIntoAViewSeeIt) {
  const int x = input({2, 2});
  const int y = input({2});
  const int row = op("select.int", {use(x), integer(0), integer(1)}, alias(x, {{2}, {1}, 2}));
  const int column = op("select.int", {use(x), integer(1), integer(1)}, alias(x, {{2}, {2}, 1}));
  op("copy_.default", {use(column), use(y)}, alias(x, {{2}, {2}, 1}));
  const Lowered lowered = finish({op("neg.default", {use(row)}, fresh({2}))});
  const GraphResult result = interpret(lowered.graph, {floats({2, 2}, {1, 2, 3, 4}), floats({2}, {8, 9})});
  EXPECT_THAT(elements_of(result.outputs[0]), ElementsAre(-3, -9));
  EXPECT_THAT(elements_of(result.updates.at(0)), ElementsAre(1, 8, 3, 9));
}

TEST_F(LowerTest, OtherMutationRunsEverythingOnTheHost) {
  const int y = op("neg.default", {use(input({4}))}, fresh({4}));
  const Lowered lowered = finish({op("relu_.default", {use(y)}, alias(y, {{4}, {1}, 0}))});
  ASSERT_EQ(lowered.fallbacks.size(), 2);
  EXPECT_THAT(lowered.fallbacks[0].reason, HasSubstr("aten.relu_.default"));
}

TEST_F(LowerTest, LinearLayerReadsItsWeightInPlaceAndWritesTheOutput) {
  const int x = input({1, 2});
  const int weight = input({3, 2});
  const int bias = input({3});
  const int transposed = op("t.default", {use(weight)}, alias(weight, {{2, 3}, {1, 2}, 0}));
  const Lowered lowered = finish({op(
      "addmm.default", {use(bias), use(x), use(transposed), integer(1, "beta"), integer(1, "alpha")}, fresh({1, 3}))});
  EXPECT_EQ(std::ranges::count(lowered.graph.nodes, NodeKind::Store, &Node::kind), 0);
  const GraphResult result =
      interpret(lowered.graph, {floats({1, 2}, {1, 2}), floats({3, 2}, {1, 2, 3, 4, 5, 6}), floats({3}, {10, 20, 30})});
  EXPECT_THAT(elements_of(result.outputs[0]), ElementsAre(15, 31, 47));
}

TEST_F(LowerTest, PaddingJoiningAndPoolingMoveTheRightElements) {
  const int x = input({1, 2, 3});
  const int padded = op("constant_pad_nd.default", {use(x), integers({-1, 1}), integer(7)}, fresh({1, 2, 3}));
  const NamedArgument both{"", {Argument::List{{ValueRef{x}}, {ValueRef{padded}}}}};
  const int joined = op("cat.default", {both, integer(-1)}, fresh({1, 2, 6}));
  const int pooled = op("max_pool2d_with_indices.default",
                        {use(x), integers({2, 2}, "kernel_size"), integers({1, 1}, "padding")}, fresh({1, 2, 2}));
  const int positions = aten_.nodes.back().results.emplace_back(fresh({1, 2, 2}, DType::Int64));
  const GraphResult result =
      interpret(finish({joined, pooled, positions}).graph, {floats({1, 2, 3}, {1, 3, 2, 4, 5, 6})});
  EXPECT_THAT(elements_of(result.outputs[0]), ElementsAre(1, 3, 2, 3, 2, 7, 4, 5, 6, 5, 6, 7));
  EXPECT_THAT(elements_of(result.outputs[1]), ElementsAre(1, 3, 4, 6));
  EXPECT_THAT(elements_of(result.outputs[2]), ElementsAre(0, 1, 3, 5));
}

TEST_F(LowerTest, EmbeddingFeedsSoftmaxAndIndexAdd) {
  const int table = input({2, 2});
  const int ids = input({3}, DType::Int64);
  const int rows = op("embedding.default", {use(table), use(ids)}, fresh({3, 2}));
  const int soft = op("_softmax.default", {use(rows), integer(-1, "dim")}, fresh({3, 2}));
  const int added =
      op("index_add.default", {use(table), integer(0), use(ids), use(rows), integer(1, "alpha")}, fresh({2, 2}));
  const TensorValue picks{DType::Int64, {3}, {std::int64_t{1}, std::int64_t{0}, std::int64_t{1}}};
  const GraphResult result = interpret(finish({soft, added}).graph, {floats({2, 2}, {1, 1, 0, 1}), picks});
  EXPECT_THAT(elements_of(result.outputs[0]), Pointwise(DoubleNear(1e-4), {0.2689, 0.7311, 0.5, 0.5, 0.2689, 0.7311}));
  EXPECT_THAT(elements_of(result.outputs[1]), ElementsAre(2, 2, 0, 3));
}

TEST_F(LowerTest, AWrongShapeFallsBack) {
  const Lowered lowered = finish({op("neg.default", {use(input({4}))}, fresh({5}))});
  ASSERT_EQ(lowered.fallbacks.size(), 1);
  EXPECT_THAT(lowered.fallbacks[0].reason, HasSubstr("shape"));
}

TEST_F(LowerTest, LowersALongChain) {
  int x = input({8, 16});
  for (int i = 0; i < 10000; ++i) x = op("add.Tensor", {use(x), integer(i)}, fresh({8, 16}));
  EXPECT_TRUE(finish({x}).fallbacks.empty());
}

}  // namespace
}  // namespace flyback
