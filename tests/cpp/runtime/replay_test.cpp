// Replay on the recording driver, whose kernels and products do real arithmetic here.
#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <random>

#include "fakes/recording_cublas_lt.h"
#include "fakes/recording_cudnn.h"
#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "plan_builder.h"
#include "runtime/counters.h"
#include "runtime/replay/arena.h"
#include "runtime/replay/stretches.h"

namespace flyback {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using Values = std::vector<HostValue>;

constexpr std::int64_t kWidth = 2;
constexpr int kWarmCalls = 5;

template <class T>
T argument(void** arguments, int index) {
  T value;
  std::memcpy(static_cast<void*>(&value), arguments[index], sizeof(T));
  return value;
}

// The plans take x[rows, kWidth], weights[kWidth, kWidth], an integer and a scalar on the CPU.
class ReplayTest : public testing::Test {
 protected:
  ReplayTest() {
    host.recycles = true;
    host.current_stream = &host;
    lt.workspace_bytes = 700;
    lt.dirties_workspace = true;
    driver.on_launch = [](const RecordedLaunch& launch, void** arguments) {
      if (launch.kernel != "mix") return;
      const auto addend = static_cast<float>(argument<std::int64_t>(arguments, 3)) + argument<float>(arguments, 4);
      for (unsigned at = 0; at < launch.blocks; ++at) {
        argument<float*>(arguments, 0)[at] =
            argument<float*>(arguments, 1)[at] / 2 - argument<float*>(arguments, 2)[at] / 4 + addend;
      }
    };
    host.callees = {[this](auto) { return Values{host.make_integer(random_offset += 4)}; },
                    [](auto) { return Values{}; }};
    b.device = Device::Cpu;
    scalar = b.input({2});
    b.device = Device::Cuda;
    inputs = {host.floats({2}, {1}, {0, 0}), nullptr, nullptr, nullptr};
    set_input(kX, new_x(3));
    set_input(kWeights, new_weights());
    set_input(kInteger, host.make_integer(1));
    x = b.input({rows, kWidth});
    weights = b.input({kWidth, kWidth});
    integer = b.integer_input();
  }

  void TearDown() override {
    executor.reset();
    plain.reset();
    host.release_outputs();
    for (const Values* values : {&inputs, &kept}) {
      for (HostValue value : *values) host.release(value);
    }
    EXPECT_EQ(host.live_values, 0);
    EXPECT_EQ(driver.live_graphs, 0);
  }

  enum Input : std::uint8_t { kScalar, kX, kWeights, kInteger };

  HostValue filled(std::int64_t height) {
    std::vector<float> elements(height * kWidth);
    for (float& element : elements) element = static_cast<float>(random() % 64) / 64;
    return host.floats({height, kWidth}, {kWidth, 1}, elements, Device::Cuda);
  }
  HostValue new_x(std::int64_t height) { return filled(height); }
  HostValue new_weights() { return filled(kWidth); }

  // The old one is kept, so that its address is not used again.
  void set_input(Input input, HostValue value) {
    if (inputs[input] != nullptr) kept.push_back(inputs[input]);
    inputs[input] = value;
  }

  // out = left / 2 - right / 4 + addend + the scalar's element, of which the first is always 0.
  Launch& mix(const TensorRef& out, const TensorRef& left, const TensorRef& right, const Expr& addend = 0,
              int element = 0) {
    Launch& launch = b.launch({pointer_to(out, {}, true),
                               pointer_to(left),
                               pointer_to(right),
                               size_of(addend),
                               {{Parameter::Kind::Scalar, DType::Float32, false, {}}, {scalar.buffer, element}}},
                              rows * kWidth);
    b.plan.kernels.back().name = "mix";
    return launch;
  }

  TensorRef multiply(const TensorRef& left) {
    TensorRef out = b.allocate({rows, kWidth});
    b.plan.steps.emplace_back(MatMul{out, left, weights, std::nullopt});
    return out;
  }

