#include "runtime/timing.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstring>

#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "runtime/counters.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr std::int64_t kElements = 30001;

// Two kernels that take the same buffer, from its third element on.
Trial rivals() {
  Trial trial;
  trial.buffers.push_back({DType::Int64, Device::Cuda, {{kElements}, {1}, 0}});
  for (const char* name : {"slow", "quick"}) {
    trial.rivals.push_back({Launch{static_cast<int>(trial.kernels.size()), {{0, 2}}, 5, 1, 0}});
    trial.kernels.push_back({name, Device::Cuda, {{Parameter::Kind::Pointer, DType::Int64, false, {}}}, 128, name});
  }
  return trial;
}

TEST(GpuTiming, TimesEachKernelOnOnesAndLeavesNothingBehind) {
  RecordingDriver driver;
  TestHost host;
  driver.on_launch = [&](const RecordedLaunch& launch, void** arguments) {
    const std::int64_t* elements = nullptr;
    std::memcpy(static_cast<void*>(&elements), arguments[0], sizeof(elements));
    EXPECT_EQ(std::count(elements - 2, elements - 2 + kElements, 1), kElements);
    driver.clock_milliseconds += launch.kernel == "slow" ? 512 : 256;
  };
  const std::int64_t launches = run_counts().kernel_launches;
  const auto samples = time_rivals(rivals(), host, 1);
  ASSERT_EQ(samples.size(), 2);
  EXPECT_EQ(samples[0].size(), 4);
  EXPECT_NEAR(samples[0].back(), 0.512, 1e-6);
  EXPECT_NEAR(samples[1].back(), 0.256, 1e-6);
  EXPECT_EQ(driver.launches.back().device, 1);
  EXPECT_EQ(driver.allocated_bytes, 0);
  EXPECT_EQ(driver.timing_events, 0);
  EXPECT_EQ(run_counts().kernel_launches, launches);
}

TEST(GpuTiming, DeclinesDuringACaptureAndWithoutMemory) {
  RecordingDriver driver;
  TestHost host;
  driver.is_capturing = true;
  EXPECT_THROW(time_rivals(rivals(), host, 0), Error);
  EXPECT_EQ(driver.allocations, 0);
  driver.is_capturing = false;
  driver.capacity = (128 << 20) + 1000;
  EXPECT_THROW(time_rivals(rivals(), host, 0), Error);
  EXPECT_TRUE(driver.launches.empty());
  EXPECT_EQ(driver.allocated_bytes, 0);
  EXPECT_EQ(driver.timing_events, 0);
}

}  // namespace
}  // namespace flyback
