#include "bindings/user_kernel.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <optional>

#include "ops/aten.h"
#include "support/error.h"

namespace flyback {
namespace {

namespace nb = nanobind;

std::shared_ptr<const nb::object> held(nb::object object) {
  return {new nb::object(std::move(object)), [](const nb::object* last) {
            const nb::gil_scoped_acquire gil;
            delete last;
          }};
}

template <class T>
T field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

UserArgument argument_of(nb::handle argument) {
  return {field<std::string>(argument, "name"),    field<Parameter::Kind>(argument, "kind"),
          field<int>(argument, "tensor"),          field<Expr>(argument, "value"),
          field<DType>(argument, "dtype"),         field<bool>(argument, "may_equal_1"),
          field<bool>(argument, "may_be_aligned"), field<Shape>(argument, "sizes")};
}

UserConfig config_of(nb::handle config) {
  UserConfig made{field<std::string>(config, "description"), field<std::array<Expr, 3>>(config, "grid"), {}, {}};
  for (const nb::handle argument : config.attr("arguments")) made.arguments.push_back(argument_of(argument));
  made.build = [build = held(config.attr("build"))](const Specialisation& parameters, const Target& target) {
    const nb::gil_scoped_acquire gil;
    const nb::object built = (*build)(nb::cast(parameters, nb::rv_policy::copy), target.compute_capability);
    if (nb::isinstance<nb::str>(built)) throw InputError(nb::cast<std::string>(built));
    return nb::cast<TritonBinary>(built);
  };
  return made;
}

}  // namespace

UserKernel user_kernel_of(nb::handle launch) {
  UserKernel kernel;
  kernel.name = field<std::string>(launch, "name");
  kernel.source = field<std::string>(launch, "source");
  kernel.obstacle = field<std::string>(launch, "obstacle");
  kernel.needs_tuning = field<bool>(launch, "needs_tuning");
  for (const nb::handle tensor : launch.attr("tensors")) {
    const auto result = field<std::optional<ValueRef>>(tensor, "result");
    kernel.tensors.push_back(
        {field<ValueRef>(tensor, "value").value, field<int>(tensor, "storage"), result ? result->value : -1});
  }
  kernel.configs = [configs = held(launch.attr("configs"))] {
    const nb::gil_scoped_acquire gil;
    std::vector<UserConfig> made;
    for (const nb::handle config : (*configs)()) made.push_back(config_of(config));
    return made;
  };
  return kernel;
}

}  // namespace flyback
