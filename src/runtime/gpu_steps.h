// Puts a plan's launches, products and convolutions on a GPU's stream.
#pragma once

#include <cstddef>
#include <vector>

#include "runtime/counters.h"
#include "runtime/cuda/graph.h"
#include "runtime/cuda/matmul.h"
#include "runtime/cuda/queue.h"
#include "runtime/prepared_plan.h"
#include "runtime/run_values.h"

namespace flyback {

// It serves one run at a time, and goes by `values` as they stand. A step with an empty result queues nothing.
class GpuSteps {
 public:
  GpuSteps(const PreparedPlan& program, RunValues& values);

  void issue(const GpuLaunch& step, GpuQueue& queue, RunCounts& counts);
  void issue(const GpuMatMul& step, GpuQueue& queue, RunCounts& counts);
  void issue(const GpuConvolution& step, GpuQueue& queue, RunCounts& counts);  // its result is allocated already
  // The plan's step of this index, which is one of those.
  void issue(std::size_t step, GpuQueue& queue, RunCounts& counts);

  // Gives the node that was captured from a GpuLaunch its present arguments.
  void patch(std::size_t step, Host& host, CudaGraph& graph, CudaDriver::Node node);

 private:
  [[nodiscard]] Grid grid_of(const GpuLaunch& step) const;
  void** pack(const GpuLaunch& step, Host& host);
  void multiply(std::size_t site, const MatMulOperands& operands, GpuQueue& queue);

  const PreparedPlan& program_;
  RunValues& values_;
  std::vector<CudaDriver::EncodedMap> maps_;
  MatMulCache matmuls_;
};

}  // namespace flyback
