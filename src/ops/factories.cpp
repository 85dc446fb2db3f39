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

// Each half counts from its own end, so that both ends are exact.
Value linspace(const Site& s) {
  const DType dtype = s.dtype();
  require(dtype != DType::Bool, "it counts in bool");
  const DType wide = is_float(dtype) ? math_type(dtype) : s.on_gpu() ? DType::Float32 : DType::Float64;
  const Value start = cast(s.checked("start", dtype), wide);
  const Value end = cast(s.checked("end", dtype), wide);
  const Expr last = s.shape()[0] - 1;
  const Expr position = coordinates(s.shape())[0];
  if (last == 0) return broadcast(s.checked("start", dtype), s.shape());
  const Value step = (end - start) / number(start, max(last, 1));
  auto from = [&](Value origin, const Expr& steps) { return fma(step, cast(s.index(steps, s.shape()), wide), origin); };
  const Expr half = max(floor_div(last + 1, 2), 1);
  return cast(select(position - half, from(end, position - last), from(start, position)), dtype);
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
  table.add("linspace", linspace);
  table.add("eye eye.m", eye);
}

}  // namespace flyback
