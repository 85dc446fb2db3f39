#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <bit>
#include <numeric>

#include "fakes/recording_cublas_lt.h"
#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "plan_builder.h"
#include "runtime/counters.h"
#include "runtime/cuda/devices.h"

namespace flyback {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using Values = std::vector<HostValue>;

constexpr Assumptions kAligned{.multiple_of_16 = true};
constexpr Assumptions kNarrow{.fits_32_bits = true};
constexpr std::int64_t kHuge = std::int64_t{1} << 33;

class CudaTest : public testing::Test {
 protected:
  void TearDown() override {
    host.release_outputs();
    EXPECT_EQ(host.live_values, 0);
    EXPECT_EQ(lt.live_descriptors, 0);
  }

  HostValue on_gpu(std::int64_t size, std::int64_t offset = 0) {
    return host.tensor(DType::Float32, Device::Cuda, {size}, {1}, offset);
  }

  static std::uint64_t address(HostValue value) { return reinterpret_cast<std::uintptr_t>(get(value).data); }

  RecordingDriver driver;
  RecordingCublasLt lt;
  TestHost host;
  PlanBuilder b{{}, Device::Cuda};
};

TEST_F(CudaTest, ArgumentsArePackedByTheirAssumptions) {
  const TensorRef x = b.input({8});
  const Expr n = b.integer_input();
  const Expr one = b.integer_input();
  b.device = Device::Cpu;
  const TensorRef scalars = b.input({2});
  b.device = Device::Cuda;
  b.launch({pointer_to({x.buffer, {{4}, {1}, 4}}, kAligned),
            size_of(one, {.equal_to_1 = true}),
            size_of(-n, kNarrow),
            size_of(n, kNarrow, Parameter::Kind::Reach),
            size_of(n * kHuge),
            {{Parameter::Kind::Scalar, DType::Float32, false, {}}, {scalars.buffer, 1}}},
           n + 1);
  driver.signatures["k"] = {8, 4, 8, 4};
  host.current_stream = &driver;
  const Values outputs = host.run(Executor(b.finish({x}), 0), {on_gpu(8), host.make_integer(5), host.make_integer(1),
                                                               host.floats({2}, {1}, {0, 2.5})});
  ASSERT_EQ(driver.launches.size(), 1);
  const RecordedLaunch& launch = driver.launches[0];
  EXPECT_THAT(launch.arguments, ElementsAre(address(outputs[0]) + 16, static_cast<std::uint32_t>(-5), 5 * kHuge,
                                            std::bit_cast<std::uint32_t>(2.5F)));
  EXPECT_EQ(launch.blocks, 6);
  EXPECT_EQ(launch.threads, 128);
  EXPECT_EQ(launch.stream, &driver);
}

TEST_F(CudaTest, AFailedGuardConsumesNothingAndReportsTheFacts) {
  const TensorRef x = b.input({4});
  const Expr n = b.integer_input();
  const Expr one = b.integer_input();
  b.launch({pointer_to(x, kAligned), size_of(n, kAligned), size_of(one, {.equal_to_1 = true}),
            size_of(n * 1024, kNarrow, Parameter::Kind::Reach)},
           1);
  const Executor executor(b.finish(), 0);
  const auto refusal = [&](std::int64_t offset, std::int64_t size, std::int64_t unit) {
    Values inputs{on_gpu(4, offset), host.make_integer(size), host.make_integer(unit)};
    Facts facts;
    EXPECT_FALSE(executor.run(host, inputs, {}, &facts));
    for (HostValue input : inputs) host.release(input);
    return facts;
  };
  const auto of = Assumptions::of;
  EXPECT_EQ(refusal(1, 16, 1), (Facts{{of(16), of(1)}, {false, true, true}, true}));
  EXPECT_EQ(refusal(0, 17, 1), (Facts{{of(17), of(1)}, {true, true, true}, true}));
  EXPECT_EQ(refusal(0, 16, 2), (Facts{{of(16), of(2)}, {true, true, true}, true}));
  EXPECT_EQ(refusal(0, 1 << 21, 1), (Facts{{of(16), of(1)}, {true, true, true}, false}));
  EXPECT_THAT(driver.launches, IsEmpty());
  host.run(executor, {on_gpu(4), host.make_integer(32), host.make_integer(1)});
  EXPECT_EQ(driver.launches.size(), 1);
}

TEST_F(CudaTest, AMisalignedResultIsCopied) {
  const TensorRef result = b.buffer({2});
  b.call(0, {}, {b.tensor_binding(result)});
  b.launch({pointer_to(result, kAligned)}, 1);
  driver.declare(b.plan);
  host.callees = {[&](auto) { return Values{host.floats({2}, {1}, {3, 4}, Device::Cuda, 1)}; }};
  HostValue output = host.run(Executor(b.finish({result}), 0), {})[0];
  EXPECT_THAT(get(output).elements(), ElementsAre(3, 4));
  EXPECT_EQ(address(output) % 16, 0);
  EXPECT_THAT(driver.launches.at(0).arguments, ElementsAre(address(output)));
}

TEST_F(CudaTest, OnlyLaunchesWithWorkRunAndCount) {
  b.launch({}, b.integer_input());
  const Executor executor(b.finish(), 0);
  const std::int64_t before = run_counts().kernel_launches;
  host.run(executor, {host.make_integer(0)});
  host.run(executor, {host.make_integer(1)});
  EXPECT_THAT([&] { host.run(executor, {host.make_integer(kHuge)}); }, throws<InputError>("too large"));
  EXPECT_EQ(driver.launches.size(), 1);
  EXPECT_EQ(run_counts().kernel_launches - before, 1);
}

TEST_F(CudaTest, ModulesAreLoadedOnceForEachDeviceEvenDuringACapture) {
  driver.is_capturing = true;
  b.launch({}, 1);
  b.launch({}, 1);
  for (const int device : {0, 0, 1}) host.run(Executor(b.finish(), device), {});
  EXPECT_EQ(driver.modules_loaded, 2);
  EXPECT_EQ(RecordingDriver::capture_mode, 0);
}

TEST_F(CudaTest, TheContextIsSwitchedAndRestored) {
  b.launch({}, 1);
  const Executor executor(b.finish(), 1);
  for (const int current : {-1, 0, 1}) {
    RecordingDriver::current_device = current;
    host.run(executor, {});
    EXPECT_EQ(driver.launches.back().device, 1);
    EXPECT_EQ(RecordingDriver::current_device, current);
  }
}

TEST_F(CudaTest, AHostCallMayChangeTheStreamAndTheDevice) {
  b.launch({}, 1);
  b.call(0, {}, {});
  b.launch({}, 1);
  host.callees = {[&](auto) {
    host.current_stream = &host;
    RecordingDriver::current_device = 1;
    return Values();
  }};
  host.run(Executor(b.finish(), 0), {});
  EXPECT_EQ(driver.launches.at(0).stream, nullptr);
  EXPECT_EQ(driver.launches.at(1).stream, &host);
}

TEST_F(CudaTest, DriverFailuresNameTheKernelAndTheCure) {
  b.launch({pointer_to(b.allocate({4}))}, 1);
  EXPECT_THAT([&] { Executor(b.finish(), -1); }, throws<InputError>("compiled for a GPU"));
  driver.load_result = CudaDriver::kNoBinaryForGpu;
  EXPECT_THAT([&] { Executor(b.finish(), 0); }, throws<ToolchainError>("update the driver"));
  driver.load_result = 0;
  driver.launch_result = CudaDriver::kLaunchFailed;
  EXPECT_THAT([&] { host.run(Executor(b.finish(), 0), {}); }, throws<ToolchainError>("cannot launch k"));
  EXPECT_EQ(RecordingDriver::current_device, -1);
}

TEST_F(CudaTest, DevicesAreDescribedOrRefusedWithAReason) {
  driver.multiprocessors = 114;
  EXPECT_EQ(cuda_target(1).compute_capability, 90);
  EXPECT_EQ(cuda_target(1).multiprocessors, 114);
  EXPECT_THAT(describe_cuda_runtime(),
              ElementsAre("CUDA driver: supports CUDA 13.0", HasSubstr("cuda:0: Fake GPU, sm_90"), HasSubstr("cuda:1"),
                          "cuBLASLt: 13.1.0"));
  EXPECT_THAT([] { cuda_target(2); }, throws<InputError>("no cuda:2"));
  driver.compute_capability = 75;
  EXPECT_THAT([] { cuda_target(0); }, throws<ToolchainError>("needs sm_80"));
  driver.version = 11080;
  EXPECT_THAT([] { cuda_target(0); }, throws<ToolchainError>("too old: it supports CUDA 11.8"));
  driver.init_result = CudaDriver::kNoDevice;
  EXPECT_THAT(describe_cuda_runtime()[0], HasSubstr("CUDA_VISIBLE_DEVICES"));
}

class MatMulTest : public CudaTest {
 protected:
  // The sizes and strides of a tensor.
  using Form = std::pair<Sizes, Sizes>;

