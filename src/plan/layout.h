// Where a tensor's elements lie in a buffer.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "plan/expr.h"

namespace flyback {

using Shape = std::vector<Expr>;

// Strides and the offset count elements.
struct Layout {
  Shape sizes;
  std::vector<Expr> strides;
  Expr offset;

  friend bool operator==(const Layout&, const Layout&) = default;
};

// Whether a shape provably has no elements.
bool is_empty(const Shape& sizes);

// The coordinates i0, i1, ... that range over a shape.
std::vector<Expr> coordinates(const Shape& sizes);

Expr address(const Layout& layout, std::span<const Expr> at);

// Strides with no gaps. `order` lists the dims, outermost first.
std::vector<Expr> dense_strides(const Shape& sizes, std::span<const int> order);
std::vector<Expr> contiguous_strides(const Shape& sizes);

// The dims, outermost first, by the strides' hints. Ties keep their order.
std::vector<int> stride_order(std::span<const Expr> strides);

// Whether two layouts provably put every element in the same place. The stride of a dim of size 1 does not count.
bool same_places(const Layout& a, const Layout& b);

// Whether the elements provably fill their span, each place once.
bool is_dense(const Layout& layout);

// One past the last place that a layout with at least one element touches.
Expr span_of(const Layout& layout);

std::string to_string(const Layout& layout);  // "[4, s0]:[s0, 1]+8"

}  // namespace flyback
