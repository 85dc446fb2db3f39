// What only holds on a GPU.
#include <array>
#include <random>

#include "bundle_fixture.h"
#include "standalone/memory.h"
#include "standalone/variant_choice.h"

namespace flyback {
namespace {

using testing::Each;
using testing::ElementsAre;

constexpr std::size_t kMegabyte = 1 << 20;

class GpuBundleTest : public BundleFixture {
 protected:
  GpuBundleTest() : BundleFixture(Device::Cuda) {}

  void* stream(int index) { return &streams_.at(index); }

 private:
  std::array<char, 2> streams_{};
};

TEST_F(GpuBundleTest, ChoosesACubinThatFitsAndElsePtx) {
  bundle.variants.clear();
  for (const int capability : {0, 80, 86, 90}) {
    Variant& added = bundle.variants.emplace_back();
    added.target.compute_capability = capability;
    if (capability != 90) added.strided_copy.ptx = "ptx";
  }
  const auto chosen = [&](int capability, const char* device = "") {
    driver->compute_capability = capability;
    const VariantChoice choice = choose_variant(bundle, device);
    return concat(choice.variant->target.compute_capability, choice.uses_ptx ? " as PTX" : "");
  };
  EXPECT_EQ(chosen(80), "80");
  EXPECT_EQ(chosen(89), "86");
  EXPECT_EQ(chosen(90), "90");
  EXPECT_EQ(chosen(120), "86 as PTX");
  EXPECT_EQ(chosen(90, "cpu"), "0");
  bundle.variants.erase(bundle.variants.begin() + 1);
  EXPECT_EQ(chosen(80), "0");
  EXPECT_THAT([&] { chosen(80, "cuda:1"); },
              throws<ToolchainError>("code for cpu-portable, sm_86 and newer, sm_90 only, but cuda:1 is sm_80"));
  EXPECT_THAT([&] { chosen(90, "cuda:2"); }, throws<ToolchainError>("there is no cuda:2"));
}

TEST_F(GpuBundleTest, GivesTheDriverPtxOnANewerChip) {
  add_tripling_entry();
  driver->compute_capability = 100;
  EXPECT_THAT([&] { load(); }, fails(FLYBACK_UNAVAILABLE, "sm_90 only, but cuda:0 is sm_100"));
  variant().strided_copy.ptx = "copying PTX";
  for (KernelCode& kernel : variant().plans[0].plan.kernels) kernel.ptx = "adding PTX";
  EXPECT_EQ(load("cuda:1").device().device_id, 1);
  EXPECT_THAT(driver->images, ElementsAre("adding PTX", "copying PTX"));
}

TEST_F(GpuBundleTest, QueuesWorkOnTheCallersStreamAndReportsAFaultOnce) {
  add_tripling_entry();
  Instance instance(load());
  const Tensor good = tensor({1, 2}, {1, 2});
  const Tensor bad = tensor({1, 2}, {1, -2});
  const auto run = [&](const Tensor& x) { instance.run({x.view()}, {0, stream(0), nullptr, 0}); };
  run(good);
  const int allocations = driver->allocations;
  driver->waits.clear();
  run(bad);
  EXPECT_THAT(driver->waits, ElementsAre());
  EXPECT_THAT([&] { instance.wait(stream(0)); }, fails(FLYBACK_BAD_INDEX, "index out of range"));
  EXPECT_THAT(driver->waits, ElementsAre(stream(0)));
  run(bad);
  EXPECT_THAT([&] { run(good); }, fails(FLYBACK_BAD_INDEX, "index out of range"));
  run(good);
  EXPECT_THAT(driver->launches, Each(testing::Field(&RecordedLaunch::stream, stream(0))));
  EXPECT_EQ(driver->allocations, allocations);
  EXPECT_EQ(RecordingDriver::current_device, -1);
}

TEST_F(GpuBundleTest, UploadsOnceOrdersStreamsAndFreesEverything) {
  add_totalling_entry();
  const Tensor x = tensor({2}, {1, 2});
  const std::size_t before = driver->allocated_bytes;
  driver->uploaded_bytes = 0;
  {
    const Model model = load();
    const Instance other(model);
    Instance instance(model);
    std::int64_t allowed = 0;
    for (const int index : {0, 0, 1, 1}) instance.run({x.view(), integer_at(allowed)}, {0, stream(index), nullptr, 0});
    instance.reset(stream(1));
    EXPECT_EQ(driver->context_waits, 1);
    EXPECT_EQ(driver->uploaded_bytes, 8);
  }
  EXPECT_EQ(driver->allocated_bytes, before);
  EXPECT_EQ(driver->pinned_blocks, 0);
}

TEST_F(GpuBundleTest, ThePoolKeepsStreamsApartAndGivesMemoryBackWhenItRunsOut) {
  MemoryPool pool(Gpu::open(0));
  const auto take = [&](std::size_t bytes, int index) {
    return Memory(pool.allocator(), Device::Cuda, bytes, stream(index));
  };
  for (std::size_t megabytes = 1; megabytes <= 64; ++megabytes) take(megabytes * kMegabyte, 0);
  EXPECT_EQ(driver->allocated_bytes, 64 * kMegabyte);
  take(kMegabyte, 1);
  EXPECT_EQ(driver->allocated_bytes, 66 * kMegabyte);
  driver->capacity = 70 * kMegabyte;
  EXPECT_NE(take(69 * kMegabyte, 1).data(), nullptr);
  EXPECT_THAT([&] { take(71 * kMegabyte, 1); }, throws<OutOfMemoryError>("on cuda"));
}

TEST_F(GpuBundleTest, ThePoolNeverOverlapsBlocksAndSettlesInALoop) {
  MemoryPool pool(Gpu::open(0));
  const auto run = [&] {
    std::mt19937 random(1);
    std::array<Memory, 16> held;
    std::array<std::size_t, 16> sizes{};
    for (int step = 0; step < 1000; ++step) {
      const std::size_t slot = random() % held.size();
      held[slot].reset();
      sizes[slot] = 1 + random() % (std::size_t{1} << random() % 23);
      Memory block(pool.allocator(), Device::Cuda, sizes[slot], nullptr);
      for (std::size_t other = 0; other < held.size(); ++other) {
        const std::byte* data = held[other].data();
        ASSERT_TRUE(data == nullptr || data + sizes[other] <= block.data() || block.data() + sizes[slot] <= data);
      }
      held[slot] = std::move(block);
    }
  };
  for (int round = 0; round < 4; ++round) run();
  const int allocations = driver->allocations;
  run();
  EXPECT_EQ(driver->allocations, allocations);
  pool.trim();
  EXPECT_EQ(driver->allocated_bytes, 0);
}

}  // namespace
}  // namespace flyback
