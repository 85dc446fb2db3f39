// One call of an ATen operator, as a declared kernel's guards and plan see it.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>

#include "bindings/torch_api.h"
#include "runtime/kernel_set.h"

namespace flyback {

// It borrows its tensors, and needs no GIL.
class OperatorCall {
 public:
  static constexpr std::size_t kMostArguments = 16;

  // The first `inputs` arguments are read, and any others written. Tensors of `device_type` count as being on a GPU.
  OperatorCall(std::size_t inputs, std::int32_t device_type) : inputs_(inputs), device_type_(device_type) {}

  void add_tensor(TorchApi::Tensor tensor);
  // A tensor that counts as being on the GPU wherever it is. Its storage would start at the address `storage`.
  void add_stand_in(TorchApi::Tensor tensor, std::uintptr_t storage);
  void add(const KernelArgument& argument);

  [[nodiscard]] std::span<const KernelArgument> arguments() const { return {arguments_.data(), count_}; }
  [[nodiscard]] bool has_out() const { return count_ > inputs_; }
  // The GPU of the first tensor that is on one, or -1.
  [[nodiscard]] int device() const { return device_; }

  // What rules out every kernel, though no guard looks at it, or null. For a call that some plan takes.
  [[nodiscard]] const char* obstacle() const;

  // Sets `results` to new handles, unless the call has an `out`. False if PyTorch has no memory for them.
  [[nodiscard]] bool launch(const KernelSet& kernels, int plan, std::span<TorchApi::Tensor> results) const;

 private:
  class AtenHost;

  KernelArgument& add_layout(TorchApi::Tensor tensor);

  std::size_t inputs_;
  std::int32_t device_type_;
  int device_ = -1;
  std::size_t count_ = 0;
  std::array<KernelArgument, kMostArguments> arguments_;
  std::array<TorchApi::Tensor, kMostArguments> tensors_{};
};

}  // namespace flyback
