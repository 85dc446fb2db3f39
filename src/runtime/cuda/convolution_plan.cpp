#include "runtime/cuda/convolution_plan.h"

#include <algorithm>
#include <new>
#include <string>
#include <utility>

#include "support/error.h"

namespace flyback {
namespace {

constexpr std::array<std::int64_t, 3> kOperandIds{'x', 'w', 'y'};

struct OperationNames {
  Cudnn::Kind kind;
  Cudnn::Attribute input, filters, out, convolution, alpha, beta;
};

constexpr OperationNames kForwardNames{Cudnn::kForward,    Cudnn::kForwardX,           Cudnn::kForwardW,
                                       Cudnn::kForwardY,   Cudnn::kForwardConvolution, Cudnn::kForwardAlpha,
                                       Cudnn::kForwardBeta};
// A transposed convolution is the gradient of a plain one with respect to its input.
constexpr OperationNames kTransposedNames{
    Cudnn::kBackwardData,    Cudnn::kBackwardDataDy,          Cudnn::kBackwardDataW,
    Cudnn::kBackwardDataDx,  Cudnn::kBackwardDataConvolution, Cudnn::kBackwardDataAlpha,
    Cudnn::kBackwardDataBeta};

Cudnn::DataType cudnn_type(DType dtype) {
  FLYBACK_ASSERT(is_float(dtype), "cuDNN cannot convolve ", dtype);
  switch (dtype) {
    case DType::Float16: return Cudnn::kFloat16;
    case DType::BFloat16: return Cudnn::kBFloat16;
    case DType::Float32: return Cudnn::kFloat32;
    default: return Cudnn::kFloat64;
  }
}

// The ways to run a graph, best first.
std::vector<CudnnDescriptor> find_configs(const Cudnn& dnn, Cudnn::Descriptor graph, Cudnn::SearchMode mode) {
  CudnnDescriptor search(dnn, Cudnn::kSearch);
  search.set(Cudnn::kSearchGraph, graph);
  search.set(Cudnn::kSearchMode, mode);
  dnn.check(search.finalize(), "search for engines");
  const std::int64_t most = search.get<Cudnn::Descriptor>(Cudnn::kSearchResults, nullptr, 0);
  std::vector<CudnnDescriptor> configs;
  if (most <= 0) return configs;
  std::vector<Cudnn::Descriptor> raw;
  while (std::ssize(raw) < most) raw.push_back(configs.emplace_back(dnn, Cudnn::kConfig).raw());
  const std::int64_t found = search.get(Cudnn::kSearchResults, raw.data(), most);
  while (std::ssize(configs) > found) configs.pop_back();
  return configs;
}

template <auto kCapacity>
bool has_note(const CudnnDescriptor& engine, Cudnn::Attribute name, decltype(kCapacity) note) {
  std::array<decltype(kCapacity), kCapacity> notes{};
  const auto end = notes.begin() + std::min<std::int64_t>(engine.get(name, notes.data(), kCapacity), kCapacity);
  return std::find(notes.begin(), end, note) != end;
}

}  // namespace

ConvolutionPlan::ConvolutionPlan(Cudnn::Handle handle, const ConvolutionProblem& problem, GpuQueue& queue,
                                 const ConvolutionPointers& pointers)
    : dnn_(cudnn()), handle_(handle), problem_(problem) {
  const Cudnn::Descriptor graph = describe_graph();
  std::string failure = "none is precompiled and precise enough";
  for (const Cudnn::SearchMode mode : {Cudnn::kSearchA, Cudnn::kSearchFallback}) {
    std::vector<CudnnDescriptor> configs;
    try {
      configs = find_configs(dnn_, graph, mode);
    } catch (const ToolchainError& error) {
      failure = error.what();
    }
    for (CudnnDescriptor& config : configs) {
      try {
        if (!is_allowed(config)) continue;
        prepare(config);
        dnn_.check(execute(queue, pointers), "run an engine");
        parts_.push_back(std::move(config));
        return;
      } catch (const ToolchainError& error) {
        failure = error.what();
      } catch (const std::bad_alloc&) {
        failure = concat("there is no memory for a workspace of ", workspace_bytes_, " bytes");
      }
      plan_.reset();
    }
  }
  throw ToolchainError(concat("cuDNN has no engine to ", problem.shape.action(), ": ", failure));
}

void ConvolutionPlan::run(GpuQueue& queue, const ConvolutionPointers& pointers) {
  const Cudnn::Status status = execute(queue, pointers);
  if (status != Cudnn::kSuccess) dnn_.fail(status, problem_.shape.action());
}

// Finalises it too.
Cudnn::Descriptor ConvolutionPlan::keep(CudnnDescriptor descriptor) {
  const Cudnn::Status status = descriptor.finalize();
  if (status != Cudnn::kSuccess) dnn_.fail(status, problem_.shape.action());
  return parts_.emplace_back(std::move(descriptor)).raw();
}

Cudnn::Descriptor ConvolutionPlan::describe_tensor(std::size_t operand, const ConvolutionShape::Sizes& sizes) {
  const ConvolutionShape& shape = problem_.shape;
  CudnnDescriptor tensor(dnn_, Cudnn::kTensor);
  tensor.set(Cudnn::kTensorDataType, cudnn_type(shape.dtype));
  tensor.set(Cudnn::kTensorSizes, sizes.data(), shape.rank);
  tensor.set(Cudnn::kTensorStrides, shape.strides_of(sizes).data(), shape.rank);
  tensor.set(Cudnn::kTensorId, kOperandIds[operand]);
  tensor.set(Cudnn::kTensorAlignment, problem_.alignments[operand]);
  return keep(std::move(tensor));
}

// The library works out the number of groups from the tensors' channels.
Cudnn::Descriptor ConvolutionPlan::describe_convolution() {
  const ConvolutionShape& shape = problem_.shape;
  const std::int64_t dims = shape.rank - 2;
  CudnnDescriptor convolution(dnn_, Cudnn::kConvolution);
  convolution.set(Cudnn::kConvolutionComputeType, cudnn_type(compute_type(shape.dtype)));
  convolution.set(Cudnn::kConvolutionMode, Cudnn::kCrossCorrelation);
  convolution.set(Cudnn::kConvolutionDims, dims);
  convolution.set(Cudnn::kConvolutionPaddingBefore, shape.padding.data(), dims);
  convolution.set(Cudnn::kConvolutionPaddingAfter, shape.padding.data(), dims);
  convolution.set(Cudnn::kConvolutionDilations, shape.dilation.data(), dims);
  convolution.set(Cudnn::kConvolutionStrides, shape.stride.data(), dims);
  return keep(std::move(convolution));
}

Cudnn::Descriptor ConvolutionPlan::describe_graph() {
  const ConvolutionShape& shape = problem_.shape;
  const OperationNames& names = shape.transposed ? kTransposedNames : kForwardNames;
  CudnnDescriptor operation(dnn_, names.kind);
  operation.set(names.input, describe_tensor(0, shape.input_sizes));
  operation.set(names.filters, describe_tensor(1, shape.filter_sizes));
  operation.set(names.out, describe_tensor(2, shape.out_sizes));
  operation.set(names.convolution, describe_convolution());
  if (shape.dtype == DType::Float64) {
    operation.set(names.alpha, 1.0);
    operation.set(names.beta, 0.0);
  } else {
    operation.set(names.alpha, 1.0F);
    operation.set(names.beta, 0.0F);
  }
  CudnnDescriptor graph(dnn_, Cudnn::kGraph);
  graph.set(Cudnn::kGraphOperations, keep(std::move(operation)));
  graph.set(Cudnn::kGraphHandle, handle_);
  return keep(std::move(graph));
}

// PyTorch's rules of precision, and no engine that needs NVRTC, which a bundle does without.
bool ConvolutionPlan::is_allowed(const CudnnDescriptor& config) const {
  const CudnnDescriptor engine(dnn_, Cudnn::kEngine);
  Cudnn::Descriptor raw = engine.raw();
  config.get(Cudnn::kConfigEngine, &raw, 1);
  const auto is_noted = [&](Cudnn::NumericalNote note) {
    return has_note<Cudnn::kNumericalNoteCount>(engine, Cudnn::kEngineNumericalNotes, note);
  };
  if (is_noted(Cudnn::kNarrowsInputs)) return false;
  if (problem_.shape.dtype == DType::Float32 && !problem_.allow_tf32 && is_noted(Cudnn::kUsesTensorCores)) return false;
  return !has_note<Cudnn::kBehaviorNoteCount>(engine, Cudnn::kEngineBehaviorNotes, Cudnn::kCompilesAtRunTime);
}

void ConvolutionPlan::prepare(const CudnnDescriptor& config) {
  CudnnDescriptor& plan = plan_.emplace(dnn_, Cudnn::kPlan);
  plan.set(Cudnn::kPlanConfig, config.raw());
  plan.set(Cudnn::kPlanHandle, handle_);
  dnn_.check(plan.finalize(), "prepare an engine");
  plan.get(Cudnn::kPlanWorkspaceBytes, &workspace_bytes_, 1);
}

Cudnn::Status ConvolutionPlan::execute(GpuQueue& queue, const ConvolutionPointers& pointers) {
  const Workspace workspace(queue, workspace_bytes_);
  CudnnDescriptor pack(dnn_, Cudnn::kPack);
  pack.set(Cudnn::kPackPointers, pointers.data(), std::ssize(pointers));
  pack.set(Cudnn::kPackIds, kOperandIds.data(), std::ssize(kOperandIds));
  pack.set<void*>(Cudnn::kPackWorkspace, workspace.data());
  const Cudnn::Status status = pack.finalize();
  return status == Cudnn::kSuccess ? dnn_.execute(handle_, plan_->raw(), pack.raw()) : status;
}

}  // namespace flyback
