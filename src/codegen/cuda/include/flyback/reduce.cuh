// Reductions and scans across a block's threads. The order of operations is fixed, so results repeat bit for bit, and
// every thread of a group ends with the same value.
#pragma once

#include "flyback/math.cuh"

namespace fb {

template <class T>
FB_INLINE T highest() {
  if constexpr (kIsFloat<T>) {
    return infinity<T>();
  } else {
    return T(~u64{0} >> (65 - 8 * sizeof(T)));
  }
}

template <class T>
FB_INLINE T lowest() {
  return kIsFloat<T> ? -highest<T>() : -highest<T>() - 1;
}

// An accumulator starts empty, takes values with add, and takes another's with merge, which is commutative.
template <class T>
struct Sum {
  T value = 0;
  FB_METHOD void add(T x) {
    if constexpr (kIsFloat<T>) {
      value += x;
    } else {
      value = fb::add(value, x);
    }
  }
  FB_METHOD void merge(Sum other) { add(other.value); }
};

template <class T>
struct Prod {
  T value = 1;
  FB_METHOD void add(T x) {
    if constexpr (kIsFloat<T>) {
      value *= x;
    } else {
      value = fb::mul(value, x);
    }
  }
  FB_METHOD void merge(Prod other) { add(other.value); }
};

template <class T>
struct Min {
  T value = highest<T>();
  FB_METHOD void add(T x) { value = fb::min(value, x); }
  FB_METHOD void merge(Min other) { add(other.value); }
};

template <class T>
struct Max {
  T value = lowest<T>();
  FB_METHOD void add(T x) { value = fb::max(value, x); }
  FB_METHOD void merge(Max other) { add(other.value); }
};

template <class T>
struct LogSumExp {
  T value = lowest<T>();
  FB_METHOD void add(T x) {
    const bool is_same_infinity = x == value && fb::abs(x) == infinity<T>();
    if (!is_same_infinity) value = fb::max(value, x) + fb::log1p(fb::exp(-fb::abs(value - x)));
  }
  FB_METHOD void merge(LogSumExp other) { add(other.value); }
};

// `value` is the position of the best: a NaN before all numbers, and the lowest position among equals.
template <class T, class Index, bool kGreatest>
struct Arg {
  T best = kGreatest ? lowest<T>() : highest<T>();
  Index value = highest<Index>();
  FB_METHOD void add(T x, Index position) {
    const bool beats = (kGreatest ? x > best : x < best) || (x != x && best == best);
    const bool ties = x == best || (x != x && best != best);
    if (beats || (ties && position < value)) {
      best = x;
      value = position;
    }
  }
  FB_METHOD void merge(Arg other) { add(other.best, other.value); }
};
template <class T, class Index>
using ArgMin = Arg<T, Index, false>;
template <class T, class Index>
using ArgMax = Arg<T, Index, true>;

// The maximum, and the sum of exp(x - maximum), from one pass: the sum is rescaled whenever the maximum rises.
struct MaxAndExpSum {
  f32 value = -infinity<f32>();
  f32 sum = 0;

  // While all values are -inf, any finite shift keeps their terms 0.
  FB_METHOD static f32 shift(f32 maximum) { return maximum == -infinity<f32>() ? 0 : maximum; }

