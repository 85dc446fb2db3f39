#include "ir/op.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "support/error.h"

namespace flyback {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Rounds, ties to even, to a format with `digits` significant bits and normal exponents in [1 - top, top].
double round_to_format(double value, int digits, int top) {
  if (value == 0 || !std::isfinite(value)) return value;
  const int last_place = std::max(std::ilogb(value), 1 - top) - (digits - 1);
  const double rounded = std::ldexp(std::nearbyint(std::ldexp(value, -last_place)), last_place);
  return std::abs(rounded) >= std::ldexp(1.0, top + 1) ? std::copysign(kInfinity, value) : rounded;
}

// An integer is rounded once, not by way of a double.
double to_float32(const Scalar& value) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return static_cast<float>(*integer);
  return round_to_format(std::get<double>(value), 24, 127);
}

// C leaves a float out of range undefined; this gives the lowest value, as x86 does.
std::int64_t to_int64(const Scalar& value) {
  if (const auto* integer = std::get_if<std::int64_t>(&value)) return *integer;
  const double real = std::get<double>(value);
  return std::abs(real) < 0x1p63 ? static_cast<std::int64_t>(real) : std::numeric_limits<std::int64_t>::min();
}

Scalar highest(DType dtype) {
  if (is_float(dtype)) return kInfinity;
  if (dtype == DType::Bool) return std::int64_t{1};
  if (dtype == DType::UInt8) return std::int64_t{255};
  return std::numeric_limits<std::int64_t>::max() >> (64 - 8 * bytes_of(dtype));
}

Scalar lowest(DType dtype) {
  if (is_float(dtype)) return -kInfinity;
  if (dtype == DType::Bool || dtype == DType::UInt8) return std::int64_t{0};
  return ~std::get<std::int64_t>(highest(dtype));
}

}  // namespace

Scalar convert(Scalar value, DType dtype) {
  switch (dtype) {
    case DType::Bool: return std::int64_t{std::visit([](auto x) { return x != 0; }, value)};
    case DType::UInt8: return std::int64_t{static_cast<std::uint8_t>(to_int64(value))};
    case DType::Int8: return std::int64_t{static_cast<std::int8_t>(to_int64(value))};
    case DType::Int16: return std::int64_t{static_cast<std::int16_t>(to_int64(value))};
    case DType::Int32: return std::int64_t{static_cast<std::int32_t>(to_int64(value))};
    case DType::Int64: return to_int64(value);
    // PyTorch reaches half precision by way of float32, and so rounds twice.
    case DType::Float16: return round_to_format(to_float32(value), 11, 15);
    case DType::BFloat16: return round_to_format(to_float32(value), 8, 127);
    case DType::Float32: return to_float32(value);
    case DType::Float64: return std::visit([](auto x) { return static_cast<double>(x); }, value);
    default: throw InternalError(concat("flyback bug: a scalar cannot have the type '", dtype, "'"));
  }
}

Scalar identity(Reduction kind, DType dtype) {
  FLYBACK_ASSERT(dtype != DType::Other, "a reduction over the type 'other'");
  switch (kind) {
    case Reduction::Sum: return convert(std::int64_t{0}, dtype);
    case Reduction::Prod: return convert(std::int64_t{1}, dtype);
    case Reduction::Min:
    case Reduction::ArgMin: return highest(dtype);
    case Reduction::Max:
    case Reduction::ArgMax:
    case Reduction::LogSumExp: break;
  }
  return lowest(dtype);
}

bool same_bits(const Scalar& a, const Scalar& b) {
  const auto bits = [](auto x) { return std::bit_cast<std::uint64_t>(x); };
  return a.index() == b.index() && std::visit(bits, a) == std::visit(bits, b);
}

}  // namespace flyback
