// The kernel that every GPU bundle carries, for tensors whose strides are not those that its plans expect.
#pragma once

#include "flyback/types.cuh"

namespace fb {

// Bundles keep this layout for good. Strides count elements, and the dims past `rank` are not read.
struct StridedCopy {
  static constexpr int kMostDims = 16;
  char* to;
  const char* from;
  i64 elements;
  i64 sizes[kMostDims];
  i64 to_strides[kMostDims];
  i64 from_strides[kMostDims];
  i32 rank;
  i32 element_bytes;
};

}  // namespace fb

// Any number of blocks of 256 threads. It moves bytes, since the source may have any alignment.
extern "C" __global__ void __launch_bounds__(256) strided_copy(const __grid_constant__ fb::StridedCopy copy) {
  for (fb::i64 at = fb::i64{blockIdx.x} * 256 + threadIdx.x; at < copy.elements; at += fb::i64{gridDim.x} * 256) {
    fb::i64 rest = at;
    fb::i64 to = 0;
    fb::i64 from = 0;
    for (int dim = copy.rank - 1; dim >= 0; --dim) {
      to += rest % copy.sizes[dim] * copy.to_strides[dim];
      from += rest % copy.sizes[dim] * copy.from_strides[dim];
      rest /= copy.sizes[dim];
    }
    for (int byte = 0; byte < copy.element_bytes; ++byte) {
      copy.to[to * copy.element_bytes + byte] = copy.from[from * copy.element_bytes + byte];
    }
  }
}
