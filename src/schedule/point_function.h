// A function of single numbers that a template calls, such as the score_mod of flex_attention.
#pragma once

#include <optional>
#include <span>

#include "ir/loop.h"
#include "ops/aten.h"

namespace flyback {

// A kernel with no axes, whose one write is the result and names no buffer. The function's first `given` inputs are
// Supplied. The rest are `captured`: tensors with the strides that they were traced with, and integers. Nothing if it
// returns its first input as it is, and Declined if it is not one kernel.
std::optional<Kernel> as_point_function(const AtenGraph& function, int given, std::span<const Operand> captured);

}  // namespace flyback
