// Vectors, and the cheap operations on them, for generated CPU kernels.
//
// Vec<T, 1> is a plain T, and every function takes either form. These headers include nothing from the system, since
// <immintrin.h> alone takes longer to read than a kernel takes to build.
#pragma once

#define FB_INLINE inline __attribute__((always_inline))
#define FB_UNROLL _Pragma("GCC unroll 16")

namespace fb {

namespace types {
using i8 = __INT8_TYPE__;
using i16 = __INT16_TYPE__;
using i32 = __INT32_TYPE__;
using i64 = __INT64_TYPE__;
using u8 = __UINT8_TYPE__;
using u16 = __UINT16_TYPE__;
using u32 = __UINT32_TYPE__;
using u64 = __UINT64_TYPE__;
using f32 = float;
using f64 = double;
enum class f16 : u16 {};
enum class bf16 : u16 {};
}  // namespace types
using namespace types;

// The values of CpuStatus.
constexpr int kOk = 0;
constexpr int kIndexOutOfRange = 1;
constexpr int kDivisionByZero = 2;

// The emitter defines FB_VECTOR_BYTES, so that the target decides it rather than whatever flags $CXX carries.
constexpr int kVectorBytes = FB_VECTOR_BYTES;
#define FB_AVX2 (FB_VECTOR_BYTES >= 32)
#define FB_AVX512 (FB_VECTOR_BYTES == 64)

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <int Bytes>
struct Integers;
template <>
struct Integers<1> {
  using Signed = i8;
  using Unsigned = u8;
};
template <>
struct Integers<2> {
  using Signed = i16;
  using Unsigned = u16;
};
template <>
struct Integers<4> {
  using Signed = i32;
  using Unsigned = u32;
};
template <>
struct Integers<8> {
  using Signed = i64;
  using Unsigned = u64;
};
template <int Bytes>
using Signed = typename Integers<Bytes>::Signed;
template <int Bytes>
using Unsigned = typename Integers<Bytes>::Unsigned;

template <class T, int N>
struct VecOf {
  typedef T Type __attribute__((vector_size(sizeof(T) * N)));
};
template <class T>
struct VecOf<T, 1> {
  using Type = T;
};
// A mask fills a register, with all bits set in each true lane.
template <int N>
struct VecOf<bool, N> : VecOf<Signed<kVectorBytes / N>, N> {};
template <>
struct VecOf<bool, 1> {
  using Type = bool;
};
template <class T, int N>
using Vec = typename VecOf<T, N>::Type;

template <class T>
T by_value(T);
template <class V, class = void>
struct ElementOf {
  using Type = V;
};
template <class V>
struct ElementOf<V, decltype(void(V{}[0]))> {
  using Type = decltype(by_value(V{}[0]));
};
template <class V>
using Element = typename ElementOf<V>::Type;

template <class V>
constexpr int kLanes = sizeof(V) / sizeof(Element<V>);
template <class V>
constexpr bool kIsFloat = kSame<Element<V>, f32> || kSame<Element<V>, f64>;
template <class T, class V>
using Like = Vec<T, kLanes<V>>;
template <class V>
using Mask = Like<bool, V>;
template <class V>
using Bits = Like<Unsigned<sizeof(Element<V>)>, V>;
template <class V>
using SignedBits = Like<Signed<sizeof(Element<V>)>, V>;

template <class T>
constexpr T infinity() {
  return __builtin_inff();
}
template <class T>
constexpr T nan() {
  return __builtin_nanf("");
}

template <class To, class From>
FB_INLINE To bit_cast(From x) {
  return __builtin_bit_cast(To, x);
}

template <int... Lane>
struct LaneList {};
#ifdef __clang__
template <class T, T... Lane>
struct LaneSequence : LaneList<Lane...> {};
template <int N>
using AllLanes = __make_integer_seq<LaneSequence, int, N>;
#else
template <int N>
using AllLanes = LaneList<__integer_pack(N)...>;
#endif

// The listed lanes of x, counted from First.
template <int First, class V, int... Lane>
FB_INLINE Vec<Element<V>, sizeof...(Lane)> slice(V x, LaneList<Lane...>) {
  if constexpr (sizeof...(Lane) == 1) {
    return x[First];
  } else {
    return __builtin_shufflevector(x, x, (First + Lane)...);
  }
}
template <class V>
FB_INLINE auto low_half(V x) {
  return slice<0>(x, AllLanes<kLanes<V> / 2>{});
}
template <class V>
FB_INLINE auto high_half(V x) {
  return slice<kLanes<V> / 2>(x, AllLanes<kLanes<V> / 2>{});
}

template <class T, int... Lane>
FB_INLINE Vec<T, sizeof...(Lane)> lane_numbers(LaneList<Lane...>) {
  return Vec<T, sizeof...(Lane)>{Lane...};
}

// first, first + 1, ...
template <class T, int N>
FB_INLINE Vec<T, N> count_from(i64 first) {
  return static_cast<T>(first) + lane_numbers<T>(AllLanes<N>{});
}

template <int N, class T>
FB_INLINE Vec<T, N> splat(T x) {
  if constexpr (N == 1) {
    return x;
  } else if constexpr (kSame<T, bool>) {
    return Vec<T, N>{} - static_cast<Element<Vec<T, N>>>(x);
  } else {
    return x - Vec<T, N>{};  // adding would lose the sign of -0.0
  }
}

// A V from a V or from any scalar.
template <class V, class T>
FB_INLINE V filled(T x) {
  if constexpr (kLanes < T >> 1) {
    return x;
  } else {
    return splat<kLanes<V>>(static_cast<Element<V>>(x));
  }
}

// Converts numbers as C does.
template <class T, class V>
FB_INLINE Like<T, V> cast(V x) {
  constexpr int kFrom = sizeof(Element<V>);
  constexpr int kTo = sizeof(T);
  if constexpr (kLanes<V> == 1) {
    return static_cast<T>(x);
  } else if constexpr (kTo > 2 * kFrom) {  // g++ keeps to vectors only for one doubling or halving at a time
    return cast<T>(cast<Signed<2 * kFrom>>(x));
  } else if constexpr (kFrom > 2 * kTo) {
    return cast<T>(cast<Signed<kFrom / 2>>(x));
  } else {
    return __builtin_convertvector(x, Like<T, V>);
  }
}

// The mask for the result of a built-in comparison.
template <class C>
FB_INLINE Mask<C> to_mask(C comparison) {
  return cast<Element<Mask<C>>>(comparison);
}

template <int N>
FB_INLINE Vec<bool, N> first_lanes(int count) {
  using T = Element<Vec<bool, N>>;
  return to_mask(count_from<T, N>(0) < static_cast<T>(count));
}

// Bit K is set if lane K is true.
template <class M>
FB_INLINE unsigned lane_bits(M mask) {
  if constexpr (kLanes<M> == 1) {
    return mask;
#if FB_AVX512
  } else if constexpr (kLanes<M> == 16) {
    return __builtin_ia32_cvtd2mask512(mask);
  } else {
    return __builtin_ia32_cvtq2mask512(bit_cast<Vec<long long, 8>>(mask));
#elif FB_AVX2
  } else if constexpr (kLanes<M> == 8) {
    return __builtin_ia32_movmskps256(bit_cast<Vec<f32, 8>>(mask));
  } else {
    return __builtin_ia32_movmskpd256(bit_cast<Vec<f64, 4>>(mask));
#else
  } else {
    unsigned bits = 0;
    FB_UNROLL
    for (int lane = 0; lane < kLanes<M>; ++lane) bits |= mask[lane] & (1 << lane);
    return bits;
#endif
  }
}

// The condition may be one bool for all lanes.
template <class M, class V>
FB_INLINE V where(M condition, V a, V b) {
  if constexpr (kLanes<M> == 1) {
    return condition ? a : b;
  } else {
    return cast<Element<SignedBits<V>>>(condition) ? a : b;
  }
}

template <class V>
FB_INLINE Mask<V> eq(V a, V b) {
  return to_mask(a == b);
}
template <class V>
FB_INLINE Mask<V> ne(V a, V b) {
  return to_mask(a != b);
}
template <class V>
FB_INLINE Mask<V> lt(V a, V b) {
  return to_mask(a < b);
}
template <class V>
FB_INLINE Mask<V> le(V a, V b) {
  return to_mask(a <= b);
}
template <class V>
FB_INLINE Mask<V> not_negative(V x) {
  return to_mask(x >= 0);
}
template <class V>
FB_INLINE Mask<V> to_bool(V x) {
  return to_mask(x != 0);
}
template <class T, class M>
FB_INLINE Like<T, M> from_bool(M mask) {
  return where(mask, filled<Like<T, M>>(1), Like<T, M>{});
}

template <class V>
FB_INLINE V bit_not(V x) {
  if constexpr (kSame<V, bool>) {
    return !x;
  } else {
    return ~x;
  }
}

template <class V>
constexpr Element<Bits<V>> kSignBit = Element<Bits<V>>{1} << (8 * sizeof(Element<V>) - 1);

template <class V>
FB_INLINE V abs(V x) {
  if constexpr (kIsFloat<V>) {
    return bit_cast<V>(bit_cast<Bits<V>>(x) & ~kSignBit<V>);
  } else {
    return x < 0 ? -x : x;
  }
}
template <class V>
FB_INLINE V copy_sign(V size, V sign) {
  return bit_cast<V>((bit_cast<Bits<V>>(size) & ~kSignBit<V>) | (bit_cast<Bits<V>>(sign) & kSignBit<V>));
}
template <class V>
FB_INLINE Mask<V> sign_bit(V x) {
  return to_mask(bit_cast<SignedBits<V>>(x) < 0);
}

// `result`, or a NaN where `x` is one.
template <class V>
FB_INLINE V keep_nan(V result, V x) {
  if constexpr (!kIsFloat<V>) {
    return result;
  } else if constexpr (kLanes<V> == 1) {
    return x != x ? x : result;
  } else {
    return bit_cast<V>(bit_cast<Bits<V>>(result) | bit_cast<Bits<V>>(x != x));
  }
}

// An x86 instruction on float vectors of any width. The built-ins differ by width, and between g++ and clang.
#if FB_AVX2
#define FB_FLOAT_INSTRUCTION(result, name, operands, ...)  \
  if constexpr (sizeof(result[0]) == 4) {                  \
    asm(name "ps " operands : "=v"(result) : __VA_ARGS__); \
  } else {                                                 \
    asm(name "pd " operands : "=v"(result) : __VA_ARGS__); \
  }
#else
#define FB_FLOAT_INSTRUCTION(...)
#endif

template <class V>
constexpr bool kHasFloatInstructions = (FB_AVX2 && kIsFloat<V> && sizeof(V) >= 16);

// These give `a` on a tie, and where either is a NaN.
template <class V>
FB_INLINE V lesser(V a, V b) {
  if constexpr (kHasFloatInstructions<V>) {
    V result;
    FB_FLOAT_INSTRUCTION(result, "vmin", "%1, %2, %0", "v"(a), "v"(b))
    return result;
  } else {
    return b < a ? b : a;
  }
}
template <class V>
FB_INLINE V greater(V a, V b) {
  if constexpr (kHasFloatInstructions<V>) {
    V result;
    FB_FLOAT_INSTRUCTION(result, "vmax", "%1, %2, %0", "v"(a), "v"(b))
    return result;
  } else {
    return b > a ? b : a;
  }
}
template <class V>
FB_INLINE V min(V a, V b) {
  return keep_nan(lesser(a, b), b);
}
template <class V>
FB_INLINE V max(V a, V b) {
  return keep_nan(greater(a, b), b);
}

// Integer division never traps: a lane that is unused, or whose guard failed, may hold any divisor.
template <class V>
FB_INLINE V safe_divisor(V x) {
  return ((x == 0) | (x == -1)) ? filled<V>(1) : x;
}
template <class V>
FB_INLINE V div(V a, V b) {
  if constexpr (kIsFloat<V>) {
    return a / b;
  } else {
    return ((b == 0) | (b == -1)) ? a * b : a / safe_divisor(b);
  }
}
template <class V>
FB_INLINE V integer_rem(V a, V b) {
  return a % safe_divisor(b);
}

template <class V>
FB_INLINE V shl(V x, V count) {
  constexpr int kLast = 8 * sizeof(Element<V>) - 1;
  const V shifted = bit_cast<V>(bit_cast<Bits<V>>(x) << bit_cast<Bits<V>>(count & kLast));
  return (count & ~kLast) == 0 ? shifted : V{};
}
template <class V>
FB_INLINE V shr(V x, V count) {
  constexpr int kLast = 8 * sizeof(Element<V>) - 1;
  return x >> ((count & ~kLast) == 0 ? count : filled<V>(kLast));
}

// Index arithmetic, on any mix of scalars and one kind of vector.
template <class A, class B>
FB_INLINE auto common_index(A a, B b) {
  if constexpr (kLanes < A >> 1) {
    return a;
  } else if constexpr (kLanes<B> > 1) {
    return b;
  } else {
    return a + b;
  }
}
template <class A, class B, class V = decltype(common_index(A{}, B{}))>
FB_INLINE V floor_mod(A a, B b) {
  const V divisor = filled<V>(b);
  const V rest = integer_rem(filled<V>(a), divisor);
  return ((rest != 0) & ((rest ^ divisor) < 0)) ? rest + divisor : rest;
}
template <class A, class B, class V = decltype(common_index(A{}, B{}))>
FB_INLINE V floor_div(A a, B b) {
  const V divisor = filled<V>(b);
  const V rest = integer_rem(filled<V>(a), divisor);
  const V quotient = div(filled<V>(a), divisor);
  return ((rest != 0) & ((rest ^ divisor) < 0)) ? quotient - 1 : quotient;
}
template <class A, class B, class V = decltype(common_index(A{}, B{}))>
FB_INLINE V index_min(A a, B b) {
  return lesser(filled<V>(a), filled<V>(b));
}
template <class A, class B, class V = decltype(common_index(A{}, B{}))>
FB_INLINE V index_max(A a, B b) {
  return greater(filled<V>(a), filled<V>(b));
}

template <int N>
FB_INLINE bool none_negative(i64 first, int step) {
  return __builtin_expect(first >= (step < 0 ? -i64{step} * (N - 1) : 0), true);
}

// The lanes where first + step * lane is not negative. Few vectors straddle the boundary, so the others go first.
template <int N>
FB_INLINE Vec<bool, N> not_negative(i64 first, int step) {
  using T = Element<Vec<bool, N>>;
  if (none_negative<N>(first, step)) return splat<N>(true);
  if (none_negative<N>(~first, -step)) return splat<N>(false);
  return not_negative(static_cast<T>(first) + step * count_from<T, N>(0));
}

// False if an active lane is outside [0, extent). The other lanes become 0.
template <bool kWraps, class V>
FB_INLINE bool check_index(V& index, i64 extent, Mask<V> active) {
  if constexpr (kWraps) index = index < 0 ? index + extent : index;
  index = where(active, index, V{});
  return lane_bits<Mask<V>>(active & to_mask((index < 0) | (index >= extent))) == 0;
}

template <class V>
FB_INLINE bool check_divisor(V divisor, Mask<V> active) {
  return lane_bits<Mask<V>>(active & to_mask(divisor == 0)) == 0;
}

}  // namespace fb
