// Changes to a kernel's axes that leave its meaning alone.
#pragma once

#include <span>
#include <vector>

#include "ir/loop.h"

namespace flyback {

// Splits axes so that the divisions which reshapes left in the indices disappear.
void split_divided_axes(Kernel& kernel);

// The axes, outermost first, in the order that walks most bytes in sequence.
std::vector<int> axis_order(const Kernel& kernel);

// Puts the reduced axes last, orders each group by axis_order, and merges the neighbours that all indices run through.
void arrange_axes(Kernel& kernel);

// Makes one axis of `count` neighbours of a kind, at the price of divisions where an index does not run through them.
Kernel flatten_axes(const Kernel& kernel, int first, int count);

// The coordinates, outermost first, of the point that `position` counts to. The outermost does not wrap.
std::vector<Expr> unflatten(const Expr& position, std::span<const Axis> axes);

}  // namespace flyback
