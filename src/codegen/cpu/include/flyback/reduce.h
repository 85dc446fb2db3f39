// Accumulators. Each has reset(), add(), lanes(), which gives a result for each lane, and total(), which gives one for
// all. add() takes a mask last where some lanes are unused.
#pragma once

#include "flyback/vector.h"

namespace fb {

template <class T>
constexpr T highest() {
  if constexpr (kIsFloat<T>) {
    return infinity<T>();
  } else {
    return static_cast<T>(kSignBit<T> - 1);
  }
}

struct Sum {
  template <class T>
  static constexpr T kIdentity = 0;
  template <class V>
  static FB_INLINE V apply(V a, V b) {
    return a + b;
  }
};

struct Prod {
  template <class T>
  static constexpr T kIdentity = 1;
  template <class V>
  static FB_INLINE V apply(V a, V b) {
    return a * b;
  }
};

struct Min {
  template <class T>
  static constexpr T kIdentity = highest<T>();
  template <class V>
  static FB_INLINE V apply(V a, V b) {
    return min(a, b);
  }
  template <class V>
  static FB_INLINE Mask<V> beats(V a, V b) {
    return lt(a, b);
  }
};

struct Max {
  template <class T>
  static constexpr T kIdentity = -highest<T>() - 1;
  template <class V>
  static FB_INLINE V apply(V a, V b) {
    return max(a, b);
  }
  template <class V>
  static FB_INLINE Mask<V> beats(V a, V b) {
    return lt(b, a);
  }
};

template <class Op, class V>
FB_INLINE Element<V> across_lanes(V x) {
  if constexpr (kLanes<V> == 1) {
    return x;
  } else {
    return across_lanes<Op>(Op::apply(low_half(x), high_half(x)));
  }
}

template <class Op, class V>
FB_INLINE V identity() {
  return filled<V>(Op::template kIdentity<Element<V>>);
}

template <class Op, class V>
struct Fold {
  V value;

  FB_INLINE void reset() { value = identity<Op, V>(); }
  FB_INLINE void add(V x) { value = Op::apply(value, x); }
  FB_INLINE void add(V x, Mask<V> live) { add(where(live, x, identity<Op, V>())); }
  FB_INLINE V lanes() const { return value; }
  FB_INLINE Element<V> total() const { return across_lanes<Op>(value); }
};

// Four folds that take turns, so that no step waits for the one before it.
template <class Op, class V>
struct Interleaved {
  V first, second, third, fourth;

  FB_INLINE void reset() { first = second = third = fourth = identity<Op, V>(); }
  FB_INLINE void add(V x) {
    const V next = Op::apply(first, x);
    first = second;
    second = third;
    third = fourth;
    fourth = next;
  }
  FB_INLINE void add(V x, Mask<V> live) { add(where(live, x, identity<Op, V>())); }
  FB_INLINE V lanes() const { return Op::apply(Op::apply(first, second), Op::apply(third, fourth)); }
  FB_INLINE Element<V> total() const { return across_lanes<Op>(lanes()); }
};

// A float sum whose error does not grow with its length. The kernel calls end_block() every few steps, which moves a
// short plain sum into a total that keeps what its additions rounded away.
template <template <class, class> class Block, class V>
struct LongSum {
  Block<Sum, V> block;
  V sum, lost;

  FB_INLINE void reset() {
    block.reset();
    sum = lost = V{};
  }
  FB_INLINE void add(V x) { block.add(x); }
  FB_INLINE void add(V x, Mask<V> live) { block.add(x, live); }
  FB_INLINE void end_block() {
    const V x = block.lanes();
    const V next = sum + x;
    const V taken = next - sum;
    lost += (sum - (next - taken)) + (x - taken);
    sum = next;
    block.reset();
  }
  // `lost` is a NaN once the sum is not finite.
  FB_INLINE V lanes() const { return sum + (block.lanes() + (lost == lost ? lost : V{})); }
  FB_INLINE Element<V> total() const { return across_lanes<Sum>(lanes()); }
};

// Where the least or greatest value is. Positions may come in any order.
template <class Op, class V, class P>
struct Position {
  V best;
  P position;

  FB_INLINE void reset() {
    best = identity<Op, V>();
    position = identity<Min, P>();
  }
  FB_INLINE void add(V x, P at, Mask<V> live = splat<kLanes<V>>(true)) {
    const Mask<V> earlier = lt(at, position);
    const Mask<V> wins = Op::beats(x, best) | (eq(x, best) & earlier) | (ne(x, x) & (eq(best, best) | earlier));
    best = where<Mask<V>>(wins & live, x, best);
    position = where<Mask<V>>(wins & live, at, position);
  }
  FB_INLINE P lanes() const { return position; }
  FB_INLINE Element<P> total() const {
    const Mask<V> ties = eq(best, filled<V>(across_lanes<Op>(best))) | ne(best, best);
    return across_lanes<Min>(where(ties, position, identity<Min, P>()));
  }
};

}  // namespace fb
