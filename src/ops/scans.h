// Running sums, products and extremes.
#pragma once

#include "ops/value.h"

namespace flyback {

// The running `reduction` along a dim. `x` has a type of 32 or 64 bits.
Value scan(Reduction reduction, Value x, int dim);

}  // namespace flyback
