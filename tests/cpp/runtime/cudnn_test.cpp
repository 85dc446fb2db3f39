// What GpuConvolutions asks of cuDNN.
#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "fakes/recording_cudnn.h"
#include "fakes/recording_driver.h"
#include "fakes/test_host.h"
#include "runtime/cuda/convolution.h"

namespace flyback {
namespace {

using testing::AllOf;
using testing::HasSubstr;
using testing::ThrowsMessage;

class CudnnTest : public testing::Test {
 protected:
  static constexpr std::int64_t kInput = 0x1000;
  static constexpr std::int64_t kFilters = 0x2010;
  static constexpr std::int64_t kOut = 0x3000;

  // The batch has a stride that means nothing. A transposed convolution goes from the small tensor to the large one.
  void convolve(DType dtype, std::int64_t input_address = kInput) {
    const auto tensor = [&](std::int64_t address, Dims sizes, Dims strides) {
      return TensorInfo{reinterpret_cast<std::byte*>(address), dtype, Device::Cuda, sizes, strides};
    };
    const auto side = [&](std::int64_t address, bool is_large) {
      return is_large ? tensor(address, large_, large_strides_) : tensor(address, small_, small_strides_);
    };
    GpuQueue queue{host_, host_.stream()};
    convolutions_.convolve(queue, settings_, side(kOut, settings_.transposed),
                           side(input_address, !settings_.transposed),
                           tensor(kFilters, Sizes{6, 2, 3, 2}, Sizes{12, 1, 4, 2}));
  }