  // Each is a product and a kernel. It leaves `from` held.
  TensorRef layers(const TensorRef& from, int count) {
    TensorRef last = from;
    for (int layer = 0; layer < count; ++layer) {
      const TensorRef product = multiply(last);
      const TensorRef next = b.allocate({rows, kWidth});
      mix(next, product, last);
      b.release(product);
      if (layer > 0) b.release(last);
      last = next;
    }
    return last;
  }

  Expr reserve_random() {
    Expr offset = b.symbol();
    b.call(0, {Expr(4)}, {{Binding::Kind::Integer, -1, offset}}).routine = ReserveRandom{};
    return offset;
  }

  // Kernels that do nothing, each from one buffer of `bytes` to the next.
  TensorRef idle_chain(int count, std::int64_t bytes, std::int64_t blocks = 1) {
    TensorRef last = b.allocate({bytes / 4});
    for (int index = 0; index < count; ++index) {
      const TensorRef next = b.allocate({bytes / 4});
      b.launch({pointer_to(last), pointer_to(next, {}, true)}, blocks);
      b.release(last);
      last = next;
    }
    return last;
  }

  void finish(std::vector<Operand> outputs, ReplayMode mode = ReplayMode::On) {
    driver.declare(b.plan);
    plan = b.finish(std::move(outputs));
    executor = std::make_unique<Executor>(plan, 0, mode);
    plain = std::make_unique<Executor>(plan, 0, ReplayMode::Off);
  }

  Values run(const Executor& which) {
    Values shared;
    for (HostValue input : inputs) shared.push_back(host.share(input));
    return host.run(which, shared);
  }

  std::vector<std::vector<float>> values_from(const Executor& which, bool keeps_outputs) {
    std::vector<std::vector<float>> values;
    for (HostValue output : run(which)) {
      values.push_back(get(output).elements());
      if (keeps_outputs) kept.push_back(host.share(output));
    }
    host.release_outputs();
    return values;
  }

  // Compares one call with plain launches, and returns what the call counted.
  RunCounts call(bool keeps_outputs = false) {
    const std::int64_t offset = random_offset;
    const std::size_t at_start = driver.launches.size() + lt.calls.size();
    const auto expected = values_from(*plain, false);
    const std::size_t steps = driver.launches.size() + lt.calls.size() - at_start;
    random_offset = offset;
    const RunCounts before = run_counts();
    EXPECT_EQ(values_from(*executor, keeps_outputs), expected);
    EXPECT_EQ(driver.launches.size() + lt.calls.size(), at_start + 2 * steps);
    const RunCounts after = run_counts();
    return {after.kernel_launches - before.kernel_launches, after.library_calls - before.library_calls, 0,
            after.graph_replays - before.graph_replays, after.graph_captures - before.graph_captures};
  }

  RunCounts calls(int count, const std::function<void()>& before_each = [] {}, bool keeps_outputs = false) {
    RunCounts total;
    for (int index = 0; index < count; ++index) {
      before_each();
      total += call(keeps_outputs);
    }
    return total;
  }

  std::int64_t peak_of(const Executor& which) {
    host.peak_bytes = 0;
    for (int index = 0; index < kWarmCalls; ++index) {
      run(which);
      host.release_outputs();
    }
    return host.peak_bytes;
  }

  void make_random_plan();

