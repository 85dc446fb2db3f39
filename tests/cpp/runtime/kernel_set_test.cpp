#include "runtime/kernel_set.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <array>
#include <bit>
#include <cmath>
#include <random>
#include <thread>

#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "kernel_plans.h"
#include "plan/float_bits.h"

namespace flyback {
namespace {

using testing::_;
using testing::ElementsAre;
using Kind = Parameter::Kind;
using Values = std::vector<HostValue>;

constexpr std::int64_t kMost = Interval().high;
constexpr std::uintptr_t kAddress = 0x10000;

// No kernel runs, so its tensors have made-up addresses and may be of any size.
class PaperHost : public TestHost {
 public:
  Sizes allocations;  // in elements

  HostValue paper(Sizes sizes, Sizes strides, DType dtype = DType::Float32, std::uintptr_t address = kAddress,
                  Device device = Device::Cuda) {
    HostValue value = tensor(dtype, device, {0}, {1});
    get(value).sizes = std::move(sizes);
    get(value).strides = std::move(strides);
    get(value).data = std::bit_cast<std::byte*>(address);
    return value;
  }

  Allocation allocate(DType dtype, Device, Dims sizes, Dims strides) override {
    std::int64_t bytes = bytes_of(dtype);
    for (const std::int64_t size : sizes) EXPECT_FALSE(size < 0 || __builtin_mul_overflow(bytes, size, &bytes));
    allocations.push_back(bytes / bytes_of(dtype));
    HostValue value = paper({sizes.begin(), sizes.end()}, {strides.begin(), strides.end()}, dtype, 2 * kAddress);
    return {value, get(value).data};
  }
};

class KernelSetTest : public testing::Test {
 protected:
  void TearDown() override { EXPECT_EQ(host.live_values, 0); }

  static KernelSet scaling() {
    return KernelSet({scaling_plan(DType::Float32, true), scaling_plan(DType::Float32, false),
                      scaling_plan(DType::BFloat16, true), scaling_plan(DType::BFloat16, false)});
  }

  KernelSet built() {
    b.plan.declared.emplace();
    return KernelSet({b.finish()});
  }

  std::vector<KernelArgument> read(const Values& values) {
    std::vector<KernelArgument> arguments;
    for (HostValue value : values) arguments.push_back(read_argument(host, value));
    return arguments;
  }

  void run(const KernelSet& set, int index, Values inputs, int device = 0) {
    driver.declare(set.plan(index));
    Values outputs(set.plan(index).outputs.size());
    set.run(index, device, host, inputs, outputs);
    for (HostValue output : outputs) host.release(output);
  }

  // Launches, or says why not.
  std::string call(const KernelSet& set, const Values& inputs, int device = 0) {
    const std::vector<KernelArgument> arguments = read(inputs);
    const int index = set.choose(arguments, driver.multiprocessors);
    std::string reason = set.why_declined(arguments, driver.multiprocessors);
    EXPECT_EQ(reason.empty(), index >= 0);
    if (index >= 0) run(set, index, inputs, device);
    for (HostValue input : index < 0 ? inputs : Values()) host.release(input);
    return reason;
  }

  HostValue two() { return host.make_integer(2); }

