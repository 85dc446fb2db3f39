#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace flyback {

constexpr std::int64_t divide_up(std::int64_t count, std::int64_t step) { return (count + step - 1) / step; }

// The nearest power of two at or above, or at or below, `wanted`, once it is held between the bounds.
constexpr int power_above(std::int64_t wanted, int least, int most) {
  return static_cast<int>(std::bit_ceil(static_cast<std::uint64_t>(std::clamp<std::int64_t>(wanted, least, most))));
}
constexpr int power_below(std::int64_t wanted, int least, int most) {
  return static_cast<int>(std::bit_floor(static_cast<std::uint64_t>(std::clamp<std::int64_t>(wanted, least, most))));
}

}  // namespace flyback
