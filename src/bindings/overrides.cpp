#include "bindings/overrides.h"

#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <atomic>
#include <bit>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "bindings/kernel_writer.h"
#include "bindings/operator_call.h"
#include "bindings/torch_dispatcher.h"
#include "runtime/cuda/devices.h"
#include "standalone/kernel_bundle.h"
#include "support/error.h"

namespace flyback {
namespace {

using Tensor = TorchApi::Tensor;
using OwnedTensor = std::unique_ptr<OpaqueTensor, decltype(TorchApi::delete_tensor)>;

// How many disabled() blocks are open. They are not by thread, since backward passes run on threads of PyTorch's.
std::atomic<int> all_routes_disabled = 0;
std::atomic<int> jit_route_disabled = 0;

OwnedTensor handle_of(nb::handle tensor) {
  const TorchApi& api = torch_api();
  Tensor handle = nullptr;
  api.check(api.objects_embed_handles ? dispatcher_api().share_tensor(TorchApi::embedded_handle(tensor.ptr()), &handle)
                                      : api.tensor_from_pyobject(tensor.ptr(), &handle),
            "take a tensor from Python");
  return {handle, api.delete_tensor};
}

KernelArgument scalar_of(nb::handle value) {
  KernelArgument argument;
  if (PyLong_Check(value.ptr()) && nb::try_cast(value, argument.integer)) {
    argument.kind = Binding::Kind::Integer;
  } else if (PyFloat_Check(value.ptr())) {
    argument.kind = Binding::Kind::Real;
    argument.integer = std::bit_cast<std::int64_t>(PyFloat_AsDouble(value.ptr()));
  }
  return argument;
}

// The handles must outlive the call. An argument with a storage's address beside it is a stand-in.
std::vector<OwnedTensor> read_arguments(OperatorCall& call, const nb::list& values,
                                        std::span<const std::optional<std::uintptr_t>> storages = {}) {
  std::vector<OwnedTensor> handles;
  for (std::size_t index = 0; index < values.size(); ++index) {
    const nb::object value = values[index];
    if (!nb::isinstance(value, torch_api().tensor_type)) {
      call.add(scalar_of(value));
      continue;
    }
    Tensor tensor = handles.emplace_back(handle_of(value)).get();
    if (const auto storage = index < storages.size() ? storages[index] : std::nullopt) {
      call.add_stand_in(tensor, *storage);
    } else {
      call.add_tensor(tensor);
    }
  }
  return handles;
}

// Sends each call of one operator down the first route that fits. Only the JIT route takes the GIL.
class Router {
 public:
  // `launch_jit` takes the index of one of `jit_plans` and the arguments. It returns the new tensors, or None to
  // decline. With `on_cpu`, which is for tests, CPU tensors count as being on the first GPU.
  Router(std::size_t inputs, std::size_t outputs, const std::optional<std::filesystem::path>& bundle,
         const DeclaredPlans* jit_plans, nb::object launch_jit, bool on_cpu)
      : inputs_(inputs),
        outputs_(outputs),
        on_cpu_(on_cpu),
        device_type_(on_cpu ? torch_api().cpu_device : torch_api().cuda_device),
        launch_jit_(std::move(launch_jit)) {
    dispatcher_api();
    if (inputs + outputs > OperatorCall::kMostArguments) {
      throw InputError(concat("an override has at most ", OperatorCall::kMostArguments, " inputs and outputs"));
    }
    if (jit_plans != nullptr) jit_plans_.emplace(jit_plans->plans);
    if (!bundle) return;
    const Bundle& read = bundle_.emplace(*bundle).bundle();
    for (const Variant& variant : read.variants) {
      for (const BundledPlan& entry : variant.plans) {
        const std::size_t made = entry.plan.outputs.size();
        if ((made != 0 && made != outputs) || entry.plan.inputs.size() + made != inputs + outputs) {
          throw InputError(concat("the kernel ", read.signature, " in ", bundle->string(), " does not take ", inputs,
                                  " inputs and give ", outputs, " outputs, as the declaration does"));
        }
      }
    }
  }

