// The float operations that are one instruction where there is AVX2, and exact everywhere.
#pragma once

#include "flyback/vector.h"

namespace fb {

// Applies a scalar function to each lane.
template <class Function, class V, class... More>
FB_INLINE V each_lane(Function function, V x, More... more) {
  if constexpr (kLanes<V> == 1) {
    return function(x, more...);
  } else {
    V result{};
    for (int lane = 0; lane < kLanes<V>; ++lane) result[lane] = function(x[lane], more[lane]...);
    return result;
  }
}

// The C library's function `name` for V's element type, on each lane.
#define FB_LIBM(name, ...)                        \
  each_lane(                                      \
      [](auto... scalars) {                       \
        if constexpr (sizeof(Element<V>) == 4) {  \
          return __builtin_##name##f(scalars...); \
        } else {                                  \
          return __builtin_##name(scalars...);    \
        }                                         \
      },                                          \
      __VA_ARGS__)

#define FB_UNARY_INSTRUCTION(name, instruction, operands)         \
  template <class V>                                              \
  FB_INLINE V name(V x) {                                         \
    if constexpr (kHasFloatInstructions<V>) {                     \
      V result;                                                   \
      FB_FLOAT_INSTRUCTION(result, instruction, operands, "v"(x)) \
      return result;                                              \
    } else {                                                      \
      return FB_LIBM(name, x);                                    \
    }                                                             \
  }

#if FB_AVX512
#define FB_ROUND "vrndscale"
#else
#define FB_ROUND "vround"
#endif
FB_UNARY_INSTRUCTION(sqrt, "vsqrt", "%1, %0")
FB_UNARY_INSTRUCTION(rint, FB_ROUND, "$8, %1, %0")
FB_UNARY_INSTRUCTION(floor, FB_ROUND, "$9, %1, %0")
FB_UNARY_INSTRUCTION(ceil, FB_ROUND, "$10, %1, %0")
FB_UNARY_INSTRUCTION(trunc, FB_ROUND, "$11, %1, %0")

template <class V>
FB_INLINE V rsqrt(V x) {
  return 1 / sqrt(x);
}

template <class V>
FB_INLINE V fma(V a, V b, V c) {
#if FB_AVX2
  constexpr bool kSingle = sizeof(Element<V>) == 4;
  if constexpr (sizeof(V) == 16) return __builtin_ia32_vfmaddps(a, b, c);
  if constexpr (sizeof(V) == 32 && kSingle) return __builtin_ia32_vfmaddps256(a, b, c);
  if constexpr (sizeof(V) == 32 && !kSingle) return __builtin_ia32_vfmaddpd256(a, b, c);
#endif
#if FB_AVX512
  constexpr int kCurrentRounding = 4;
  if constexpr (sizeof(V) == 64 && kSingle) return __builtin_ia32_vfmaddps512_mask(a, b, c, 0xffff, kCurrentRounding);
  if constexpr (sizeof(V) == 64 && !kSingle) return __builtin_ia32_vfmaddpd512_mask(a, b, c, 0xff, kCurrentRounding);
#endif
  if constexpr (!kHasFloatInstructions<V>) return FB_LIBM(fma, a, b, c);
}

template <class V>
FB_INLINE V rem(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return FB_LIBM(fmod, a, b);
  } else {
    return integer_rem(a, b);
  }
}

}  // namespace fb