  // Runs one product on the fake GPU, and expects what the host's own gives.
  void expect_product(const Form& out, const Form& left, const Form& right, bool has_bias = false) {
    const auto run = [&](Device device) {
      PlanBuilder plan{{}, device};
      Values inputs;
      const auto shape = [](const Sizes& sizes) { return Shape(sizes.begin(), sizes.end()); };
      const auto input = [&](const Form& form) {
        std::vector<float> values(256);
        std::iota(values.begin(), values.end(), inputs.size() + 1);
        inputs.push_back(host.floats(form.first, form.second, values, device));
        return plan.input(shape(form.first), shape(form.second));
      };
      MatMul step{plan.allocate(shape(out.first), shape(out.second)), input(left), input(right), std::nullopt, false};
      if (has_bias) step.bias = input({{out.first.back()}, {1}});
      plan.plan.steps.emplace_back(step);
      return get(host.run(Executor(plan.finish({step.out}), 0), inputs)[0]).elements();
    };
    EXPECT_EQ(run(Device::Cuda), run(Device::Cpu)) << join(left.first) << " by " << join(right.first);
  }

  // Dense and padded, by rows and by columns. A dim of size 1 gets strides that the library would refuse.
  static std::vector<Form> forms(std::int64_t rows, std::int64_t columns) {
    std::vector<Form> forms;
    for (const Sizes& strides : {Sizes{columns, 1}, Sizes{columns + 3, 1}, Sizes{1, rows}, Sizes{1, rows + 2}}) {
      forms.push_back({{rows, columns}, {rows == 1 ? 0 : strides[0], columns == 1 ? 0 : strides[1]}});
    }
    return forms;
  }

