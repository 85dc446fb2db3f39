#include "ir/loop.h"

#include <algorithm>
#include <numeric>

namespace flyback {

bool Kernel::has_reduced_axes() const { return std::ranges::any_of(axes, &Axis::reduced); }

bool Kernel::has_scan() const { return std::ranges::find(body, InstrKind::Scan, &Instr::kind) != body.end(); }

std::vector<int> Kernel::write_numbers() const {
  std::vector<int> numbers(writes.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Expr Kernel::points(bool reduced) const {
  Expr count = 1;
  for (const Axis& axis : axes) {
    if (axis.reduced == reduced) count *= axis.extent;
  }
  return count;
}

bool keeps_partial_sums(const Kernel& kernel) { return std::ranges::any_of(kernel.writes, &Write::pieces); }

}  // namespace flyback
