#include "bindings/triton_types.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "support/parallel.h"
#include "triton/binary.h"
#include "triton/cubin.h"

namespace flyback {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

// A member of a member, as a property of the whole.
template <class Whole, class Part, class T>
void def_within(nb::class_<Whole>& type, const char* name, Part Whole::* part, T Part::* member) {
  type.def_prop_rw(
      name, [=](const Whole& whole) { return whole.*part.*member; },
      [=](Whole& whole, T value) { whole.*part.*member = value; });
}

void bind_parameter(nb::module_& module) {
  using Kind = Parameter::Kind;
  nb::enum_<Kind>(module, "ParameterKind")
      .value("Pointer", Kind::Pointer)
      .value("Size", Kind::Size)
      .value("Real", Kind::Real)
      .value("Map", Kind::Map);
  nb::class_<Parameter> type(module, "Parameter");
  type.def(
          "__init__",
          [](Parameter* self, Kind kind, DType dtype, bool written, bool multiple_of_16, bool equal_to_1, bool fits) {
            new (self) Parameter{kind, dtype, written, {multiple_of_16, equal_to_1, fits}};
          },
          "kind"_a, "dtype"_a, "written"_a = false, "multiple_of_16"_a = false, "equal_to_1"_a = false,
          "fits_32_bits"_a = false)
      .def_rw("kind", &Parameter::kind)
      .def_rw("dtype", &Parameter::dtype)
      .def_rw("written", &Parameter::written)
      .def_prop_ro("passed_bytes", &Parameter::passed_bytes);
  def_within(type, "multiple_of_16", &Parameter::assumed, &Assumptions::multiple_of_16);
  def_within(type, "equal_to_1", &Parameter::assumed, &Assumptions::equal_to_1);
  def_within(type, "fits_32_bits", &Parameter::assumed, &Assumptions::fits_32_bits);
}

void bind_descriptor_form(nb::module_& module) {
  using Passing = DescriptorForm::Passing;
  nb::enum_<Passing>(module, "DescriptorPassing")
      .value("MapAlone", Passing::MapAlone)
      .value("MapAndLayout", Passing::MapAndLayout)
      .value("Address", Passing::Address);
  nb::class_<DescriptorForm>(module, "DescriptorForm")
      .def(nb::init<>())
      .def_rw("passing", &DescriptorForm::passing)
      .def_rw("box", &DescriptorForm::box)
      .def_rw("element_type", &DescriptorForm::element_type)
      .def_rw("swizzle", &DescriptorForm::swizzle)
      .def_rw("fills_with_nan", &DescriptorForm::fills_with_nan)
      .def_rw("doubles_innermost_size", &DescriptorForm::doubles_innermost_size)
      .def_rw("flags", &DescriptorForm::flags);
}

void bind_binary(nb::module_& module) {
  nb::class_<TritonBinary> type(module, "TritonBinary");
  type.def(nb::init<>())
      .def_rw("name", &TritonBinary::name)
      .def_prop_rw(
          "cubin", [](const TritonBinary& binary) { return nb::bytes(binary.cubin.data(), binary.cubin.size()); },
          [](TritonBinary& binary, const nb::bytes& cubin) { binary.cubin.assign(cubin.c_str(), cubin.size()); })
      .def_rw("ptx", &TritonBinary::ptx)
      .def_rw("warps", &TritonBinary::warps)
      .def_rw("tensor_memory_columns", &TritonBinary::tensor_memory_columns)
      .def_rw("scratch_bytes", &TritonBinary::scratch_bytes)
      .def_rw("scratch_alignment", &TritonBinary::scratch_alignment)
      .def_rw("descriptors", &TritonBinary::descriptors);
  def_within(type, "shared_bytes", &TritonBinary::needs, &LaunchNeeds::shared_bytes);
  def_within(type, "cluster", &TritonBinary::needs, &LaunchNeeds::cluster);
  def_within(type, "is_cooperative", &TritonBinary::needs, &LaunchNeeds::is_cooperative);
  def_within(type, "starts_early", &TritonBinary::needs, &LaunchNeeds::starts_early);
  def_within(type, "needs_exact_chip", &TritonBinary::needs, &LaunchNeeds::needs_exact_chip);
}

}  // namespace

void bind_triton_types(nb::module_& module) {
  bind_parameter(module);
  bind_descriptor_form(module);
  bind_binary(module);
  module.def("usable_processors", usable_processors);
  module.def("cubin_parameter_bytes", [](const nb::bytes& cubin, const std::string& kernel) {
    return read_cubin({cubin.c_str(), cubin.size()}, kernel).parameter_bytes;
  });
}

}  // namespace flyback
