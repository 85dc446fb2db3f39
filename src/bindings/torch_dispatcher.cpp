#include "bindings/torch_dispatcher.h"

#include <algorithm>
#include <array>
#include <memory>
#include <utility>

#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

using Tensor = TorchApi::Tensor;

SharedLibrary open_backend(const std::string& backend) {
  const std::string name = concat("libtorch_", backend, ".so");
  return SharedLibrary::open({name}, "PyTorch's " + name, "Install a CUDA build of PyTorch 2.11 or newer.");
}

DispatcherApi load_dispatcher_api() {
  const SharedLibrary library = open_backend("cpu");
  DispatcherApi api;
  library.require("aoti_torch_library_init_impl", api.open_library);
  library.require("aoti_torch_library_impl", api.add_kernel);
  library.require("aoti_torch_delete_library_object", api.delete_library);
  library.require("aoti_torch_new_uninitialized_tensor", api.new_undefined_tensor);
  library.require("aoti_torch_new_tensor_handle", api.share_tensor);
  library.require("torch_get_const_data_ptr", api.get_const_data_ptr);
  library.find("_ZN2at4impl9has_namesEPKN3c1010TensorImplE", api.impl_has_names);
  return api;
}

// A handle points to an at::Tensor, which is one pointer.
void*& impl_of(Tensor tensor) { return *reinterpret_cast<void**>(tensor); }

// An at::Tensor as a function returns it: having a destructor, it comes back through memory.
struct ReturnedTensor {
  void* impl;
  ~ReturnedTensor() {}  // NOLINT(modernize-use-equals-default): that would make it trivial
};

// A reference to an at::Tensor is passed as a handle is.
template <class Result, class... Tensors>
Result call_with(void (*function)(), std::span<const Tensor> rest, Tensors... taken) {
  if constexpr (sizeof...(taken) < AtenKernel::kMostArguments) {
    if (!rest.empty()) return call_with<Result>(function, rest.subspan(1), taken..., rest.front());
  }
  return reinterpret_cast<Result (*)(Tensors...)>(function)(taken...);
}

// The dispatcher gives a kernel no context, so each has an entry point of its own. Calls may come until the very end of
// the process, hence no destructor.
std::array<const Registration::Kernel*, Registration::kMost> slots{};

// The stack's handles belong to the kernel, and the result takes the first place.
void serve(const Registration::Kernel& kernel, std::span<std::uint64_t> stack) {
  struct Arguments {
    std::array<Tensor, AtenKernel::kMostArguments> handles{};
    ~Arguments() {
      for (Tensor handle : handles) {
        if (handle != nullptr) torch_api().delete_tensor(handle);
      }
    }
  } owned;
  const std::span handles(owned.handles.data(), stack.size());
  std::ranges::transform(stack, handles.begin(), [](std::uint64_t word) { return reinterpret_cast<Tensor>(word); });
  Tensor result = kernel(handles);
  stack[0] = reinterpret_cast<std::uint64_t>(result != nullptr ? result : std::exchange(handles.back(), nullptr));
}

template <std::size_t... Slot>
constexpr std::array<DispatcherApi::BoxedKernel*, sizeof...(Slot)> entry_points(std::index_sequence<Slot...> /*all*/) {
  return {[](std::uint64_t* stack, std::uint64_t arguments, std::uint64_t /*results*/) {
    serve(*slots[Slot], {stack, arguments});
  }...};
}

constexpr auto kEntryPoints = entry_points(std::make_index_sequence<Registration::kMost>());

}  // namespace

bool DispatcherApi::has_names(Tensor tensor) const {
  return impl_has_names != nullptr && impl_has_names(impl_of(tensor));
}

const DispatcherApi& dispatcher_api() {
  torch_api();  // imports torch
  static const DispatcherApi kApi = load_dispatcher_api();
  return kApi;
}

nb::object with_numbers_as_tensors(const nb::callable& call) {
  // torch::jit::ToIValueAllowNumbersAsTensors, a guard that holds one bool.
  struct Guard {
    void (*construct)(bool* guard, bool allows) = nullptr;
    void (*destroy)(bool* guard) = nullptr;
  };
  static const Guard kGuard = [] {
    Guard guard;
    const SharedLibrary library = open_backend("python");
    library.require("_ZN5torch3jit29ToIValueAllowNumbersAsTensorsC1Eb", guard.construct);
    library.require("_ZN5torch3jit29ToIValueAllowNumbersAsTensorsD1Ev", guard.destroy);
    return guard;
  }();
  bool state = false;
  kGuard.construct(&state, true);
  const std::unique_ptr<bool, decltype(kGuard.destroy)> restore(&state, kGuard.destroy);
  return call();
}

std::optional<AtenKernel> AtenKernel::find(const std::string& backend, const std::string& op, std::size_t inputs,
                                           bool takes_out) {
  if (inputs == 0 || inputs >= kMostArguments) return std::nullopt;
  // at::backend::op(const Tensor&...) or op_outf(const Tensor&..., Tensor&), as the Itanium ABI spells them.
  const std::string name = takes_out ? op + "_outf" : op;
  std::string symbol = concat("_ZN2at", backend.size(), backend, name.size(), name, "ERKNS_6TensorE");
  for (std::size_t input = 1; input < inputs; ++input) symbol += "S3_";
  if (takes_out) symbol += "RS1_";

  AtenKernel kernel;
  kernel.takes_out_ = takes_out;
  return open_backend(backend).find(symbol.c_str(), kernel.function_) ? std::optional(kernel) : std::nullopt;
}

Tensor AtenKernel::operator()(std::span<const Tensor> arguments) const {
  if (takes_out_) {
    call_with<Tensor>(function_, arguments);
    return nullptr;
  }
  const TorchApi& api = torch_api();
  Tensor made = nullptr;
  api.check(dispatcher_api().new_undefined_tensor(&made), "make a tensor");
  std::unique_ptr<OpaqueTensor, decltype(api.delete_tensor)> result(made, api.delete_tensor);
  // An undefined tensor holds no reference, so there is none to drop.
  impl_of(made) = call_with<ReturnedTensor>(function_, arguments).impl;
  return result.release();
}

Registration::Registration(const std::string& overload, const std::string& key, Kernel kernel)
    : slot_(std::ranges::find(slots, nullptr) - slots.begin()) {
  if (slot_ == kMost) throw InputError(concat("cannot override ", overload, ": ", kMost, " overloads already are"));
  const DispatcherApi& api = dispatcher_api();
  torch_api().check(api.open_library("aten", key.c_str(), "flyback.overrides", 0, &library_), "open its dispatcher");
  slots[slot_] = new Kernel(std::move(kernel));
  if (api.add_kernel(library_, overload.c_str(), kEntryPoints[slot_]) != 0) {
    api.delete_library(library_);
    delete std::exchange(slots[slot_], nullptr);
    torch_api().fail("register a kernel");
  }
}

Registration::~Registration() {
  dispatcher_api().delete_library(library_);
  delete std::exchange(slots[slot_], nullptr);
}

}  // namespace flyback
