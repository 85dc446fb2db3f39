#include "bindings/loaded_model.h"

#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <flyback/flyback.hpp>
#include <map>
#include <memory>
#include <mutex>
#include <new>
#include <optional>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

#include "bindings/loaded_kernel.h"
#include "bundle/describe.h"
#include "bundle/file.h"
#include "standalone/variant_choice.h"
#include "support/error.h"

namespace flyback {
namespace {

namespace fs = std::filesystem;
namespace nb = nanobind;

constexpr DLDevice kCpu{kDLCPU, 0};

// -1 for the CPU.
int ordinal_of(DLDevice device) { return device.device_type == kDLCUDA ? device.device_id : -1; }

// Makes calls of the C API without the GIL, and turns their statuses into flyback's errors.
template <class Calls>
auto call_runtime(const Calls& calls) {
  const nb::gil_scoped_release released;
  try {
    return calls();
  } catch (const v1::RuntimeError& error) {
    switch (error.status()) {
      case FLYBACK_BAD_INPUT:
      case FLYBACK_BAD_BUNDLE: throw InputError(error.what());
      case FLYBACK_BAD_INDEX: throw IndexError(error.what());
      case FLYBACK_UNAVAILABLE: throw ToolchainError(error.what());
      case FLYBACK_OUT_OF_MEMORY: {
        const nb::gil_scoped_acquire acquired;
        PyErr_SetString(PyExc_MemoryError, error.what());
        throw nb::python_error();
      }
      default: throw InternalError(error.what());
    }
  }
}

struct Input {
  std::string name;
  bool is_integer = false;
  bool is_written = false;
};

// A bundle, loaded on each device that it has been called on. No method needs the GIL.
class LoadedModel {
 public:
  LoadedModel(const fs::path& path, const Bundle& bundle, const std::optional<std::string>& device, bool verify)
      : path_(fs::absolute(path)), written_(time_written()), follows_inputs_(!device) {
    signature = bundle.signature;
    output_count = bundle.outputs.size();
    has_state = std::ranges::any_of(bundle.storages, &Storage::is_state);
    for (const Variant& variant : bundle.variants) {
      (variant.target.compute_capability != 0 ? has_gpu_code_ : has_cpu_code_) = true;
      may_fault = may_fault || reports_faults(variant);
    }
    flyback_load_options options{};
    options.device = device ? device->c_str() : nullptr;
    options.verify_weights = verify ? 1 : 0;
    v1::Model model(path.string(), options);
    first_ordinal = ordinal_of(model.device());
    for (std::size_t index = 0; index < model.input_count(); ++index) {
      const flyback_input_info& input = model.input(index);
      inputs.push_back({model.input_name(index), input.is_integer != 0, input.is_written != 0});
    }
    models_.emplace(first_ordinal, std::move(model));
  }

  [[nodiscard]] bool can_follow_to(int ordinal) const {
    return follows_inputs_ && (ordinal < 0 ? has_cpu_code_ : has_gpu_code_);
  }

  const v1::Model& on(int ordinal) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = models_.find(ordinal); found != models_.end()) return found->second;
    const std::string device = ordinal < 0 ? "cpu" : concat("cuda:", ordinal);
    if (time_written() != written_) {
      throw InputError(concat("cannot load ", path_.string(), " on ", device,
                              " too, since it has changed or gone. Load it again, or name the device when loading."));
    }
    flyback_load_options options{};
    options.device = device.c_str();
    return models_.try_emplace(ordinal, path_.string(), options).first->second;
  }

  std::string signature;
  std::vector<Input> inputs;
  std::size_t output_count = 0;
  bool has_state = false;
  bool may_fault = false;  // a GPU kernel can meet a bad index
  int first_ordinal = -1;

 private:
  [[nodiscard]] fs::file_time_type time_written() const {
    std::error_code ignored;
    return fs::last_write_time(path_, ignored);
  }

  fs::path path_;
  fs::file_time_type written_;
  bool follows_inputs_;
  bool has_cpu_code_ = false;
  bool has_gpu_code_ = false;
  std::mutex mutex_;
  std::map<int, v1::Model> models_;
};

// PyTorch's side of DLPack's C interface.
struct Torch {
  nb::handle tensor_type;
  const DLPackExchangeAPI* exchange = nullptr;