  template <int kRows, int kLanes>
  FB_METHOD void add(const f32 (&x)[kRows][kLanes]) {
    f32 maximum = value;
    FB_EACH(u, kRows) FB_EACH(l, kLanes) maximum = fb::max(maximum, x[u][l]);
    const f32 by = shift(maximum);
    f32 added = 0;
    FB_EACH(u, kRows) FB_EACH(l, kLanes) added += __expf(x[u][l] - by);
    sum = fb::fma(sum, fb::exp(value - by), added);
    value = maximum;
  }
  FB_METHOD void merge(MaxAndExpSum other) {
    const f32 maximum = fb::max(value, other.value);
    sum = sum * fb::exp(value - shift(maximum)) + other.sum * fb::exp(other.value - shift(maximum));
    value = maximum;
  }
  // A row of nothing but -inf has terms exp(-inf + inf).
  [[nodiscard]] FB_METHOD f32 exp_sum() const { return value == -infinity<f32>() ? nan<f32>() : sum; }
};

template <class A, class Shuffle>
FB_INLINE A shuffle_words(A mine, Shuffle shuffle) {
  u32 words[sizeof(A) / 4];
  memcpy(words, &mine, sizeof(A));
  FB_EACH(w, sizeof(A) / 4) words[w] = shuffle(words[w]);
  memcpy(&mine, words, sizeof(A));
  return mine;
}

// Merges the threads of a warp whose numbers differ only in the bits from kLow up to, and not including, kHigh.
template <int kLow, int kHigh, class A>
FB_INLINE A merge_in_warp(A mine) {
#pragma unroll
  for (int bit = kHigh / 2; bit >= kLow; bit /= 2) {
    mine.merge(shuffle_words(mine, [bit](u32 word) { return __shfl_xor_sync(~0U, word, bit); }));
  }
  return mine;
}

// A row belongs to kThreads neighbours: a power of two within a warp, or the whole block.
template <int kThreads, class A, int kLanes>
FB_INLINE A reduce_row(A (&lanes)[kLanes], void* shared) {
#pragma unroll
  for (int half = kLanes / 2; half > 0; half /= 2) {
    FB_EACH(l, half) lanes[l].merge(lanes[l + half]);
  }
  A total = merge_in_warp<1, (kThreads < 32 ? kThreads : 32)>(lanes[0]);
  if constexpr (kThreads > 32) {
    constexpr int kWarps = kThreads / 32;
    A* warps = static_cast<A*>(shared);
    __syncthreads();
    if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
    __syncthreads();
    if constexpr (kWarps <= 4) {
      total = warps[0];
      FB_EACH(w, kWarps - 1) total.merge(warps[w + 1]);
    } else {
      total = merge_in_warp<1, 32>(threadIdx.x % 32 < kWarps ? warps[threadIdx.x % 32] : A{});
    }
  }
  return total;
}

// Each block of a cluster calls this as it starts: no block may write to another's memory until that one is running.
FB_INLINE void join_cluster() { asm volatile("barrier.cluster.arrive.relaxed;"); }

// Merges the totals of a cluster's blocks. Each sends its own to all, into `shared`, which serves this call alone.
template <int kBlocks, bool kIsFirst, class A>
FB_INLINE A reduce_cluster(A mine, void* shared) {
  A* totals = static_cast<A*>(shared);
  if constexpr (kIsFirst) asm volatile("barrier.cluster.wait;");
  if (threadIdx.x < kBlocks) {
    A* theirs;
    asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(totals + blockIdx.x % kBlocks), "r"(threadIdx.x));
    *theirs = mine;
  }
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
  return merge_in_warp<1, kBlocks>(totals[threadIdx.x % kBlocks]);
}

// A block is kDown rows of kAcross threads, both powers of two. Each lane of each column is reduced, in place.
template <int kAcross, int kDown, class A, int kLanes>
FB_INLINE void reduce_columns(A (&lanes)[kLanes], void* shared) {
  constexpr int kGroup = kAcross < 32 ? 32 : kAcross;
  constexpr int kGroups = kAcross * kDown / kGroup;
  FB_EACH(l, kLanes) lanes[l] = merge_in_warp<kAcross, 32>(lanes[l]);
  if constexpr (kGroups > 1) {
    auto* groups = static_cast<A(*)[kGroups][kAcross]>(shared);
    const unsigned column = threadIdx.x % kAcross;
    __syncthreads();
    if (threadIdx.x % kGroup < kAcross) {
      FB_EACH(l, kLanes) groups[l][threadIdx.x / kGroup][column] = lanes[l];
    }
    __syncthreads();
    FB_EACH(l, kLanes) {
      lanes[l] = groups[l][0][column];
      FB_EACH(g, kGroups - 1) lanes[l].merge(groups[l][g + 1][column]);
    }
  }
}

// The running total at this thread, in a row as for reduce_row. `carry` holds all before this stretch, and moves past
// it.
template <int kThreads, class A, class T>
FB_INLINE T scan_row(A& carry, T x, bool wanted, void* shared) {
  constexpr int kWidth = kThreads < 32 ? kThreads : 32;
  A mine;
  if (wanted) mine.add(x);
#pragma unroll
  for (int back = 1; back < kWidth; back *= 2) {
    const A earlier = shuffle_words(mine, [back](u32 word) { return __shfl_up_sync(~0U, word, back, kWidth); });
    if (threadIdx.x % kWidth >= back) mine.merge(earlier);
  }
  A before = carry;
  if constexpr (kThreads > 32) {
    A* warps = static_cast<A*>(shared);
    __syncthreads();
    if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = mine;
    __syncthreads();
    FB_EACH(w, kThreads / 32) {
      if (w == threadIdx.x / 32) before = carry;
      carry.merge(warps[w]);
    }
  } else {
    carry.merge(shuffle_words(mine, [](u32 word) { return __shfl_sync(~0U, word, kWidth - 1, kWidth); }));
  }
  mine.merge(before);
  return mine.value;
}

}  // namespace fb
