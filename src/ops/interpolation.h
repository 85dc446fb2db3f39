// What upsampling and grid sampling share.
#pragma once

#include "ops/value.h"

namespace flyback {

inline Value floor(Value x) { return apply(Op::Floor, {x}); }

// The weights of the two pixels around a point that lies `fraction` past the first.
inline Values linear_weights(Value fraction) { return {1 - fraction, fraction}; }

// Those of the four pixels around it, by Keys' cubic convolution.
inline Values cubic_weights(Value fraction) {
  constexpr double kSlope = -0.75;
  auto cubic = [](Value distance, double a, double b, double c, double d) {
    // Eager's build for x86 rounds the last product, which decides whether a weight is 0 or just tiny.
    const Value slope = fma(fma(distance, a, b), distance, c);
    return distance.node().device == Device::Cpu ? slope * distance + d : fma(slope, distance, d);
  };
  auto inner = [&](Value distance) { return cubic(distance, kSlope + 2, -kSlope - 3, 0, 1); };
  auto outer = [&](Value distance) { return cubic(distance, kSlope, -5 * kSlope, 8 * kSlope, -4 * kSlope); };
  const Value rest = 1 - fraction;
  return {outer(fraction + 1), inner(fraction), inner(rest), outer(rest + 1)};
}

}  // namespace flyback
