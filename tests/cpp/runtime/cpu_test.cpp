#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>
#include <set>

#include "fakes/test_host.h"
#include "plan_builder.h"
#include "runtime/cpu/loader.h"
#include "toolchain/build.h"

namespace flyback {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::Not;

// Adds its second argument to each element, by way of the scratch, and returns that argument if it is 1 or 2.
constexpr const char* kSource = R"(
extern "C" __attribute__((visibility("default"))) int k(void* const* arguments, long begin, long end, void* scratch) {
  float* data = *static_cast<float**>(arguments[0]);
  volatile int* addend = static_cast<int*>(scratch) + 20;
  *addend = *static_cast<int*>(arguments[1]);
  for (long i = begin; i < end; ++i) data[i] += reinterpret_cast<unsigned long>(scratch) % 64 == 0 ? *addend : 0;
  return *addend < 3 ? *addend : 0;
})";

const std::string& binary() {
  static const std::string kBinary = build_kernels({{Device::Cpu, "k", kSource, {}}}, Target()).at(0).binary;
  return kBinary;
}

class CpuLaunchTest : public testing::Test {
 protected:
  CpuLaunchTest() {
    PlanBuilder b;
    const Expr n = b.symbol();
    const TensorRef x = b.input({n});
    Launch& launch =
        b.launch({pointer_to(x, {}, true), size_of(b.integer_input(), {.fits_32_bits = true})}, n, binary());
    launch.grain = 3;
    launch.scratch_bytes = 100;
    executor_.emplace(b.finish({x}));
  }

  std::vector<float> add(const std::vector<float>& values, int addend) {
    return get(host.run(*executor_, {host.floats({std::ssize(values)}, {1}, values), host.make_integer(addend)})[0])
        .elements();
  }

  TestHost host;

 private:
  std::optional<Executor> executor_;
};

TEST_F(CpuLaunchTest, ThreadsAreUsedOnlyBeyondTheGrain) {
  EXPECT_THAT(add({1, 2, 3}, 10), ElementsAre(11, 12, 13));
  EXPECT_THAT(host.events, Not(Contains("parallel_for")));
  EXPECT_THAT(add({1, 2, 3, 4}, 20), ElementsAre(21, 22, 23, 24));
  EXPECT_THAT(host.events, Contains("parallel_for"));
}

TEST_F(CpuLaunchTest, StatusesBecomeErrors) {
  EXPECT_THAT([&] { add({0}, 1); }, throws<IndexError>("out of range"));
  EXPECT_THAT(([&] { add({0, 0, 0, 0}, 2); }), throws<InputError>("ZeroDivisionError: integer division by zero"));
  EXPECT_EQ(host.live_values, 0);
  EXPECT_THAT(add({}, 1), ElementsAre());
}

TEST(CpuLoaderTest, EachDistinctBinaryIsLoadedOnceAndKeepsNoDescriptor) {
  const auto descriptors = [] { return std::ranges::distance(std::filesystem::directory_iterator("/proc/self/fd")); };
  KernelCode kernel{"k", Device::Cpu, {}, 0, binary()};
  const auto before = descriptors();
  std::set<CpuEntry*> entries;
  for (int variant = 0; variant < 20; ++variant) {
    kernel.binary += '\0';
    entries.insert(load_cpu_kernel(kernel));
    entries.insert(load_cpu_kernel(kernel));
  }
  EXPECT_EQ(entries.size(), 20);
  EXPECT_EQ(descriptors(), before);
}

TEST(CpuLoaderTest, ADamagedBinaryIsAnError) {
  const KernelCode kernel{"k", Device::Cpu, {}, 0, "not a shared object"};
  EXPECT_THAT([&] { load_cpu_kernel(kernel); }, throws<ToolchainError>("cannot load the CPU kernel k"));
}

}  // namespace
}  // namespace flyback
