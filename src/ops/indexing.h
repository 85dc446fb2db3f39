// Reading and writing at indices that come from tensors.
#pragma once

#include <optional>
#include <vector>

#include "ops/site.h"

namespace flyback {

// Where each element of a shape lies in another tensor. A dim is given either by an expression or by an index tensor.
struct Places {
  struct Indexed {
    int dim;
    Value index;  // broadcasts to `sizes`
  };
  Shape sizes;
  std::vector<Expr> at;
  std::vector<Indexed> indexed;
  bool wraps = false;  // a negative index counts from the end
};

Value flatten(Value x);
Value with_a_dim(Value x);  // a 0-d value as a vector

// The dims of `index` take the place of one dim of `x`.
Places replacing(Value x, int dim, Value index);
// For the ops whose arguments start (self, dim, index) and take whole slices.
Places slices(const Site& s, Value x);
// For those that take an element for each index.
Places elements(const Site& s, Value x);
// NumPy's rule: the indices broadcast together, and their dims stay in place if they are adjacent or else go first.
Places advanced(const Site& s, Value x, Key key);
// In a vector, from either end.
Places flat_places(Value index);
// With each index moved into the range of `x`.
Places clamped(Places places, Value x);

Value gather(Value x, const Places& places);

// `base`, with `values` written at `places` or combined with what is there. A GPU takes repeated places in any order.
Value scatter(Value base, const Places& places, Value values, std::optional<Reduction> reduction = std::nullopt);

}  // namespace flyback
