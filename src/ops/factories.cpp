// Tensors made from nothing but sizes and scalars.
#include <cmath>

#include "ops/table.h"

namespace flyback {
namespace {

template <int position>
Value filled(const Site& s) {
  return broadcast(s.checked(position, s.dtype()), s.shape());
}

// An argument of arange that is a whole number, even if it is written as a real one.
std::optional<Expr> whole_number(const Site& s, const char* name, std::int64_t otherwise) {
  if (!s.has(name)) return otherwise;
  const auto* real = std::get_if<double>(&s.argument(name).value);
  if (real == nullptr) return s.size(name);
  if (is_float(s.dtype()) || *real != std::trunc(*real) || std::abs(*real) > 0x1p53) return std::nullopt;
  return static_cast<std::int64_t>(*real);
}

Value arange(const Site& s) {
  const DType dtype = s.dtype();
  const Expr position = coordinates(s.shape()).at(0);
  const std::optional<Expr> start = whole_number(s, "start", 0);
  const std::optional<Expr> step = whole_number(s, "step", 1);
  require(is_float(dtype) || (start && step && whole_number(s, "end", 0)), "it counts integers by real numbers");
  if (start && step) return cast(s.index(*start + position * *step, s.shape()), dtype);
  const DType wide = s.on_gpu() || is_half(dtype) ? math_type(dtype) : DType::Float64;
  const Value steps = cast(s.index(position, s.shape()), wide);
  return cast(fma(steps, s.number_or("step", 1), s.number_or("start", 0)), dtype);
}

// From `start` to `end`, in the type `wide`. Each half counts from its own end, so that both ends are exact.
Value evenly_spaced(const Site& s, DType wide) {
  require(s.dtype() != DType::Bool, "it counts in bool");
  const Value start = cast(s.checked("start", s.dtype()), wide);
  const Value end = cast(s.checked("end", s.dtype()), wide);
  require(start.rank() == 0 && end.rank() == 0, "an end is not a scalar");
  const Expr last = s.shape()[0] - 1;
  const Expr position = coordinates(s.shape())[0];
  if (last == 0) return broadcast(start, s.shape());
  const Value step = (end - start) / number(start, max(last, 1));
  auto from = [&](Value origin, const Expr& steps) { return fma(step, cast(s.index(steps, s.shape()), wide), origin); };
  const Expr half = max(floor_div(last + 1, 2), 1);
  return select(position - half, from(end, position - last), from(start, position));
}

Value linspace(const Site& s) {
  const DType dtype = s.dtype();
  if (s.shape()[0] == 1 && !s.is_tensor("start")) return broadcast(s.checked("start", dtype), s.shape());
  const DType wide = is_float(dtype) ? math_type(dtype) : s.on_gpu() ? DType::Float32 : DType::Float64;
  return cast(evenly_spaced(s, wide), dtype);
}

Value logspace(const Site& s) {
  require(is_float(s.dtype()), "it truncates powers, which must then match eager's to the last bit");
  const Value exponents = s.shape()[0] == 1 ? s.operand("start", DType::Float64)
                                            : evenly_spaced(s, s.on_gpu() ? math_type(s.dtype()) : DType::Float64);
  return cast(apply(Op::Pow, {s.number("base"), broadcast(exponents, s.shape())}), s.dtype());
}

Value eye(const Site& s) {
  const std::vector<Expr> at = coordinates(s.shape());
  return cast(eq(s.index(at[0] - at[1], s.shape()), 0), s.dtype());
}

}  // namespace

void add_factories(Table& table) {
  table.add(
      "zeros zeros_like new_zeros zero empty.memory_format empty_like new_empty empty_strided new_empty_strided "
      "empty_permuted",
      [](const Site& s) { return s.zeros(); });
  table.add("ones ones_like new_ones", [](const Site& s) { return s.constant(1.0, s.dtype(), s.shape()); });
  table.add("scalar_tensor", filled<0>);
  table.add("full full_like fill.Scalar fill.Tensor", filled<1>);
  table.add("new_full", filled<2>);
  table.add("arange arange.start arange.start_step", arange);
  table.add("linspace linspace.Tensor_Tensor linspace.Tensor_Scalar linspace.Scalar_Tensor", linspace);
  table.add("logspace logspace.Tensor_Tensor logspace.Tensor_Scalar logspace.Scalar_Tensor", logspace);
  table.add("eye eye.m", eye);
}

}  // namespace flyback
