// Arithmetic, comparisons, logic and casts.
#include <cmath>
#include <limits>
#include <numbers>

#include "ops/table.h"

namespace flyback {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Value truth(const Site& s, int position) { return s.rounded(position, DType::Bool); }

template <Op op>
Value unary(const Site& s) {
  return apply(op, {s.math(0)});
}

// In the result's own type, so that a half-precision scalar is rounded to it.
template <Op op>
Value binary(const Site& s) {
  return apply(op, {s.rounded(0, s.dtype()), s.rounded(1, s.dtype())});
}

template <Op op>
Value binary_math(const Site& s) {
  return apply(op, {s.math(0), s.math(1)});
}

template <Op op>
Value to_whole(const Site& s) {
  return is_float(s.dtype()) ? apply(op, {s.tensor(0)}) : s.tensor(0);
}

template <Op op, bool swapped = false>
Value compare(const Site& s) {
  const DType dtype = s.common_type(0, 1);
  return apply(op, {s.rounded(swapped ? 1 : 0, dtype), s.rounded(swapped ? 0 : 1, dtype)});
}

template <Op op>
Value logical(const Site& s) {
  return apply(op, {truth(s, 0), truth(s, 1)});
}

bool is_host_scalar(const Site& s, int position) {
  return !s.is_tensor(position) || (s.meta(position).device == Device::Cpu && s.meta(position).layout.sizes.empty());
}

// Eager reads a 0-d CPU tensor like a Python number: in any arithmetic on a GPU, and as a right factor on the CPU.
Value arithmetic_operand(const Site& s, int position, bool is_right_factor = false) {
  return is_host_scalar(s, position) && (s.on_gpu() || is_right_factor) ? s.operand(position, math_type(s.dtype()))
                                                                        : s.math(position);
}

Value add_scaled(const Site& s, int first, int second, bool subtracts) {
  // Eager's CPU kernel rounds a scalar to the result's type, where it may overflow.
  auto term = [&](int position) {
    return s.on_gpu() ? arithmetic_operand(s, position) : widen(s.operand(position, s.dtype()));
  };
  const Value a = term(first);
  const Value b = term(second);
  if (!s.has("alpha") || s.equals("alpha", 1)) return subtracts ? a - b : a + b;
  const Value given = widen(s.checked("alpha", s.on_gpu() ? a.dtype() : s.dtype()));
  const Value alpha = subtracts ? -given : given;
  return is_float(a.dtype()) ? fma(b, alpha, a) : a + b * alpha;
}

Value multiply(const Site& s) { return arithmetic_operand(s, 0) * arithmetic_operand(s, 1, true); }

Value true_divide(const Site& s) {
  const Value a = arithmetic_operand(s, 0);
  // Eager's GPU kernel multiplies by the reciprocal of a scalar.
  if (s.on_gpu() && s.is_number(1)) return a * (1 / s.number(1));
  return a / arithmetic_operand(s, 1, true);
}

// A division whose result is made whole, so that every rounding on the way must be eager's.
struct WholeDivision {
  explicit WholeDivision(const Site& s) : step_type(s.dtype()) {
    require(!(s.on_gpu() && is_half(s.dtype())),
            "eager's GPU kernel rounds half precision in its own way at each step");
    // A divisor that is one number is read once, and the steps then stay in the math type.
    const bool is_uniform = s.on_gpu() ? is_host_scalar(s, 1) : !s.is_tensor(1) || holds_one_element(s.meta(1).layout);
    if (is_uniform) step_type = math_type(step_type);
    uses_reciprocal = is_uniform && s.on_gpu() && is_float(step_type);
    dividend = cast(s.rounded(0, s.dtype()), math_type(s.dtype()));
    divisor = cast(s.rounded(1, step_type), math_type(s.dtype()));
  }

  static bool holds_one_element(const Layout& layout) { return span_of({layout.sizes, layout.strides, 0}) == 1; }

  [[nodiscard]] Value step(Value x) const { return cast(cast(x, step_type), x.dtype()); }
  [[nodiscard]] Value divide(Value x) const { return step(uses_reciprocal ? x * (1 / divisor) : x / divisor); }

