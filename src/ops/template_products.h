// Products that no library of ours has, and only Hopper's template runs: of float8, and in groups.
#pragma once

#include <cstdint>
#include <optional>

#include "plan/plan.h"

namespace flyback {

// What the ends of a product's groups cut up. A group of rows takes one of the matrices of `b`, and a group of columns
// one of `a`; what lies after the last has no result. A group of the depth gives one matrix of the result.
enum class Groups : std::uint8_t { None, OfRows, OfColumns, OfDepth };

// As a MatMul, but `a` and `b` may be float8, which then runs along the contracted dim.
struct Product : MatMul {
  // Contiguous float32, and both or neither: one number each, or one for each row of `a` and each column of `b`.
  std::optional<TensorRef> scales_a = {};
  std::optional<TensorRef> scales_b = {};
  bool sums_in_float32 = false;              // of float8, where the tensor cores keep fewer bits
  std::optional<TensorRef> group_ends = {};  // ascending i32
  int origin = -1;                           // the ATen node

  [[nodiscard]] Groups groups() const {
    if (!group_ends) return Groups::None;
    return b.layout.sizes.size() == 3   ? Groups::OfRows
           : a.layout.sizes.size() == 3 ? Groups::OfColumns
                                        : Groups::OfDepth;
  }
  [[nodiscard]] bool fills_result() const { return groups() == Groups::None || groups() == Groups::OfDepth; }
  [[nodiscard]] bool has_library() const { return !scales_a && !group_ends; }
};

// It passes through the first passes as a library call, which no host ever sees. Nothing for any other call.
std::optional<Product> as_template_product(const HostCall& call);

}  // namespace flyback