  // Null unless something else has imported it.
  static const Torch* if_imported() {
    static Torch torch;  // the GIL guards it
    if (torch.exchange != nullptr) return &torch;
    const nb::handle module = PyDict_GetItemString(PyImport_GetModuleDict(), "torch");
    if (!module.is_valid() || !nb::hasattr(module, "Tensor")) return nullptr;
    torch.tensor_type = nb::getattr(module, "Tensor").release();
    const nb::object capsule = nb::getattr(torch.tensor_type, "__dlpack_c_exchange_api__", nb::none());
    if (PyCapsule_IsValid(capsule.ptr(), kCapsuleName) == 0) return nullptr;
    const auto* table = static_cast<const DLPackExchangeAPI*>(PyCapsule_GetPointer(capsule.ptr(), kCapsuleName));
    if (table->header.version.major != DLPACK_MAJOR_VERSION) return nullptr;
    torch.exchange = table;
    return &torch;
  }

  [[nodiscard]] void* current_stream(int ordinal) const {
    void* stream = nullptr;
    if (exchange->current_work_stream(kDLCUDA, ordinal, &stream) != 0) throw nb::python_error();
    return stream;
  }

  [[nodiscard]] nb::object to_python(v1::Tensor tensor) const {
    void* object = nullptr;
    if (exchange->managed_tensor_to_py_object_no_sync(tensor.release(), &object) != 0) throw nb::python_error();
    return nb::steal(static_cast<PyObject*>(object));
  }

  static constexpr const char* kCapsuleName = "dlpack_exchange_api";
};

nb::object to_numpy(v1::Tensor tensor) {
  const DLTensor view = tensor.view();
  if (view.dtype.code == kDLBfloat) {
    throw InputError("an output is bfloat16, which NumPy lacks. Call the model on PyTorch tensors.");
  }
  const std::vector<std::size_t> shape(view.shape, view.shape + view.ndim);
  void* data = tensor.data();
  const nb::capsule owner(tensor.release(), [](void* managed) noexcept {
    const v1::Tensor freed(static_cast<DLManagedTensorVersioned*>(managed));
  });
  const nb::dlpack::dtype dtype{view.dtype.code, view.dtype.bits, view.dtype.lanes};
  return nb::ndarray<nb::numpy>(data, shape.size(), shape.data(), owner, nullptr, dtype).cast();
}

// One call's inputs, and what keeps them alive.
class Arguments {
 public:
  explicit Arguments(std::size_t count) : integers_(count) { views.reserve(count); }

  void add(nb::handle value, const Input& input, const Torch* torch) {
    if (input.is_integer) {
      add_integer(value, input);
    } else if (torch != nullptr && nb::isinstance(value, torch->tensor_type)) {
      add_torch_tensor(value, input, *torch);
    } else {
      add_array(value, input);
    }
  }

  // Needs no GIL.
  void copy_arrays_to(DLDevice device, void* stream) {
    for (Array& array : arrays_) {
      array.on_gpu = v1::copy_to(views[array.index], device, stream);
      views[array.index] = array.on_gpu->view();
    }
  }

  // Brings what the model wrote to a copy back to the caller's array.
  void write_back(void* stream) {
    for (const Array& array : arrays_) {
      if (!array.written.is_valid()) continue;
      if (array.on_gpu) {
        array.written[nb::ellipsis()] =
            to_numpy(call_runtime([&] { return v1::copy_to(array.on_gpu->view(), kCpu, stream); }));
      } else if (!array.contiguous.is(array.written)) {
        array.written[nb::ellipsis()] = array.contiguous;
      }
    }
  }

  [[nodiscard]] bool has_array() const { return !arrays_.empty(); }
  [[nodiscard]] bool has_torch_tensor() const { return !tensors_.empty(); }

  std::vector<DLTensor> views;

 private:
  struct Array {
    std::size_t index = 0;
    nb::object contiguous;
    nb::ndarray<nb::ro, nb::c_contig, nb::device::cpu> memory;
    nb::handle written;  // the caller's array, if the model changes it
    std::optional<v1::Tensor> on_gpu;
  };

  template <class... Parts>
  [[noreturn]] static void refuse(const Input& input, const Parts&... parts) {
    throw InputError(concat("input '", input.name, "' must ", parts...));
  }

  void add_integer(nb::handle value, const Input& input) {
    std::int64_t& integer = integers_[views.size()];
    if (PyIndex_Check(value.ptr()) == 0 || !nb::try_cast(value, integer)) {
      refuse(input, "be a 64-bit integer, but is ", nb::repr(value).c_str());
    }
    views.push_back({&integer, kCpu, 0, {kDLInt, 64, 1}, nullptr, nullptr, 0});
  }

