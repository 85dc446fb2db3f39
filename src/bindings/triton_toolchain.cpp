#include "bindings/triton_toolchain.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <optional>
#include <string>
#include <vector>

#include "support/error.h"

namespace flyback {
namespace {

namespace nb = nanobind;

nb::tuple fields_of(const TritonSource& source) {
  nb::list formals;
  for (const TritonFormal& formal : source.formals) {
    formals.append(nb::make_tuple<nb::rv_policy::copy>(formal.name, formal.parameter, formal.block));
  }
  return nb::make_tuple(source.name, source.text, formals, source.warps, source.stages, source.asserts);
}

std::vector<BuiltTriton> build_with(nb::handle build, const std::vector<TritonSource>& sources, const Target& target) {
  const nb::gil_scoped_acquire gil;
  nb::list rows;
  for (const TritonSource& source : sources) rows.append(fields_of(source));
  std::vector<BuiltTriton> built;
  try {
    for (const nb::handle row : build(rows, target.compute_capability)) {
      built.push_back({nb::cast<TritonBinary>(row[0]), nb::cast<bool>(row[1])});
    }
  } catch (const nb::python_error& error) {
    if (!error.matches(nb::module_::import_("flyback._core").attr("ToolchainError"))) throw;
    throw ToolchainError(nb::str(error.value()).c_str());
  }
  return built;
}

}  // namespace

std::shared_ptr<const TritonToolchain> triton_toolchain_of(nb::handle toolchain) {
  if (toolchain.is_none()) return nullptr;
  auto made = std::make_shared<TritonToolchain>();
  using Descriptors = TritonToolchain::Descriptors;
  if (const auto api = nb::cast<std::optional<std::string>>(toolchain.attr("descriptor_api"))) {
    made->descriptors = *api == "stable" ? Descriptors::Stable : Descriptors::Experimental;
  }
  const std::shared_ptr<const nb::object> build(new nb::object(toolchain.attr("build")), [](const nb::object* last) {
    const nb::gil_scoped_acquire gil;
    delete last;
  });
  made->build = [build](const std::vector<TritonSource>& sources, const Target& target) {
    return build_with(*build, sources, target);
  };
  return made;
}

}  // namespace flyback
