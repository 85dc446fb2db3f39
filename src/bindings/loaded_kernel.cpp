#include "bindings/loaded_kernel.h"

#include <structmember.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <exception>
#include <utility>
#include <vector>

#include "bindings/torch_host.h"
#include "runtime/small_array.h"
#include "standalone/kernel_bundle.h"
#include "standalone/variant_choice.h"
#include "standalone/writes.h"
#include "support/error.h"

namespace flyback {
namespace {

using Objects = std::span<PyObject*>;

class LoadedKernel {
 public:
  LoadedKernel(std::shared_ptr<const BundleFile> file, const std::optional<std::string>& device)
      : kernels_(std::move(file)), bundle_(kernels_.bundle()), names_(bundle_.inputs) {
    if (device) device_ = choose_variant(bundle_, *device).cuda_device;
    names_.insert(names_.end(), bundle_.outputs.begin(), bundle_.outputs.end());
    for (const std::string& name : names_) {
      keys_.push_back(nb::steal(PyUnicode_InternFromString(name.c_str())));
      if (!keys_.back().is_valid()) throw nb::python_error();
    }
    is_written_.resize(bundle_.inputs.size());
    for (const Variant& variant : bundle_.variants) {
      for (const PlanWrites& writes : find_writes(bundle_, variant)) {
        for (std::size_t input = 0; input < is_written_.size(); ++input) {
          if (writes.inputs[input]) is_written_[input] = true;
        }
      }
    }
    is_written_.resize(names_.size(), true);
  }

  // As vectorcall passes them: the values of `keywords`, which may be null, follow those given by position.
  nb::object call(PyObject* const* values, std::size_t positional, PyObject* keywords) const {
    const SmallArray<PyObject*> placed(names_.size());
    const Objects objects = place(values, positional, keywords, placed);
    TorchHost host(TorchHost::ForKernel{device_});
    const SmallArray<KernelArgument> arguments(objects.size());
    for (std::size_t index = 0; index < objects.size(); ++index) {
      arguments[index] = read_argument(host, borrowed(objects[index]));
      if (arguments[index].kind == Binding::Kind::Tensor && host.is_negated(borrowed(objects[index]))) {
        decline(
            concat("it needs '", names_[index], "' to hold its values, but it is negated lazily: call resolve_neg()"));
      }
    }
    const SmallArray<HostValue> made(bundle_.outputs.size());
    launch(arguments, host, made);

    // Each is a Python object already.
    const SmallArray<PyObject*> outputs(made.size());
    const bool were_given = objects.size() > bundle_.inputs.size();
    for (std::size_t index = 0; index < made.size(); ++index) {
      outputs[index] = were_given ? nb::handle(objects[bundle_.inputs.size() + index]).inc_ref().ptr()
                                  : reinterpret_cast<PyObject*>(made[index]);
    }
    nb::object result = pack(outputs);
    for (std::size_t index = 0; index < objects.size(); ++index) {
      if (is_written_[index]) host.bump_version(borrowed(objects[index]));
    }
    return result;
  }

  [[nodiscard]] std::string signature() const {
    std::vector<std::string> parameters = bundle_.inputs;
    for (const std::string& output : bundle_.outputs) parameters.push_back(output + "=None");
    return concat(bundle_.signature, "(", join(parameters), ")");
  }

 private:
  [[noreturn]] void decline(const std::string& reason) const { throw InputError(declined(bundle_, reason)); }

  template <class... Parts>
  [[noreturn]] void refuse_call(const Parts&... parts) const {
    throw InputError(concat("the kernel ", signature(), " ", parts...));
  }

  [[nodiscard]] std::size_t place_of(PyObject* keyword) const {
    auto found = std::ranges::find(keys_, keyword, &nb::object::ptr);
    if (found == keys_.end()) {
      found = std::ranges::find_if(keys_, [&](const nb::object& key) { return key.equal(nb::handle(keyword)); });
    }
    if (found == keys_.end()) refuse_call("got the unknown argument ", nb::repr(keyword).c_str());
    return found - keys_.begin();
  }

  // Returns the inputs, and then the outputs if they were given.
  Objects place(PyObject* const* values, std::size_t positional, PyObject* keywords, Objects placed) const {
    if (positional > placed.size()) refuse_call("got ", positional, " arguments");
    std::copy_n(values, positional, placed.begin());
    const Py_ssize_t named = keywords != nullptr ? PyTuple_Size(keywords) : 0;
    for (Py_ssize_t index = 0; index < named; ++index) {
      const std::size_t at = place_of(PyTuple_GetItem(keywords, index));
      if (std::exchange(placed[at], values[positional + index]) != nullptr) refuse_call("got '", names_[at], "' twice");
    }
    const Objects inputs = placed.first(bundle_.inputs.size());
    if (const auto missing = std::ranges::find(inputs, nullptr); missing != inputs.end()) {
      refuse_call("did not get '", names_[missing - inputs.begin()], "'");
    }
    const auto is_given = [](PyObject* output) { return output != nullptr && output != Py_None; };
    const std::size_t given = std::ranges::count_if(placed.subspan(inputs.size()), is_given);
    if (given != 0 && given != bundle_.outputs.size()) refuse_call("takes all of its outputs or none, but got ", given);
    return placed.first(inputs.size() + given);
  }

