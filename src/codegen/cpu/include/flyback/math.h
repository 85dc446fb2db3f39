// Transcendental functions: glibc's libmvec where it has them, and otherwise the C library on each lane.
// Float32 exp, tanh and erf are inline, which is faster. tools/fit_cpu_math.py fits their polynomials.
#pragma once

#include "flyback/rounding.h"

#if FB_AVX512
#define FB_MVEC_F32 "_ZGVeN16"
#define FB_MVEC_F64 "_ZGVeN8"
#elif FB_AVX2
#define FB_MVEC_F32 "_ZGVdN8"
#define FB_MVEC_F64 "_ZGVdN4"
#else
#define FB_MVEC_F32 "_ZGVbN4"
#define FB_MVEC_F64 "_ZGVbN2"
#endif

namespace fb {
namespace library {

// The glibc release of the libmvec at hand, such as 235.
#ifdef FLYBACK_LIBMVEC
constexpr int kRelease = FLYBACK_LIBMVEC;
#else
constexpr int kRelease = 0;
#endif

using Floats = Vec<f32, kVectorBytes / 4>;
using Doubles = Vec<f64, kVectorBytes / 8>;

// libmvec takes whole registers, so half of one is given twice.
template <class V, int... Lane>
FB_INLINE auto whole_register(V x, LaneList<Lane...>) {
  return __builtin_shufflevector(x, x, Lane...);
}
template <class V>
FB_INLINE auto whole_register(V x) {
  return whole_register(x, AllLanes<kVectorBytes / sizeof(Element<V>)>{});
}

#define FB_LIBRARY_FUNCTION(name, release)                                           \
  template <class V, class... More>                                                  \
  FB_INLINE V name(V x, More... more) {                                              \
    if constexpr (kLanes < V >> 1 && kRelease >= release) {                          \
      const auto result = vector_##name(whole_register(x), whole_register(more)...); \
      return slice<0>(result, AllLanes<kLanes<V>>{});                                \
    } else {                                                                         \
      return FB_LIBM(name, x, more...);                                              \
    }                                                                                \
  }
#define FB_UNARY(name, release)                                                \
  [[gnu::const]] Floats vector_##name(Floats) asm(FB_MVEC_F32 "v_" #name "f"); \
  [[gnu::const]] Doubles vector_##name(Doubles) asm(FB_MVEC_F64 "v_" #name);   \
  FB_LIBRARY_FUNCTION(name, release)
#define FB_BINARY(name, release)                                                        \
  [[gnu::const]] Floats vector_##name(Floats, Floats) asm(FB_MVEC_F32 "vv_" #name "f"); \
  [[gnu::const]] Doubles vector_##name(Doubles, Doubles) asm(FB_MVEC_F64 "vv_" #name);  \
  FB_LIBRARY_FUNCTION(name, release)

FB_UNARY(exp, 222)
FB_UNARY(log, 222)
FB_UNARY(sin, 222)
FB_UNARY(cos, 222)
FB_BINARY(pow, 222)
FB_UNARY(exp2, 235)
FB_UNARY(expm1, 235)
FB_UNARY(log2, 235)
FB_UNARY(log10, 235)
FB_UNARY(log1p, 235)
FB_UNARY(tan, 235)
FB_UNARY(asin, 235)
FB_UNARY(acos, 235)
FB_UNARY(atan, 235)
FB_UNARY(sinh, 235)
FB_UNARY(cosh, 235)
FB_UNARY(tanh, 235)
FB_UNARY(asinh, 235)
FB_UNARY(acosh, 235)
FB_UNARY(atanh, 235)
FB_UNARY(erf, 235)
FB_UNARY(erfc, 235)
FB_BINARY(atan2, 235)
FB_BINARY(hypot, 235)

// The plain lgamma writes a global, signgam.
f32 reentrant_lgamma(f32 x, int* sign) asm("lgammaf_r");
f64 reentrant_lgamma(f64 x, int* sign) asm("lgamma_r");

template <class V>
FB_INLINE V lgamma(V x) {
  int sign = 0;
  return each_lane([&](Element<V> scalar) { return reentrant_lgamma(scalar, &sign); }, x);
}

#define FB_BESSEL(name)                                                           \
  f32 scalar_##name(f32 x) asm(#name "f");                                        \
  f64 scalar_##name(f64 x) asm(#name);                                            \
  template <class V>                                                              \
  FB_INLINE V name(V x) {                                                         \
    return each_lane([](Element<V> scalar) { return scalar_##name(scalar); }, x); \
  }

FB_BESSEL(j0)
FB_BESSEL(j1)
FB_BESSEL(y0)
FB_BESSEL(y1)

}  // namespace library

// fb::sin finds library::sin, since fb has none of its own.
using namespace library;

// a * b + c, fused where that is the faster way.
template <class V, class B, class C>
FB_INLINE V multiply_add(V a, B b, C c) {
  if constexpr (FB_AVX2) {
    return fma(a, filled<V>(b), filled<V>(c));
  } else {
    return a * b + c;
  }
}

template <class V, class... Higher>
FB_INLINE V polynomial(V x, f32 lowest, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return filled<V>(lowest);
  } else {
    return multiply_add(polynomial(x, higher...), x, lowest);
  }
}

// exp(x) is 1 + `fraction`, times a power of two. The lowest 9 bits of `power` hold that exponent plus a bias.
template <class V>
struct SplitExp {
  V fraction;
  Bits<V> power;
};

template <int kBias, class V>
FB_INLINE SplitExp<V> split_exp(V x) {
  constexpr f32 kWholeNumbers = 0x1.8p23F + kBias;  // floats near this are 1 apart
  const V shifted = multiply_add(x, 1.44269504F, kWholeNumbers);
  const V whole = shifted - kWholeNumbers;
  // log(2) in two parts, the first so short that its product is exact.
  const V rest = multiply_add(whole, -0x1.7f7d1cp-20F, multiply_add(whole, -0x1.62e4p-1F, x));
  // Pairs of terms go side by side: a loop of these is bound by the length of the chain, not by the count of steps.
  const V square = rest * rest;
  const V high = multiply_add(square, 0.00138212682F, polynomial(rest, 0.0416682586F, 0.00836866908F));
  const V series = multiply_add(square, high, polynomial(rest, 0.49999994F, 0.166665211F));
  return {multiply_add(square, series, rest), bit_cast<Bits<V>>(shifted)};
}

template <class V>
FB_INLINE V exp(V x) {
  if constexpr (kSame<Element<V>, f64>) {
    return library::exp(x);
  } else {
    // Masked scores are common, and arithmetic that underflows is slow, so they never reach it.
    const auto vanishes = x < -104.0F;
    const auto [fraction, power] = split_exp<254>(lesser(vanishes ? V{} : x, filled<V>(89.0F)));
    // Two factors reach both the subnormal numbers and infinity.
    const Bits<V> half = power >> 1;
    const V first = bit_cast<V>(half << 23);
    return multiply_add(fraction, first, first) * (vanishes ? V{} : bit_cast<V>((power - half) << 23));
  }
}

template <class V>
FB_INLINE V tanh(V x) {
  if constexpr (kSame<Element<V>, f64>) {
    return library::tanh(x);
  } else {
    const V size = lesser(abs(x), filled<V>(10.0F));
    const V square = size * size;
    const V series = polynomial(square, -0.333332807F, 0.133314058F, -0.0537365153F, 0.0206281673F, -0.0056922962F);
    const V near = multiply_add(series * square, size, size);
    const auto [fraction, power] = split_exp<127>(size + size);
    const V scale = bit_cast<V>(power << 23);
    const V far = 1.0F - 2.0F / multiply_add(fraction, scale, scale + 1.0F);
    return copy_sign(size < 0.625F ? near : far, x);
  }
}

template <class V>
FB_INLINE V erf(V x) {
  if constexpr (kSame<Element<V>, f64>) {
    return library::erf(x);
  } else {
    const V size = lesser(abs(x), filled<V>(4.0F));
    const V series = polynomial(size * size, 0.128379166F, -0.37612626F, 0.112835787F, -0.0268533472F, 0.0051871622F,
                                -0.00079978531F, 7.80690316e-05F);
    const V near = multiply_add(series, size, size);
    // The fourth root of erfc falls gently enough for a short polynomial.
    const V root = polynomial(size - 1.0F, 0.629769564F, -0.415490419F, 0.00439583696F, 0.0504384972F, -0.00283782301F,
                              -0.00658195792F, 0.00202058768F, -0.000192362088F);
    const V square = root * root;
    return copy_sign(size < 1.0F ? near : multiply_add(-square, square, 1.0F), x);
  }
}

// An operation like those of reduce.h, on scalars.
struct LogSumExp {
  template <class T>
  static constexpr T kIdentity = -infinity<T>();
  template <class T>
  static FB_INLINE T apply(T a, T b) {
    return a == b && abs(a) == infinity<T>() ? a : max(a, b) + log1p(exp(-abs(a - b)));
  }
};

}  // namespace fb