  RecordingDriver driver;
  PaperHost host;
  PlanBuilder b{{}, Device::Cuda};
};

TEST_F(KernelSetTest, TakesTensorsAsTheyLieAndSuppliesScratchMemory) {
  const KernelSet set = scaling();
  EXPECT_EQ(driver.modules_loaded, 0);
  EXPECT_EQ(call(set, {host.paper({3, 70000}, {70016, 1}), two()}), "");
  EXPECT_THAT(host.allocations, ElementsAre(210000, 48));
  EXPECT_THAT(driver.launches.back().grid, ElementsAre(3, 2, 1));
  EXPECT_THAT(driver.launches.back().arguments,
              ElementsAre(kAddress, 2 * kAddress, 70016, 70000, 70000, std::bit_cast<std::uint32_t>(2.0F), _));
  EXPECT_EQ(call(set, {host.paper({3, 5}, {0, 1}), two(), host.paper({3, 5}, {7, 1}, DType::Float32, 4)}), "");
  EXPECT_THAT(driver.launches.back().arguments, ElementsAre(kAddress, 4, 0, 7, 5, _, _));
  EXPECT_EQ(driver.modules_loaded, 1);
}

TEST_F(KernelSetTest, StridesAndAddressesThatReachNothingDoNotCount) {
  const KernelSet set = scaling();
  for (const auto [given, passed] : {std::array{32, 32}, {37, 48}, {-5, 0}}) {
    EXPECT_EQ(call(set, {host.paper({1, 5}, {given, 1}), two()}), "");
    EXPECT_EQ(driver.launches.back().arguments[2], passed);
  }
  EXPECT_EQ(call(set, {host.paper({0, 5}, {3, 9}, DType::Float32, 0), two()}), "");
  EXPECT_EQ(driver.launches.size(), 3);

  // A stride that two tensors share is that of the one where it counts.
  const Expr stride = b.symbol();
  b.input({b.symbol()}, {stride});
  b.input({b.symbol()}, {stride});
  b.launch({size_of(stride)}, 1);
  const KernelSet shared = built();
  EXPECT_EQ(call(shared, {host.paper({1}, {9}), host.paper({2}, {4})}), "");
  EXPECT_THAT(driver.launches.back().arguments, ElementsAre(4));
  EXPECT_EQ(call(shared, {host.paper({2}, {9}), host.paper({2}, {4})}),
            "it needs stride 0 of input 1 to be 9, but it is 4");
}

TEST_F(KernelSetTest, SaysWhatTheNearestVariantsNeeded) {
  const KernelSet set = scaling();
  const auto why = [&](Sizes sizes, Sizes strides, DType dtype = DType::Float32, std::uintptr_t address = kAddress) {
    return call(set, {host.paper(std::move(sizes), std::move(strides), dtype, address), two()});
  };
  EXPECT_EQ(call(set, {}), "it needs 2 arguments or 3 arguments, but got 0");
  EXPECT_EQ(call(set, {two(), two()}), "it needs 'x' to be a plain tensor, but it is a 64-bit integer");
  EXPECT_EQ(why({2}, {1}), "it needs 'x' to be 2-D, but it is 1-D");
  EXPECT_EQ(why({2, 8}, {16, 1}, DType::Float16), "it needs 'x' to be float32 or bfloat16, but it is float16");
  EXPECT_EQ(why({2, 3}, {16, 1}, DType::BFloat16), "it needs N >= 4, but size 1 of 'x' is 3");
  EXPECT_EQ(why({2, 8}, {16, 2}), "it needs an argument to be 1, but stride 1 of 'x' is 2");
  EXPECT_EQ(why({2, 8}, {16, 1}, DType::Float32, 20), "it needs 'x' to be aligned to 16 bytes, but it is 4 bytes off");
  EXPECT_THAT(why({2, 8}, {16, 1}, DType::Float32, 0), testing::StartsWith("it needs 'x' to have memory"));
  EXPECT_THAT(why({kMost, 8}, {16, 1}), testing::EndsWith("which takes a size beyond 64 bits"));
  EXPECT_THAT(why({1L << 31, 8}, {16, 1}), testing::StartsWith("it needs a grid of at most 2147483647 blocks along x"));
  EXPECT_EQ(call(set, {host.paper({2, 8}, {16, 1}), two(), host.paper({2, 9}, {9, 1})}),
            "it needs size 1 of 'out' to be 8, but it is 9");
  EXPECT_EQ(call(set, {host.paper({2, 8}, {16, 1}, DType::Float32, kAddress, Device::Cpu), two()}),
            "it needs 'x' to be on the GPU, but it is on the CPU");
  EXPECT_TRUE(driver.launches.empty());
}

TEST_F(KernelSetTest, ChoosesAPlanExactlyWhenThatLaunches) {
  const KernelSet set = scaling();
  std::mt19937_64 random(5);
  const auto pick = [&](const Sizes& usual) {
    const Sizes odd{0, 1, 3, 17, 65537, (1L << 31) - 1, 1L << 31, 1L << 32, 1L << 47, 1L << 62, kMost};
    const Sizes& from = random() % 5 == 0 ? odd : usual;
    return from[random() % from.size()];
  };
  int taken = 0;
  for (int round = 0; round < 1500; ++round) {
    const Sizes sizes{pick({1, 2, 100}), pick({4, 129})};
    const DType dtype = std::array{DType::Float32, DType::BFloat16, DType::Float32, DType::Int8}[random() % 4];
    Values inputs{host.paper(sizes, {pick({0, 16, 256}), pick({1})}, dtype, pick({kAddress})), two()};
    if (random() % 2 == 0) inputs.push_back(host.paper({pick({sizes[0]}), sizes[1]}, {pick({200}), 1}, dtype));
    const int chosen = set.choose(read(inputs), driver.multiprocessors);
    for (int index = 0; index < 4; ++index) {
      const std::size_t before = driver.launches.size();
      for (HostValue input : inputs) host.share(input);
      if (index == chosen) {
        ASSERT_NO_THROW(run(set, index, inputs)) << round;
      } else {
        ASSERT_THROW(run(set, index, inputs), InputError) << round;
      }
      ASSERT_EQ(driver.launches.size() - before, index == chosen && sizes[0] > 0 ? 1 : 0) << round;
    }
    if (chosen >= 0 && sizes[0] > 0) {
      ++taken;
      ASSERT_EQ(driver.launches.back().grid[0], sizes[0]) << round;
      ASSERT_EQ(driver.launches.back().arguments[4], sizes[1]) << round;
    }
    for (HostValue input : inputs) host.release(input);
  }
  EXPECT_GT(taken, 300);
  EXPECT_LT(taken, 1200);
}

TEST_F(KernelSetTest, LaunchesInTheRightContextAndLeavesTheCurrentOne) {
  const KernelSet set = scaling();
  for (const int current : {-1, 0}) {
    std::jthread([&] {
      RecordingDriver::current_device = current;
      EXPECT_EQ(call(set, {host.paper({2, 8}, {16, 1}), two()}, current + 1), "");
      EXPECT_EQ(RecordingDriver::current_device, current);
    }).join();
    EXPECT_EQ(driver.launches.back().device, current + 1);
  }
  EXPECT_EQ(driver.modules_loaded, 2);
}

TEST_F(KernelSetTest, GivesTheDriverTheGridAndAllThatAKernelNeeds) {
  const Expr depth = b.integer_input();
  const Expr multiprocessors = b.symbol(1);
  b.plan.multiprocessors_symbol = 1;
  Launch& launch = b.launch({{{Kind::Size, DType::Int8, false, {}}, {-1, depth - 3}}}, 2 * multiprocessors);
  launch.grid_y = 3;
  launch.grid_z = depth;
  const LaunchNeeds needs{200'000, {2, 1, 1}, true, true, false};
  b.plan.kernels[0].needs = needs;
  driver.multiprocessors = 10;
  driver.is_capturing = true;
  const KernelSet set = built();
  EXPECT_EQ(call(set, {two()}), "");
  EXPECT_EQ(call(set, {host.make_integer(0)}), "");
  EXPECT_EQ(call(set, {host.make_integer(131)}), "it needs an argument to fit in int8, but input 0 is 131");
  ASSERT_EQ(driver.launches.size(), 1);
  EXPECT_THAT(driver.launches[0].grid, ElementsAre(20, 3, 2));
  EXPECT_THAT(driver.launches[0].arguments, ElementsAre(0xff));
  EXPECT_TRUE(driver.launches[0].needs == needs);

  b.plan.kernels[0].needs.shared_bytes = 300'000;
  EXPECT_THAT([&] { call(built(), {two()}); }, throws<Error>("the GPU kernel k 300000 bytes of shared memory"));
}

TEST_F(KernelSetTest, PassesFloatsOfEachWidth) {
  const Expr value = b.symbol(Interval().low);
  b.plan.inputs.push_back({Binding::Kind::Real, -1, value});
  const auto real = [&](DType dtype) {
    return std::pair(Parameter{Kind::Real, dtype, false, {}}, LaunchArgument{-1, value});
  };
  b.launch({real(DType::Float16), real(DType::BFloat16), real(DType::Float32), real(DType::Float64)}, 1);
  driver.declare(b.plan);
  const auto bits = std::bit_cast<std::int64_t>(-0.1);
  const KernelArgument argument{Binding::Kind::Real, {}, bits};
  EXPECT_EQ(built().launch({&argument, 1}, 0, 132, host, {}), 0);
  EXPECT_THAT(driver.launches.at(0).arguments,
              ElementsAre(0xae66, 0xbdcc, 0xbdcccccd, static_cast<std::uint64_t>(bits)));

  const std::vector<std::pair<double, std::uint64_t>> halves{{-0.0, 0x8000},        {1 + 0x1p-11, 0x3c00},
                                                             {1 + 0x3p-11, 0x3c02}, {2 - 0x1p-12, 0x4000},
                                                             {65519, 0x7bff},       {65520, 0x7c00},
                                                             {-1e300, 0xfc00},      {0x1p-25, 0},
                                                             {0x3p-25, 2},          {0x1p-14 - 0x1p-26, 0x400},
                                                             {std::nan(""), 0x7e00}};
  for (const auto& [number, expected] : halves) EXPECT_EQ(float16_bits(number), expected) << number;
}

TEST_F(KernelSetTest, EncodesTensorMapsInnermostFirst) {
  const TensorRef x = b.input({b.symbol(), b.symbol(), b.symbol()}, {b.symbol(), b.symbol(), 1});
  const std::vector<Expr>& strides = x.layout.strides;
  b.launch({size_of(7), {{Kind::Map, DType::Float32, false, {}}, {x.buffer, 0}}}, 1).maps = {
      {x.layout.sizes, {4 * strides[0], 4 * strides[1]}, {1, 16, 32}, 7, 3, true}};
  const KernelSet set = built();
  EXPECT_EQ(call(set, {host.paper({2, 3, 5}, {100, 8, 1})}), "");
  EXPECT_THAT(driver.launches.at(0).arguments, ElementsAre(7, kAddress));
  EXPECT_THAT(driver.maps.at(0),
              testing::FieldsAre(_, ElementsAre(5, 3, 2), ElementsAre(32, 400), ElementsAre(32, 16, 1), 7, 3, 1));
  EXPECT_EQ(call(set, {host.paper({1, 3, 5}, {15, 8, 1})}), "");
  EXPECT_THAT(driver.maps.at(1).byte_strides, ElementsAre(32, 64));

  // A model's plan has no guard for these, so the executor refuses them.
  b.plan.declared.reset();
  const Executor executor(b.finish(), 0);
  const auto refuses = [&](const Sizes& sizes, const Sizes& given, std::uintptr_t address, const char* text) {
    EXPECT_NE(call(set, {host.paper(sizes, given, DType::Float32, address)}), "");
    EXPECT_THAT([&] { host.run(executor, {host.paper(sizes, given, DType::Float32, address)}); },
                throws<InputError>(text));
  };
  refuses({2, 3, 5}, {100, 8, 1}, kAddress + 4, "aligned to 16 bytes");
  refuses({2, 3, 5}, {100, 5, 1}, kAddress, "multiples of 16");
  refuses({2, 0, 5}, {100, 8, 1}, kAddress, "from 1 to 2^31 - 1");
  refuses({1L << 31, 3, 5}, {100, 8, 1}, kAddress, "from 1 to 2^31 - 1");
}

}  // namespace
}  // namespace flyback
