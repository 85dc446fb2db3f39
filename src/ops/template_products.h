// Products that no library of ours has, and only Hopper's template runs: of float8, and in groups.
#pragma once

#include <optional>

#include "plan/plan.h"

namespace flyback {

// As a MatMul, but `a` and `b` may be float8, which then runs along the contracted dim.
struct Product : MatMul {
  // Contiguous float32, and both or neither: one number each, or one for each row of `a` and each column of `b`.
  std::optional<TensorRef> scales_a = {};
  std::optional<TensorRef> scales_b = {};
  bool sums_in_float32 = false;  // of float8, where the tensor cores keep fewer bits
  // Ascending i32. The rows of `a` up to each are multiplied by one matrix of `b`, and any after the last by none.
  std::optional<TensorRef> group_ends = {};

  [[nodiscard]] bool has_library() const { return !scales_a && !group_ends; }
};

// It passes through the first passes as a library call, which no host ever sees. Nothing for any other call.
std::optional<Product> as_template_product(const HostCall& call);

}  // namespace flyback
