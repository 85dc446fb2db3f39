// The IR's scalar operations, and index arithmetic.
#pragma once

#include "flyback/types.cuh"

namespace fb {

#define FB_UNARY(name, function)                         \
  FB_INLINE f32 name(f32 x) { return ::function##f(x); } \
  FB_INLINE f64 name(f64 x) { return ::function(x); }
#define FB_BINARY(name, function)                                  \
  FB_INLINE f32 name(f32 x, f32 y) { return ::function##f(x, y); } \
  FB_INLINE f64 name(f64 x, f64 y) { return ::function(x, y); }

FB_UNARY(abs, fabs)
FB_UNARY(sqrt, sqrt)
FB_UNARY(rsqrt, rsqrt)
FB_UNARY(exp, exp)
FB_UNARY(exp2, exp2)
FB_UNARY(expm1, expm1)
FB_UNARY(log, log)
FB_UNARY(log2, log2)
FB_UNARY(log10, log10)
FB_UNARY(log1p, log1p)
FB_UNARY(sin, sin)
FB_UNARY(cos, cos)
FB_UNARY(tan, tan)
FB_UNARY(asin, asin)
FB_UNARY(acos, acos)
FB_UNARY(atan, atan)
FB_UNARY(sinh, sinh)
FB_UNARY(cosh, cosh)
FB_UNARY(tanh, tanh)
FB_UNARY(asinh, asinh)
FB_UNARY(acosh, acosh)
FB_UNARY(atanh, atanh)
FB_UNARY(erf, erf)
FB_UNARY(erfc, erfc)
FB_UNARY(lgamma, lgamma)
FB_UNARY(j0, j0)
FB_UNARY(j1, j1)
FB_UNARY(y0, y0)
FB_UNARY(y1, y1)
FB_UNARY(floor, floor)
FB_UNARY(ceil, ceil)
FB_UNARY(trunc, trunc)
FB_UNARY(rint, rint)
FB_BINARY(rem, fmod)
FB_BINARY(pow, pow)
FB_BINARY(atan2, atan2)
FB_BINARY(hypot, hypot)
FB_BINARY(copy_sign, copysign)

FB_INLINE f32 fma(f32 x, f32 y, f32 z) { return __fmaf_rn(x, y, z); }
FB_INLINE f64 fma(f64 x, f64 y, f64 z) { return __fma_rn(x, y, z); }
FB_INLINE bool sign_bit(f32 x) { return __float_as_int(x) < 0; }
FB_INLINE bool sign_bit(f64 x) { return __double_as_longlong(x) < 0; }

FB_INLINE f64 quotient(f64 x, f64 y) { return x / y; }
FB_INLINE f32 quotient(f32 x, f32 y) {
  f32 result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}

// Good to two units in the last place, which is plenty for what is then rounded to half precision.
FB_INLINE float quick_exp2(float x) {
  float power;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(power) : "f"(x));
  return power;
}

FB_INLINE f32 tanh_plus_one(f32 x) {
  f32 half;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(half) : "f"(1 + quick_exp2(x * -2.88539008F)));
  return 2 * half;
}

FB_INLINE f32 min(f32 x, f32 y) {
  f32 result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}
FB_INLINE f32 max(f32 x, f32 y) {
  f32 result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(x), "f"(y));
  return result;
}
FB_INLINE f64 min(f64 x, f64 y) { return x != x || y != y ? x + y : ::fmin(x, y); }
FB_INLINE f64 max(f64 x, f64 y) { return x != x || y != y ? x + y : ::fmax(x, y); }

// What the hardware's division gives for a divisor of 0, and so eager too. It divides in 32 bits where it can.
FB_INLINE i32 over_zero(i32) { return -1; }
FB_INLINE i64 over_zero(i64 x) { return (x >> 32) == 0 ? 0xffffffffLL : -1; }

// Integers compute as unsigned, where overflow wraps.
#define FB_INTEGER(T, U)                                                                                \
  FB_INLINE T add(T x, T y) { return T(U(x) + U(y)); }                                                  \
  FB_INLINE T sub(T x, T y) { return T(U(x) - U(y)); }                                                  \
  FB_INLINE T mul(T x, T y) { return T(U(x) * U(y)); }                                                  \
  FB_INLINE T neg(T x) { return T(U(0) - U(x)); }                                                       \
  FB_INLINE T abs(T x) { return x < 0 ? neg(x) : x; }                                                   \
  FB_INLINE T div(T x, T y) { return y == -1 ? neg(x) : y == 0 ? over_zero(x) : x / y; }                \
  FB_INLINE T rem(T x, T y) { return y == -1 ? T(0) : y == 0 ? over_zero(x) : x % y; }                  \
  FB_INLINE T min(T x, T y) { return x < y ? x : y; }                                                   \
  FB_INLINE T max(T x, T y) { return x < y ? y : x; }                                                   \
  FB_INLINE T shl(T x, T count) { return U(count) < 8 * sizeof(T) ? T(U(x) << count) : T(0); }          \
  FB_INLINE T shr(T x, T count) { return x >> (U(count) < 8 * sizeof(T) ? count : 8 * sizeof(T) - 1); } \
  FB_INLINE T bit_not(T x) { return ~x; }

FB_INTEGER(i32, u32)
FB_INTEGER(i64, u64)

FB_INLINE bool bit_not(bool x) { return !x; }

template <class A, class B>
FB_INLINE auto floor_div(A a, B b) -> decltype(a + b) {
  return b == 0 ? 0 : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class A, class B>
FB_INLINE auto floor_mod(A a, B b) -> decltype(a + b) {
  return b == 0 ? 0 : a - floor_div(a, b) * b;
}
template <class A, class B>
FB_INLINE auto index_min(A a, B b) -> decltype(a + b) {
  return a < b ? a : b;
}
template <class A, class B>
FB_INLINE auto index_max(A a, B b) -> decltype(a + b) {
  return a < b ? b : a;
}

// n / d for an n under 2^31, where `inverse` is 2^62 / d + 1.
FB_INLINE u32 divide(u32 n, u64 inverse) { return (u64{n} * u32(inverse >> 32) + __umulhi(n, u32(inverse))) >> 30; }
FB_INLINE u32 remainder(u32 n, u32 d, u64 inverse) { return n - divide(n, inverse) * d; }

// Trips a device assertion on an index that is wanted and out of range.
template <bool kWraps>
FB_INLINE i64 check_index(i64 index, i64 extent, bool wanted) {
  if (kWraps && index < 0) index += extent;
  if (wanted && u64(index) >= u64(extent)) {
    __assertfail("index out of range", "flyback", 0, "an index that was read from a tensor", sizeof(char));
    __trap();
  }
  return wanted ? index : 0;
}

// The same, but it tells the host and goes on with index 0. An assertion would end all work on the GPU.
template <bool kWraps>
FB_INLINE i64 check_index(i64 index, i64 extent, bool wanted, volatile i32* faults) {
  if (kWraps && index < 0) index += extent;
  const bool is_inside = u64(index) < u64(extent);
  if (wanted && !is_inside) *faults = 1;
  return wanted && is_inside ? index : 0;
}

// The same with no branch, for a kernel that reports later.
template <bool kWraps>
FB_INLINE i64 check_index(i64 index, i64 extent, bool wanted, bool& faults) {
  if (kWraps && index < 0) index += extent;
  const bool is_inside = u64(index) < u64(extent);
  faults |= wanted && !is_inside;
  return wanted && is_inside ? index : 0;
}

}  // namespace fb
