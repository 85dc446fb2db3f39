// PyTorch's C functions, found in the libraries that `import torch` loaded. The module links to none of them.
#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <cstdint>

#include "plan/dtype.h"
#include "runtime/host.h"
#include "support/error.h"
#include "support/text.h"

namespace flyback {

namespace nb = nanobind;

// Names and signatures follow torch/csrc/inductor/aoti_torch/c/shim.h and torch/csrc/stable/c/shim.h.
struct TorchApi {
  using Status = std::int32_t;  // 0 on success
  using Tensor = struct OpaqueTensor*;

  Status (*get_data_ptr)(Tensor tensor, void** data) = nullptr;
  Status (*get_dim)(Tensor tensor, std::int64_t* rank) = nullptr;
  Status (*get_sizes)(Tensor tensor, std::int64_t** sizes) = nullptr;
  Status (*get_strides)(Tensor tensor, std::int64_t** strides) = nullptr;
  Status (*get_storage_offset)(Tensor tensor, std::int64_t* offset) = nullptr;
  Status (*get_dtype)(Tensor tensor, std::int32_t* dtype) = nullptr;
  Status (*get_layout)(Tensor tensor, std::int32_t* layout) = nullptr;
  Status (*get_device_type)(Tensor tensor, std::int32_t* type) = nullptr;
  Status (*get_device_index)(Tensor tensor, std::int32_t* index) = nullptr;
  Status (*empty_strided)(std::int64_t rank, const std::int64_t* sizes, const std::int64_t* strides, std::int32_t dtype,
                          std::int32_t device_type, std::int32_t device_index, Tensor* result) = nullptr;
  Status (*reinterpret_tensor)(Tensor base, std::int64_t rank, const std::int64_t* sizes, const std::int64_t* strides,
                               std::int64_t added_offset, Tensor* result) = nullptr;
  Status (*delete_tensor)(Tensor tensor) = nullptr;
  Status (*cpu_mm_out)(Tensor out, Tensor a, Tensor b) = nullptr;
  Status (*cpu_bmm_out)(Tensor out, Tensor a, Tensor b) = nullptr;
  Status (*cpu_addmm_out)(Tensor out, Tensor bias, Tensor a, Tensor b, double beta, double alpha) = nullptr;
  Status (*parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain, Host::RangeFunction* body,
                         void* context) = nullptr;
  bool (*is_grad_enabled)() = nullptr;
  void (*set_grad_enabled)(bool enabled) = nullptr;
  bool (*is_autocast_enabled)(std::int8_t device_type) = nullptr;
  void (*set_autocast_enabled)(std::int8_t device_type, bool enabled) = nullptr;

  void (*bump_version)(Tensor tensor) = nullptr;  // throws for an inference tensor, outside inference mode

  // Only loaded kernels need it, so it may be null: see required().
  bool (*is_negated)(Tensor tensor) = nullptr;

  // The first is null if this PyTorch lacks any.
  bool (*is_profiling)() = nullptr;
  Status (*begin_record)(const char* name, void* keywords, const void* inputs, std::uint64_t count,
                         void** record) = nullptr;
  Status (*end_record)(void* record) = nullptr;

  // These may be null, but there is always one way in each direction between a Python tensor and a handle.
  const char* (*last_error)() = nullptr;
  Status (*tensor_from_pyobject)(void* object, Tensor* result) = nullptr;
  Status (*tensor_to_pyobject)(Tensor tensor, void* type, void** result) = nullptr;
  PyObject* (*wrap_variable)(Tensor tensor) = nullptr;
  bool objects_embed_handles = false;  // see embedded_handle()

  std::int32_t cpu_device = 0;
  std::int32_t cuda_device = 0;
  std::int32_t strided_layout = 0;
  std::array<std::int32_t, kDTypes.size() - 1> dtype_codes{};  // by DType
  std::array<DType, 64> dtypes_by_code{};

  nb::handle tensor_type;
  nb::handle parameter_type;
  nb::handle plain_dispatch;  // the __torch_dispatch__ of a class that does not define one

  // A borrowed handle, which needs no GIL.
  static Tensor embedded_handle(PyObject* tensor) { return reinterpret_cast<Tensor>(tensor + 1); }

  [[nodiscard]] nb::object to_python(Tensor tensor) const;
  [[nodiscard]] DType dtype_of(std::int32_t code) const {
    return static_cast<std::size_t>(code) < dtypes_by_code.size() ? dtypes_by_code[code] : DType::Other;
  }

  void check(Status status, const char* action) const {
    if (status != 0) [[unlikely]]
      fail(action);
  }
  [[noreturn]] void fail(const char* action) const;

  template <class Function>
  static Function* required(Function* function, const char* name) {
    if (function == nullptr) throw ToolchainError(concat("this PyTorch does not export its C++ function ", name));
    return function;
  }
};

struct TorchCudaApi {
  using Status = TorchApi::Status;
  using DeviceGuard = struct OpaqueDeviceGuard*;

  Status (*get_current_stream)(std::int32_t device_index, void** stream) = nullptr;
  Status (*create_guard)(std::int32_t device_index, DeviceGuard* guard) = nullptr;
  Status (*delete_guard)(DeviceGuard guard) = nullptr;
  Status (*raw_alloc)(std::uint64_t bytes, void** memory) = nullptr;  // on the current device and stream
  Status (*raw_delete)(void* memory) = nullptr;
};

// Both need the GIL. A PyTorch that lacks something is a ToolchainError.
const TorchApi& torch_api();
const TorchCudaApi& torch_cuda_api();

// torch.float32 and the like.
nb::object python_dtype(DType dtype);

}  // namespace flyback
