#include "bindings/torch_api.h"

#include <memory>
#include <string>

#include "support/error.h"
#include "support/libraries.h"

namespace flyback {
namespace {

constexpr const char* kCure = "flyback needs PyTorch 2.11 or newer.";

// By DType.
constexpr std::array<const char*, kDTypes.size() - 1> kDTypeNames{
    "bool",    "uint8",   "int8",   "int16",  "int32",  "int64",         "float16",    "bfloat16",
    "float32", "float64", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2"};

SharedLibrary open_torch_library(const std::string& name, const std::string& cure = kCure) {
  nb::module_::import_("torch");
  return SharedLibrary::open({name}, "PyTorch's " + name, cure);
}

std::int32_t constant(const SharedLibrary& library, const std::string& name) {
  std::int32_t (*get)() = nullptr;
  library.require(("aoti_torch_" + name).c_str(), get);
  return get();
}

void find_functions(const SharedLibrary& library, TorchApi& api) {
  library.require("aoti_torch_get_data_ptr", api.get_data_ptr);
  library.require("aoti_torch_get_dim", api.get_dim);
  library.require("aoti_torch_get_sizes", api.get_sizes);
  library.require("aoti_torch_get_strides", api.get_strides);
  library.require("aoti_torch_get_storage_offset", api.get_storage_offset);
  library.require("aoti_torch_get_dtype", api.get_dtype);
  library.require("aoti_torch_get_layout", api.get_layout);
  library.require("aoti_torch_get_device_type", api.get_device_type);
  library.require("aoti_torch_get_device_index", api.get_device_index);
  library.require("aoti_torch_empty_strided", api.empty_strided);
  library.require("aoti_torch__reinterpret_tensor", api.reinterpret_tensor);
  library.require("aoti_torch_delete_tensor_object", api.delete_tensor);
  library.require("aoti_torch_cpu_mm_out", api.cpu_mm_out);
  library.require("aoti_torch_cpu_bmm_out", api.cpu_bmm_out);
  library.require("aoti_torch_cpu_addmm_out", api.cpu_addmm_out);
  library.require("torch_parallel_for", api.parallel_for);
  library.require("aoti_torch_grad_mode_is_enabled", api.is_grad_enabled);
  library.require("aoti_torch_grad_mode_set_enabled", api.set_grad_enabled);
  // at::autocast is public C++, and has no C counterpart.
  library.require("_ZN2at8autocast19is_autocast_enabledEN3c1010DeviceTypeE", api.is_autocast_enabled);
  library.require("_ZN2at8autocast20set_autocast_enabledEN3c1010DeviceTypeEb", api.set_autocast_enabled);
  library.find("_ZN2at6native6is_negERKNS_6TensorE", api.is_negated);
  library.require("_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE", api.bump_version);
  library.find("aoti_record_function_start", api.begin_record);
  library.find("aoti_record_function_end", api.end_record);
  if (api.begin_record != nullptr && api.end_record != nullptr)
    library.find("_ZN5torch8profiler4impl15profilerEnabledEv", api.is_profiling);
  library.find("torch_exception_get_what_without_backtrace", api.last_error);
  library.find("torch_tensor_from_pyobject", api.tensor_from_pyobject);
  library.find("torch_tensor_to_pyobject", api.tensor_to_pyobject);
}

void find_constants(const SharedLibrary& library, TorchApi& api) {
  api.cpu_device = constant(library, "device_type_cpu");
  api.cuda_device = constant(library, "device_type_cuda");
  api.strided_layout = constant(library, "layout_strided");
  api.dtypes_by_code.fill(DType::Other);
  for (std::size_t dtype = 0; dtype < kDTypeNames.size(); ++dtype) {
    api.dtype_codes[dtype] = constant(library, concat("dtype_", kDTypeNames[dtype]));
    api.dtypes_by_code.at(api.dtype_codes[dtype]) = static_cast<DType>(dtype);
  }
}

// A handle points to an at::Tensor, which is one word. No promise covers where a Python tensor keeps its own.
bool test_embedded_handle(const TorchApi& api) {
  const std::int64_t one = 1;
  TorchApi::Tensor made = nullptr;
  api.check(api.empty_strided(1, &one, &one, api.dtype_codes[0], api.cpu_device, -1, &made), "make a tensor");
  const std::unique_ptr<OpaqueTensor, decltype(api.delete_tensor)> owner(made, api.delete_tensor);
  const nb::object object = api.to_python(made);
  return *reinterpret_cast<void**>(TorchApi::embedded_handle(object.ptr())) == *reinterpret_cast<void**>(made);
}

TorchApi load_api() {
  TorchApi api;
  const SharedLibrary library = open_torch_library("libtorch_cpu.so");
  find_functions(library, api);
  find_constants(library, api);
  open_torch_library("libtorch_python.so").find("_Z16THPVariable_WrapRKN2at10TensorBaseE", api.wrap_variable);

  const nb::module_ torch = nb::module_::import_("torch");
  const bool can_wrap = api.wrap_variable != nullptr || api.tensor_to_pyobject != nullptr;
  api.objects_embed_handles = can_wrap && test_embedded_handle(api);
  if (!can_wrap || (!api.objects_embed_handles && api.tensor_from_pyobject == nullptr)) {
    throw ToolchainError(concat("cannot reach the tensors of PyTorch ", nb::str(torch.attr("__version__")).c_str(),
                                " from C++. Use an official build of PyTorch 2.11, or any from 2.14 on."));
  }
  // These references are kept for the life of the process.
  api.tensor_type = nb::getattr(torch, "Tensor").release();
  api.parameter_type = nb::getattr(torch.attr("nn"), "Parameter").release();
  api.plain_dispatch = nb::getattr(api.tensor_type, "__torch_dispatch__").release();
  return api;
}

TorchCudaApi load_cuda_api() {
  const SharedLibrary library =
      open_torch_library("libtorch_cuda.so", "Install a CUDA build of PyTorch 2.11 or newer.");
  TorchCudaApi api;
  library.require("aoti_torch_get_current_cuda_stream", api.get_current_stream);
  library.require("aoti_torch_create_cuda_guard", api.create_guard);
  library.require("aoti_torch_delete_cuda_guard", api.delete_guard);
  library.require("aoti_torch_cuda_caching_allocator_raw_alloc", api.raw_alloc);
  library.require("aoti_torch_cuda_caching_allocator_raw_delete", api.raw_delete);
  return api;
}

// The GIL guards the table. A static's own lock could deadlock, since loading runs Python.
template <class Api>
const Api& load_once(Api (*load)()) {
  static std::unique_ptr<const Api> table;
  if (!table) {
    auto loaded = std::make_unique<const Api>(load());
    if (!table) table = std::move(loaded);
  }
  return *table;
}

}  // namespace

nb::object TorchApi::to_python(Tensor tensor) const {
  void* object = nullptr;
  if (wrap_variable != nullptr) {
    object = wrap_variable(tensor);
  } else {
    check(tensor_to_pyobject(tensor, nullptr, &object), "hand a tensor to Python");
  }
  if (object == nullptr) throw nb::python_error();
  return nb::steal(static_cast<PyObject*>(object));
}

void TorchApi::fail(const char* action) const {
  throw Error(concat("PyTorch could not ", action, ": ", last_error != nullptr ? last_error() : "see stderr for why"));
}

const TorchApi& torch_api() { return load_once(load_api); }

const TorchCudaApi& torch_cuda_api() { return load_once(load_cuda_api); }

nb::object python_dtype(DType dtype) {
  return nb::module_::import_("torch").attr(kDTypeNames.at(static_cast<std::size_t>(dtype)));
}

}  // namespace flyback
