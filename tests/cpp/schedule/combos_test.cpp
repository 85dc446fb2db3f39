#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "codegen/combo.h"
#include "compile.h"
#include "harness.h"

namespace flyback {
namespace {

using testing::ElementsAre;

TEST(Combos, IndependentKernelsShareALaunchAcrossALibraryCall) {
  const Scheduled s = check_passes(R"(
    %x: f32[4] = input
    %y: f32[3, 5] = input
    %z: f32[7] = input
    %a: f32[4] = abs %x
    %p: f32[4] = store %a
    %c = call "negate" (%z) -> (%r) library
    %r: f32[7] = result %c
    %s: f32[3, 1] = reduce sum %y over [1]
    %q: f32[3, 1] = store %s
    outputs (%p, %q, %r))");
  EXPECT_EQ(s.kernels(), 2);
  EXPECT_EQ(s.launches(), 1);
}

TEST(Combos, AKernelThatWritesInPlaceWaitsForTheOtherReader) {
  const Scheduled s = check_passes(R"(
    %x: f32[64] = input
    %c = call "negate" (%x) -> (%r) library
    %r: f32[64] = result %c
    %v: f32[3] = view %r at [7*i0 + 1]
    %p: f32[3] = store %v
    %a: f32[64] = abs %r
    %q: f32[64] = store %a
    outputs (%p, %q))");
  EXPECT_EQ(s.launches(), 2);
  EXPECT_EQ(s.steps<Reuse>(), 1);
}

// The negation of a vector of each length, for sm_90.
class GpuCombos : public testing::Test {
 protected:
  void trace(const std::vector<Expr>& lengths, int symbols = 0) {
    aten_.symbol_count = symbols;
    for (const Expr& length : lengths) {
      const int input = static_cast<int>(aten_.values.size());
      for (const int storage : {input, input + 1})
        aten_.values.push_back(
            {AtenValue::Kind::Tensor, DType::Float32, Device::Cuda, {{length}, {1}, 0}, storage, {}});
      aten_.inputs.push_back(input);
      aten_.nodes.push_back({"aten.neg.default", {{"self", {ValueRef{input}}}}, {input + 1}, false});
      aten_.outputs.push_back({ValueRef{input + 1}});
    }
    facts_ = traced_facts(aten_);
  }

  // Checks that each signature is its Specialisation's, and fits.
  std::vector<Launch> compile_launches() {
    compiled_ = compile_to_source(aten_, facts_, {.target = {.compute_capability = 90}});
    std::vector<Launch> launches;
    for (const Step& step : compiled_.plan.steps) {
      const auto* launch = std::get_if<Launch>(&step);
      if (launch == nullptr) continue;
      const KernelCode& kernel = compiled_.plan.kernels[launch->kernel];
      EXPECT_EQ(launch->arguments.size(), kernel.parameters.size());
      std::vector<int> passed;
      int end = 0;
      for (const Parameter& parameter : kernel.parameters) {
        const int bytes = parameter.passed_bytes();
        if (bytes == 0) continue;
        passed.push_back(bytes);
        end = (end + bytes - 1) / bytes * bytes + bytes;
      }
      EXPECT_EQ(passed, declared_bytes(compiled_.sources[launch->kernel], kernel.name));
      EXPECT_LE(end, kMostParameterBytes);
      launches.push_back(*launch);
    }
    return launches;
  }

  AtenGraph aten_;
  Facts facts_;
  Compiled compiled_;
};

TEST_F(GpuCombos, ASizeOf1AndAlignmentAreGuardedForEachPart) {
  trace({Expr::symbol(0, {.low = 0}, 1), Expr::symbol(1, {.low = 0}, 4096), 512}, 2);
  facts_.aligned_inputs[2] = false;
  ASSERT_EQ(compile_launches().size(), 1);
  std::vector<int> aligned;
  std::vector<std::string> ones;
  for (const Guard& guard : guards_of(compiled_.plan)) {
    if (guard.buffer >= 0) aligned.push_back(guard.buffer);
    if (guard.assumed.equal_to_1) ones.push_back(to_string(guard.value));
  }
  std::ranges::sort(aligned);
  EXPECT_THAT(aligned, ElementsAre(compiled_.plan.inputs[0].buffer, compiled_.plan.inputs[1].buffer));
  EXPECT_THAT(ones, ElementsAre("s0"));
}

TEST_F(GpuCombos, AnEmptyPartHasNoBlocks) {
  trace({Expr::symbol(0, {.low = 0}, 70), 0, Expr::symbol(1, {.low = 0}, 70)}, 2);
  const std::vector<Launch> launches = compile_launches();
  ASSERT_EQ(launches.size(), 1);
  const auto blocks = [&](std::vector<std::int64_t> lengths) { return launches[0].work.evaluate(lengths); };
  EXPECT_EQ(blocks({70, 70}), 2);
  EXPECT_EQ(blocks({0, 70}), 1);
  EXPECT_EQ(blocks({0, 0}), 0);
}

TEST_F(GpuCombos, ManyPartsAreSplitAtTheLimitOfParameters) {
  std::vector<Expr> lengths;
  for (int length = 100; length < 500; ++length) lengths.emplace_back(length);
  trace(lengths);
  std::int64_t blocks = 0;
  const std::vector<Launch> launches = compile_launches();
  for (const Launch& launch : launches) blocks += launch.work.constant();
  EXPECT_EQ(launches.size(), 3);
  EXPECT_EQ(blocks, 400);
}

}  // namespace
}  // namespace flyback
