// cuDNN's choice of a kernel for one convolution.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <optional>
#include <vector>

#include "runtime/convolution_shape.h"
#include "runtime/cuda/cudnn_descriptor.h"
#include "runtime/cuda/queue.h"

namespace flyback {

// The input, the filters and the result.
using ConvolutionPointers = std::array<void*, 3>;

// All that the choice depends on.
struct ConvolutionProblem {
  ConvolutionShape shape;
  std::array<std::int64_t, 3> alignments;  // in bytes, of the pointers
  bool allow_tf32;

  friend auto operator<=>(const ConvolutionProblem&, const ConvolutionProblem&) = default;
};

// The GPU's context must be current, and the handle must have the queue's stream. It serves one thread at a time.
class ConvolutionPlan {
 public:
  // Also runs the convolution, since an engine may refuse only then.
  ConvolutionPlan(Cudnn::Handle handle, const ConvolutionProblem& problem, GpuQueue& queue,
                  const ConvolutionPointers& pointers);

  void run(GpuQueue& queue, const ConvolutionPointers& pointers);

 private:
  Cudnn::Descriptor keep(CudnnDescriptor descriptor);
  Cudnn::Descriptor describe_tensor(std::size_t operand, const ConvolutionShape::Sizes& sizes);
  Cudnn::Descriptor describe_convolution();
  Cudnn::Descriptor describe_graph();
  [[nodiscard]] bool is_allowed(const CudnnDescriptor& config) const;
  void prepare(const CudnnDescriptor& config);
  Cudnn::Status execute(GpuQueue& queue, const ConvolutionPointers& pointers);

  const Cudnn& dnn_;
  Cudnn::Handle handle_;
  ConvolutionProblem problem_;
  std::vector<CudnnDescriptor> parts_;  // what the plan was made from
  std::optional<CudnnDescriptor> plan_;
  std::int64_t workspace_bytes_ = 0;
};

}  // namespace flyback
