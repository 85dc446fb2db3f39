#include "runtime/executor.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "fakes/test_host.h"
#include "plan_builder.h"
#include "runtime/counters.h"

namespace flyback {
namespace {

using testing::Contains;
using testing::ElementsAre;
using Values = std::vector<HostValue>;

class ExecutorTest : public testing::Test {
 protected:
  void TearDown() override {
    host.release_outputs();
    EXPECT_EQ(host.live_values, 0);
  }

  HostValue empty(Sizes sizes, Sizes strides, DType dtype = DType::Float32, Device device = Device::Cpu) {
    return host.tensor(dtype, device, std::move(sizes), std::move(strides));
  }

  TestHost host;
  PlanBuilder b;
};

TEST_F(ExecutorTest, OutputsAreInputsViewsIntegersOrNone) {
  const Expr n = b.symbol();
  const TensorRef x = b.input({n, 2});
  const TensorRef column{x.buffer, {{n}, {2}, 1}};
  const Executor executor(b.finish({x, column, column, n * 3, std::monostate()}));
  for (const int rows : {2, 3, 3}) {
    HostValue input = host.floats({rows, 2}, {2, 1}, {0, 1, 2, 3, 4, 5});
    const Values outputs = host.run(executor, {input});
    EXPECT_EQ(outputs[0], input);
    EXPECT_EQ(get(outputs[1]).elements().back(), 2 * rows - 1);
    EXPECT_EQ(outputs[2], outputs[1]);
    EXPECT_EQ(get(outputs[3]).integer, rows * 3);
    EXPECT_EQ(outputs[4], nullptr);
  }
}

TEST_F(ExecutorTest, BadInputsAreNamedWithWhatWasExpected) {
  const Expr n = b.symbol(2);
  b.input({n});
  b.input({n * 2});
  const Executor executor(b.finish());
  const auto second = [&](HostValue value) {
    return [&, value] { host.run(executor, {empty({3}, {1}), host.share(value)}); };
  };
  const std::vector<std::pair<HostValue, std::string>> cases{
      {empty({5}, {1}), "input 1: expected f32[6] on cpu, but got f32[5] on cpu"},
      {empty({6}, {1}, DType::Float16), "but got f16[6] on cpu"},
      {empty({6}, {1}, DType::Float32, Device::Cuda), "but got f32[6] on cuda"},
      {empty({6, 1}, {1, 1}), "but got f32[6, 1] on cpu"},
      {host.make_integer(6), "but got an integer"}};
  for (const auto& [value, message] : cases) {
    EXPECT_THAT(second(value), throws<InputError>(message));
    host.release(value);
  }
  EXPECT_THAT([&] { host.run(executor, {empty({3}, {1})}); }, throws<InputError>("expected 2 inputs, but got 1"));
  EXPECT_THAT(([&] { host.run(executor, {empty({1}, {1}), empty({2}, {1})}); }),
              throws<InputError>("size 0 to be at least 2"));
}

TEST_F(ExecutorTest, StridesOfUnitDimsAndEmptyTensorsDoNotCount) {
  const Executor executor(b.finish({b.input({b.symbol(), 1, 2})}));
  for (HostValue input : {empty({2, 1, 2}, {2, 9, 1}), empty({0, 1, 2}, {7, 7, 7})}) {
    EXPECT_EQ(host.run(executor, {input})[0], input);
  }
}

TEST_F(ExecutorTest, AnInputWithOtherStridesIsCopied) {
  const Expr n = b.symbol();
  const Executor executor(b.finish({b.input({2, n})}));
  const TestValue& output = get(host.run(executor, {host.floats({2, 3}, {1, 2}, {1, 2, 3, 4, 5, 6})})[0]);
  EXPECT_THAT(output.strides, ElementsAre(3, 1));
  EXPECT_THAT(output.elements(), ElementsAre(1, 2, 3, 4, 5, 6));
}

TEST_F(ExecutorTest, ACopyNeverStandsInForAWrittenInput) {
  b.call(0, {b.input({2})}, {});
  const Executor executor(b.finish());
  EXPECT_THAT([&] { host.run(executor, {empty({2}, {2})}); }, throws<InputError>("writes to this input"));
}

TEST_F(ExecutorTest, ACopyNeverLosesAnInputsElements) {
  const Executor executor(b.finish({b.input({2}, {0})}));
  EXPECT_THAT([&] { host.run(executor, {empty({2}, {1})}); }, throws<InputError>("strides overlap"));
}

TEST_F(ExecutorTest, MemoryComesAndGoesInThePlansOrder) {
  const TensorRef x = b.input({1});
  const TensorRef first = b.allocate({2});
  b.release(x);
  const TensorRef second = b.allocate({3});
  b.release(first);
  const Executor executor(b.finish({second}));
  host.run(executor, {empty({1}, {1})});
  EXPECT_THAT(host.events, ElementsAre("allocate 4", "allocate 8", "free 4", "allocate 12", "free 8"));
}

TEST_F(ExecutorTest, ManySingleElementsShareOneAllocationUnlessTheHostSeesThem) {
  for (int k = 0; k < 20; ++k) b.release(b.allocate({}));
  const Executor executor(b.finish({b.allocate({})}));
  host.run(executor, {});
  EXPECT_THAT(host.events, ElementsAre("allocate 1344", "allocate 4", "free 1344"));
}

TEST_F(ExecutorTest, ReusedMemoryGetsAViewOnlyWhenTheHostSeesIt) {
  TensorRef tensor = b.allocate({6});
  for (const Shape& sizes : {Shape{2, 3}, Shape{3, 2}, Shape{3, 2}}) {
    const TensorRef next = b.buffer(sizes);
    b.plan.steps.emplace_back(Reuse{next.buffer, tensor.buffer});
    tensor = next;
  }
  b.call(0, {tensor}, {});
  host.callees = {[](auto) { return Values(); }};
  EXPECT_THAT(get(host.run(Executor(b.finish({tensor})), {})[0]).sizes, ElementsAre(3, 2));
  EXPECT_THAT(host.events, ElementsAre("allocate 24", "view", "call op0"));
}

TEST_F(ExecutorTest, AHostCallDefinesSizesForLaterSteps) {
  const Expr n = b.integer_input();
  const Expr found = b.symbol();
  b.call(0, {n + 1}, {b.tensor_binding(b.buffer({found})), Binding()});
  const Executor executor(b.finish({b.allocate({found + n})}));
  std::int64_t extra = 0;
  host.callees = {
      [&](auto operands) { return Values{empty({*get(operands[0]).integer + extra}, {1}), empty({}, {})}; }};
  for (extra = 0; extra < 3; ++extra) {
    EXPECT_THAT(get(host.run(executor, {host.make_integer(4)})[0]).sizes, ElementsAre(9 + extra));
  }
}

TEST_F(ExecutorTest, AResultIsCopiedIntoStridesWithZerosAndGaps) {
  const TensorRef result = b.buffer({2, 2}, {0, 3});
  b.call(0, {}, {b.tensor_binding(result)}).is_library = true;
  host.callees = {[&](auto) { return Values{host.floats({2, 2}, {2, 1}, {7, 8, 7, 8})}; }};
  const TestValue& output = get(host.run(Executor(b.finish({result})), {})[0]);
  EXPECT_THAT(output.strides, ElementsAre(0, 3));
  EXPECT_THAT(output.elements(), ElementsAre(7, 8, 7, 8));
}

TEST_F(ExecutorTest, AFallbacksResultThatIsOnlyReturnedKeepsItsStrides) {
  const TensorRef result = b.buffer({2, 2}, {1, 2});
  b.call(0, {}, {b.tensor_binding(result)});
  host.callees = {[&](auto) { return Values{host.floats({2, 2}, {2, 1}, {1, 2, 3, 4})}; }};
  EXPECT_THAT(get(host.run(Executor(b.finish({result})), {})[0]).strides, ElementsAre(2, 1));
}

TEST_F(ExecutorTest, AFailureReleasesEverythingAndTheNextRunWorks) {
  const TensorRef x = b.input({2});
  b.allocate({100});
  const TensorRef result = b.buffer({2});
  b.call(0, {TensorRef{x.buffer, {{1}, {1}, 1}}}, {b.tensor_binding(result)});
  const Executor executor(b.finish({result}));
  const auto run = [&] { return host.run(executor, {empty({2}, {1})}); };

  host.callees = {[](auto) -> Values { throw std::logic_error("from the op"); }};
  EXPECT_THAT(run, throws<std::logic_error>("from the op"));
  host.callees = {[&](auto) { return Values{empty({3}, {1})}; }};
  EXPECT_THAT(run, throws<InputError>("result 0 of op0: expected f32[2] on cpu, but got f32[3] on cpu"));
  host.callees = {[&](auto) { return Values{host.floats({2}, {1}, {4, 5})}; }};
  host.memory_limit = 100;
  EXPECT_THROW(run(), std::bad_alloc);
  EXPECT_EQ(host.live_values, 0);

  host.memory_limit = 400;
  EXPECT_THAT(get(run()[0]).elements(), ElementsAre(4, 5));
}

TEST_F(ExecutorTest, AHostCallMayRunThePlanAgain) {
  const Expr depth = b.integer_input();
  b.call(0, {depth}, {});
  const Executor executor(b.finish({depth * 10}));
  std::vector<std::int64_t> inner;
  host.callees = {[&](auto operands) {
    const std::int64_t left = *get(operands[0]).integer;
    if (left > 0) inner.push_back(*get(host.run(executor, {host.make_integer(left - 1)})[0]).integer);
    return Values();
  }};
  EXPECT_EQ(get(host.run(executor, {host.make_integer(3)})[0]).integer, 30);
  EXPECT_THAT(inner, ElementsAre(0, 10, 20));
}

TEST_F(ExecutorTest, ThreadsShareAnExecutor) {
  const Executor executor(b.finish({b.allocate({b.integer_input() + 1})}));
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&, thread] {
      TestHost own;
      for (int run = 0; run < 200; ++run) {
        EXPECT_THAT(get(own.run(executor, {own.make_integer(thread)})[0]).sizes, ElementsAre(thread + 1));
      }
    });
  }
}

