// What the lowering of attention leaves for the GPU's fused kernel to do.
#pragma once

#include <optional>

#include "ops/site.h"

namespace flyback {

// One of PyTorch's attention ops as flyback::attention, if one of our kernels covers it and is the quicker. Of its
// other results, only those that something uses are kept.
std::optional<AtenNode> as_own_attention(Tensors& tensors, const AtenNode& node);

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
  // Hopper's template needs the first three to start aligned. It alone has these, as contiguous [batch, heads, rows].
  bool is_for_hopper = false;
  int log_sums = -1;
  int maxima = -1;
};

// It passes through scheduling as a library call, which no host ever sees. Nothing for any other call.
std::optional<FusedAttention> as_fused_attention(const HostCall& call, const AtenGraph& aten);

// What flex_attention shares with it.

bool is_fused_row(const Expr& columns);
// Where `x` lies once what it views is in memory. A cache that has just been written is then read where it is.
std::optional<TensorRef> place_beneath(Value x);
// Gives the call its result, and then a float32 for each row where that is `wanted`. The others are left literals.
Values call_attention(const Site& site, HostCall call, const Layout& result, const std::vector<bool>& wanted);
// Its first three operands and its results.
FusedAttention operands_of_attention(const HostCall& call);
std::optional<double> as_scale(const Argument& argument);

}  // namespace flyback