  // out[n, 4] = x[n, 4] @ w[4, 4] + bias, `count` times over.
  std::shared_ptr<const Plan> linear(int count, bool allow_tf32 = false) {
    const Expr n = b.symbol();
    const MatMul step{b.allocate({n, 4}), b.input({n, 4}), b.input({4, 4}), b.input({4}), allow_tf32};
    b.plan.steps.insert(b.plan.steps.end(), count, step);
    return b.finish({step.out});
  }

  Values linear_inputs(std::int64_t rows, float bias = 0, std::int64_t offset = 0) {
    const std::vector<float> zeros(4 * rows + 16);
    return {host.floats({rows, 4}, {4, 1}, zeros, Device::Cuda, offset),
            host.floats({4, 4}, {4, 1}, zeros, Device::Cuda),
            host.floats({4}, {1}, std::vector(4, bias), Device::Cuda)};
  }
};

TEST_F(MatMulTest, EveryLayoutGivesTheProduct) {
  for (const std::int64_t m : {1, 2}) {
    for (const std::int64_t n : {1, 3}) {
      for (const std::int64_t k : {1, 4}) {
        for (const Form& left : forms(m, k)) {
          for (const Form& right : forms(k, n)) {
            expect_product(forms(m, n)[0], left, right);
            expect_product(forms(m, n)[1], left, right, true);
          }
        }
      }
    }
  }
}

TEST_F(MatMulTest, BatchesMayBeStridedOrBroadcast) {
  expect_product({{3, 2, 5}, {10, 5, 1}}, {{3, 2, 4}, {4, 12, 1}}, {{3, 4, 5}, {0, 1, 4}});
  expect_product({{3, 2, 5}, {5, 15, 1}}, {{3, 2, 4}, {9, 1, 2}}, {{3, 4, 5}, {20, 5, 1}});
  EXPECT_EQ(lt.searches.back()[CublasLt::kAlignmentB], 4);
}

TEST_F(MatMulTest, WithNoEpilogueTheBiasIsABroadcastAddend) {
  lt.has_bias_epilogue = false;
  expect_product(forms(2, 3)[1], forms(2, 4)[0], forms(4, 3)[2], true);
  EXPECT_EQ(lt.calls.at(0).c.leading, 0);
}

TEST_F(MatMulTest, SumsAreKeptInFloat32OrWider) {
  const auto compute = [&](DType dtype, bool allow_tf32) {
    b = {{}, Device::Cuda, dtype};
    const auto zeros = [&](const Sizes& sizes, const Sizes& strides) {
      HostValue value = host.tensor(dtype, Device::Cuda, sizes, strides);
      std::memset(get(value).data, 0, get(value).offsets().size() * bytes_of(dtype));
      return value;
    };
    host.run(Executor(linear(1, allow_tf32), 0), {zeros({4, 4}, {4, 1}), zeros({4, 4}, {4, 1}), zeros({4}, {1})});
    EXPECT_EQ(lt.searches.back()[CublasLt::kReductionSchemes], CublasLt::kReduceInComputeType);
    return std::tuple(lt.calls.back().a.type, lt.calls.back().operation.compute, lt.calls.back().operation.scale);
  };
  using Lt = CublasLt;
  EXPECT_EQ(compute(DType::Float16, true), std::tuple(Lt::kFloat16, Lt::kCompute32, Lt::kFloat32));
  EXPECT_EQ(compute(DType::BFloat16, false), std::tuple(Lt::kBFloat16, Lt::kCompute32, Lt::kFloat32));
  EXPECT_EQ(compute(DType::Float32, false), std::tuple(Lt::kFloat32, Lt::kCompute32, Lt::kFloat32));
  EXPECT_EQ(compute(DType::Float32, true), std::tuple(Lt::kFloat32, Lt::kComputeTf32, Lt::kFloat32));
  EXPECT_EQ(compute(DType::Float64, true), std::tuple(Lt::kFloat64, Lt::kCompute64, Lt::kFloat64));
}

TEST_F(MatMulTest, EachShapeAndAlignmentIsSearchedForOnce) {
  driver.is_capturing = true;
  const Executor executor(linear(2), 0);
  float bias = 0;
  for (const int rows : {2, 3, 2, 0, 3}) {
    ++bias;
    EXPECT_THAT(get(host.run(executor, linear_inputs(rows, bias))[0]).elements(), testing::Each(bias));
  }
  EXPECT_EQ(lt.calls.size(), 8);
  EXPECT_EQ(lt.searches.size(), 2);
  host.run(executor, linear_inputs(2, 0, 2));
  EXPECT_EQ(lt.searches.at(2)[CublasLt::kAlignmentB], 8);
}

TEST_F(MatMulTest, TheWorkspaceIsWhatTheAlgorithmAsksForAndLastsOneStep) {
  lt.workspace_bytes = 1000;
  host.current_stream = &lt;
  Values inputs = linear_inputs(2);
  host.events.clear();
  host.run(Executor(linear(2), 0), inputs);
  EXPECT_THAT(std::span(host.events).first(5),
              ElementsAre("allocate 32", "allocate 1000", "free 1000", "allocate 1000", "free 1000"));
  EXPECT_EQ(lt.searches.at(0)[CublasLt::kMaxWorkspaceBytes], 32 << 20);
  EXPECT_NE(lt.calls.at(0).workspace, nullptr);
  EXPECT_EQ(lt.calls.at(0).stream, &lt);
}

TEST_F(MatMulTest, AProductWithNoAlgorithmIsNamed) {
  lt.has_algorithms = false;
  const Executor executor(linear(1), 0);
  EXPECT_THAT([&] { host.run(executor, linear_inputs(2)); }, throws<ToolchainError>("f32[2, 4] by [4, 4]"));
}

}  // namespace
}  // namespace flyback
