// Activation functions and their gradients. Each condition is written so that a NaN takes eager's branch.
#include <numbers>

#include "ops/table.h"

namespace flyback {
namespace {

constexpr double kRootHalf = std::numbers::sqrt2 / 2;
constexpr double kGeluScale = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
constexpr double kGeluCubic = 0.044715;

// An operand that picks a branch, so a half-precision one is rounded.
Value deciding(const Site& s, int position) { return cast(s.rounded(position, s.dtype()), math_type(s.dtype())); }

// Eager keeps the sign of a zero on the CPU only.
Value relu(const Site& s) {
  const Value x = s.math(0);
  return s.on_gpu() || !is_float(x.dtype()) ? maximum(x, 0) : where(x < 0, 0, x);
}

Value gelu_tanh(Value x) { return tanh(kGeluScale * fma(kGeluCubic, x * x * x, x)); }

Value gelu(const Site& s) {
  const Value x = s.math(0);
  return 0.5 * x * (1 + (s.text("approximate") == "tanh" ? gelu_tanh(x) : apply(Op::Erf, {x * kRootHalf})));
}

Value gelu_backward(const Site& s) {
  const Value x = s.math(1);
  if (s.text("approximate") == "tanh") {
    const Value t = gelu_tanh(x);
    const Value inner_slope = kGeluScale * fma(3 * kGeluCubic, x * x, 1);
    return s.math(0) * (0.5 * (1 + t) + 0.5 * x * fma(-t, t, 1) * inner_slope);
  }
  const Value density = exp(-0.5 * x * x) * (kGeluScale / 2);
  return s.math(0) * fma(x, density, 0.5 * (1 + apply(Op::Erf, {x * kRootHalf})));
}

Value silu_backward(const Site& s) {
  const Value gate = sigmoid(s.math(1));
  return s.math(0) * gate * fma(s.math(1), 1 - gate, 1);
}

Value mish_backward(const Site& s) {
  const Value x = s.math(1);
  const Value t = tanh(log1p(exp(x)));
  return s.math(0) * (t + x * sigmoid(x) * fma(-t, t, 1));
}

Value exponential_unit(Value x, double negative_scale, double positive_scale, double input_scale) {
  return where(x > 0, x * positive_scale, apply(Op::Expm1, {x * input_scale}) * negative_scale);
}

Value elu(const Site& s) { return exponential_unit(s.math(0), s.number(1) * s.number(2), s.number(2), s.number(3)); }

Value celu(const Site& s) {
  require(s.number(1) != 0, "its alpha is 0");
  return exponential_unit(s.math(0), s.number(1), 1, 1 / s.number(1));
}

Value elu_backward(const Site& s) {
  require(!s.flag(4) || s.number(1) >= 0, "its alpha is negative");
  const Value x = deciding(s, 5);
  const double negative_scale = s.number(1) * s.number(2);
  const Value slope = s.flag(4) ? x + negative_scale : negative_scale * exp(x * s.number(3));
  return where(x <= 0, s.math(0) * s.number(3) * slope, s.math(0) * s.number(2));
}

Value softplus(const Site& s) {
  const Value scaled = s.math(0) * s.math(1);
  return where(scaled > s.math(2), s.math(0), log1p(exp(scaled)) / s.math(1));
}

Value softplus_backward(const Site& s) {
  const Value scaled = s.math(1) * s.math(2);
  return where(scaled > s.math(3), s.math(0), s.math(0) * exp(scaled) / (exp(scaled) + 1));
}

Value hardtanh(const Site& s) {
  const Value x = s.math(0);
  const Value low = widen(s.checked(1, s.dtype()));
  return minimum(s.on_gpu() ? maximum(x, low) : where(x < low, low, x), widen(s.checked(2, s.dtype())));
}

Value hardtanh_backward(const Site& s) {
  const Value x = deciding(s, 1);
  return where((x <= s.math(2)) | (x >= s.math(3)), 0, s.math(0));
}

Value ramp(Value x) { return minimum(maximum(x + 3, 0), 6); }

// Eager's GPU kernels multiply by float32's 1/6, in float64 too.
double one_sixth(const Site& s) { return s.on_gpu() ? double{1.0F / 6} : 1.0 / 6; }
Value sixth_of(const Site& s, Value x) { return s.on_gpu() ? x * one_sixth(s) : x / 6; }

Value hardsigmoid_backward(const Site& s) { return where(abs(deciding(s, 1)) < 3, s.math(0) * one_sixth(s), 0); }

Value hardswish_backward(const Site& s) {
  const Value x = deciding(s, 1);
  return where(x <= -3, 0, where(x < 3, s.math(0) * (x / 3 + 0.5), s.math(0)));
}

Value leaky_relu_backward(const Site& s) {
  require(!s.flag(3) || s.number(2) >= 0, "its slope is negative");
  return where(deciding(s, 1) > 0, s.math(0), s.math(0) * s.math(2));
}

// Eager's devices differ on whether a threshold is rounded to a half type.
Value threshold_of(const Site& s, int position) {
  require(!is_half(s.dtype()) || convert(s.number(position), s.dtype()) == Scalar(s.number(position)),
          "its threshold is not exact in half precision");
  return s.checked(position, s.dtype());
}

Values log_sigmoid_forward(const Site& s) { return {log_sigmoid(s.math(0)), exp(-abs(s.math(0)))}; }

Value glu(const Site& s) {
  const Value x = s.math(0);
  const int dim = s.dim(1, x.rank());
  const Expr& half = s.shape()[dim];
  return x.with(s.builder().slice(x.id(), dim, 0, half)) * sigmoid(x.with(s.builder().slice(x.id(), dim, half, half)));
}

}  // namespace

void add_activations(Table& table) {
  table.add("relu", relu);
  table.add("threshold", [](const Site& s) {
    return where(s.tensor(0) <= threshold_of(s, 1), s.checked(2, s.dtype()), s.tensor(0));
  });
  table.add("threshold_backward",
            [](const Site& s) { return where(s.tensor(1) <= threshold_of(s, 2), 0, s.tensor(0)); });
  table.add("sigmoid", [](const Site& s) { return sigmoid(s.math(0)); });
  table.add("sigmoid_backward", [](const Site& s) { return s.math(0) * (1 - s.math(1)) * s.math(1); });
  table.add("tanh_backward", [](const Site& s) { return s.math(0) * fma(-s.math(1), s.math(1), 1); });
  table.add("silu", [](const Site& s) { return quotient(s.math(0), 1 + exp(-s.math(0))); });
  table.add("silu_backward", silu_backward);
  table.add("gelu", gelu);
  table.add("gelu_backward", gelu_backward);
  table.add("mish", [](const Site& s) { return s.math(0) * tanh(log1p(exp(s.math(0)))); });
  table.add("mish_backward", mish_backward);
  table.add("elu", elu);
  table.add("celu", celu);
  table.add("elu_backward", elu_backward);
  table.add("softplus", softplus);
  table.add("softplus_backward", softplus_backward);
  table.add("hardtanh", hardtanh);
  table.add("hardtanh_backward", hardtanh_backward);
  table.add("hardsigmoid", [](const Site& s) { return sixth_of(s, ramp(s.math(0))); });
  table.add("hardsigmoid_backward", hardsigmoid_backward);
  table.add("hardswish", [](const Site& s) { return sixth_of(s, s.math(0) * ramp(s.math(0))); });
  table.add("hardswish_backward", hardswish_backward);
  table.add("leaky_relu", [](const Site& s) { return where(s.math(0) > 0, s.math(0), s.math(0) * s.math(1)); });
  table.add("leaky_relu_backward", leaky_relu_backward);
  table.add("_prelu_kernel", [](const Site& s) { return where(s.math(0) > 0, s.math(0), s.math(0) * s.math(1)); });
  table.add("log_sigmoid_forward", log_sigmoid_forward);
  table.add("log_sigmoid_backward", [](const Site& s) { return s.math(0) * sigmoid(-s.math(1)); });
  table.add("glu", glu);
}

}  // namespace flyback
