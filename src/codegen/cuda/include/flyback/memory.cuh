// Loads and stores of a thread's neighbouring elements, up to 16 bytes at a time.
#pragma once

#include "flyback/math.cuh"

namespace fb {

template <int kWords>
struct alignas(4 * kWords) Words {
  u32 word[kWords];
};

// Elements as they lie in memory, so that half-precision ones take half the registers.
template <class T, int kCount>
struct Pack {
  static constexpr int kWords = kCount * sizeof(T) / 4;
  static constexpr int kBits = 8 * sizeof(T);
  u32 word[kWords];

  FB_METHOD Wide<T> operator[](int lane) const {
    const u32 low = word[lane * kBits / 32];
    const u32 bits = low >> (lane * kBits % 32);
    if constexpr (kSame<T, f64>) {
      return __hiloint2double(word[2 * lane + 1], low);
    } else if constexpr (kSame<T, i64>) {
      return i64(u64{word[2 * lane + 1]} << 32 | low);
    } else if constexpr (kSame<T, f32>) {
      return __uint_as_float(low);
    } else if constexpr (kSame<T, bf16>) {
      return __uint_as_float(lane % 2 == 0 ? low << 16 : low & 0xffff0000U);
    } else if constexpr (kSame<T, f16>) {
      return widen(f16{static_cast<unsigned short>(bits)});
    } else if constexpr (kSame<T, f8e4m3> || kSame<T, f8e5m2>) {
      return widen(T{static_cast<u8>(bits)});
    } else if constexpr (kSame<T, bool>) {
      return (bits & 0xff) != 0;
    } else {
      return static_cast<T>(bits);
    }
  }

  // The lane's bits must be clear.
  FB_METHOD void set(int lane, T value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof(T));
    word[lane * kBits / 32] |= u32(bits) << (lane * kBits % 32);
    if constexpr (sizeof(T) == 8) word[2 * lane + 1] = u32(bits >> 32);
  }
};

// A set of lanes has a bit for each.
template <int kCount>
constexpr u32 kAllLanes = (1U << kCount) - 1;

FB_INLINE bool has(u32 lanes, int lane) { return (lanes >> lane & 1) != 0; }

template <int kCount, class Index>
FB_INLINE u32 lanes_before(Index end) {
  return (1U << int(index_min(index_max(end, 0), kCount))) - 1;
}

template <int kCount, class Index>
FB_INLINE u32 lanes_from(Index first) {
  return kAllLanes<kCount> ^ lanes_before<kCount>(first);
}

// `from` is aligned to kPiece elements. Lanes that are not wanted are 0.
template <int kCount, int kPiece, class T>
FB_INLINE Pack<T, kCount> load(const T* from, bool wanted) {
  constexpr int kStep = kPiece * sizeof(T) / 4;
  Pack<T, kCount> pack{};
  if (wanted) {
    FB_EACH(p, kCount / kPiece) {
      const Words<kStep> piece = reinterpret_cast<const Words<kStep>*>(from)[p];
      FB_EACH(w, kStep) pack.word[p * kStep + w] = piece.word[w];
    }
  }
  return pack;
}

template <int kCount, int kPiece, class T>
FB_INLINE Pack<T, kCount> load_some(const T* from, u32 lanes) {
  Pack<T, kCount> pack = load<kCount, kPiece>(from, lanes == kAllLanes<kCount>);
  if (lanes != 0 && lanes != kAllLanes<kCount>) {
    FB_EACH(l, kCount) {
      if (has(lanes, l)) pack.set(l, from[l]);
    }
  }
  return pack;
}

// 16 bytes from any address, by way of the two aligned vectors that they lie in. It takes two steps, so that other
// loads can start between them.
template <class T>
struct Unaligned {
  static constexpr int kCount = 16 / sizeof(T);
  Pack<T, kCount> low;
  Pack<T, kCount> high;
  u32 offset;  // in bytes

  // Nothing is read beyond the `left` elements that start at `from`.
  FB_METHOD void load(const T* from, u32 lanes, i64 left) {
    const bool is_inside = lanes == kAllLanes<kCount> && left >= 2 * kCount;
    offset = is_inside ? reinterpret_cast<u64>(from) % 16 : 0;
    const T* start = reinterpret_cast<const T*>(reinterpret_cast<const char*>(from) - offset);
    low = fb::load<kCount, kCount>(start, is_inside);
    high = fb::load<kCount, kCount>(start + kCount, is_inside);
    if (lanes != 0 && !is_inside) {
      FB_EACH(l, kCount) {
        if (has(lanes, l)) low.set(l, from[l]);
      }
    }
  }