  void add_torch_tensor(nb::handle value, const Input& input, const Torch& torch) {
    // The imaginary part of a conjugate is negated lazily, by a flag that DLPack leaves out.
    const bool is_negated = value.attr("is_neg")().is(Py_True);
    if (is_negated && input.is_written) refuse(input, "be writable, but is a negated view");
    const nb::object plain = is_negated ? value.attr("resolve_neg")() : nb::borrow(value);
    DLManagedTensorVersioned* managed = nullptr;
    if (torch.exchange->managed_tensor_from_py_object_no_sync(plain.ptr(), &managed) != 0) {
      const nb::python_error error;
      const std::string reason = nb::str(error.value()).c_str();
      refuse(input, "be a dense tensor on the CPU or a GPU, but PyTorch says: ", reason.substr(0, reason.find('\n')));
    }
    views.push_back(tensors_.emplace_back(managed).view());
  }

  void add_array(nb::handle value, const Input& input) {
    if (!nb::hasattr(value, "__array__")) {
      refuse(input, "be a PyTorch tensor or a NumPy array, but is of type ", nb::inst_name(value).c_str());
    }
    Array array{views.size(), nb::borrow(value), {}, input.is_written ? value : nb::handle(), {}};
    if (input.is_written && !nb::cast<bool>(value.attr("flags").attr("writeable"))) {
      refuse(input, "be writable, since the model changes it, but is read-only");
    }
    // Only a contiguous array can be copied to a GPU, and DLPack cannot say all that NumPy's strides can.
    if (!nb::try_cast(value, array.memory, false)) {
      array.contiguous = nb::module_::import_("numpy").attr("array")(value, nb::arg("order") = "C");
      if (!nb::try_cast(array.contiguous, array.memory, false)) {
        const nb::object dtype = array.contiguous.attr("dtype");
        refuse(input, "hold plain numbers in this machine's byte order, but has ", nb::repr(dtype).c_str());
      }
    }
    DLTensor& view = views.emplace_back();
    view.data = const_cast<void*>(array.memory.data());
    view.device = kCpu;
    view.ndim = static_cast<std::int32_t>(array.memory.ndim());
    view.dtype = {array.memory.dtype().code, array.memory.dtype().bits, array.memory.dtype().lanes};
    view.shape = const_cast<std::int64_t*>(array.memory.shape_ptr());
    arrays_.push_back(std::move(array));
  }

  std::vector<std::int64_t> integers_;
  std::vector<v1::Tensor> tensors_;
  std::vector<Array> arrays_;
};

// An instance on the device of its latest call. One with state stays there until it is reset.
class LoadedInstance {
 public:
  LoadedInstance(std::shared_ptr<LoadedModel> model, std::vector<bool> integer_outputs)
      : model_(std::move(model)), integer_outputs_(std::move(integer_outputs)), ordinal_(model_->first_ordinal) {}

