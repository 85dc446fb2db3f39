// What the lowering of flex_attention leaves for Hopper's attention to do.
#pragma once

#include <optional>

#include "ir/loop.h"
#include "ops/attention.h"

namespace flyback {

// A BlockMask's tables, [batch, heads, blocks of queries, entries]. A count has one entry.
struct ListedBlocks {
  TensorRef partial_counts;
  TensorRef partial;
  std::optional<TensorRef> full_counts;
  std::optional<TensorRef> full;
  int rows = 0;  // of a block; both are multiples of 128
  int keys = 0;
};

// The functions are as as_point_function gives them, in the buffers of the call.
struct FlexAttention {
  FusedAttention operands;
  std::optional<Kernel> score_mod;
  std::optional<Kernel> mask_mod;
  std::optional<ListedBlocks> blocks;  // with none, the mask is asked about every score
};

// Nothing for any other call.
std::optional<FlexAttention> as_flex_attention(const HostCall& call, const AtenGraph& aten);

}  // namespace flyback
