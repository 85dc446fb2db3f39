// Tensors made from nothing but sizes and scalars.
#include "ops/table.h"

namespace flyback {
namespace {

template <int position>
Value filled(const Site& s) {
  return broadcast(s.checked(position, s.dtype()), s.shape());
}

Value arange(const Site& s) {
  const DType dtype = s.dtype();
  const Expr position = coordinates(s.shape()).at(0);
  auto is_real = [&](const char* name) { return std::holds_alternative<double>(s.argument(name).value); };
  if (!is_real("start") && !is_real("step")) {
    require(is_float(dtype) || !is_real("end"), "it counts integers up to a real number");
    const Expr start = s.has("start") ? s.size("start") : 0;
    return cast(s.index(start + position * (s.has("step") ? s.size("step") : 1), s.shape()), dtype);
  }
  require(is_float(dtype), "it counts integers in real steps");
  const DType wide = s.on_gpu() || is_half(dtype) ? math_type(dtype) : DType::Float64;
  const Value steps = cast(s.index(position, s.shape()), wide);
  return cast(fma(steps, s.number_or("step", 1), s.number_or("start", 0)), dtype);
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
  table.add("eye eye.m", eye);
}

}  // namespace flyback
