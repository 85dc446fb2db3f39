// Reading and writing at indices that come from tensors.
#pragma once

#include <vector>

#include "ops/value.h"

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

Value gather(Value x, const Places& places);

}  // namespace flyback
