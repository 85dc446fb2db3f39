// Loads and stores, and the conversions between how an element is stored and how it is computed.
// Nothing here touches an element whose lane is switched off.
#pragma once

#include "flyback/vector.h"

namespace fb {

template <class V>
FB_INLINE Like<f32, V> f16_to_float(V half) {
  using F = Like<f32, V>;
#if FB_AVX2
  if constexpr (sizeof(V) >= 16) {
    F result;
    asm("vcvtph2ps %1, %0" : "=v"(result) : "v"(half));
    return result;
  }
#endif
  const auto bits = cast<u32>(half);
  const auto shifted = (bits & 0x7fff) << 13;
  const F subnormal = bit_cast<F>(shifted + (113U << 23)) - 0x1p-14F;
  const F normal = bit_cast<F>(shifted >= (31U << 23) ? shifted + (224U << 23) : shifted + (112U << 23));
  return copy_sign(shifted < (1U << 23) ? subnormal : normal, bit_cast<F>(bits << 16));
}

template <class F>
FB_INLINE Like<u16, F> float_to_f16(F x) {
#if FB_AVX2
  if constexpr (sizeof(F) >= 32) {
    Like<u16, F> result;
    asm("vcvtps2ph $0, %1, %0" : "=v"(result) : "v"(x));
    return result;
  }
#endif
  using U = Bits<F>;
  const U size = bit_cast<U>(abs(x));
  // Floats near 0.5 are spaced as subnormal halves are, so the addition does the rounding.
  const U subnormal = bit_cast<U>(abs(x) + 0.5F) - (126U << 23);
  const U normal = (size - (112U << 23) + 0xfff + ((size >> 13) & 1)) >> 13;
  const U beyond = size > (255U << 23) ? filled<U>(0x7e00) : filled<U>(0x7c00);
  const U half = size >= (143U << 23) ? beyond : size < (113U << 23) ? subnormal : normal;
  return cast<u16>(half | ((bit_cast<U>(x) >> 16) & 0x8000));
}

// The upper 16 bits are the nearest bfloat16.
template <class F>
FB_INLINE Bits<F> bf16_rounding(F x) {
  const Bits<F> bits = bit_cast<Bits<F>>(x);
  return x != x ? filled<Bits<F>>(0x7fc00000) : bits + 0x7fff + ((bits >> 16) & 1);
}

// Raw is what moves to and from memory.
template <class S>
struct Storage {
  using Raw = S;
  template <class V>
  static FB_INLINE auto decode(V raw) {
    if constexpr (sizeof(S) < 4) {
      return cast<i32>(raw);
    } else {
      return raw;
    }
  }
  template <class V>
  static FB_INLINE auto encode(V x) {
    return cast<S>(x);
  }
};
template <>
struct Storage<bool> {
  using Raw = u8;
  template <class V>
  static FB_INLINE auto decode(V raw) {
    return to_bool(cast<i32>(raw));
  }
  template <class M>
  static FB_INLINE auto encode(M mask) {
    return cast<u8>(mask & 1);
  }
};
template <>
struct Storage<f16> {
  using Raw = u16;
  template <class V>
  static FB_INLINE auto decode(V raw) {
    return f16_to_float(raw);
  }
  template <class F>
  static FB_INLINE auto encode(F x) {
    return float_to_f16(x);
  }
};
template <>
struct Storage<bf16> {
  using Raw = u16;
  template <class V>
  static FB_INLINE auto decode(V raw) {
    return bit_cast<Like<f32, V>>(cast<u32>(raw) << 16);
  }
  template <class F>
  static FB_INLINE auto encode(F x) {
    return cast<u16>(bf16_rounding(x) >> 16);
  }
};
template <class S>
using Raw = typename Storage<S>::Raw;

// `x` as an S would hold it.
template <class S, class V>
FB_INLINE V round_to(V x) {
  if constexpr (kSame<S, bf16>) {
    return bit_cast<V>(bf16_rounding(x) & 0xffff0000);
  } else {
    return cast<Element<V>>(Storage<S>::decode(Storage<S>::encode(x)));
  }
}

template <class V>
FB_INLINE V read(const void* from) {
  V x;
  __builtin_memcpy(&x, from, sizeof(V));
  return x;
}

template <class V>
FB_INLINE void write(void* to, V x) {
  typedef V Unaligned __attribute__((aligned(1)));
  *static_cast<Unaligned*>(to) = x;
}

template <class V>
FB_INLINE V read_masked(const Element<V>* from, Mask<V> mask) {
  [[maybe_unused]] constexpr bool kWords = sizeof(Element<V>) >= 4;
#if FB_AVX512
  if constexpr (kWords && sizeof(V) == 64) {
    using F = Vec<f32, 16>;
    const unsigned words = lane_bits(bit_cast<Vec<bool, 16>>(mask));
    return bit_cast<V>(__builtin_ia32_loadups512_mask(reinterpret_cast<const f32*>(from), F{}, words));
  }
#endif
#if FB_AVX2
  if constexpr (kWords && sizeof(V) <= 32) {
    using F = Vec<f32, sizeof(V) / 4>;
    const auto words = bit_cast<SignedBits<F>>(cast<Element<SignedBits<V>>>(mask));
    if constexpr (sizeof(V) == 32) {
      return bit_cast<V>(__builtin_ia32_maskloadps256(reinterpret_cast<const F*>(from), words));
    } else {
      return bit_cast<V>(__builtin_ia32_maskloadps(reinterpret_cast<const F*>(from), words));
    }
  }
#endif
  unsigned bits = lane_bits(mask);
  if (bits == (1U << kLanes<V>)-1) return read<V>(from);
  V x{};
  for (; bits != 0; bits &= bits - 1) x[__builtin_ctz(bits)] = from[__builtin_ctz(bits)];
  return x;
}

// Writes fewer lanes than V has, by halves: a masked store is slow on AMD's processors.
template <class V>
FB_INLINE void write_first(Element<V>* to, V x, int count) {
  constexpr int kHalf = kLanes<V> / 2;
  auto rest = low_half(x);
  if ((count & kHalf) != 0) {
    write(to, rest);
    to += kHalf;
    rest = high_half(x);
  }
  if constexpr (kHalf > 1) write_first(to, rest, count);
}

template <int N, class S>
FB_INLINE auto load(const S* from) {
  return Storage<S>::decode(read<Vec<Raw<S>, N>>(from));
}

// Lanes that are switched off are 0.
template <int N, class S>
FB_INLINE auto load(const S* from, Vec<bool, N> mask) {
  return Storage<S>::decode(read_masked<Vec<Raw<S>, N>>(reinterpret_cast<const Raw<S>*>(from), mask));
}

template <class S, class I>
FB_INLINE auto gather(const S* base, I index, Mask<I> mask) {
  using V = Like<Raw<S>, I>;
#if FB_AVX2
  if constexpr (sizeof(V) == kVectorBytes && sizeof(S) == 4 && sizeof(I) == sizeof(V)) {
    using F = Like<f32, I>;
    const f32* floats = reinterpret_cast<const f32*>(base);
#if FB_AVX512
    return bit_cast<V>(__builtin_ia32_gathersiv16sf(F{}, floats, index, lane_bits(mask), 4));
#elif defined(__clang__)
    return bit_cast<V>(__builtin_ia32_gatherd_ps256(F{}, floats, index, bit_cast<F>(mask), 4));
#else
    return bit_cast<V>(__builtin_ia32_gathersiv8sf(F{}, floats, index, bit_cast<F>(mask), 4));
#endif
  }
#endif
  V x{};
  FB_UNROLL
  for (int lane = 0; lane < kLanes<I>; ++lane) {
    if (mask[lane] != 0) x[lane] = read<Raw<S>>(base + index[lane]);
  }
  return Storage<S>::decode(x);
}

template <class S, class V>
FB_INLINE void store(S* to, V x) {
  write(to, Storage<S>::encode(x));
}

// Stores the first `count` lanes.
template <class S, class V>
FB_INLINE void store(S* to, V x, int count) {
  if (count == kLanes<V>) return store(to, x);
#if FB_AVX512
  if constexpr (sizeof(S) == 4 && kLanes<V> == 16) {
    return __builtin_ia32_storeups512_mask(reinterpret_cast<f32*>(to), bit_cast<Vec<f32, 16>>(x), (1U << count) - 1);
  }
#endif
  write_first(reinterpret_cast<Raw<S>*>(to), Storage<S>::encode(x), count);
}

template <class Op, class S, class V>
FB_INLINE void accumulate(S* to, V x) {
  store(to, Op::apply(load<kLanes<V>>(to), x));
}

template <class Op, class S, class V>
FB_INLINE void accumulate(S* to, V x, int count) {
  store(to, Op::apply(load<kLanes<V>>(to, first_lanes<kLanes<V>>(count)), x), count);
}

// Lanes go in order, since two may name one place.
template <class S, class I, class V>
FB_INLINE void scatter_store(S* base, I index, V x, int count) {
  const auto raw = Storage<S>::encode(x);
  for (int lane = 0; lane < count; ++lane) write<Raw<S>>(base + index[lane], raw[lane]);
}

template <class Op, class S, class I, class V>
FB_INLINE void scatter_accumulate(S* base, I index, V x, int count) {
  for (int lane = 0; lane < count; ++lane) accumulate<Op>(base + index[lane], x[lane]);
}

}  // namespace fb
