#include "ir/interpret.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

#include "ir/parse.h"
#include "support/error.h"

namespace flyback {
namespace {

using Floats = std::vector<float>;
using Longs = std::vector<std::int64_t>;

template <class... Buffers>
void run_kernel(const std::string& text, Buffers&... buffers) {
  interpret(parse_kernel("s0 in [0, inf] hint 8\n" + text), {std::as_writable_bytes(std::span(buffers))...}, {2});
}

TEST(InterpretKernel, ReducesAndWritesInPlace) {
  Floats x{1, 3, 2, 6};
  Floats sums(2);
  run_kernel(R"(
    i0 < s0
    i1 < 2 reduced
    x: f32 = load b0[2*i0 + i1]
    sum: f32 = reduce sum x
    y: f32 = div x, sum
    write f32 b0[2*i0 + i1] = y
    write f32 b1[i0] = sum)",
             x, sums);
  EXPECT_EQ(x, (Floats{0.25, 0.75, 0.25, 0.75}));
  EXPECT_EQ(sums, (Floats{4, 8}));
}

TEST(InterpretKernel, SumsInDoubleAndGivesIdentitiesWhenEmpty) {
  Floats x{0x1p24, 1, 1};
  Floats y(3);
  run_kernel("i0 < 3 reduced\nx: f32 = load b0[i0]\ny: f32 = scan sum x\nwrite f32 b1[i0] = y", x, y);
  EXPECT_EQ(y, (Floats{0x1p24, 0x1p24, 0x1p24 + 2}));
  run_kernel("i0 < 0 reduced\nx: f32 = load b0[i0]\ny: f32 = reduce prod x\nwrite f32 b1[0] = y", x, y);
  EXPECT_EQ(y[0], 1);
}

TEST(InterpretKernel, ArgMaxTakesTheLowestPositionAndNaNs) {
  Floats x{5, 5, 1, NAN, 9, 2};
  Longs y(2);
  run_kernel(
      "i0 < 2\ni1 < 3 reduced\nx: f32 = load b0[3*i0 + i1]\ny: i64 = reduce argmax x at 2 - i1\n"
      "write i64 b1[i0] = y",
      x, y);
  EXPECT_EQ(y, (Longs{1, 2}));
}

TEST(InterpretKernel, KeepsEveryFloat16) {
  std::vector<std::uint16_t> x(0x7c01);
  std::iota(x.begin(), x.end(), 0x8000);
  std::vector<std::uint16_t> y(x.size());
  std::vector<std::uint16_t> brain(x.size());
  run_kernel("i0 < 31745\nx: f32 = load f16 b0[i0]\nwrite f16 b1[i0] = x\nwrite bf16 b2[i0] = x", x, y, brain);
  EXPECT_EQ(x, y);
  EXPECT_EQ(brain[0x3c00], 0xbf80);  // -1
}

TEST(InterpretKernel, ChecksIndicesDivisorsAndBounds) {
  const std::string scatter =
      "i0 < 3\nn: i64 = load b0[i0]\nk: i64 = check_index n below 2 wraps\nwrite i64 b1[k] += n";
  Longs x{1, -1, -2};
  Longs y{10, 10};
  run_kernel(scatter, x, y);
  EXPECT_EQ(y, (Longs{8, 10}));
  x[0] = 2;
  EXPECT_THROW(run_kernel(scatter, x, y), IndexError);
  EXPECT_THROW(run_kernel("i0 < 4\nn: i64 = load b0[i0]", x), InternalError);
  const std::string divide = "i0 < 4\nn: i64 = load b0[i0] if i0 < 3\nd: i64 = check_divisor n";
  EXPECT_THROW(run_kernel(divide, x), InputError);
  EXPECT_NO_THROW(run_kernel(divide + " if i0 < 3\nq: i64 = div n, d", x));
}

GraphValue f32(Longs sizes, const std::vector<double>& x) {
  return TensorValue{DType::Float32, std::move(sizes), {x.begin(), x.end()}};
}
GraphValue i64(Longs sizes, const Longs& x) {
  return TensorValue{DType::Int64, std::move(sizes), {x.begin(), x.end()}};
}

std::vector<GraphValue> run_graph(const std::string& text, const std::vector<GraphValue>& inputs) {
  return interpret(parse_graph(text), inputs).outputs;
}

TEST(InterpretGraph, SelectsLazilyAndFollowsStrides) {
  const std::string text = R"(
    s0 in [2, inf] hint 8
    s1 in [2, inf] hint 8
    %x: f32[s0, 2] = input strides [1, s1]
    %shifted: f32[s0 + 1] = view %x at [i0 - 1, 1]
    %pad: f32[s0 + 1] = constant 9
    %both: f32[s0 + 1] = select %shifted, %pad if i0 >= 1
    %sums: f32[s0 + 1] = scan sum %both over [0]
    %raw: f32[4] = strided %x at i0
    %y: f32[s0 + 1] = store %sums
    %z: f32[4] = store %raw
    outputs (%y, %z, s0))";
  EXPECT_EQ(run_graph(text, {f32({2, 2}, {1, 2, 3, 4})}),
            (std::vector{f32({3}, {9, 11, 15}), f32({4}, {1, 3, 2, 4}), {2}}));
  EXPECT_THROW(run_graph(text, {f32({2, 1}, {1, 2})}), InputError);
  EXPECT_THROW(run_graph(text, {}), InputError);
}

