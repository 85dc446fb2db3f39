// What the lowering of attention leaves for the GPU's fused kernel to do.
#pragma once

#include <optional>

#include "ops/aten.h"

namespace flyback {

class Tensors;

// One of PyTorch's attention ops as flyback::attention, if the fused kernel covers it and its work is small. Only its
// first result is then defined, and nothing uses the others.
std::optional<AtenNode> as_small_attention(Tensors& tensors, const AtenNode& node);

// Each tensor is [batch, heads, rows, columns], and a dim that it does not vary along may have stride 0.
//
// The query, key, value and result have one half-precision type. Their columns are contiguous, and are a constant
// multiple of 8 up to 128; their other strides and offsets are multiples of 8. The key and the value have the same
// heads, each of which serves a run of the query's. The mask, of bools or floats, has a column for each key.
struct FusedAttention {
  TensorRef query;
  TensorRef key;
  TensorRef value;
  std::optional<TensorRef> mask;
  int result = -1;  // a whole buffer
  bool is_causal = false;
  double scale = 1;
};

// It passes through scheduling as a library call, which no host ever sees. Nothing for any other call.
std::optional<FusedAttention> as_fused_attention(const HostCall& call, const AtenGraph& aten);

}  // namespace flyback
