#include "ir/scalar_math.h"

#include <algorithm>
#include <cmath>

#include "support/error.h"

namespace flyback {
namespace {

template <class Float>
Float float_op(Op op, Float a, Float b, Float c) {
  switch (op) {
    case Op::Neg: return -a;
    case Op::Abs: return std::abs(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Rsqrt: return 1 / std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Exp2: return std::exp2(a);
    case Op::Expm1: return std::expm1(a);
    case Op::Log: return std::log(a);
    case Op::Log2: return std::log2(a);
    case Op::Log10: return std::log10(a);
    case Op::Log1p: return std::log1p(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Tan: return std::tan(a);
    case Op::Asin: return std::asin(a);
    case Op::Acos: return std::acos(a);
    case Op::Atan: return std::atan(a);
    case Op::Sinh: return std::sinh(a);
    case Op::Cosh: return std::cosh(a);
    case Op::Tanh: return std::tanh(a);
    case Op::TanhPlusOne: return 2 / (1 + std::exp(-2 * a));
    case Op::Asinh: return std::asinh(a);
    case Op::Acosh: return std::acosh(a);
    case Op::Atanh: return std::atanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Erfc: return std::erfc(a);
    case Op::Lgamma: return std::lgamma(a);
    case Op::J0: return static_cast<Float>(::j0(a));
    case Op::J1: return static_cast<Float>(::j1(a));
    case Op::Y0: return static_cast<Float>(::y0(a));
    case Op::Y1: return static_cast<Float>(::y1(a));
    case Op::Floor: return std::floor(a);
    case Op::Ceil: return std::ceil(a);
    case Op::Trunc: return std::trunc(a);
    case Op::Rint: return std::nearbyint(a);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div:
    case Op::Quotient: return a / b;
    case Op::Rem: return std::fmod(a, b);
    case Op::Pow: return std::pow(a, b);
    case Op::Atan2: return std::atan2(a, b);
    case Op::Hypot: return std::hypot(a, b);
    case Op::CopySign: return std::copysign(a, b);
    case Op::Min: return std::isnan(b) || b < a ? b : a;
    case Op::Max: return std::isnan(b) || b > a ? b : a;
    case Op::Fma: return std::fma(a, b, c);
    default: throw InternalError(concat("flyback bug: ", op, " does not take floats"));
  }
}

// Unsigned arithmetic wraps, and the caller keeps the low `width` bits.
std::uint64_t integer_op(Op op, std::int64_t a, std::int64_t b, int width) {
  const auto x = static_cast<std::uint64_t>(a);
  const auto y = static_cast<std::uint64_t>(b);
  const bool shifts_out = b < 0 || b >= width;
  switch (op) {
    case Op::Neg: return -x;
    case Op::Abs: return a < 0 ? -x : x;
    case Op::Not: return ~x;
    case Op::Add: return x + y;
    case Op::Sub: return x - y;
    case Op::Mul: return x * y;
    case Op::Div: return b == 0 ? 0 : b == -1 ? -x : static_cast<std::uint64_t>(a / b);
    case Op::Rem: return b == 0 || b == -1 ? 0 : static_cast<std::uint64_t>(a % b);
    case Op::Min: return a < b ? x : y;
    case Op::Max: return a > b ? x : y;
    case Op::And: return x & y;
    case Op::Or: return x | y;
    case Op::Xor: return x ^ y;
    case Op::Shl: return shifts_out ? 0 : x << b;
    case Op::Shr: return static_cast<std::uint64_t>(a >> (shifts_out ? 63 : b));
    default: throw InternalError(concat("flyback bug: ", op, " does not take integers"));
  }
}

double log_add_exp(double a, double b) {
  if (a == b && std::isinf(a)) return a;
  return std::max(a, b) + std::log1p(std::exp(-std::abs(a - b)));
}

bool is_nan(const Scalar& value) {
  return std::holds_alternative<double>(value) && std::isnan(std::get<double>(value));
}

}  // namespace

Scalar evaluate_op(Op op, DType dtype, std::span<const Scalar> operands) {
  const Scalar& a = operands.front();
  const Scalar& b = operands[std::min<std::size_t>(1, operands.size() - 1)];
  const Scalar& c = operands.back();
  switch (op) {
    case Op::Where: return std::get<std::int64_t>(a) != 0 ? b : c;
    case Op::Eq: return std::int64_t{a == b};
    case Op::Ne: return std::int64_t{a != b};
    case Op::Lt: return std::int64_t{a < b};
    case Op::Le: return std::int64_t{a <= b};
    case Op::SignBit: return std::int64_t{std::signbit(std::get<double>(a))};
    default: break;
  }
  if (dtype == DType::Float64) return float_op(op, std::get<double>(a), std::get<double>(b), std::get<double>(c));
  if (is_float(dtype)) {
    const auto single = [](const Scalar& value) { return static_cast<float>(std::get<double>(value)); };
    return double{float_op(op, single(a), single(b), single(c))};
  }
  const std::uint64_t bits = integer_op(op, std::get<std::int64_t>(a), std::get<std::int64_t>(b), 8 * bytes_of(dtype));
  return convert(static_cast<std::int64_t>(dtype == DType::Bool ? bits & 1 : bits), dtype);
}

void check_divisor(const Scalar& value) {
  if (value == Scalar(std::int64_t{0})) throw InputError("integer division by zero");
}

std::int64_t checked_index(std::int64_t index, std::int64_t extent, bool wraps) {
  const std::int64_t place = wraps && index < 0 ? index + extent : index;
  if (place < 0 || place >= extent) throw IndexError(concat("index ", index, " is out of range for size ", extent));
  return place;
}

void ScalarReducer::add(const Scalar& value, std::int64_t position) {
  const auto combine = [&](Op op, DType dtype) { value_ = evaluate_op(op, dtype, std::array{value_, value}); };
  switch (kind_) {
    case Reduction::Sum: return combine(Op::Add, is_float(dtype_) ? DType::Float64 : dtype_);
    case Reduction::Prod: return combine(Op::Mul, dtype_);
    case Reduction::Min: return combine(Op::Min, dtype_);
    case Reduction::Max: return combine(Op::Max, dtype_);
    case Reduction::LogSumExp: value_ = log_add_exp(std::get<double>(value_), std::get<double>(value)); return;
    case Reduction::ArgMin:
    case Reduction::ArgMax: break;
  }
  const bool ties = value == value_ || (is_nan(value) && is_nan(value_));
  const bool beats = is_nan(value) || (kind_ == Reduction::ArgMin ? value < value_ : value > value_);
  if (is_empty_ || (ties ? position < position_ : beats)) {
    value_ = value;
    position_ = position;
    is_empty_ = false;
  }
}

Scalar ScalarReducer::result() const {
  return gives_position(kind_) ? Scalar(position_) : convert(value_, compute_type(dtype_));
}

}  // namespace flyback
