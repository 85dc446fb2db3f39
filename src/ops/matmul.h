// Matrix products through the vendor's library.
#pragma once

#include <optional>

#include "ops/site.h"

namespace flyback {

// The type that the library multiplies `dtype` in. A bundle's CPU library has only float32.
DType library_type(const Site& site, DType dtype);

// a @ b + bias, contiguous. The operands are already laid out as a MatMul needs them, in the library's type.
Value call_matmul(const Site& site, const TensorRef& a, const TensorRef& b, std::optional<Value> bias);

// A matrix, or a batch of them, in a layout that a MatMul accepts.
TensorRef matrix_in_memory(Value x);

// Of a lone matrix.
TensorRef transposed(TensorRef matrix);

// a @ b + bias, for matrices or batches of them of one float type, however they lie.
Value matrix_product(const Site& site, Value a, Value b, std::optional<Value> bias = std::nullopt);

}  // namespace flyback