TEST(InterpretGraph, RoundsHalfPrecisionOnlyWhereItIsCertain) {
  const auto outputs = run_graph(R"(
    %x: f32[2] = input
    %h: bf16[2] = relax %x
    %kept: f32[2] = relax %h
    %cast: f32[2] = cast %h
    %top: i64[1] = reduce argmax %h over [0]
    %a: f32[2] = store %kept
    %b: f32[2] = store %cast
    %c: i64[1] = store %top
    outputs (%a, %b, %c))",
                                 {f32({2}, {256, 257})});
  EXPECT_EQ(outputs, (std::vector{f32({2}, {256, 257}), f32({2}, {256, 256}), i64({1}, {0})}));
}

TEST(InterpretGraph, ScattersAndUpdatesLast) {
  const Graph graph = parse_graph(R"(
    %n: i64[2] = input
    %x: f32[2] = input
    %k: i64[2] = check_index %n below 2
    %s: f32[2] = scatter %x, %x, %k at [v2] accumulates
    %u = update %x, %s
    %old: f32[2] = store %x
    outputs (%old, %x[1]:[1]+1))");
  const GraphResult result = interpret(graph, {i64({2}, {1, 1}), f32({2}, {1, 2})});
  EXPECT_EQ(result.outputs, (std::vector{f32({2}, {1, 2}), f32({1}, {5})}));
  EXPECT_EQ(GraphValue(result.updates.at(1)), f32({2}, {1, 5}));
  EXPECT_THROW(interpret(graph, {i64({2}, {1, -1}), f32({2}, {1, 2})}), IndexError);
}

TEST(InterpretGraph, RunsProductsAndHostCalls) {
  const Graph graph = parse_graph(R"(
    s0 in [0, inf] hint 8
    %x: f32[2, 2] = input
    %p = matmul %x, %x[2, 2]:[1, 2] bias %x[2]:[1] -> %y
    %y: f32[2, 2] = result %p strides [8, 1]
    %unused = call "conv" () -> () library
    %c = call "find" (%y) -> (%z)
    %z: i64[s0] = result %c
    outputs (%z, 2*s0))");
  const auto host = [](const HostCall& call, const std::vector<GraphValue>& operands) {
    EXPECT_EQ(call.op, "find");
    EXPECT_EQ(operands, std::vector{f32({2, 2}, {6, 13, 12, 27})});
    return std::vector{i64({3}, {7, 8, 9})};
  };
  EXPECT_EQ(interpret(graph, {f32({2, 2}, {1, 2, 3, 4})}, host).outputs, (std::vector{i64({3}, {7, 8, 9}), {6}}));
  EXPECT_THROW(interpret(graph, {f32({2, 2}, {1, 2, 3, 4})}), InputError);
}

TEST(InterpretGraph, RemembersSharedValuesAndRefusesZeroDivisors) {
  std::string text = "%0: i64[] = input\n";
  for (int k = 1; k <= 300; ++k) text += concat('%', k, ": i64[] = max %", k - 1, ", %", k - 1, '\n');
  text += "%q: i64[] = div %300, %0\n%y: i64[] = store %q\noutputs (%y)";
  EXPECT_EQ(run_graph(text, {i64({}, {5})}), std::vector{i64({}, {1})});
  EXPECT_THROW(run_graph(text, {i64({}, {0})}), InputError);
}

}  // namespace
}  // namespace flyback