  DType step_type;
  bool uses_reciprocal = false;
  Value dividend;
  Value divisor;
};

Value floor_divide(const Site& s) {
  const WholeDivision d(s);
  const Value remainder = apply(Op::Rem, {d.dividend, d.divisor});
  // Eager asks the dividend's sign of integers. It is the remainder's too, unless the divisor is 0.
  const Value signs_differ = (is_float(s.dtype()) ? remainder < 0 : d.dividend < 0) ^ (d.divisor < 0);
  const Value borrow = cast(ne(remainder, 0) & signs_differ, remainder.dtype());
  const Value ratio = d.divide(d.dividend);
  if (!is_float(s.dtype())) return ratio - borrow;
  const Value near = d.step(d.divide(d.step(d.dividend - remainder)) - borrow);
  const Value below = apply(Op::Floor, {near});
  const Value whole = where(d.step(near - below) > 0.5, below + 1, below);
  return where(eq(d.divisor, 0), ratio, where(eq(near, 0), apply(Op::CopySign, {0, ratio}), whole));
}

Value divide(const Site& s) {
  const std::string_view mode = s.text("rounding_mode");
  if (mode.empty()) return true_divide(s);
  if (mode == "floor") return floor_divide(s);
  const WholeDivision d(s);
  return is_float(s.dtype()) ? apply(Op::Trunc, {d.divide(d.dividend)}) : d.divide(d.dividend);
}

Value floored_remainder(const Site& s) {
  const Value b = s.rounded(1, s.dtype());
  const Value remainder = apply(Op::Rem, {s.rounded(0, s.dtype()), b});
  return where(ne(remainder, 0) & ((remainder < 0) ^ (b < 0)), remainder + b, remainder);
}

Value round_to_decimals(const Site& s) {
  const std::int64_t decimals = s.integer("decimals");
  if (decimals == 0) return to_whole<Op::Rint>(s);
  require(is_float(s.dtype()), "it rounds integers");
  // Eager's GPU kernel alone scales in half precision.
  const DType dtype = s.on_gpu() ? s.dtype() : math_type(s.dtype());
  const Value x = cast(s.tensor(0), math_type(dtype));
  const Value scale = widen(s.constant(std::pow(10.0, std::abs(static_cast<double>(decimals))), dtype));
  const Value whole = widen(apply(Op::Rint, {cast(decimals > 0 ? x * scale : x / scale, dtype)}));
  return decimals > 0 ? whole / scale : whole * scale;
}

Value integer_power(Value base, std::int64_t exponent) {
  require(exponent >= 0, "it raises an integer to a negative power");
  Value power = full(base, 1, base.sizes());
  for (; exponent > 0; exponent /= 2, base = square(base)) {
    if (exponent % 2 == 1) power = power * base;
  }
  return power;
}

// Squares and multiplies for each bit of the exponent. A negative one gives 0 unless the base is 1 or -1.
Value integer_power(Value base, Value exponent) {
  const Value vanishes = (exponent < 0) & ne(abs(base), 1);
  Value power = full(base, 1, {});
  for (int bit = 0; bit < 8 * bytes_of(base.dtype()); ++bit, base = square(base)) {
    power = where(eq(apply(Op::Shr, {exponent, static_cast<double>(bit)}) & 1, 0), power, power * base);
  }
  return where(vanishes, 0, power);
}

Value power(const Site& s) {
  const Value x = widen(s.operand(0, s.dtype()));
  if (!is_float(s.dtype())) {
    return s.is_tensor(1) ? integer_power(x, s.operand(1, s.dtype())) : integer_power(x, s.integer(1));
  }
  if (s.is_number(1)) {
    const double exponent = s.number(1);
    if (exponent == 0) return full(x, 1, x.sizes());
    if (exponent == 1) return x;
    if (exponent == 2) return x * x;
    if (exponent == 3) return x * x * x;
    if (exponent == -1) return 1 / x;
    if (exponent == -2) return 1 / (x * x);
    // The CPU's float16 kernel alone has no case for roots, which differ from pow at -0 and -inf.
    const bool takes_roots = s.on_gpu() || s.dtype() != DType::Float16;
    if (exponent == 0.5 && takes_roots) return sqrt(x);
    if (exponent == -0.5 && takes_roots) return rsqrt(x);
  }
  return apply(Op::Pow, {x, widen(s.operand(1, s.dtype()))});
}

Value clamp(const Site& s) {
  require(s.has("min") || s.has("max"), "it has no bounds");
  // On the CPU a scalar bound leaves an equal value alone, and so keeps the sign of a zero.
  auto keeps_ties = [&](const char* bound) { return !s.on_gpu() && is_float(s.dtype()) && s.equals(bound, 0); };
  Value x = s.math(0);
  if (s.has("min")) {
    const Value low = widen(s.checked("min", s.dtype()));
    x = keeps_ties("min") ? where(x < low, low, x) : maximum(x, low);
  }
  if (s.has("max")) {
    const Value high = widen(s.checked("max", s.dtype()));
    x = keeps_ties("max") ? where(x > high, high, x) : minimum(x, high);
  }
  return x;
}

Value lerp(const Site& s) {
  const Value start = s.math(0);
  const Value end = s.math(1);
  const Value weight = arithmetic_operand(s, 2);
  // Eager steps from the nearer end.
  if (s.is_number(2)) {
    return std::abs(s.number(2)) < 0.5 ? fma(weight, end - start, start) : fma(weight - 1, end - start, end);
  }
  const Value is_small = abs(weight) < 0.5;
  return fma(where(is_small, weight, weight - 1), end - start, where(is_small, start, end));
}

Value add_combined(const Site& s, Op op) {
  const Value scale = s.has("value") ? s.math("value") : s.constant(1.0, math_type(s.dtype()));
  // Eager's last multiplication is fused with the addition, so it cannot overflow alone.
  if (op == Op::Mul && is_float(s.dtype()) && (!s.on_gpu() || s.equals("value", 1))) {
    return fma(scale * s.math(1), s.math(2), s.math(0));
  }
  if (s.on_gpu() && is_float(s.dtype())) return fma(scale, apply(op, {s.math(1), s.math(2)}), s.math(0));
  return s.math(0) + apply(op, {scale * s.math(1), s.math(2)});
}

double largest(DType dtype) {
  switch (dtype) {
    case DType::Float16: return 0x1.ffcp15;
    case DType::BFloat16: return 0x1.fep127;
    case DType::Float32: return std::numeric_limits<float>::max();
    default: return std::numeric_limits<double>::max();
  }
}

Value nan_to_num(const Site& s) {
  const Value x = s.tensor(0);
  if (!is_float(x.dtype())) return x;
  const Value below = where(eq(x, -kInfinity), s.number_or(3, -largest(x.dtype())), x);
  return where(ne(x, x), s.number_or(1, 0), where(eq(x, kInfinity), s.number_or(2, largest(x.dtype())), below));
}

// A test that no integer passes.
template <Value (*test)(Value)>
Value float_test(const Site& s) {
  return is_float(s.meta(0).dtype) ? test(s.tensor(0)) : s.zeros();
}

Value is_nan(Value x) { return ne(x, x); }
Value is_infinite(Value x) { return eq(abs(x), kInfinity); }
Value is_plus_infinity(Value x) { return eq(x, kInfinity); }
Value is_minus_infinity(Value x) { return eq(x, -kInfinity); }

Value sign_bit(const Site& s) {
  const Value x = s.tensor(0);
  return is_float(x.dtype()) ? apply(Op::SignBit, {x}) : x < 0;
}

template <bool scales_log1p>
Value times_log(const Site& s) {
  const Value x = s.math(0);
  const Value y = s.math(1);
  return where(eq(x, 0) & eq(y, y), 0, x * (scales_log1p ? log1p(y) : log(y)));
}

Value log_add_exp(const Site& s) {
  const Value a = s.math(0);
  const Value b = s.math(1);
  return where(is_infinite(a) & eq(a, b), a, maximum(a, b) + log1p(exp(-abs(a - b))));
}

// A NaN loses.
template <Op op>
Value extreme_number(const Site& s) {
  const Value a = s.math(0);
  const Value b = s.math(1);
  const Value extreme = apply(op, {a, b});
  return is_float(s.dtype()) ? where(is_nan(a), b, where(is_nan(b), a, extreme)) : extreme;
}

Value heaviside(const Site& s) {
  const Value x = s.tensor(0);
  require(x.dtype() == s.meta(1).dtype, "its operands differ in dtype");
  return where(eq(x, 0), s.tensor(1), cast(x > 0, s.dtype()));
}

Value converted(const Site& s) {
  // A GPU kernel takes a 0-d CPU tensor by value. Other operands on another device do not get this far.
  const Value x = s.tensor(0);
  if (s.dtype() != DType::Float8E4M3 || x.dtype() == s.dtype() || s.tensors().aten().float8_saturates)
    return cast(x, s.dtype());
  const Value wide = cast(x, DType::Float32);
  return cast(where(abs(wide) > 464, std::numeric_limits<double>::quiet_NaN(), wide), s.dtype());
}

Value dropout_input(const Site& s) {
  require(s.equals("train", 0) || s.equals("p", 0), "it draws random numbers");
  return s.tensor(0);
}

void add_unary(Table& table) {
  table.add("neg", unary<Op::Neg>);
  table.add("abs", [](const Site& s) { return s.on_gpu() && s.dtype() == DType::Bool ? s.tensor(0) : abs(s.math(0)); });
  table.add("_conj_physical", [](const Site& s) { return s.tensor(0); });
  table.add("bitwise_not", unary<Op::Not>);
  table.add("sqrt", unary<Op::Sqrt>);
  table.add("rsqrt", unary<Op::Rsqrt>);
  table.add("exp", unary<Op::Exp>);
  table.add("exp2", unary<Op::Exp2>);
  table.add("expm1", unary<Op::Expm1>);
  table.add("log", unary<Op::Log>);
  table.add("log2", unary<Op::Log2>);
  table.add("log10", unary<Op::Log10>);
  table.add("log1p", unary<Op::Log1p>);
  table.add("sin", unary<Op::Sin>);
  table.add("cos", unary<Op::Cos>);
  table.add("tan", unary<Op::Tan>);
  table.add("asin", unary<Op::Asin>);
  table.add("acos", unary<Op::Acos>);
  table.add("atan", unary<Op::Atan>);
  table.add("sinh", unary<Op::Sinh>);
  table.add("cosh", unary<Op::Cosh>);
  table.add("tanh", unary<Op::Tanh>);
  table.add("asinh", unary<Op::Asinh>);
  table.add("acosh", unary<Op::Acosh>);
  table.add("atanh", unary<Op::Atanh>);
  table.add("erf", unary<Op::Erf>);
  table.add("erfc", unary<Op::Erfc>);
  table.add("lgamma", unary<Op::Lgamma>);
  table.add("floor", to_whole<Op::Floor>);
  table.add("ceil", to_whole<Op::Ceil>);
  table.add("trunc", to_whole<Op::Trunc>);
  table.add("round", to_whole<Op::Rint>);
  table.add("round.decimals", round_to_decimals);
  table.add("frac",
            [](const Site& s) { return cast(s.tensor(0), math_type(s.dtype())) - widen(to_whole<Op::Trunc>(s)); });
  table.add("reciprocal", [](const Site& s) { return 1 / s.math(0); });
  table.add("square", [](const Site& s) { return square(s.math(0)); });
  table.add("sign sgn", [](const Site& s) { return s.dtype() == DType::Bool ? s.tensor(0) : sign(s.tensor(0)); });
  table.add("deg2rad", [](const Site& s) { return s.math(0) * (std::numbers::pi / 180); });
  table.add("rad2deg", [](const Site& s) { return s.math(0) * (180 / std::numbers::pi); });
  table.add("signbit", sign_bit);
  table.add("isnan", float_test<is_nan>);
  table.add("isinf", float_test<is_infinite>);
  table.add("isposinf", float_test<is_plus_infinity>);
  table.add("isneginf", float_test<is_minus_infinity>);
  table.add("nan_to_num", nan_to_num);
}

void add_arithmetic(Table& table) {
  table.add("add.Tensor add.Scalar", [](const Site& s) { return add_scaled(s, 0, 1, false); });
  table.add("sub.Tensor sub.Scalar", [](const Site& s) { return add_scaled(s, 0, 1, true); });
  table.add("rsub.Tensor rsub.Scalar", [](const Site& s) { return add_scaled(s, 1, 0, true); });
  table.add("mul.Tensor mul.Scalar", multiply);
  table.add("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode true_divide.Tensor", divide);
  table.add("floor_divide floor_divide.Scalar", floor_divide);
  table.add("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", floored_remainder);
  table.add("fmod.Tensor fmod.Scalar", binary<Op::Rem>);
  table.add("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar", power);
  table.add("atan2", binary_math<Op::Atan2>);
  table.add("hypot", binary_math<Op::Hypot>);
  table.add("copysign.Tensor copysign.Scalar", binary_math<Op::CopySign>);
  table.add("maximum max.other", binary_math<Op::Max>);
  table.add("minimum min.other", binary_math<Op::Min>);
  table.add("fmax", extreme_number<Op::Max>);
  table.add("fmin", extreme_number<Op::Min>);
  table.add("heaviside", heaviside);
  table.add("clamp clamp.Tensor clamp_min clamp_min.Tensor clamp_max clamp_max.Tensor", clamp);
  table.add("lerp.Scalar lerp.Tensor", lerp);
  table.add("addcmul", [](const Site& s) { return add_combined(s, Op::Mul); });
  table.add("addcdiv", [](const Site& s) { return add_combined(s, Op::Div); });
  table.add("prims.fma.default", [](const Site& s) { return fma(s.math(0), s.math(1), s.math(2)); });
  table.add("xlogy.Tensor xlogy.Scalar_Self xlogy.Scalar_Other", times_log<false>);
  table.add("special_xlog1py special_xlog1py.self_scalar special_xlog1py.other_scalar", times_log<true>);
  table.add("logaddexp", log_add_exp);
}

void add_logic(Table& table) {
  table.add("eq.Tensor eq.Scalar", compare<Op::Eq>);
  table.add("ne.Tensor ne.Scalar", compare<Op::Ne>);
  table.add("lt.Tensor lt.Scalar", compare<Op::Lt>);
  table.add("le.Tensor le.Scalar", compare<Op::Le>);
  table.add("gt.Tensor gt.Scalar", compare<Op::Lt, true>);
  table.add("ge.Tensor ge.Scalar", compare<Op::Le, true>);
  table.add("logical_and", logical<Op::And>);
  table.add("logical_or", logical<Op::Or>);
  table.add("logical_xor", logical<Op::Xor>);
  table.add("logical_not", [](const Site& s) { return ~truth(s, 0); });
  table.add("bitwise_and.Tensor bitwise_and.Scalar bitwise_and.Scalar_Tensor __and__.Tensor __and__.Scalar",
            binary<Op::And>);
  table.add("bitwise_or.Tensor bitwise_or.Scalar bitwise_or.Scalar_Tensor __or__.Tensor __or__.Scalar", binary<Op::Or>);
  table.add("bitwise_xor.Tensor bitwise_xor.Scalar bitwise_xor.Scalar_Tensor __xor__.Tensor __xor__.Scalar",
            binary<Op::Xor>);
  table.add("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Tensor __lshift__.Scalar",
            binary<Op::Shl>);
  table.add("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Tensor __rshift__.Scalar",
            binary<Op::Shr>);
  table.add("where.self where.Scalar where.ScalarSelf where.ScalarOther",
            [](const Site& s) { return where(truth(s, 0), s.checked(1, s.dtype()), s.checked(2, s.dtype())); });
  table.add("masked_fill.Scalar masked_fill.Tensor",
            [](const Site& s) { return where(s.tensor(1), s.checked(2, s.dtype()), s.tensor(0)); });
}

}  // namespace

void add_pointwise(Table& table) {
  add_unary(table);
  add_arithmetic(table);
  add_logic(table);
  table.add("_to_copy to.dtype to.dtype_layout prims.convert_element_type.default", converted);
  table.add("copy", [](const Site& s) { return broadcast(s.rounded(1, s.dtype()), s.shape()); });
  table.add("dropout", dropout_input);
  table.add("native_dropout_backward", [](const Site& s) { return s.math(0) * s.math(1) * s.math(2); });
}

}  // namespace flyback
