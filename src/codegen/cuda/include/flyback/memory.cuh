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
FB_INLINE Pack<T, kCount> load_first(const T* from, int lanes) {
  Pack<T, kCount> pack = load<kCount, kPiece>(from, lanes == kCount);
  if (lanes > 0 && lanes < kCount) {
    FB_EACH(l, kCount - 1) {
      if (l < lanes) pack.set(l, from[l]);
    }
  }
  return pack;
}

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
FB_INLINE void store_first(T* to, const Wide<T> (&values)[kCount], int lanes) {
  store<kPiece>(to, values, lanes == kCount);
  if (lanes == kCount) return;
  FB_EACH(l, kCount - 1) {
    if (l < lanes) to[l] = narrow<T>(values[l]);
  }
}

// How many of a vector's lanes lie before the end, `left` elements from its first.
template <int kCount, class Index>
FB_INLINE int lanes_before(Index left) {
  return left < kCount ? int(left) : kCount;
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
