// cuDNN's backend API, with the few types and constants that it needs. The values are those of cudnn_graph.h in
// version 9.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace flyback {

struct Cudnn {
  using Status = int;
  using Handle = struct OpaqueCudnnHandle*;
  using Descriptor = struct OpaqueCudnnDescriptor*;

  static constexpr Status kSuccess = 0;

  enum DataType : int { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 9 };
  enum ConvolutionMode : int { kCrossCorrelation = 1 };
  enum SearchMode : int { kSearchFallback = 2, kSearchA = 3 };
  enum NumericalNote : int { kUsesTensorCores = 0, kNarrowsInputs = 1, kNumericalNoteCount = 10 };
  enum BehaviorNote : int { kCompilesAtRunTime = 0, kBehaviorNoteCount = 5 };

  enum Kind : int {
    kConvolution = 1,
    kEngine = 2,
    kConfig = 3,
    kSearch = 4,
    kPlan = 5,
    kForward = 10,
    kBackwardData = 12,
    kGraph = 15,
    kPack = 16,
    kTensor = 17,
  };

  enum ValueType : int {
    kHandleValue = 0,
    kDataTypeValue = 1,
    kInt64Value = 3,
    kFloatValue = 4,
    kDoubleValue = 5,
    kPointerValue = 6,
    kConvolutionModeValue = 7,
    kSearchModeValue = 8,
    kNumericalNoteValue = 11,
    kDescriptorValue = 15,
    kBehaviorNoteValue = 19,
  };

  // Each name starts with the kind of descriptor that has it.
  enum Attribute : int {
    kConvolutionComputeType = 100,
    kConvolutionMode = 101,
    kConvolutionDilations = 102,
    kConvolutionStrides = 103,
    kConvolutionPaddingAfter = 104,
    kConvolutionPaddingBefore = 105,
    kConvolutionDims = 106,
    kSearchMode = 200,
    kSearchGraph = 201,
    kSearchResults = 202,
    kConfigEngine = 300,
    kPlanHandle = 400,
    kPlanConfig = 401,
    kPlanWorkspaceBytes = 402,
    kForwardAlpha = 700,
    kForwardBeta = 701,
    kForwardConvolution = 702,
    kForwardW = 703,
    kForwardX = 704,
    kForwardY = 705,
    kBackwardDataAlpha = 706,
    kBackwardDataBeta = 707,
    kBackwardDataConvolution = 708,
    kBackwardDataW = 709,
    kBackwardDataDx = 710,
    kBackwardDataDy = 711,
    kGraphHandle = 800,
    kGraphOperations = 801,
    kTensorAlignment = 900,
    kTensorDataType = 901,
    kTensorSizes = 902,
    kTensorStrides = 903,
    kTensorId = 906,
    kPackIds = 1000,
    kPackPointers = 1001,
    kPackWorkspace = 1003,
    kEngineNumericalNotes = 1303,
    kEngineBehaviorNotes = 1305,
  };

  const char* (*get_status_string)(Status status) = nullptr;
  void (*get_last_error)(char* message, std::size_t capacity) = nullptr;  // this thread's
  Status (*create)(Handle* handle) = nullptr;
  Status (*set_stream)(Handle handle, void* stream) = nullptr;
  Status (*create_descriptor)(Kind kind, Descriptor* descriptor) = nullptr;
  Status (*destroy_descriptor)(Descriptor descriptor) = nullptr;
  Status (*set)(Descriptor descriptor, Attribute name, ValueType type, std::int64_t count,
                const void* values) = nullptr;
  Status (*get)(Descriptor descriptor, Attribute name, ValueType type, std::int64_t capacity, std::int64_t* count,
                void* values) = nullptr;
  Status (*finalize)(Descriptor descriptor) = nullptr;
  Status (*execute)(Handle handle, Descriptor plan, Descriptor pack) = nullptr;

  // Throws a ToolchainError.
  void check(Status status, std::string_view action) const {
    if (status != kSuccess) [[unlikely]]
      fail(status, action);
  }
  [[noreturn]] void fail(Status status, std::string_view action) const;
};

// The library, opened on first use. A missing one is a ToolchainError.
const Cudnn& cudnn();

// For tests: makes cudnn() return `library`, or the system's again if it is null.
void replace_cudnn(const Cudnn* library);

}  // namespace flyback
