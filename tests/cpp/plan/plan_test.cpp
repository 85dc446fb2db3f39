#include "plan/plan.h"

#include <gtest/gtest.h>

namespace flyback {
namespace {

const Expr s0 = Expr::symbol(0, {.low = 2}, 16);
constexpr Assumptions kAligned{.multiple_of_16 = true};

Plan example() {
  const Buffer buffer{DType::Float32, Device::Cpu, {{s0}, {1}, 0}};
  const Parameter in{Parameter::Kind::Pointer, DType::Float32, false, kAligned};
  const Parameter out{Parameter::Kind::Pointer, DType::Float32, true, kAligned};
  const Parameter size{Parameter::Kind::Size, DType::Int64, false, Assumptions::of(16)};
  Plan plan;
  plan.symbol_count = 1;
  plan.buffers.assign(4, buffer);
  plan.inputs = {{Binding::Kind::Tensor, 0, 0}};
  plan.kernels = {{"copy", Device::Cpu, {in, out, size}, 0, ""}};
  plan.steps = {Allocate{1},
                Launch{0, {{0, 0}, {1, 0}, {-1, s0}}, s0, 64, 0},
                HostCall{0, "a\nb", false, {TensorRef{1, {{2}, {1}, 1}}}, {{Binding::Kind::Tensor, 2, 0}}},
                Reuse{3, 2},
                Launch{0, {{0, 4}, {3, 0}, {-1, 16}}, 1, 1, 0},
                Release{1}};
  plan.outputs = {TensorRef{3, buffer.layout}};
  return plan;
}

TEST(Plan, GuardsWhatComesFromOutsideOnce) {
  const std::vector<Guard> guards = guards_of(example());
  ASSERT_EQ(guards.size(), 3U);
  EXPECT_EQ(guards[0].buffer, 0);
  EXPECT_EQ(guards[0].assumed, kAligned);
  EXPECT_EQ(guards[1].value, s0);
  EXPECT_EQ(guards[1].assumed, Assumptions::of(16));
  EXPECT_EQ(guards[2].buffer, 2);
}

TEST(Plan, CommonFactsHoldInBoth) {
  const Facts a{{Assumptions::of(16), Assumptions::of(1)}, {true, true}, true};
  const Facts b{{Assumptions::of(17), Assumptions::of(1)}, {false, true}, false};
  EXPECT_EQ(common(a, b), b);
  EXPECT_EQ(common(b, a), b);
  EXPECT_EQ(common(a, a), a);
}

TEST(Plan, Prints) {
  EXPECT_EQ(to_string(example()), R"(symbols 1
b0: f32[s0]:[1] cpu
b1: f32[s0]:[1] cpu
b2: f32[s0]:[1] cpu
b3: f32[s0]:[1] cpu
k0: "copy" (f32* x16, f32* written x16, size x16 32-bit) cpu
inputs (b0)
allocate b1
launch k0(b0, b1, s0) work s0 grain 64
call "a\x0ab" (b1[2]:[1]+1) -> (b2) callee 0
reuse b2 as b3
launch k0(b0[4], b3, 16) work 1
release b1
outputs (b3)
)");
}

}  // namespace
}  // namespace flyback
