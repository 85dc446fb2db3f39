// A kernel's bundle.
#include <bit>

#include "bundle_fixture.h"
#include "runtime/kernel_plans.h"
#include "standalone/kernel_bundle.h"

namespace flyback {
namespace {

using testing::_;
using testing::ElementsAre;

class KernelBundleTest : public BundleFixture {
 protected:
  KernelBundleTest() : BundleFixture(Device::Cuda) {
    driver->on_launch = nullptr;
    bundle.signature = "scale";
    bundle.inputs = {"x", "alpha"};
    bundle.outputs = {"out"};
    variant().strided_copy = {};
    for (const DType dtype : {DType::Float32, DType::UInt16}) {
      for (const bool makes_output : {true, false}) {
        variant().entries.push_back(static_cast<int>(variant().plans.size()));
        variant().plans.push_back({*scaling_plan(dtype, makes_output), {}});
      }
    }
    driver->declare(variant().plans[0].plan);
  }

  static std::uint64_t address(const DLTensor& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data); }
};

TEST_F(KernelBundleTest, RunsThroughTheCApi) {
  const Model model = load();
  EXPECT_THAT(model.input(0), testing::FieldsAre(testing::FieldsAre(0, 0, 0), 2, _, 0, 0, 0));
  EXPECT_THAT(model.input(1), testing::FieldsAre(testing::FieldsAre(kDLFloat, 64, 1), 0, _, 0, 0, 1));
  Instance instance(model);
  const Tensor memory = tensor({2, 16}, Floats(32));
  Sizes sizes{2, 5};
  Sizes strides{16, 1};
  DLTensor x = tensor_at(memory.data(), sizes, {kDLUInt, 16, 1}, dl_device());
  x.strides = strides.data();
  double half = 0.5;
  const DLTensor alpha{&half, kCpu, 0, {kDLFloat, 64, 1}, nullptr, nullptr, 0};

  const std::vector<Tensor> made = instance.run({x, alpha});
  EXPECT_THAT(made.at(0).shape(), ElementsAre(2, 5));
  EXPECT_EQ(made[0].view().dtype.code, kDLUInt);
  EXPECT_THAT(driver->launches.at(0).arguments, ElementsAre(address(x), address(made[0].view()), 16, 5, 5,
                                                            std::bit_cast<std::uint32_t>(0.5F), testing::Ne(0)));
  DLTensor out = x;
  out.strides = nullptr;
  out.byte_offset = 64;
  instance.run_into({x, alpha, out}, {0, &half, nullptr, 0});
  EXPECT_THAT(driver->launches.at(1).arguments, ElementsAre(address(x), address(x) + 64, 16, 5, 5, _, _));
  EXPECT_EQ(driver->launches[1].stream, &half);
  EXPECT_THAT(driver->images, ElementsAre("a cubin for u16"));

  EXPECT_THAT([&] { instance.run({x, x}); }, fails(FLYBACK_BAD_INPUT, "'alpha' to be a float, as f64[] on cpu"));
  EXPECT_THAT([&] { instance.run_into({x, alpha}); }, fails(FLYBACK_BAD_INPUT, "and then the outputs (out)"));
  sizes[1] = 3;
  EXPECT_THAT([&] { instance.run({x, alpha}); },
              fails(FLYBACK_BAD_INPUT, "the kernel scale does not take this call: it needs N >= 4"));
  sizes = {0, 5};
  EXPECT_THAT(instance.run({x, alpha}).at(0).shape(), ElementsAre(0, 5));
  EXPECT_EQ(driver->launches.size(), 2);
}

TEST_F(KernelBundleTest, CodeForAnExactChipRunsOnNoOther) {
  for (const int capability : {80, 100}) {
    Variant added = bundle.variants[0];
    added.target.compute_capability = capability;
    for (BundledPlan& bundled : added.plans) {
      bundled.plan.kernels[0].ptx = "ptx";
      bundled.plan.kernels[0].needs.needs_exact_chip = capability == 100;
    }
    bundle.variants.push_back(added);
  }
  load();
  const KernelBundle kernel(path());
  const auto code_for = [&](int capability) {
    const KernelSet* kernels = kernel.on_target({.compute_capability = capability}).kernels;
    return kernels != nullptr ? kernels->plan(0).kernels[0].binary : "none";
  };
  EXPECT_EQ(code_for(86), "a cubin for f32");
  EXPECT_EQ(code_for(100), "a cubin for f32");
  EXPECT_EQ(code_for(103), "ptx");
  EXPECT_EQ(code_for(0), "none");
  driver->compute_capability = 75;
  EXPECT_THAT(kernel.on_device(1), testing::FieldsAre(nullptr, 75, 132));
  EXPECT_EQ(kernel.why_no_code(75), "it has code for sm_90 only, sm_80 and newer, sm_100 only, but not for sm_75");
  EXPECT_THAT([&] { std::ignore = kernel.on_device(2); }, throws<InputError>("there is no cuda:2"));

  bundle.variants.erase(bundle.variants.begin() + 1);
  driver->compute_capability = 103;
  EXPECT_THAT([&] { load(); }, fails(FLYBACK_UNAVAILABLE, "the kernel scale cannot run here"));
}

}  // namespace
}  // namespace flyback
