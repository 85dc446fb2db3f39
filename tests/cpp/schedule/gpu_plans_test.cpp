// Compiles for sm_90 with NVRTC, and runs the plan against a driver that records each launch.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "compile.h"
#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "harness.h"
#include "needs_nvrtc.h"

namespace flyback {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;
using testing::UnorderedElementsAre;

// The graph is the negation of a contiguous matrix whose sizes are both symbols.
class GpuPlans : public NeedsNvrtc {
 protected:
  void trace(std::int64_t rows, std::int64_t columns) {
    const Shape sizes{Expr::symbol(0, {.low = 0}, rows), Expr::symbol(1, {.low = 0}, columns)};
    aten_.symbol_count = 2;
    for (const int storage : {0, 1}) {
      aten_.values.push_back(
          {AtenValue::Kind::Tensor, DType::Float32, Device::Cuda, {sizes, {sizes[1], 1}, 0}, storage, {}});
    }
    aten_.inputs = {0};
    aten_.nodes.push_back({"aten.neg.default", {{"self", {ValueRef{0}}}}, {1}, false});
    aten_.outputs.push_back({ValueRef{1}});
    facts_ = traced_facts(aten_);
    build();
  }

  void build() {
    Compiled compiled = compile(aten_, facts_, {.target = {.compute_capability = 90}});
    ASSERT_EQ(compiled.plan.kernels.size(), 1);
    kernel_ = compiled.plan.kernels[0];
    EXPECT_FALSE(kernel_.binary.empty());
    driver_.declare(compiled.plan);
    EXPECT_EQ(signature(), declared_bytes(compiled.sources[0], kernel_.name));
    executor_.emplace(std::make_shared<const Plan>(std::move(compiled.plan)), 0);
  }

  // Whether the guards held. If not, the next build assumes only what was true of this call too.
  bool run(std::int64_t rows, std::int64_t columns, std::int64_t offset = 0) {
    std::vector<HostValue> inputs{host_.allocate(DType::Float32, Device::Cuda, Sizes{4}, Sizes{1}).owner};
    TestValue& input = get(inputs[0]);
    input.sizes = {rows, columns};
    input.strides = {columns, 1};
    input.data += offset * sizeof(float);
    const auto from = reinterpret_cast<std::uintptr_t>(input.data);
    std::vector<HostValue> outputs(1);
    Facts observed;
    driver_.launches.clear();
    if (!executor_->run(host_, inputs, outputs, &observed)) {
      EXPECT_THAT(driver_.launches, IsEmpty());
      host_.release(inputs[0]);
      facts_ = common(facts_, observed);
      return false;
    }
    const RecordedLaunch& launch = driver_.launches.at(0);
    EXPECT_EQ(launch.threads, kernel_.block_threads);
    EXPECT_EQ(launch.arguments.at(0), from);
    EXPECT_EQ(launch.arguments.at(1), reinterpret_cast<std::uintptr_t>(get(outputs[0]).data));
    sizes_passed_.assign(launch.arguments.begin() + 2, launch.arguments.end());
    host_.release(outputs[0]);
    return true;
  }

  std::vector<int> signature() { return driver_.signatures[kernel_.name]; }

  // The driver runs nothing, so a tensor of any size needs only an address.
  struct AddressOnlyHost : TestHost {
    Allocation allocate(DType dtype, Device device, Dims sizes, Dims strides) override {
      const Allocation allocation = TestHost::allocate(dtype, device, Sizes{4}, Sizes{1});
      get(allocation.owner).sizes.assign(sizes.begin(), sizes.end());
      get(allocation.owner).strides.assign(strides.begin(), strides.end());
      return allocation;
    }
  };

  RecordingDriver driver_;
  AddressOnlyHost host_;
  AtenGraph aten_;
  Facts facts_;
  KernelCode kernel_;
  std::optional<Executor> executor_;
  std::vector<std::uint64_t> sizes_passed_;
};

TEST_F(GpuPlans, ASizeThatIsNoLongerAMultipleOf16NeedsAnotherBuild) {
  trace(3, 64);
  EXPECT_TRUE(run(5, 4096));
  EXPECT_THAT(sizes_passed_, UnorderedElementsAre(5, 4096));
  EXPECT_FALSE(run(5, 70));
  EXPECT_FALSE(facts_.symbols[1].multiple_of_16);
  build();
  EXPECT_TRUE(run(5, 70));
  EXPECT_THAT(sizes_passed_, UnorderedElementsAre(5, 70));
}

TEST_F(GpuPlans, ASizeOf1IsLeftOutUntilItChanges) {
  trace(1, 7);
  EXPECT_TRUE(run(1, 9));
  EXPECT_THAT(sizes_passed_, ElementsAre(9));
  EXPECT_FALSE(run(2, 9));
  EXPECT_FALSE(facts_.symbols[0].equal_to_1);
  build();
  EXPECT_TRUE(run(2, 9));
  EXPECT_THAT(sizes_passed_, UnorderedElementsAre(2, 9));
}

TEST_F(GpuPlans, SizesWidenWhenTheirProductLeaves32Bits) {
  trace(3, 7);
  EXPECT_THAT(signature(), ElementsAre(8, 8, 4, 4));
  EXPECT_FALSE(run(70001, 70003));
  EXPECT_FALSE(facts_.small_indices);
  build();
  EXPECT_THAT(signature(), ElementsAre(8, 8, 8, 8));
  constexpr std::int64_t kHuge = (std::int64_t{1} << 32) + 1;
  EXPECT_TRUE(run(3, kHuge));
  EXPECT_THAT(sizes_passed_, UnorderedElementsAre(3, kHuge));
}

TEST_F(GpuPlans, AMisalignedInputIsReadWhereItLiesAfterAnotherBuild) {
  trace(4, 64);
  EXPECT_TRUE(kernel_.parameters[0].assumed.multiple_of_16);
  EXPECT_FALSE(run(4, 64, 1));
  EXPECT_THAT(facts_.aligned_inputs, ElementsAre(false));
  build();
  EXPECT_FALSE(kernel_.parameters[0].assumed.multiple_of_16);
  EXPECT_TRUE(kernel_.parameters[1].assumed.multiple_of_16);
  EXPECT_TRUE(run(4, 64, 1));
}

}  // namespace
}  // namespace flyback
