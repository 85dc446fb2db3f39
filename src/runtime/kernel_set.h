// The variants of a declared kernel: which one takes a call, why none does, and its launch.
#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/host.h"

namespace flyback {

// One argument of a call, as far as guards look at it.
struct KernelArgument {
  Binding::Kind kind =
      Binding::Kind::Ignored;  // Tensor, Integer or Real; Ignored for any other value, which none takes
  // Its device is Cuda if it lies on the GPU in question. Its address is never followed, so it may be made up.
  TensorInfo tensor;
  std::int64_t integer = 0;  // of a Real, the bits of a double
};

KernelArgument read_argument(Host& host, HostValue value);

// Any number of threads may use it at once.
class KernelSet {
 public:
  static constexpr int kMostDevices = 64;

  // Each plan is Declared. One with no steps serves only to be asked. This needs no GPU, and loads nothing.
  explicit KernelSet(std::vector<std::shared_ptr<const Plan>> plans);
  KernelSet(KernelSet&&) noexcept;
  ~KernelSet();

  [[nodiscard]] const Plan& plan(int index) const;

  // The first plan that takes these arguments, or -1. It checks their number, kinds, dtypes, devices, sizes, strides,
  // the plan's conditions and guards_of() it. A size that overflows declines. It throws nothing and allocates nothing.
  [[nodiscard]] int choose(std::span<const KernelArgument> arguments, int multiprocessors) const;

  // Why choose() gave -1, by the same checks: what the nearest variants needed, and what they got.
  [[nodiscard]] std::string why_declined(std::span<const KernelArgument> arguments, int multiprocessors) const;

  // Runs the plan that choose() gave for these inputs, as Executor::run does, and loads it on that GPU first if need
  // be.
  void run(int index, int cuda_device, Host& host, std::span<HostValue> inputs, std::span<HostValue> outputs) const;

  // choose() and run() in one, which checks only once. The caller keeps the arguments' tensors alive, and their
  // addresses are real. `outputs` has room for any plan's. Returns the plan that ran, or -1.
  int launch(std::span<const KernelArgument> arguments, int cuda_device, int multiprocessors, Host& host,
             std::span<HostValue> outputs) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace flyback