  // For an overload whose arguments are all tensors. False if ATen's own kernel cannot be reached from here.
  bool install(const std::string& op, const std::string& overload, bool takes_out) {
    const auto aten = AtenKernel::find(on_cpu_ ? "cpu" : "cuda", op, inputs_, takes_out);
    if (!aten || outputs_ != 1) return false;
    if (!on_cpu_) torch_cuda_api();
    registrations_.push_back(std::make_unique<Registration>(
        overload, on_cpu_ ? "CPU" : "CUDA",
        [this, aten = *aten](std::span<const Tensor> arguments) { return serve(arguments, aten); }));
    return true;
  }

  void uninstall() { registrations_.clear(); }

  // For any other overload: the new tensors, or None if the call is ATen's.
  nb::object route(const nb::list& arguments) {
    OperatorCall call(inputs_, device_type_);
    const std::vector<OwnedTensor> handles = read_arguments(call, arguments);
    std::vector<Tensor> results(call.has_out() ? 0 : outputs_);
    if (!on_cpu_) torch_cuda_api();
    if (launch_ahead_of_time(call, results)) {
      std::vector<OwnedTensor> owned;
      owned.reserve(results.size());
      for (Tensor result : results) owned.emplace_back(result, torch_api().delete_tensor);
      nb::list made;
      for (Tensor result : results) made.append(torch_api().to_python(result));
      return made;
    }
    const int plan = choose_jit(call);
    nb::object made = plan >= 0 ? launch_jit_(plan, arguments) : nb::none();
    ++(made.is_none() ? aten_calls_ : jit_calls_);
    return made;
  }

  // None if the ahead-of-time route takes the call. The GPU is `target`, else the tensors', else `usual_device`, else
  // the first that the bundle has code for.
  [[nodiscard]] std::optional<std::string> why_declined(const nb::list& arguments,
                                                        const std::vector<std::optional<std::uintptr_t>>& storages,
                                                        const std::optional<std::string>& target,
                                                        int usual_device) const {
    FLYBACK_ASSERT(bundle_.has_value(), "there is no bundle to ask");
    OperatorCall call(inputs_, device_type_);
    const std::vector<OwnedTensor> handles = read_arguments(call, arguments, storages);
    const int device = call.device() >= 0 ? call.device() : usual_device;
    const KernelBundle::OnGpu gpu = target        ? bundle_->on_target(parse_target(*target))
                                    : device >= 0 ? bundle_->on_device(device)
                                                  : bundle_->on_target(bundle_->bundle().variants.front().target);
    if (gpu.kernels == nullptr) return "the bundle cannot run there: " + bundle_->why_no_code(gpu.compute_capability);
    if (gpu.kernels->choose(call.arguments(), gpu.multiprocessors) < 0) {
      return gpu.kernels->why_declined(call.arguments(), gpu.multiprocessors);
    }
    const char* obstacle = call.obstacle();
    return obstacle != nullptr ? std::optional<std::string>(obstacle) : std::nullopt;
  }

  [[nodiscard]] nb::dict counts() const {
    nb::dict counts;
    counts["aot"] = aot_calls_.load();
    counts["jit"] = jit_calls_.load();
    counts["aten"] = aten_calls_.load();
    return counts;
  }

  void close_jit_route() { is_jit_closed_ = true; }

 private:
  Tensor serve(std::span<const Tensor> arguments, const AtenKernel& aten) {
    OperatorCall call(inputs_, device_type_);
    for (Tensor argument : arguments) call.add_tensor(argument);
    Tensor result = nullptr;
    if (launch_ahead_of_time(call, {&result, 1})) return result;
    if (const int plan = choose_jit(call); plan >= 0 && launch_jit(plan, arguments, result)) {
      ++jit_calls_;
      return result;
    }
    ++aten_calls_;
    return aten(arguments);
  }

