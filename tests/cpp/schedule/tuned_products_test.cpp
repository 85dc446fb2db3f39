// max-autotune on products, with real builds, and a driver whose clock each test moves.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

#include "autotune.h"
#include "fakes/recording_cublas_lt.h"
#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "needs_nvrtc.h"
#include "runtime/timing.h"
#include "schedule/candidates.h"

namespace flyback {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

class TunedProducts : public NeedsNvrtc {
 protected:
  int matrix(const Expr& rows, std::int64_t columns) {
    const int id = static_cast<int>(aten_.values.size());
    aten_.values.push_back(
        {AtenValue::Kind::Tensor, DType::BFloat16, Device::Cuda, {{rows, columns}, {columns, 1}, 0}, id, {}});
    return id;
  }
  int input(const Expr& rows, std::int64_t columns) { return aten_.inputs.emplace_back(matrix(rows, columns)); }

  int apply(const std::string& op, const std::vector<int>& operands) {
    const Expr rows = aten_.values[operands[0]].layout.sizes[0];
    AtenNode node{"aten." + op + ".default", {}, {matrix(rows, kWidth)}};
    for (const int operand : operands) node.arguments.push_back({"", {ValueRef{operand}}});
    return aten_.nodes.emplace_back(std::move(node)).results[0];
  }

  // Each is relu(x @ w).
  void add_layers(int count, const Expr& rows) {
    int x = input(rows, kWidth);
    for (int layer = 0; layer < count; ++layer) x = apply("relu", {apply("mm", {x, input(kWidth, kWidth)})});
    aten_.outputs.push_back({ValueRef{x}});
  }

  static bool is_template(const RecordedLaunch& launch) { return launch.needs.shared_bytes > 0; }

  // Verdicts are remembered for each name of device. Only launches take time, and so the library's rival needs one.
  Compiled tune(const std::string& device, const std::function<float(const RecordedLaunch&)>& milliseconds) {
    driver_.on_launch = [&](const RecordedLaunch& launch, void**) {
      driver_.clock_milliseconds += milliseconds(launch);
    };
    trials_.clear();
    const Stopwatch stopwatch{[&](Device) { return device; },
                              [&](const Trial& trial) { return time_rivals(trials_.emplace_back(trial), host_, 0); }};
    return compile_tuned(aten_, traced_facts(aten_), options_, stopwatch);
  }

  Compiled untuned() { return compile_to_source(aten_, traced_facts(aten_), options_); }

