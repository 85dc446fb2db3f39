// The points of a box of known sizes, numbered in row-major order.
#pragma once

#include <cstdint>
#include <vector>

#include "support/error.h"

namespace flyback {

using Point = std::vector<std::int64_t>;

inline std::int64_t count_points(const Point& sizes) {
  std::int64_t count = 1;
  for (const std::int64_t size : sizes) {
    if (size < 0 || __builtin_mul_overflow(count, size, &count)) {
      throw InputError(concat("the sizes [", join(sizes), "] are negative or too large"));
    }
  }
  return count;
}

inline Point point_at(std::int64_t number, const Point& sizes) {
  Point point(sizes.size());
  for (std::size_t dim = sizes.size(); dim-- > 0; number /= sizes[dim]) point[dim] = number % sizes[dim];
  return point;
}

// Calls `visit` with each point in turn.
template <class Visit>
void for_each_point(const Point& sizes, Visit visit) {
  for (std::int64_t number = 0, count = count_points(sizes); number < count; ++number) visit(point_at(number, sizes));
}

}  // namespace flyback