  void launch(std::span<const KernelArgument> arguments, TorchHost& host, std::span<HostValue> made) const {
    if (host.cuda_device() < 0) {
      // No tensor lies on a GPU. That is right only for a kernel that takes none, which goes to the current one.
      const KernelBundle::OnGpu any = kernels_.on_target(bundle_.variants.front().target);
      const bool has_tensor = std::ranges::count(arguments, Binding::Kind::Tensor, &KernelArgument::kind) > 0;
      const auto& expected = any.kernels->plan(0).inputs;
      const std::span inputs(expected.data(), bundle_.inputs.size());
      if (has_tensor || std::ranges::count(inputs, Binding::Kind::Tensor, &Binding::kind) > 0) {
        decline(any.kernels->why_declined(arguments, any.multiprocessors));
      }
      host.use_gpu(nb::cast<int>(nb::module_::import_("torch.cuda").attr("current_device")()));
    }
    const auto [kernels, capability, multiprocessors] = kernels_.on_device(host.cuda_device());
    if (kernels == nullptr) {
      throw ToolchainError(concat("the kernel ", bundle_.signature, " cannot run on cuda:", host.cuda_device(), ": ",
                                  kernels_.why_no_code(capability)));
    }
    if (kernels->launch(arguments, host.cuda_device(), multiprocessors, host, made) < 0) {
      decline(kernels->why_declined(arguments, multiprocessors));
    }
  }

  // Takes over the references.
  static nb::object pack(Objects outputs) {
    if (outputs.size() < 2) return outputs.empty() ? nb::none() : nb::steal(outputs[0]);
    nb::object tuple = nb::steal(PyTuple_New(std::ssize(outputs)));
    if (!tuple.is_valid()) {
      for (PyObject* output : outputs) Py_DECREF(output);
      throw nb::python_error();
    }
    for (Py_ssize_t index = 0; index < std::ssize(outputs); ++index)
      PyTuple_SetItem(tuple.ptr(), index, outputs[index]);
    return tuple;
  }

  KernelBundle kernels_;
  const Bundle& bundle_;
  int device_ = -1;  // -1 follows the tensors
  // Of the inputs and then the outputs.
  std::vector<std::string> names_;
  std::vector<nb::object> keys_;
  std::vector<bool> is_written_;
};

// A type of Python's own making, since a call of a nanobind class goes through a tuple and a dict.
struct KernelObject {
  PyObject base;
  PyObject* (*vectorcall)(PyObject* self, PyObject* const* values, std::size_t count, PyObject* keywords);
  const LoadedKernel* kernel;
};

// The module keeps these alive.
nb::handle kernel_type;
nb::handle rethrower;  // so that nanobind turns an exception into Python's

const LoadedKernel& kernel_of(PyObject* self) { return *reinterpret_cast<KernelObject*>(self)->kernel; }

template <class Body>
PyObject* translating_errors(const Body& body) noexcept {
  try {
    return body().release().ptr();
  } catch (...) {
    return PyObject_CallNoArgs(rethrower.ptr());
  }
}

PyObject* call_kernel(PyObject* self, PyObject* const* values, std::size_t count, PyObject* keywords) {
  return translating_errors([&] { return kernel_of(self).call(values, PyVectorcall_NARGS(count), keywords); });
}

PyObject* describe_kernel(PyObject* self) {
  return translating_errors(
      [&] { return nb::str(concat("<flyback kernel ", kernel_of(self).signature(), ">").c_str()); });
}

void delete_kernel(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  delete &kernel_of(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

}  // namespace

nb::object load_kernel(std::shared_ptr<const BundleFile> file, const std::optional<std::string>& device) {
  auto kernel = std::make_unique<const LoadedKernel>(std::move(file), device);
  nb::object object = nb::steal(PyType_GenericAlloc(reinterpret_cast<PyTypeObject*>(kernel_type.ptr()), 0));
  if (!object.is_valid()) throw nb::python_error();
  auto& fields = *reinterpret_cast<KernelObject*>(object.ptr());
  fields.vectorcall = call_kernel;
  fields.kernel = kernel.release();
  return object;
}

void bind_loaded_kernel(nb::module_& module) {
  static std::array<PyMemberDef, 2> members{
      {{"__vectorcalloffset__", T_PYSSIZET, offsetof(KernelObject, vectorcall), READONLY, nullptr}, {}}};
  const char* doc =
      "A Triton kernel that flyback.load has read. It takes its inputs, and its outputs if you have them.";
  std::array<PyType_Slot, 6> slots{{{Py_tp_call, reinterpret_cast<void*>(PyVectorcall_Call)},
                                    {Py_tp_repr, reinterpret_cast<void*>(describe_kernel)},
                                    {Py_tp_dealloc, reinterpret_cast<void*>(delete_kernel)},
                                    {Py_tp_members, members.data()},
                                    {Py_tp_doc, const_cast<char*>(doc)},
                                    {}}};
  PyType_Spec spec{
      "flyback._core.Kernel", sizeof(KernelObject), 0,
      Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_DISALLOW_INSTANTIATION | Py_TPFLAGS_IMMUTABLETYPE,
      slots.data()};
  kernel_type = PyType_FromSpec(&spec);
  if (!kernel_type.is_valid()) throw nb::python_error();
  module.attr("Kernel") = kernel_type;
  module.def("_rethrow", [] {
    if (const std::exception_ptr error = std::current_exception()) std::rethrow_exception(error);
  });
  rethrower = nb::getattr(module, "_rethrow");
}

}  // namespace flyback
