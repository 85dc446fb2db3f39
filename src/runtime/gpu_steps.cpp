#include "runtime/gpu_steps.h"

#include <algorithm>
#include <memory>
#include <variant>

#include "runtime/cuda/staggered_matmul.h"
#include "runtime/cuda/tensor_map.h"

namespace flyback {

GpuSteps::GpuSteps(const PreparedPlan& program, RunValues& values)
    : program_(program), values_(values), maps_(program.most_maps), matmuls_(program.gpu_matmuls) {}

void GpuSteps::issue(std::size_t step, GpuQueue& queue, RunCounts& counts) {
  const ReadyStep& ready = program_.steps[step];
  if (const auto* launch = std::get_if<GpuLaunch>(&ready)) {
    issue(*launch, queue, counts);
  } else if (const auto* matmul = std::get_if<std::unique_ptr<const GpuMatMul>>(&ready)) {
    issue(**matmul, queue, counts);
  } else {
    issue(*std::get<std::unique_ptr<const GpuConvolution>>(ready), queue, counts);
  }
}

void GpuSteps::issue(const GpuLaunch& step, GpuQueue& queue, RunCounts& counts) {
  const Grid grid = grid_of(step);
  if (std::ranges::min(grid) <= 0) return;
  program_.gpu->launch(step.kernel, grid, pack(step, queue.host), queue.stream);
  ++counts.kernel_launches;
}

void GpuSteps::patch(std::size_t step, Host& host, CudaGraph& graph, CudaDriver::Node node) {
  const auto& launch = std::get<GpuLaunch>(program_.steps[step]);
  graph.patch(node, launch.kernel, grid_of(launch), pack(launch, host));
}

Grid GpuSteps::grid_of(const GpuLaunch& step) const {
  return {values_.sizes[step.grid[0]], values_.sizes[step.grid[1]], values_.sizes[step.grid[2]]};
}

void** GpuSteps::pack(const GpuLaunch& step, Host& host) {
  void** arguments = values_.pack(step.arguments, host);
  std::size_t next = 0;
  for (std::size_t index = 0; next < step.maps.size(); ++index) {
    if (step.arguments[index].kind != Parameter::Kind::Map) continue;
    const auto& [map, layout] = step.maps[next];
    CudaDriver::EncodedMap& encoded = maps_[next++];
    encode_tensor_map(program_.gpu->driver(), *map, values_.words[index], values_.sizes.sizes(layout),
                      values_.sizes.strides(layout), step.kernel.code->name, encoded);
    arguments[index] = &encoded;
  }
  return arguments;
}

void GpuSteps::issue(const GpuMatMul& step, GpuQueue& queue, RunCounts& counts) {
  const auto& [out, a, b, bias] = step.tensors;
  const SizeValues& sizes = values_.sizes;
  if (std::ranges::count(sizes.sizes(out.layout), 0) != 0) return;
  const auto matrix = [&](const TensorSlots& tensor) {
    return GpuMatrix{values_.address(tensor.buffer, sizes[tensor.layout.offset], step.dtype),
                     sizes.sizes(tensor.layout), sizes.strides(tensor.layout)};
  };
  const MatMulOperands operands{step.dtype, step.allow_tf32, matrix(out),
                                matrix(a),  matrix(b),       bias ? matrix(*bias).address : 0};
  if (is_worth_staggering(operands)) {
    stagger(operands, [&](const MatMulOperands& part) { multiply(step.site, part, queue); });
  } else {
    multiply(step.site, operands, queue);
  }
  ++counts.library_calls;
}

void GpuSteps::multiply(std::size_t site, const MatMulOperands& operands, GpuQueue& queue) {
  MatMulAlgorithm& algorithm = matmuls_.find(*program_.gpu, site, operands);
  const Workspace workspace(queue, algorithm.workspace_bytes());
  algorithm.run(operands, workspace.data(), queue.stream);
}

void GpuSteps::issue(const GpuConvolution& step, GpuQueue& queue, RunCounts& counts) {
  const SizeValues& sizes = values_.sizes;
  const auto tensor = [&](const TensorSlots& slots) {
    const DType dtype = program_.plan->buffers[slots.buffer].dtype;
    return TensorInfo{values_.element(slots.buffer, sizes[slots.layout.offset], dtype), dtype, Device::Cuda,
                      sizes.sizes(slots.layout), sizes.strides(slots.layout)};
  };
  program_.convolutions->convolve(queue, *step.settings, tensor(step.out), tensor(step.input), tensor(step.filters));
  ++counts.library_calls;
}

}  // namespace flyback