  bool launch_ahead_of_time(const OperatorCall& call, std::span<Tensor> results) {
    if (!bundle_ || call.device() < 0 || all_routes_disabled > 0) return false;
    const KernelBundle::OnGpu gpu = bundle_->on_device(call.device());
    if (gpu.kernels == nullptr) return false;
    const int plan = gpu.kernels->choose(call.arguments(), gpu.multiprocessors);
    // With no memory for the results, ATen raises the error that callers catch.
    if (plan < 0 || call.obstacle() != nullptr || !call.launch(*gpu.kernels, plan, results)) return false;
    ++aot_calls_;
    return true;
  }

  [[nodiscard]] int choose_jit(const OperatorCall& call) const {
    if (!jit_plans_ || is_jit_closed_ || all_routes_disabled > 0 || jit_route_disabled > 0) return -1;
    if (call.device() < 0) return -1;
    const int plan = jit_plans_->choose(call.arguments(), multiprocessors_of(call.device()));
    return plan >= 0 && call.obstacle() == nullptr ? plan : -1;
  }

  [[nodiscard]] int multiprocessors_of(int device) const {
    if (on_cpu_) return Target().multiprocessors;
    std::atomic<int>& known = multiprocessors_.at(device);
    if (known == 0) known = any_cuda_target(device).multiprocessors;
    return known;
  }

  bool launch_jit(int plan, std::span<const Tensor> arguments, Tensor& result) const {
    const nb::gil_scoped_acquire locked;
    try {
      nb::list tensors;
      for (Tensor argument : arguments) tensors.append(torch_api().to_python(argument));
      const nb::object made = launch_jit_(plan, tensors);
      if (made.is_none()) return false;
      if (arguments.size() == inputs_) result = handle_of(made[0]).release();
      return true;
    } catch (const nb::python_error& error) {
      // The dispatcher cannot carry a Python exception. An interrupt is raised anew once the call returns.
      if (!error.matches(PyExc_KeyboardInterrupt)) throw Error(error.what());
      PyErr_SetInterrupt();
      return false;
    }
  }

  std::size_t inputs_;
  std::size_t outputs_;
  bool on_cpu_;
  std::int32_t device_type_;
  std::optional<KernelBundle> bundle_;
  std::optional<KernelSet> jit_plans_;
  nb::object launch_jit_;
  mutable std::array<std::atomic<int>, KernelSet::kMostDevices> multiprocessors_{};
  std::atomic<bool> is_jit_closed_ = false;
  std::atomic<std::int64_t> aot_calls_ = 0;
  std::atomic<std::int64_t> jit_calls_ = 0;
  std::atomic<std::int64_t> aten_calls_ = 0;
  std::vector<std::unique_ptr<Registration>> registrations_;
};

}  // namespace

void bind_overrides(nb::module_& module) {
  nb::class_<Router>(module, "Router")
      .def(nb::init<std::size_t, std::size_t, const std::optional<std::filesystem::path>&, const DeclaredPlans*,
                    nb::object, bool>(),
           nb::arg("inputs"), nb::arg("outputs"), nb::arg("bundle").none(), nb::arg("jit_plans").none(),
           nb::arg("launch_jit"), nb::arg("on_cpu"))
      .def("install", &Router::install)
      .def("uninstall", &Router::uninstall)
      .def("route", &Router::route)
      .def("why_declined", &Router::why_declined, nb::arg("arguments"), nb::arg("storages"), nb::arg("target").none(),
           nb::arg("usual_device"))
      .def("counts", &Router::counts)
      .def("close_jit_route", &Router::close_jit_route);
  module.def("with_numbers_as_tensors", with_numbers_as_tensors);
  module.def("hold_off_overrides",
             [](bool jit_only, int change) { (jit_only ? jit_route_disabled : all_routes_disabled) += change; });
}

}  // namespace flyback
