// What the lowerings of special functions share.
#pragma once

#include <limits>
#include <span>

#include "ops/site.h"
#include "ops/special_fits.h"

namespace flyback::special {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

// The lowest power comes first. There are at least two.
Value polynomial(Value x, std::span<const double> coefficients);

template <std::size_t kShort, std::size_t kLong>
Value polynomial(Value t, const Fit<kShort, kLong>& fit) {
  return t.dtype() == DType::Float64 ? polynomial(t, fit.float64) : polynomial(t, fit.float32);
}

// An operand of a function that PyTorch does not have in half precision.
Value full_precision(const Site& s, Key key = 0);

// Declines float64, for a function in which eager's formula or ours loses more than the contract allows between them.
void require_narrow(Value x);

// For a formula that cancels: it is worked in float64, which leaves enough digits for any narrower result.
Value with_spare_digits(Value x);
inline Value without_spare_digits(Value x) { return cast(x, DType::Float32); }

}  // namespace flyback::special
