#include "bindings/kernel_writer.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <limits>
#include <utility>

#include "bundle/file.h"
#include "runtime/cuda/devices.h"
#include "runtime/kernel_guard.h"
#include "triton/declared.h"

namespace flyback {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// No choice is steered by a declared plan's hints.
Expr add_symbol(DeclaredVariant& variant, Interval range) { return Expr::symbol(variant.symbol_count++, range, 1); }

Expr multiprocessors(DeclaredVariant& variant) {
  if (variant.multiprocessors_symbol < 0) variant.multiprocessors_symbol = variant.symbol_count++;
  return Expr::symbol(variant.multiprocessors_symbol, {1, std::numeric_limits<int>::max()}, 1);
}

void add_tensor(DeclaredVariant& variant, std::string name, DType dtype, Shape sizes, std::vector<Expr> strides,
                bool written, bool is_output) {
  (is_output ? variant.outputs : variant.inputs)
      .push_back(
          {std::move(name), Binding::Kind::Tensor, 0, dtype, {std::move(sizes), std::move(strides), 0}, written});
}

void add_scalar(DeclaredVariant& variant, std::string name, Expr value, bool is_real) {
  variant.inputs.push_back({std::move(name), is_real ? Binding::Kind::Real : Binding::Kind::Integer, std::move(value)});
}

void add_argument(DeclaredVariant& variant, std::string name, Parameter::Kind kind, int tensor,
                  const std::optional<Expr>& value, std::optional<DType> annotation, bool may_align, bool may_fold,
                  bool may_narrow, bool multiple_of_16, bool equal_to_1) {
  variant.arguments.push_back({.name = std::move(name),
                               .kind = kind,
                               .tensor = tensor,
                               .value = value.value_or(0),
                               .annotation = annotation,
                               .allowed = {may_align, may_fold, may_narrow},
                               .asked = {multiple_of_16, equal_to_1, false}});
}

void bind_variant(nb::module_& module) {
  nb::class_<DeclaredVariant>(module, "DeclaredVariant")
      .def(nb::init<>())
      .def_rw("name", &DeclaredVariant::name)
      .def_rw("grid", &DeclaredVariant::grid)
      .def("add_symbol",
           [](DeclaredVariant& variant, bool is_signed) {
             return add_symbol(variant, is_signed ? Interval() : Interval{.low = 0});
           })
      .def("multiprocessors", multiprocessors)
      .def("add_tensor", add_tensor)
      .def("add_scalar", add_scalar)
      .def("add_argument", add_argument, "name"_a, "kind"_a, nb::kw_only(), "tensor"_a = -1, "value"_a = nb::none(),
           "annotation"_a = nb::none(), "may_align"_a = false, "may_fold"_a = false, "may_narrow"_a = false,
           "multiple_of_16"_a = false, "equal_to_1"_a = false)
      .def("require", [](DeclaredVariant& variant, Expr margin,
                         std::string text) { variant.conditions.push_back({std::move(margin), std::move(text)}); })
      .def("specialisation", specialisation_of);
}

void add_plans(DeclaredPlans& self, std::vector<Plan> plans) {
  for (Plan& plan : plans) {
    const KernelGuard checked(plan);  // refuses now what the runtime would refuse to load
    self.plans.push_back(std::make_shared<const Plan>(std::move(plan)));
  }
}

void bind_plans(nb::module_& module) {
  nb::class_<DeclaredPlans>(module, "DeclaredPlans")
      .def(nb::init<>())
      .def("add",
           [](DeclaredPlans& self, const DeclaredVariant& variant, const TritonBinary& binary, int capability) {
             add_plans(self, plans_of(variant, binary, {.compute_capability = capability}));
           })
      .def("add_to_ask",
           [](DeclaredPlans& self, const DeclaredVariant& variant) { add_plans(self, plans_to_ask(variant)); })
      .def("__len__", [](const DeclaredPlans& self) { return self.plans.size(); });
}

// The compute capability of a target, or else of this machine's first GPU.
int gpu_capability(const std::optional<std::string>& target) {
  return (target ? parse_target(*target) : cuda_target(0)).compute_capability;
}

void write_kernel(const std::filesystem::path& path, std::string producer, std::string kernel,
                  std::vector<std::string> inputs, std::vector<std::string> outputs,
                  const std::vector<std::pair<int, DeclaredPlans>>& targets) {
  Bundle bundle;
  bundle.producer = std::move(producer);
  bundle.signature = std::move(kernel);
  bundle.inputs = std::move(inputs);
  bundle.outputs = std::move(outputs);
  for (const auto& [capability, declared] : targets) {
    Variant& variant = bundle.variants.emplace_back();
    variant.target.compute_capability = capability;
    for (const auto& plan : declared.plans) {
      variant.entries.push_back(static_cast<int>(variant.plans.size()));
      variant.plans.push_back({*plan, {}});
    }
  }
  write_bundle(path, bundle, {});
}

}  // namespace

void bind_kernel_writer(nb::module_& module) {
  bind_variant(module);
  bind_plans(module);
  module.def("gpu_capability", gpu_capability, "target"_a.none());
  module.def("write_kernel", write_kernel, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace flyback
