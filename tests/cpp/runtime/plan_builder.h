// Writes plans by hand.
#pragma once

#include <gmock/gmock.h>

#include <memory>
#include <utility>

#include "plan/plan.h"

namespace flyback {

struct PlanBuilder {
  Plan plan;
  Device device = Device::Cpu;  // of the buffers and kernels that are added
  DType dtype = DType::Float32;

  Expr symbol(std::int64_t least = 0) { return Expr::symbol(plan.symbol_count++, {.low = least}, 16); }

  // Contiguous unless there are strides.
  TensorRef buffer(const Shape& sizes, const std::vector<Expr>& strides = {}) {
    plan.buffers.push_back({dtype, device, {sizes, strides.empty() ? contiguous_strides(sizes) : strides, 0}});
    return {static_cast<int>(plan.buffers.size()) - 1, plan.buffers.back().layout};
  }

  TensorRef input(const Shape& sizes, const std::vector<Expr>& strides = {}) {
    TensorRef tensor = buffer(sizes, strides);
    plan.inputs.push_back(tensor_binding(tensor));
    return tensor;
  }

  Expr integer_input() {
    plan.inputs.push_back({Binding::Kind::Integer, -1, symbol()});
    return plan.inputs.back().integer;
  }

  TensorRef allocate(const Shape& sizes, const std::vector<Expr>& strides = {}) {
    TensorRef tensor = buffer(sizes, strides);
    plan.steps.emplace_back(Allocate{tensor.buffer});
    return tensor;
  }

  void release(const TensorRef& tensor) { plan.steps.emplace_back(Release{tensor.buffer}); }

  // The op is named "op<callee>".
  HostCall& call(int callee, std::vector<Operand> operands, std::vector<Binding> results) {
    return std::get<HostCall>(plan.steps.emplace_back(
        HostCall{callee, "op" + std::to_string(callee), false, std::move(operands), std::move(results)}));
  }

  // Adds a kernel named "k" and a launch of it.
  Launch& launch(const std::vector<std::pair<Parameter, LaunchArgument>>& arguments, const Expr& work,
                 const std::string& binary = "a cubin") {
    KernelCode kernel{"k", device, {}, 128, binary};
    Launch step{static_cast<int>(plan.kernels.size()), {}, work, 1, 0};
    for (const auto& [parameter, argument] : arguments) {
      kernel.parameters.push_back(parameter);
      step.arguments.push_back(argument);
    }
    plan.kernels.push_back(kernel);
    return std::get<Launch>(plan.steps.emplace_back(step));
  }

  [[nodiscard]] std::shared_ptr<const Plan> finish(std::vector<Operand> outputs = {}) {
    plan.outputs = std::move(outputs);
    return std::make_shared<const Plan>(plan);
  }

  static Binding tensor_binding(const TensorRef& tensor) { return {Binding::Kind::Tensor, tensor.buffer, 0}; }
};

inline std::pair<Parameter, LaunchArgument> pointer_to(const TensorRef& tensor, Assumptions assumed = {},
                                                       bool written = false) {
  return {{Parameter::Kind::Pointer, DType::Float32, written, assumed}, {tensor.buffer, tensor.layout.offset}};
}

inline std::pair<Parameter, LaunchArgument> size_of(const Expr& value, Assumptions assumed = {},
                                                    Parameter::Kind kind = Parameter::Kind::Size) {
  return {{kind, DType::Int64, false, assumed}, {-1, value}};
}

template <class Exception>
auto throws(const std::string& text) {
  return testing::ThrowsMessage<Exception>(testing::HasSubstr(text));
}

}  // namespace flyback