  nb::list run(const nb::list& values) {
    if (values.size() != model_->inputs.size() || integer_outputs_.size() != model_->output_count) {
      throw InputError("the bundle's signature does not fit its inputs and outputs");
    }
    const Torch* torch = Torch::if_imported();
    Arguments inputs(values.size());
    for (std::size_t index = 0; index < values.size(); ++index) inputs.add(values[index], model_->inputs[index], torch);
    if (inputs.has_array() && !inputs.has_torch_tensor()) torch = nullptr;

    const int ordinal = choose_device(inputs);
    const std::shared_ptr<v1::Instance> instance = instance_on(ordinal);
    void* stream = torch != nullptr && ordinal >= 0 ? torch->current_stream(ordinal) : nullptr;
    const bool was_fresh = std::exchange(is_fresh_, false);
    std::vector<v1::Tensor> outputs;
    try {
      outputs = call_runtime([&] { return run_on(*instance, ordinal, stream, inputs, torch == nullptr); });
    } catch (const IndexError&) {
      throw;
    } catch (const InputError&) {
      is_fresh_ = was_fresh;  // inputs that were refused do not settle the device
      throw;
    }
    stream_ = stream;
    inputs.write_back(stream);

    nb::list results;
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      v1::Tensor& output = outputs[index];
      if (integer_outputs_[index]) {
        results.append(*output.data<std::int64_t>());
      } else {
        results.append(torch != nullptr ? torch->to_python(std::move(output)) : to_numpy(std::move(output)));
      }
    }
    return results;
  }

  void reset() {
    if (const std::shared_ptr<v1::Instance> instance = instance_) {
      call_runtime([&, stream = stream_] { instance->reset(stream); });
    }
    is_fresh_ = true;
  }

  void seed(std::uint64_t seed) {
    seed_ = seed;
    if (instance_) instance_->seed(seed);
  }

  [[nodiscard]] std::string device() const { return ordinal_ < 0 ? "cpu" : concat("cuda:", ordinal_); }

 private:
  // NumPy's arrays go to the model, and the model to PyTorch's tensors. If it cannot, the runtime refuses them.
  [[nodiscard]] int choose_device(const Arguments& inputs) const {
    if (!inputs.has_torch_tensor() || (model_->has_state && !is_fresh_)) return ordinal_;
    int ordinal = -1;
    for (const DLTensor& view : inputs.views) ordinal = std::max(ordinal, ordinal_of(view.device));
    return model_->can_follow_to(ordinal) ? ordinal : ordinal_;
  }

  std::shared_ptr<v1::Instance> instance_on(int ordinal) {
    if (instance_ && ordinal == ordinal_) return instance_;
    auto made = call_runtime([&] { return std::make_shared<v1::Instance>(model_->on(ordinal)); });
    if (!instance_ || ordinal != ordinal_) {  // another thread may have been quicker
      made->seed(seed_);
      instance_ = std::move(made);
      ordinal_ = ordinal;
      stream_ = nullptr;
    }
    return instance_;
  }

  std::vector<v1::Tensor> run_on(v1::Instance& instance, int ordinal, void* stream, Arguments& inputs,
                                 bool wants_numpy) const {
    flyback_run_options options{};
    options.stream = stream;
    if (ordinal < 0) return instance.run(inputs.views, options);

    inputs.copy_arrays_to({kDLCUDA, ordinal}, stream);
    std::vector<v1::Tensor> outputs = instance.run(inputs.views, options);
    if (model_->may_fault) instance.wait(stream);
    for (v1::Tensor& output : outputs) {
      if (wants_numpy && ordinal_of(output.view().device) >= 0) output = v1::copy_to(output.view(), kCpu, stream);
    }
    return outputs;
  }

  const std::shared_ptr<LoadedModel> model_;
  const std::vector<bool> integer_outputs_;
  // The GIL guards the rest.
  std::shared_ptr<v1::Instance> instance_;
  int ordinal_;
  void* stream_ = nullptr;  // of the latest call
  std::uint64_t seed_ = 0;
  bool is_fresh_ = true;
};

}  // namespace

void bind_loaded_model(nb::module_& module) {
  nb::class_<LoadedModel>(module, "LoadedModel").def_ro("signature", &LoadedModel::signature);
  module.def(
      "load_bundle",
      [](const fs::path& path, const std::optional<std::string>& device, bool verify) {
        const auto file = call_runtime([&] { return std::make_shared<const BundleFile>(path); });
        if (file->bundle().is_kernel()) return load_kernel(file, device);
        return nb::cast(
            call_runtime([&] { return std::make_shared<LoadedModel>(path, file->bundle(), device, verify); }));
      },
      nb::arg("path"), nb::arg("device").none(), nb::arg("verify"));

  nb::class_<LoadedInstance>(module, "LoadedInstance")
      .def(nb::init<std::shared_ptr<LoadedModel>, std::vector<bool>>())
      .def_prop_ro("device", &LoadedInstance::device)
      .def("run", &LoadedInstance::run)
      .def("seed", &LoadedInstance::seed)
      .def("reset", &LoadedInstance::reset);

  module.def("describe_bundle", [](const fs::path& path, bool verify) {
    const BundleFile file(path);
    if (verify) file.verify_weights();
    const std::string text = describe(file);
    return nb::bytes(text.data(), text.size());
  });
  module.def("libraries_of_bundle", [](const fs::path& path) {
    const BundleFile file(path);
    std::vector<std::pair<std::string, int>> libraries;
    for (const Variant& variant : file.bundle().variants) {
      for (const std::string& library : libraries_of(variant)) libraries.emplace_back(library, variant.nvrtc_major);
    }
    return libraries;
  });
}

}  // namespace flyback
