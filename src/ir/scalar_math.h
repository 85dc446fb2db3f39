// What the scalar operations mean: the one evaluator behind both interpreters.
#pragma once

#include <cstdint>
#include <span>

#include "ir/op.h"

namespace flyback {

// `op` on operands of `dtype`. Half precision is computed in float32 and left unrounded. An integer over 0 gives 0.
Scalar evaluate_op(Op op, DType dtype, std::span<const Scalar> operands);

// Throws an InputError if `value` is the integer 0.
void check_divisor(const Scalar& value);

// The place in [0, extent) that `index` names, or an IndexError.
std::int64_t checked_index(std::int64_t index, std::int64_t extent, bool wraps);

// A reduction in progress. Sums of floats are kept in double precision.
class ScalarReducer {
 public:
  ScalarReducer(Reduction kind, DType dtype) : kind_(kind), dtype_(dtype), value_(identity(kind, dtype)) {}

  void add(const Scalar& value, std::int64_t position = 0);
  [[nodiscard]] Scalar result() const;

 private:
  Reduction kind_;
  DType dtype_;
  Scalar value_;
  std::int64_t position_ = 0;
  bool is_empty_ = true;
};

}  // namespace flyback