  static constexpr std::int64_t kWidth = 1024;
  RecordingDriver driver_;
  RecordingCublasLt library_;
  TestHost host_;
  AtenGraph aten_;
  CompileOptions options_{.target = {.compute_capability = 90}};
  std::vector<Trial> trials_;
};

TEST_F(TunedProducts, TheLibraryTakesProductsFromASlowTemplate) {
  add_layers(3, 512);
  ASSERT_THAT(untuned().library_calls, IsEmpty());
  library_.workspace_bytes = 32 << 20;
  const auto slow_template = [](const RecordedLaunch& launch) { return is_template(launch) ? 2.0F : 1.0F; };
  const Compiled tuned = tune("slow", slow_template);
  ASSERT_EQ(tuned.library_calls.size(), 3);
  EXPECT_THAT(tuned.library_calls[2].reason, HasSubstr("was timed"));
  EXPECT_THAT(tuned.launches.at(0).schedule, HasSubstr("pointwise"));
  // One contest serves all the layers. Its last rival is the product and then its kernel.
  const auto has_two_steps = [](const Trial& trial) { return trial.rivals.back().size() == 2; };
  EXPECT_EQ(std::ranges::count_if(trials_, has_two_steps), 1);
  EXPECT_EQ(trials_.at(0).rivals.size(), 7);
  EXPECT_EQ(library_.calls.at(0).d.columns, 512);
  EXPECT_EQ(driver_.allocated_bytes, 0);

  EXPECT_EQ(tune("slow", slow_template).library_calls.size(), 3);
  EXPECT_THAT(trials_, IsEmpty());
}

TEST_F(TunedProducts, TheQuickestTilingWinsWhereTheFirstWouldLose) {
  add_layers(1, 512);
  options_.candidates = {3};
  const Compiled fourth = untuned();
  options_.candidates = {};
  const auto is_fourth = [&](const RecordedLaunch& launch) {
    return launch.needs.shared_bytes == fourth.plan.kernels[0].needs.shared_bytes &&
           launch.needs.cluster == fourth.plan.kernels[0].needs.cluster;
  };
  const Compiled tuned = tune("uneven", [&](const RecordedLaunch& launch) {
    return is_fourth(launch) ? 1.0F : is_template(launch) ? 4.0F : 2.0F;
  });
  EXPECT_THAT(tuned.library_calls, IsEmpty());
  EXPECT_EQ(tuned.launches.at(0).schedule,
            fourth.launches[0].schedule + "; timed against cuBLASLt; tuned: best of 6, 300% faster than the default");
  ASSERT_THAT(driver_.maps, Not(IsEmpty()));
  EXPECT_THAT(driver_.maps[0].sizes, testing::ElementsAre(kWidth, 512, 1, 1));
}

TEST_F(TunedProducts, TheCostModelsChoiceIsTheDefaultAtTheTracedRows) {
  aten_.symbol_count = 1;
  const int x = input(Expr::symbol(0, {.low = 800}, 1024), kWidth);
  aten_.outputs.push_back({ValueRef{apply("mm", {x, input(kWidth, kWidth)})}});
  ASSERT_EQ(untuned().library_calls.size(), 1);
  EXPECT_EQ(tune("even", [](const RecordedLaunch&) { return 0.0F; }).library_calls.size(), 1);
  ASSERT_EQ(trials_.size(), 1);
  EXPECT_EQ(std::get<MatMul>(trials_[0].rivals[0].at(0)).out.layout.sizes[0], 1024);
}

TEST_F(TunedProducts, ProductsThatShareALaunchShareAContest) {
  const int x = input(16, kWidth);
  for (int part = 0; part < 2; ++part) {
    aten_.outputs.push_back({ValueRef{apply("relu", {apply("mm", {x, input(kWidth, kWidth)})})}});
  }
  const Compiled tuned = tune("shared", [](const RecordedLaunch&) { return 1.0F; });
  ASSERT_EQ(tuned.launches.size(), 1);
  EXPECT_THAT(tuned.launches[0].schedule, HasSubstr("2 products; timed against cuBLASLt"));
  EXPECT_EQ(trials_.at(0).rivals.back().size(), 4);
}

TEST_F(TunedProducts, EachLaunchHasItsKernelsTilingUnderEveryCandidate) {
  aten_.symbol_count = 2;
  add_layers(1, Expr::symbol(0, {.low = 2}, 128));
  add_layers(1, Expr::symbol(1, {.low = 2}, 256));
  for (int candidate = 0; candidate < kCandidates; ++candidate) {
    options_.candidates.assign(6, candidate);
    const Compiled compiled = untuned();
    ASSERT_EQ(compiled.launches.size(), 6);
    for (const KernelReport& launch : compiled.launches) {
      EXPECT_THAT(compiled.sources[launch.kernel], HasSubstr("// " + launch.schedule + "\n"));
    }
  }
}

TEST_F(TunedProducts, TheTilingsForOtherRowsDoNotDependOnThoseTraced) {
  aten_.symbol_count = 2;
  add_layers(1, Expr::symbol(0, {.low = 2}, 1024));
  add_layers(1, Expr::symbol(1, {.low = 2}, 1 << 20));
  options_.templates = Templates::Always;
  const std::vector<KernelReport> launches = untuned().launches;
  ASSERT_EQ(launches.size(), 6);
  EXPECT_EQ(launches[0].schedule, launches[3].schedule);
  EXPECT_EQ(launches[1].schedule, launches[4].schedule);
}

TEST_F(TunedProducts, AFailedTimingLeavesTheCostModelsChoice) {
  add_layers(1, 512);
  driver_.is_capturing = true;
  const Compiled tuned = tune("captured", [](const RecordedLaunch&) { return 1.0F; });
  EXPECT_EQ(tuned.launches.at(0).schedule,
            untuned().launches[0].schedule + "; not tuned: the stream is being captured");
}

}  // namespace
}  // namespace flyback