  [[nodiscard]] FB_METHOD Pack<T, kCount> lanes() const {
    u32 words[8];
    FB_EACH(w, 8) words[w] = w < 4 ? low.word[w % 4] : high.word[w % 4];
    FB_EACH(w, 6) words[w] = (offset & 8) != 0 ? words[w + 2] : words[w];
    if constexpr (sizeof(T) < 8) FB_EACH(w, 5) words[w] = (offset & 4) != 0 ? words[w + 1] : words[w];
    Pack<T, kCount> pack;
    FB_EACH(w, 4) pack.word[w] = sizeof(T) < 4 ? __funnelshift_r(words[w], words[w + 1], 8 * offset) : words[w];
    return pack;
  }
};

template <int kPiece, class T, int kCount>
FB_INLINE void store(T* to, const Wide<T> (&values)[kCount], bool wanted) {
  constexpr int kStep = kPiece * sizeof(T) / 4;
  Pack<T, kCount> pack{};
  if constexpr (kSame<T, bf16> || kSame<T, f16>) {
    FB_EACH(w, kCount / 2) pack.word[w] = narrow_pair<T>(values[2 * w], values[2 * w + 1]);
  } else {
    FB_EACH(l, kCount) pack.set(l, narrow<T>(values[l]));
  }
  if (!wanted) return;
  FB_EACH(p, kCount / kPiece) {
    Words<kStep> piece;
    FB_EACH(w, kStep) piece.word[w] = pack.word[p * kStep + w];
    reinterpret_cast<Words<kStep>*>(to)[p] = piece;
  }
}

template <int kPiece, class T, int kCount>
FB_INLINE void store_some(T* to, const Wide<T> (&values)[kCount], u32 lanes) {
  store<kPiece>(to, values, lanes == kAllLanes<kCount>);
  if (lanes == 0 || lanes == kAllLanes<kCount>) return;
  FB_EACH(l, kCount) {
    if (has(lanes, l)) to[l] = narrow<T>(values[l]);
  }
}

// A block of kThreads copies the first `count` of a tile's kElements to or from shared memory. Both ends are aligned.
template <int kThreads, int kElements, class T, class CopyVector>
FB_INLINE void copy_tile(T* to, const T* from, int count, CopyVector copy_vector) {
  constexpr int kCount = 16 / sizeof(T);
  FB_EACH(step, (kElements / kCount + kThreads - 1) / kThreads) {
    const int at = (step * kThreads + threadIdx.x) * kCount;
    if (at + kCount <= count) copy_vector(to + at, from + at);
  }
  if (const int at = count / kCount * kCount + threadIdx.x; at < count) to[at] = from[at];
}

template <int kThreads, int kElements, class T>
FB_INLINE void stage_in(T* tile, const T* from, int count) {
  copy_tile<kThreads, kElements>(tile, from, count, [](T* shared, const T* global) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(shared))), "l"(global)
                 : "memory");
  });
}

FB_INLINE void wait_for_stages() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

template <int kThreads, int kElements, class T>
FB_INLINE void stage_out(T* to, const T* tile, int count) {
  copy_tile<kThreads, kElements>(to, tile, count, [](T* global, const T* shared) {
    *reinterpret_cast<Words<4>*>(global) = *reinterpret_cast<const Words<4>*>(shared);
  });
}

template <class T>
FB_INLINE void add_atomically(T* to, T value) {
  if constexpr (kSame<T, i64>) {
    atomicAdd(reinterpret_cast<u64*>(to), u64(value));
  } else {
    atomicAdd(to, value);
  }
}

// For what the hardware has no instruction. Bits are compared, since a NaN never equals itself.
template <class Word, class T, class Change>
FB_INLINE void change_word_atomically(T* to, Change change) {
  for (Word seen = *reinterpret_cast<volatile Word*>(to);;) {
    T value;
    memcpy(&value, &seen, sizeof(T));
    value = change(value);
    Word next;
    memcpy(&next, &value, sizeof(T));
    if (next == seen) return;
    const Word found = atomicCAS(reinterpret_cast<Word*>(to), seen, next);
    if (found == seen) return;
    seen = found;
  }
}

template <class T, class Change>
FB_INLINE void change_atomically(T* to, Change change) {
  if constexpr (sizeof(T) == 8) {
    change_word_atomically<u64>(to, change);
  } else {
    change_word_atomically<u32>(to, change);
  }
}

template <class T>
FB_INLINE void mul_atomically(T* to, T value) {
  change_atomically(to, [value](T old) {
    if constexpr (kIsFloat<T>) {
      return old * value;
    } else {
      return fb::mul(old, value);
    }
  });
}

template <class T>
FB_INLINE void min_atomically(T* to, T value) {
  if constexpr (kIsFloat<T>) {
    change_atomically(to, [value](T old) { return fb::min(old, value); });
  } else {
    atomicMin(to, value);
  }
}

template <class T>
FB_INLINE void max_atomically(T* to, T value) {
  if constexpr (kIsFloat<T>) {
    change_atomically(to, [value](T old) { return fb::max(old, value); });
  } else {
    atomicMax(to, value);
  }
}

}  // namespace fb
