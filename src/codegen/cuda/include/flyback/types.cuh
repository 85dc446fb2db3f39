// Element types in memory, and the types that kernels compute in. No CUDA header is included: they cost build time.
#pragma once

#define FB_INLINE static __device__ __forceinline__
#define FB_METHOD __device__ __forceinline__
#define FB_EACH(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace fb {

using u8 = unsigned char;
using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

struct f16 {
  unsigned short bits;
};
struct bf16 {
  unsigned short bits;
};
struct f8e4m3 {
  unsigned char bits;
};
struct f8e5m2 {
  unsigned char bits;
};

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;
template <class T>
constexpr bool kIsFloat = kSame<T, f32> || kSame<T, f64>;

template <class T>
FB_INLINE T infinity() {
  return __int_as_float(0x7f800000);
}
template <class T>
FB_INLINE T nan() {
  return __int_as_float(0x7fc00000);
}

// The next kernel may start once every block has said so, or has ended.
FB_INLINE void admit_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

// The first thing that a kernel does if it may start early. Until then it must not touch global memory, and the
// compiler moves loads through a `const __restrict__` pointer past anything, so such a kernel has none.
template <bool kAdmitsNext = true>
FB_INLINE void wait_for_earlier_kernels() {
  if constexpr (kAdmitsNext) admit_next_kernel();
  asm volatile("griddepcontrol.wait;" ::: "memory");
}

FB_INLINE float widen_f16(u32 bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(static_cast<unsigned short>(bits)));
  return wide;
}

// From memory to the compute type.
template <class T>
FB_INLINE auto widen(T x) {
  if constexpr (kSame<T, bf16>) {
    return __uint_as_float(u32{x.bits} << 16);
  } else if constexpr (kSame<T, f16>) {
    return widen_f16(x.bits);
  } else if constexpr (kSame<T, f8e5m2>) {
    return widen_f16(x.bits << 8);
  } else if constexpr (kSame<T, f8e4m3>) {
    u32 pair;
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(x.bits)));
    return widen_f16(pair);
  } else if constexpr (sizeof(T) < 4 && !kSame<T, bool>) {
    return i32{x};
  } else {
    return x;
  }
}

template <class T>
using Wide = decltype(widen(T{}));

// Two half-precision values in a word. This conversion is faster than that of a single value.
template <class T>
FB_INLINE u32 narrow_pair(float low, float high) {
  u32 word;
  if constexpr (kSame<T, bf16>) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

template <class T>
FB_INLINE T narrow(Wide<T> x) {
  if constexpr (kSame<T, bf16> || kSame<T, f16>) {
    return {static_cast<unsigned short>(narrow_pair<T>(x, 0))};
  } else if constexpr (kSame<T, f8e4m3>) {
    unsigned short pair;  // it saturates
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return {static_cast<u8>(pair)};
  } else if constexpr (kSame<T, f8e5m2>) {
    unsigned short pair;  // the infinity comes straight after the greatest number
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(x));
    return {static_cast<u8>(pair + (fabsf(x) >= 61440.0F ? 1 : 0))};
  } else {
    return static_cast<T>(x);
  }
}

template <class T>
FB_INLINE Wide<T> round_to(Wide<T> x) {
  if constexpr (kSame<T, bf16>) {
    return __uint_as_float(narrow_pair<T>(0, x));
  } else {
    return widen(narrow<T>(x));
  }
}

}  // namespace fb
