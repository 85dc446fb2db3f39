// Convolutions on a GPU, through cuDNN.
#pragma once

#include <memory>

#include "plan/routine.h"
#include "runtime/cuda/gpu.h"
#include "runtime/cuda/queue.h"
#include "runtime/host.h"

namespace flyback {

// One model's convolutions. Any number of threads may use it at once.
class GpuConvolutions {
 public:
  explicit GpuConvolutions(std::shared_ptr<Gpu> gpu);  // loads cuDNN; a missing one is a ToolchainError
  ~GpuConvolutions();

  void convolve(GpuQueue& queue, const Convolution& convolution, const TensorInfo& out, const TensorInfo& input,
                const TensorInfo& filters);

 private:
  class State;
  std::unique_ptr<State> state_;
};

}  // namespace flyback