  const Sizes large_{1, 4, 9, 8};
  const Sizes large_strides_{1, 1, 32, 4};
  const Sizes small_{1, 6, 5, 5};
  const Sizes small_strides_{7, 1, 30, 6};
  Convolution settings_{{2, 1}, {1, 0}, {1, 3}, {0, 0}, 2};
  RecordingDriver driver_;
  RecordingCudnn dnn_;
  TestHost host_;
  std::shared_ptr<Gpu> gpu_ = Gpu::open(0);
  ContextScope context_{*gpu_};
  GpuConvolutions convolutions_{gpu_};
};

using Values = std::map<int, Sizes>;

TEST_F(CudnnTest, DescribesAForwardConvolution) {
  driver_.is_capturing = true;
  host_.current_stream = &host_;
  convolve(DType::BFloat16);
  ASSERT_EQ(dnn_.calls.size(), 1);
  const auto& [engine, operation, pack, handle, stream] = dnn_.calls[0];
  EXPECT_EQ(stream, &host_);
  EXPECT_EQ(operation.kind, Cudnn::kForward);
  EXPECT_EQ(operation.values, (Values{{Cudnn::kForwardAlpha, {1}}, {Cudnn::kForwardBeta, {0}}}));
  EXPECT_EQ(operation.types.at(Cudnn::kForwardAlpha), Cudnn::kFloatValue);
  const auto tensor = [](const Sizes& sizes, const Sizes& strides, std::int64_t id, std::int64_t alignment) {
    return Values{{Cudnn::kTensorDataType, {Cudnn::kBFloat16}},
                  {Cudnn::kTensorSizes, sizes},
                  {Cudnn::kTensorStrides, strides},
                  {Cudnn::kTensorId, {id}},
                  {Cudnn::kTensorAlignment, {alignment}}};
  };
  EXPECT_EQ(operation[Cudnn::kForwardX].values, tensor(large_, {288, 1, 32, 4}, 'x', 32));
  EXPECT_EQ(operation[Cudnn::kForwardW].values, tensor({6, 2, 3, 2}, {12, 1, 4, 2}, 'w', 16));
  EXPECT_EQ(operation[Cudnn::kForwardY].values, tensor(small_, {150, 1, 30, 6}, 'y', 32));
  EXPECT_EQ(operation[Cudnn::kForwardConvolution].values, (Values{{Cudnn::kConvolutionComputeType, {Cudnn::kFloat32}},
                                                                  {Cudnn::kConvolutionMode, {Cudnn::kCrossCorrelation}},
                                                                  {Cudnn::kConvolutionDims, {2}},
                                                                  {Cudnn::kConvolutionPaddingBefore, {1, 0}},
                                                                  {Cudnn::kConvolutionPaddingAfter, {1, 0}},
                                                                  {Cudnn::kConvolutionDilations, {1, 3}},
                                                                  {Cudnn::kConvolutionStrides, {2, 1}}}));
  EXPECT_EQ(pack.values, (Values{{Cudnn::kPackIds, {'x', 'w', 'y'}},
                                 {Cudnn::kPackPointers, {kInput, kFilters, kOut}},
                                 {Cudnn::kPackWorkspace, {0}}}));
}

TEST_F(CudnnTest, RunsATransposedConvolutionAsAGradient) {
  settings_.transposed = true;
  convolve(DType::Float64);
  const RecordedDescriptor& operation = dnn_.calls.at(0).operation;
  EXPECT_EQ(operation.kind, Cudnn::kBackwardData);
  EXPECT_EQ(operation[Cudnn::kBackwardDataDy].values.at(Cudnn::kTensorSizes), small_);
  EXPECT_EQ(operation[Cudnn::kBackwardDataDy].values.at(Cudnn::kTensorId), Sizes{'x'});
  EXPECT_EQ(operation[Cudnn::kBackwardDataDx].values.at(Cudnn::kTensorSizes), large_);
  EXPECT_EQ(operation[Cudnn::kBackwardDataConvolution].values.at(Cudnn::kConvolutionComputeType),
            Sizes{Cudnn::kFloat64});
  EXPECT_EQ(operation.types.at(Cudnn::kBackwardDataAlpha), Cudnn::kDoubleValue);
}

TEST_F(CudnnTest, TakesTheFirstEngineThatIsAllowedAndWorks) {
  host_.memory_limit = 4096;
  dnn_.engines[Cudnn::kSearchA] = {{.id = 1, .numerical_notes = {Cudnn::kUsesTensorCores, Cudnn::kNarrowsInputs}},
                                   {.id = 2, .behavior_notes = {Cudnn::kCompilesAtRunTime}},
                                   {.id = 3, .finalizes = false},
                                   {.id = 4, .executes = false},
                                   {.id = 5, .workspace_bytes = 8192},
                                   {.id = 6, .numerical_notes = {Cudnn::kUsesTensorCores}}};
  dnn_.engines[Cudnn::kSearchFallback] = {{.id = 7, .workspace_bytes = 512}};
  convolve(DType::Float16);
  EXPECT_EQ(dnn_.calls.back().engine, 6);
  convolve(DType::Float32);
  EXPECT_EQ(dnn_.calls.back().engine, 7);
  EXPECT_NE(dnn_.calls.back().pack.values.at(Cudnn::kPackWorkspace), Sizes{0});
  EXPECT_THAT(host_.events, testing::Contains("allocate 512"));
  settings_.allow_tf32 = true;
  convolve(DType::Float32);
  EXPECT_EQ(dnn_.calls.back().engine, 6);
  EXPECT_EQ(host_.live_values, 0);
}

TEST_F(CudnnTest, SaysWhatItCannotConvolve) {
  dnn_.engines = {{Cudnn::kSearchFallback, {{.finalizes = false}}}};
  EXPECT_THAT(
      [&] { convolve(DType::Float32); },
      ThrowsMessage<ToolchainError>(AllOf(HasSubstr("[1, 4, 9, 8] with [6, 2, 3, 2]"), HasSubstr("its reason"))));
  EXPECT_TRUE(dnn_.live.empty());
}

TEST_F(CudnnTest, KeepsAPlanForEachAlignment) {
  convolve(DType::Float32);
  const std::size_t descriptors = dnn_.live.size();
  host_.current_stream = &host_;
  convolve(DType::Float32, kInput + 64);
  EXPECT_EQ(dnn_.searches, 1);
  EXPECT_EQ(dnn_.live.size(), descriptors);
  EXPECT_EQ(dnn_.calls.at(1).stream, &host_);
  EXPECT_EQ(dnn_.calls.at(1).pack.values.at(Cudnn::kPackPointers)[0], kInput + 64);
  convolve(DType::Float32, kInput + 4);
  EXPECT_EQ(dnn_.calls.at(2).operation[Cudnn::kForwardX].values.at(Cudnn::kTensorAlignment), Sizes{4});
}

TEST_F(CudnnTest, CallsThatOverlapShareNoHandleOrPlan) {
  convolve(DType::Float32);
  dnn_.while_executing = [&] { convolve(DType::Float32); };
  convolve(DType::Float32);
  ASSERT_EQ(dnn_.calls.size(), 3);
  EXPECT_NE(dnn_.calls[1].handle, dnn_.calls[2].handle);
  EXPECT_EQ(dnn_.searches, 2);
}

}  // namespace
}  // namespace flyback
