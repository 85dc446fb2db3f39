// PyTorch as the host of a plan.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "bindings/host_callable.h"
#include "bindings/torch_api.h"
#include "runtime/host.h"

namespace flyback {

// By HostCall::callee.
using Callees = std::vector<std::unique_ptr<const HostCallable>>;

// A Python object as a HostValue. The reference passes with it.
inline HostValue to_host_value(nb::object object) { return reinterpret_cast<HostValue>(object.release().ptr()); }
inline HostValue borrowed(PyObject* object) { return reinterpret_cast<HostValue>(object); }

// Serves one call, on a thread that holds the GIL. It lets go of the GIL for long work, and takes it back only when it
// next needs Python or is destroyed.
class TorchHost final : public Host {
 public:
  // `cuda_device` is the ordinal of the GPU that Device::Cuda means, or -1.
  TorchHost(int cuda_device, const Callees& callees);
  // For a plan with no host calls. It leaves the current device alone if it can, and a `cuda_device` of -1 gives way to
  // that of the first CUDA tensor that it reads.
  struct ForKernel {
    int cuda_device = -1;
  };
  explicit TorchHost(ForKernel kernel);
  TorchHost(const TorchHost&) = delete;
  TorchHost& operator=(const TorchHost&) = delete;
  ~TorchHost() override;

  // Takes the GIL back.
  void lock() noexcept;
  // Leaves `value` with its owner.
  nb::object to_python(HostValue value);

  [[nodiscard]] int cuda_device() const { return cuda_device_; }
  void use_gpu(int ordinal);  // only while it has none

  // Each takes a tensor.
  bool is_negated(HostValue tensor);
  void bump_version(HostValue tensor);

  bool read_tensor(HostValue value, TensorInfo& tensor) override;
  std::optional<std::int64_t> read_integer(HostValue value) override;
  std::optional<double> read_real(HostValue value) override;
  std::string type_name(HostValue value) override;
  Allocation allocate(DType dtype, Device device, Dims sizes, Dims strides) override;
  Allocation allocate_bytes(Device device, std::int64_t bytes) override;
  HostValue view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) override;
  HostValue tracked_view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) override;
  HostValue copy(HostValue tensor, Dims strides) override;
  bool is_sole_owner(HostValue tensor) override;
  HostValue make_integer(std::int64_t value) override;
  HostValue share(HostValue value) override;
  void release(HostValue value) noexcept override;
  void call(const HostCall& call, std::span<const HostValue> operands, std::span<HostValue> results) override;
  void cpu_matmul(HostValue out, HostValue a, HostValue b, HostValue bias) override;
  void parallel_for(std::int64_t count, std::int64_t grain, RangeFunction* body, void* context) override;
  void* stream() override;
  void* begin_span(const char* name) override;
  void end_span(void* span) noexcept override;
  void expect_long_work() override;
  bool pause_other_threads() override;

 private:
  class Handle;

  // Turns autograd and autocast off for a scope: the graph already has what they would add.
  class PlainOps {
   public:
    explicit PlainOps(const TorchApi& api);
    PlainOps(const PlainOps&) = delete;
    PlainOps& operator=(const PlainOps&) = delete;
    ~PlainOps();

   private:
    const TorchApi& api_;
    bool had_grad_;
    std::array<std::int8_t, 2> device_types_;
    std::array<bool, 2> had_autocast_{};
  };

  void use_plain_ops();
  bool is_plain_tensor(PyObject* object);
  Device device_of(TorchApi::Tensor tensor);
  void make_gpu_current();
  Allocation allocate_in_python(DType dtype, Device device, Dims sizes, Dims strides);
  void collect_results(const HostCall& call, nb::handle result, std::span<HostValue> results, std::size_t& count);

  const TorchApi& api_;
  const TorchCudaApi* cuda_api_ = nullptr;
  int cuda_device_ = -1;
  bool follows_tensors_ = false;
  const Callees* callees_ = nullptr;
  TorchCudaApi::DeviceGuard device_guard_ = nullptr;
  PyThreadState* unlocked_thread_ = nullptr;
  std::optional<PlainOps> plain_ops_;
};

}  // namespace flyback
