// Puts native kernels in PyTorch's dispatcher, and calls the kernels of ATen's that they stand in front of.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "bindings/torch_api.h"

namespace flyback {

// What overrides need beyond TorchApi.
struct DispatcherApi {
  using Status = TorchApi::Status;
  using Tensor = TorchApi::Tensor;
  using Library = struct OpaqueLibrary*;
  using BoxedKernel = void(std::uint64_t* stack, std::uint64_t arguments, std::uint64_t results);

  Status (*open_library)(const char* space, const char* key, const char* file, std::uint32_t line,
                         Library* result) = nullptr;
  Status (*add_kernel)(Library library, const char* overload, BoxedKernel* kernel) = nullptr;
  Status (*delete_library)(Library library) = nullptr;
  Status (*new_undefined_tensor)(Tensor* result) = nullptr;
  Status (*share_tensor)(Tensor tensor, Tensor* result) = nullptr;
  Status (*get_const_data_ptr)(Tensor tensor, const void** data) = nullptr;  // leaves a lazy clone lazy
  bool (*impl_has_names)(const void* impl) = nullptr;                        // null where named tensors are gone

  [[nodiscard]] bool has_names(Tensor tensor) const;
};

// The first call needs the GIL.
const DispatcherApi& dispatcher_api();

// The 2 of `x + 2` reaches a Python kernel as a number. Within `call`, PyTorch takes it back where it wants a tensor.
nb::object with_numbers_as_tensors(const nb::callable& call);

// ATen's kernel for an op that takes only tensors and gives one, such as at::cuda::bmm. The C functions that wrap these
// would swallow their exceptions.
class AtenKernel {
 public:
  static constexpr std::size_t kMostArguments = 5;

  // `backend` is "cuda" or "cpu". With `takes_out`, an `out` follows the inputs.
  static std::optional<AtenKernel> find(const std::string& backend, const std::string& op, std::size_t inputs,
                                        bool takes_out);

  // A new handle to the result, or null if that is `out`.
  TorchApi::Tensor operator()(std::span<const TorchApi::Tensor> arguments) const;

 private:
  void (*function_)() = nullptr;
  bool takes_out_ = false;
};

// While it lives, `kernel` serves an overload that takes only tensors and gives one.
class Registration {
 public:
  // It borrows the arguments, and returns a new handle to the result, or null if that is the last argument.
  using Kernel = std::function<TorchApi::Tensor(std::span<const TorchApi::Tensor>)>;

  // How many may live at once.
  static constexpr std::size_t kMost = 128;

  // Needs the GIL, as the destructor does. `overload` is as "bmm.out", and `key` as "CUDA".
  Registration(const std::string& overload, const std::string& key, Kernel kernel);
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration();

 private:
  std::size_t slot_ = 0;
  DispatcherApi::Library library_ = nullptr;
};

}  // namespace flyback