  RecordingDriver driver;
  RecordingCublasLt lt;
  TestHost host;
  PlanBuilder b{{}, Device::Cuda};
  Expr rows = b.symbol();
  Expr integer;
  TensorRef scalar, x, weights;
  Values inputs, kept;
  std::mt19937 random{1};
  std::int64_t random_offset = 0;
  std::shared_ptr<const Plan> plan;
  std::unique_ptr<Executor> executor, plain;
};

TEST_F(ReplayTest, ASteadyCallIsOneGraphAndTwoAllocations) {
  finish({layers(x, 8)});
  EXPECT_EQ(calls(kWarmCalls).graph_captures, 1);
  const RunCounts counts = call();
  EXPECT_EQ(counts.graph_replays, 1);
  EXPECT_EQ(counts.kernel_launches, 8);
  EXPECT_EQ(counts.library_calls, 8);
  EXPECT_EQ(driver.patches, 0);
  host.events.clear();
  run(*executor);
  EXPECT_THAT(host.events, ElementsAre("allocate 1468", "allocate 24", "free 1468"));  // three blocks and a workspace
  EXPECT_EQ(driver.launches.back().stream, &host);
  EXPECT_THAT(describe_stretches(*plan), ElementsAre("GPU steps 1 to 16 of 16, with an arena of 768 bytes"));
}

TEST_F(ReplayTest, InputsThatMoveAndOutputsThatAreKeptNeedOneCapture) {
  const TensorRef last = layers(x, 8);
  finish({multiply(last)});
  const auto move = [&] { set_input(kX, new_x(3)); };
  EXPECT_EQ(calls(kWarmCalls, move, true).graph_captures, 1);
  HostValue early = kept.back();
  const std::vector<float> values = get(early).elements();
  driver.patches = 0;
  const RunCounts counts = calls(50, move, true);
  EXPECT_EQ(counts.graph_replays, 50);
  EXPECT_EQ(counts.graph_captures, 0);
  EXPECT_LE(driver.patches, 2 * 50);
  EXPECT_EQ(get(early).elements(), values);
}

TEST_F(ReplayTest, ValuesArePatchedAndLaunchAttributesStay) {
  const TensorRef y = layers(x, 2);
  mix(y, y, x, integer);
  mix(y, y, x, reserve_random());
  mix(y, y, x, 0, 1);
  const LaunchNeeds needs{.shared_bytes = 64, .cluster = {2, 1, 1}, .is_cooperative = true, .starts_early = true};
  b.plan.kernels.back().needs = needs;
  finish({y});
  const auto change = [&] {
    set_input(kInteger, host.make_integer(random_offset));
    ++reinterpret_cast<float*>(get(inputs[kScalar]).data)[1];
  };
  EXPECT_EQ(calls(kWarmCalls, change).graph_captures, 1);
  driver.patches = 0;
  EXPECT_EQ(calls(10, change).graph_replays, 10);
  EXPECT_EQ(driver.patches, 30);
  EXPECT_EQ(driver.launches.back().needs, needs);
}

TEST_F(ReplayTest, ATensorMapFollowsItsTensor) {
  const TensorRef y = layers(x, 4);
  b.launch({{{Parameter::Kind::Map, DType::Float32, false, {}}, {x.buffer, 0}}}, 1).maps = {{{integer}, {}, {4}}};
  finish({y});
  calls(kWarmCalls, [&] { set_input(kX, new_x(3)); });
  set_input(kX, new_x(3));
  EXPECT_EQ(call().graph_replays, 1);
  EXPECT_THAT(driver.launches.back().arguments, ElementsAre(reinterpret_cast<std::uintptr_t>(get(inputs[kX]).data)));
  set_input(kInteger, host.make_integer(5));
  run(*executor);
  driver.maps.clear();
  set_input(kInteger, host.make_integer(6));
  run(*executor);
  EXPECT_THAT(driver.maps.at(0).sizes, ElementsAre(6));
}

TEST_F(ReplayTest, LayersThatShareAPlanGetAGraphEach) {
  finish({layers(x, 4)});
  Values sets;
  for (int layer = 0; layer < 12; ++layer) sets.push_back(kept.emplace_back(new_weights()));
  std::size_t turn = 0;
  const auto next_layer = [&] { set_input(kWeights, host.share(sets[turn++ % sets.size()])); };
  EXPECT_EQ(calls(36, next_layer).graph_captures, 12);
  EXPECT_EQ(calls(24, next_layer).graph_replays, 24);
}

TEST_F(ReplayTest, EachStreamHasItsOwnGraph) {
  finish({layers(x, 4)});
  const auto swap = [&] { host.current_stream = host.current_stream == &host ? static_cast<void*>(&b) : &host; };
  EXPECT_EQ(calls(2 * kWarmCalls, swap).graph_captures, 2);
  EXPECT_EQ(calls(6, swap).graph_replays, 6);
  EXPECT_EQ(executor->replay_failure(), "");
}

TEST_F(ReplayTest, ARunThatOverlapsAReplayTouchesNeitherItsGraphNorItsMemory) {
  const TensorRef y = layers(x, 4);
  mix(y, y, x, integer);
  finish({y});
  calls(kWarmCalls);
  const auto expected = values_from(*plain, false);
  bool has_interrupted = false;
  driver.on_launch = [&, compute = driver.on_launch](const RecordedLaunch& launch, void** arguments) {
    compute(launch, arguments);
    if (std::exchange(has_interrupted, true)) return;
    set_input(kInteger, host.make_integer(9));
    EXPECT_GT(calls(kWarmCalls).graph_replays, 0);
  };
  EXPECT_EQ(values_from(*executor, false), expected);
}

TEST_F(ReplayTest, TheCallersCaptureGetsPlainLaunches) {
  finish({layers(x, 4)});
  calls(kWarmCalls);
  driver.is_capturing = true;
  const RunCounts counts = calls(kWarmCalls);
  EXPECT_EQ(counts.graph_replays + counts.graph_captures, 0);
  driver.is_capturing = false;
  EXPECT_EQ(call().graph_replays, 1);
  driver.is_capturing = true;  // and graphs may be destroyed during one
}

TEST_F(ReplayTest, AnyFailureEndsReplayForGoodAndIsReported) {
  const TensorRef y = layers(x, 4);
  mix(y, y, x, reserve_random());
  for (const char* failing : {"begin", "kernel", "end", "instantiate", "patch", "launch"}) {
    SCOPED_TRACE(failing);
    finish({y});
    driver.failing_graph_call = failing;
    EXPECT_EQ(calls(kWarmCalls + 1).graph_replays, 0);
    EXPECT_THAT(executor->replay_failure(), HasSubstr("a fake failure"));
    driver.failing_graph_call.clear();
    const RunCounts counts = calls(kWarmCalls);
    EXPECT_EQ(counts.graph_replays + counts.graph_captures, 0);
    EXPECT_EQ(driver.live_graphs, 0);
  }
}

TEST_F(ReplayTest, ATrialFindsAFailureInTheFirstRun) {
  const TensorRef y = layers(x, 4);
  finish({y}, ReplayMode::Trial);
  EXPECT_EQ(call().graph_captures, 1);
  EXPECT_EQ(executor->replay_failure(), "");
  finish({y}, ReplayMode::Trial);
  driver.failing_graph_call = "end";
  call();
  EXPECT_THAT(executor->replay_failure(), HasSubstr("cannot capture a CUDA graph"));
}

TEST_F(ReplayTest, NewSizesAreNeverCapturedAndBriefOnesRarely) {
  finish({layers(x, 3)});
  lt.dirties_workspace = false;
  std::int64_t height = 3;
  EXPECT_EQ(calls(40, [&] { set_input(kX, new_x(++height)); }).graph_captures, 0);
  // Each size goes just after it could be captured.
  int turn = 0;
  const auto brief = [&] {
    if (turn++ % 4 == 0) set_input(kX, new_x(1 + turn / 4 % 40));
  };
  EXPECT_GT(calls(400, brief).graph_captures, 10);
  EXPECT_LE(calls(400, brief).graph_captures, 12);  // for 100 changes of size
  EXPECT_LE(driver.live_graphs, 2 * 48);
}

TEST_F(ReplayTest, TheGraphsOfOneSizeAreBounded) {
  finish({layers(x, 3)});
  int turn = 0;
  const RunCounts counts = calls(600, [&] {
    if (turn++ % 10 == 0) set_input(kWeights, new_weights());
  });
  EXPECT_GT(counts.graph_captures, 48);
  EXPECT_EQ(driver.live_graphs, 2 * 48);
}

TEST_F(ReplayTest, AStretchEndsBeforeALargeResult) {
  constexpr std::int64_t kBytes = 2 << 20;
  const TensorRef small = b.allocate({4});
  const TensorRef last = idle_chain(10, kBytes);
  b.launch({pointer_to(last), pointer_to(small, {}, true)}, 1);
  b.release(last);
  const TensorRef logits = b.allocate({2 * kBytes});
  b.launch({pointer_to(small), pointer_to(logits, {}, true)}, 1);
  finish({logits});
  EXPECT_THAT(describe_stretches(*plan), ElementsAre(HasSubstr("GPU steps 1 to 11 of 12")));
  EXPECT_EQ(peak_of(*executor), peak_of(*plain));
  EXPECT_GT(driver.graph_launches, 0);
}

TEST_F(ReplayTest, ThePeakMayRiseByAFewPercentOfTheWeights) {
  const auto stretch_with = [&](std::int64_t weight_bytes) {
    b.plan.steps.clear();
    const TensorRef table = b.input({weight_bytes / 4});
    const TensorRef result = idle_chain(10, 2 << 20);
    b.release(table);
    return describe_stretches(*b.finish({result})).at(0);
  };
  EXPECT_THAT(stretch_with(1 << 20), HasSubstr("would raise the peak"));
  EXPECT_THAT(stretch_with(100 << 20), HasSubstr("GPU steps 1 to 10 of 10"));
}

TEST_F(ReplayTest, ExplainsWhyNothingIsReplayed) {
  const auto reason = [&](int count, std::int64_t bytes) {
    b.plan.steps.clear();
    return describe_stretches(*b.finish({idle_chain(count, bytes, 1 << 20)})).at(0);
  };
  EXPECT_THAT(reason(5, 64), HasSubstr("none: it has fewer than 6 GPU steps in a row"));
  EXPECT_THAT(reason(10, 1 << 27), HasSubstr("none: its steps are large"));
}

TEST_F(ReplayTest, RunningOutOfMemoryLeavesItUsable) {
  finish({layers(x, 4)});
  calls(kWarmCalls);
  const int live = host.live_values;
  const std::int64_t limit = std::exchange(host.memory_limit, 100);
  EXPECT_THROW(run(*executor), std::bad_alloc);
  EXPECT_EQ(host.live_values, live);
  host.memory_limit = limit;
  EXPECT_EQ(call().graph_replays, 1);
}

TEST_F(ReplayTest, AForkedChildLeavesTheDriverAlone) {
  finish({layers(x, 4)});
  calls(kWarmCalls);
  const pid_t child = fork();
  if (child == 0) {
    executor.reset();
    _exit(driver.live_graphs);
  }
  int status = 0;
  waitpid(child, &status, 0);
  EXPECT_EQ(WEXITSTATUS(status), 2);
}

TEST_F(ReplayTest, ConvolutionsAreCapturedWithTheirWorkspace) {
  RecordingCudnn dnn;
  for (auto& [mode, engines] : dnn.engines) {
    for (FakeEngine& engine : engines) engine.workspace_bytes = 1000;
  }
  const Layout image{{1, kWidth, rows, 1}, {rows * kWidth, 1, kWidth, kWidth}, 0};
  const TensorRef filters{weights.buffer, {{kWidth, kWidth, 1, 1}, {kWidth, 1, kWidth, kWidth}, 0}};
  TensorRef last{x.buffer, image};
  for (int layer = 0; layer < 6; ++layer) {
    const TensorRef out = b.buffer(image.sizes, image.strides);
    b.call(-1, {last, filters}, {b.tensor_binding(out)}).routine = Convolution{{1, 1}, {0, 0}, {1, 1}, {0, 0}};
    b.release(std::exchange(last, out));
  }
  finish({last});
  peak_of(*executor);
  dnn.calls.clear();
  driver.graph_launches = 0;
  HostValue out = run(*executor)[0];
  EXPECT_EQ(driver.graph_launches, 1);
  ASSERT_EQ(dnn.calls.size(), 6);
  const auto pointers = [&](int at) { return dnn.calls[at].pack.values.at(Cudnn::kPackPointers); };
  EXPECT_EQ(pointers(0)[0], reinterpret_cast<std::int64_t>(get(inputs[kX]).data));
  EXPECT_EQ(pointers(1)[0], pointers(0)[2]);
  EXPECT_EQ(pointers(5)[2], reinterpret_cast<std::int64_t>(get(out).data));
  EXPECT_THAT(dnn.calls[5].pack.values.at(Cudnn::kPackWorkspace),
              ElementsAre(std::min(pointers(0)[2], pointers(1)[2]) + 512));
  set_input(kX, new_x(0));
  EXPECT_THAT([&] { run(*executor); }, throws<InputError>("the input is too small"));
}

void ReplayTest::make_random_plan() {
  b.plan.steps.clear();
  std::vector<TensorRef> live{layers(x, 1)};
  const auto any = [&] { return random() % 8 == 0 ? x : live[random() % live.size()]; };
  for (int step = 0; step < 40; ++step) {
    const auto kind = random() % 32;
    if (kind == 0) {
      b.call(1, {live.back()}, {});
    } else if (kind < 10) {
      live.push_back(multiply(any()));
    } else if (kind < 16) {
      const TensorRef heir = b.buffer({rows, kWidth});
      b.plan.steps.emplace_back(Reuse{heir.buffer, std::exchange(live.back(), heir).buffer});
      mix(heir, heir, any(), kind == 10 ? reserve_random() : Expr(0));
    } else {
      const TensorRef out = b.allocate({rows, kWidth});
      mix(out, any(), any(), kind == 16 ? integer : Expr(1), kind == 17 ? 1 : 0);
      live.push_back(out);
    }
    while (live.size() > 1 + random() % 6) {
      std::swap(live[random() % live.size()], live.back());
      b.release(live.back());
      live.pop_back();
    }
  }
  finish({live.begin(), live.end()});
}

TEST_F(ReplayTest, RandomPlansUnderRandomMovesMatchPlainLaunches) {
  std::int64_t replays = 0;
  for (unsigned seed = 0; seed < 8 && !HasFailure(); ++seed) {
    SCOPED_TRACE(seed);
    random.seed(seed);
    make_random_plan();
    for (int turn = 0; turn < 60; ++turn) {
      if (random() % 4 == 0) set_input(kX, new_x(get(inputs[kX]).sizes[0]));
      if (random() % 15 == 0) set_input(kX, new_x(static_cast<std::int64_t>(random() % 4) * 20));
      if (random() % 20 == 0) set_input(kWeights, new_weights());
      if (random() % 3 == 0) set_input(kInteger, host.make_integer(turn));
      if (random() % 3 == 0) set_input(kScalar, host.floats({2}, {1}, {0, static_cast<float>(turn)}));
      replays += call(random() % 3 == 0).graph_replays;
    }
    EXPECT_EQ(executor->replay_failure(), "");
  }
  EXPECT_GT(replays, 200);
}

TEST(ArenaTest, BlocksShareMemoryOnlyAtDifferentTimes) {
  std::vector<ArenaBlock> blocks{{10, 0, 1}, {30, 1, 2}, {10, 2, 3}, {20, 3, 4}, {10, 3, 3}};
  EXPECT_EQ(pack_arena(blocks), 40);
  Sizes offsets;
  for (const ArenaBlock& block : blocks) offsets.push_back(block.offset);
  EXPECT_THAT(offsets, ElementsAre(30, 0, 30, 0, 20));
}

}  // namespace
}  // namespace flyback
