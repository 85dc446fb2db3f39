#include "codegen/cuda/template_call.h"

#include <algorithm>
#include <utility>

#include "codegen/cuda/region.h"
#include "codegen/cuda/signature.h"

namespace flyback::cuda {

using Kind = Parameter::Kind;

std::string TemplateCall::type_of(const TensorRef& tensor) const {
  const DType dtype = buffers_[tensor.buffer].dtype;
  return type_name(dtype == DType::Bool ? DType::UInt8 : dtype);
}

void TemplateCall::add(const Parameter& parameter, LaunchArgument argument, std::string declaration) {
  emitted_.code.parameters.push_back(parameter);
  emitted_.launch.arguments.push_back(std::move(argument));
  if (parameter.passed_bytes() > 0) declarations_.push_back(std::move(declaration));
}

std::string TemplateCall::pointer(const std::string& name, const TensorRef& tensor, Assumptions assumed,
                                  bool is_written) {
  add({Kind::Pointer, buffers_[tensor.buffer].dtype, is_written, assumed}, {tensor.buffer, tensor.layout.offset},
      concat(is_written ? "" : "const ", type_of(tensor), emitted_.code.needs.starts_early ? "* " : "* __restrict__ ",
             name));
  return name;
}

std::string TemplateCall::size(const Expr& value, DType type) {
  if (value.is_constant()) return to_string(value);
  const Parameter parameter{Kind::Size, type, false, {}};
  const std::vector<LaunchArgument>& arguments = emitted_.launch.arguments;
  std::size_t k = 0;
  while (k < arguments.size() && (emitted_.code.parameters[k] != parameter || arguments[k].value != value)) ++k;
  const std::string name = concat("size", k);
  if (k == arguments.size()) add(parameter, {-1, value}, concat(type_name(type), ' ', name));
  return name;
}

std::string TemplateCall::extents(const Shape& values) {
  return join(values, ", ", [&](const Expr& value) { return size(value, DType::Int32); });
}

std::string TemplateCall::fault_word() {
  add({Kind::Faults, DType::Int32, false, {}}, {}, "fb::i32* fault_word");
  return "fault_word";
}

void TemplateCall::guard_alignment(const Expr& bytes) {
  if (!is_multiple(bytes, 16)) add({Kind::Reach, DType::Int64, false, {.multiple_of_16 = true}}, {-1, bytes}, "");
}

std::string TemplateCall::map(const std::string& name, const TensorRef& tensor, Shape sizes,
                              const std::vector<Expr>& strides, int box_rows, int box_columns, bool is_written) {
  // As CUtensorMapDataType and CUtensorMapSwizzle number them. Copies do not care what the bits mean.
  constexpr int kBytes = 0;
  constexpr int kPairsOfBytes = 1;
  constexpr int kSwizzleOf64 = 2;
  constexpr int kSwizzleOf128 = 3;
  const DType dtype = buffers_[tensor.buffer].dtype;
  const int bytes = bytes_of(dtype);
  TensorMap map{std::move(sizes),
                {},
                {1, 1, box_rows, box_columns},
                bytes == 1 ? kBytes : kPairsOfBytes,
                box_columns * bytes == 64 ? kSwizzleOf64 : kSwizzleOf128};
  add({Kind::Map, dtype, is_written, {.multiple_of_16 = true}}, {tensor.buffer, tensor.layout.offset},
      "const __grid_constant__ fb::TensorMap " + name);
  guard_alignment(tensor.layout.offset * bytes);
  for (const Expr& stride : strides) guard_alignment(map.byte_strides.emplace_back(stride * bytes));
  emitted_.launch.maps.push_back(std::move(map));
  return "&" + name;
}

std::vector<std::string> TemplateCall::arguments_for(const Specialised& function) {
  std::vector<std::string> names;
  for (std::size_t k = 0; k < function.parameters.size(); ++k) {
    const Parameter& parameter = function.parameters[k];
    std::string declaration;
    if (parameter.passed_bytes() > 0) {
      declaration = declare({parameter}, false).front();
      names.push_back(concat("argument", emitted_.launch.arguments.size()));
      declaration.replace(declaration.rfind(' ') + 1, std::string::npos, names.back());
    }
    add(parameter, function.arguments[k], std::move(declaration));
  }
  return names;
}

std::string TemplateCall::declarations() const { return "\n    " + join(declarations_, ",\n    "); }

}  // namespace flyback::cuda
