// The bits of floats in the formats that C++ lacks.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "plan/dtype.h"

namespace flyback {

// Rounds to the nearest, ties to even.
inline std::uint64_t float16_bits(double value) {
  constexpr std::uint64_t kInfinite = 0x7c00;
  const std::uint64_t sign = std::signbit(value) ? 0x8000 : 0;
  if (!std::isfinite(value)) return sign | (std::isnan(value) ? 0x7e00 : kInfinite);
  const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
  // A normal number's leading bit carries into the exponent field.
  const double bits = (exponent + 14) * 1024 + std::nearbyint(std::ldexp(std::abs(value), 10 - exponent));
  return sign | std::min(static_cast<std::uint64_t>(bits), kInfinite);
}

// A float argument as Triton's launcher passes it, which cuts a bfloat16 short and does not round it.
inline std::uint64_t argument_bits(double value, DType dtype) {
  if (dtype == DType::Float64) return std::bit_cast<std::uint64_t>(value);
  if (dtype == DType::Float16) return float16_bits(value);
  return std::bit_cast<std::uint32_t>(static_cast<float>(value)) >> (dtype == DType::BFloat16 ? 16 : 0);
}

}  // namespace flyback
