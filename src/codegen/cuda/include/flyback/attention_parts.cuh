// What the attention kernels share: their operands, and the arithmetic of a softmax that is taken in parts.
#pragma once

#include "flyback/warp_matrix.cuh"

namespace fb {

struct NoMask {};

// [batch, heads, rows, columns], with strides in elements. Only a mask's columns may be other than contiguous. The rows
// of the others are a multiple of 16 bytes apart.
template <class T>
struct Heads {
  T* data;
  i64 batch_stride;
  i64 head_stride;
  i64 row_stride;
  i64 column_stride;
  bool known_aligned;

  FB_METHOD T* row(u32 batch, u32 head, i64 at) const {
    return data + batch * batch_stride + head * head_stride + at * row_stride;
  }
  FB_METHOD bool is_aligned() const { return known_aligned || reinterpret_cast<u64>(data) % 16 == 0; }
};

// A mask of u8 says which keys count, and a mask of floats is added to the scores. The caller sets the fields, and
// those that it sets to constants fold away.
template <class T, class Mask>
struct AttentionOperands {
  Heads<const T> query;
  Heads<const T> key;
  Heads<const T> value;
  Heads<const Mask> mask;
  Heads<T> result;
  i64 heads;
  i64 key_heads;
  i64 queries;
  i64 keys;
  float scale;
};

// Scores count in powers of 2, unless a mask is added: the lowest float, which many masks hold, would overflow.
template <class Mask>
struct Scoring {
  static constexpr bool kMasked = !kSame<Mask, NoMask>;
  static constexpr bool kAdds = kMasked && !kSame<Mask, u8>;
  static constexpr float kLog2E = 1.4426950408889634F;

  FB_INLINE float score(float product, float scale, Mask mask) {
    if constexpr (kAdds) {
      return fmaf(product, scale, static_cast<float>(widen(mask)));
    } else if constexpr (kMasked) {
      return fmaf(product, scale * kLog2E, mask != 0 ? 0.0F : -infinity<float>());  // a NaN stays, as in eager
    } else {
      return product * (scale * kLog2E);
    }
  }

  FB_INLINE float weight(float score, float top) { return quick_exp2(kAdds ? (score - top) * kLog2E : score - top); }
  // While every key so far is masked, the weights are to be 0 and not NaN.
  FB_INLINE float finite_top(float top) { return top == -infinity<float>() ? 0 : top; }
};

}  // namespace fb
