// Random numbers with the bits that PyTorch's kernels give; ir/draw.h says where in the stream each lies. All is pure,
// so the compiler computes a block once for the lanes that share it.
#pragma once

#include "flyback/types.cuh"

namespace fb {

struct Stream {
  u64 seed;
  u64 counter;  // of the draw's first block
};

// In a captured graph, `seed` and `offset` are addresses, which each replay fills in.
FB_INLINE Stream open_stream(i64 seed, i64 offset, i64 captured, i64 skipped) {
  if (captured < 0) return {u64(seed), (u64(offset) + skipped) / 4};
  return {*reinterpret_cast<const u64*>(seed), (*reinterpret_cast<const u64*>(offset) + captured + skipped) / 4};
}

struct PhiloxBlock {
  u32 a, b, c, d;
};

// Philox4x32-10.
FB_INLINE PhiloxBlock philox(u64 seed, u64 subsequence, u64 counter) {
  PhiloxBlock words{u32(counter), u32(counter >> 32), u32(subsequence), u32(subsequence >> 32)};
  FB_EACH(round, 10) {
    const u32 low_key = u32(seed) + round * 0x9E3779B9U;
    const u32 high_key = u32(seed >> 32) + round * 0xBB67AE85U;
    words = {__umulhi(words.c, 0xCD9E8D57U) ^ words.b ^ low_key, words.c * 0xCD9E8D57U,
             __umulhi(words.a, 0xD2511F53U) ^ words.d ^ high_key, words.a * 0xD2511F53U};
  }
  return words;
}

// A block, and which of its values an element takes.
struct Drawn {
  PhiloxBlock words;
  u32 slot;

  FB_METHOD u32 first_of_pair(u32 pair) const { return pair == 0 ? words.a : words.c; }
  FB_METHOD u32 second_of_pair(u32 pair) const { return pair == 0 ? words.b : words.d; }
  FB_METHOD u32 word() const { return slot % 2 == 0 ? first_of_pair(slot / 2) : second_of_pair(slot / 2); }
};

// Shows the compiler that `first` is a multiple of `Step`, and so which lanes have a block in common.
template <int Step, class Count>
FB_INLINE Count lane_position(Count first, int lane) {
  return ((first + lane / Step * Step) & ~Count(Step - 1)) | lane % Step;
}

// Threads take turns at runs of gcd(Widest, elements) positions.
template <int PerBlock, int Widest, class Count>
FB_INLINE Drawn draw(Stream stream, u32 threads, i64 elements, Count position) {
  int shift = 0;
  FB_EACH(bit, 3) shift += (2 << bit) <= Widest && elements % (2 << bit) == 0;
  const Count run = position >> shift;
  const u32 within = u32(position) & ((1 << shift) - 1);
  const Count turn = run / threads;
  const Count block = shift == 0 ? turn / PerBlock : shift == 3 ? turn * 2 + within / 4 : turn;
  return {philox(stream.seed, u32(run - turn * threads), stream.counter + block),
          shift == 0 ? u32(turn % PerBlock) : within % 4};
}

FB_INLINE f32 unit_float(u32 word) { return fmaf(f32(word), 0x1p-32F, 0x1p-33F); }
FB_INLINE f64 unit_double(u32 low, u32 high) { return ::fma(f64(low ^ (u64{high} << 21)), 0x1p-53, 0x1p-54); }

template <class T>
FB_INLINE T uniform(Drawn drawn) {
  if constexpr (kSame<T, f32>) {
    return unit_float(drawn.word());
  } else {
    return unit_double(drawn.first_of_pair(drawn.slot), drawn.second_of_pair(drawn.slot));
  }
}

// By Box and Muller. PyTorch is built with contraction, which the fused multiply-adds stand for.
template <class T>
FB_INLINE T normal(Drawn drawn) {
  T sine;
  T cosine;
  T radius;
  if constexpr (kSame<T, f32>) {
    constexpr f32 kStep = 0x1p-32F * 6.2831855F;
    radius = sqrtf(-2.0F * logf(unit_float(drawn.first_of_pair(drawn.slot / 2))));
    __sincosf(fmaf(f32(drawn.second_of_pair(drawn.slot / 2)), kStep, kStep / 2), &sine, &cosine);
  } else {
    radius = ::sqrt(-2.0 * ::log(unit_double(drawn.words.a, drawn.words.b)));
    sincospi(2 * unit_double(drawn.words.c, drawn.words.d), &sine, &cosine);
  }
  return (drawn.slot % 2 == 0 ? sine : cosine) * radius;
}

template <int PerBlock, u64 Range>
FB_INLINE i64 integer(Drawn drawn) {
  if constexpr (PerBlock == 4) {
    return drawn.word() % u32{Range};
  } else {
    return (u64{drawn.first_of_pair(drawn.slot)} << 32 | drawn.second_of_pair(drawn.slot)) % Range;
  }
}

}  // namespace fb
