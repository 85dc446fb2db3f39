// Matrix products through the vendor's library.
#pragma once

#include <optional>

#include "ops/site.h"

namespace flyback {

// a @ b + bias, contiguous. The operands are already laid out as a MatMul needs them.
Value call_matmul(const Site& site, const TensorRef& a, const TensorRef& b, std::optional<Value> bias);

// A matrix, or a batch of them, in a layout that a MatMul accepts.
TensorRef matrix_in_memory(Value x);

}  // namespace flyback