TEST_F(ExecutorTest, CallsAreCountedByKind) {
  const TensorRef x = b.input({2, 2});
  const TensorRef out = b.allocate({2, 2});
  b.plan.steps.emplace_back(MatMul{out, x, x, TensorRef{x.buffer, {{2}, {1}, 2}}, false});
  b.call(0, {}, {});
  b.call(0, {}, {}).is_library = true;
  host.callees = {[](auto) { return Values(); }};
  const RunCounts before = run_counts();
  const Values outputs = host.run(Executor(b.finish({out})), {host.floats({2, 2}, {2, 1}, {1, 2, 3, 4})});
  EXPECT_THAT(get(outputs[0]).elements(), ElementsAre(10, 14, 18, 26));
  EXPECT_THAT(host.events, Contains("matmul"));
  EXPECT_EQ(run_counts().library_calls - before.library_calls, 2);
  EXPECT_EQ(run_counts().fallback_calls - before.fallback_calls, 1);
}

TEST_F(ExecutorTest, AMalformedPlanIsRefusedBeforeItRuns) {
  const TensorRef x = b.input({2});
  b.release(x);
  EXPECT_THAT([&] { Executor(b.finish({x})); }, throws<InternalError>("uses b0 while it is empty"));
  EXPECT_THAT([&] { Executor(b.finish({b.symbol()})); }, throws<InternalError>("before it is known"));
}

}  // namespace
}  // namespace flyback
