// Copies a tile, turned about its diagonal.
#pragma once

#include "flyback/memory.h"

namespace fb {

// Alternates the lanes of a and b, from the lower or upper half of each group of Group lanes.
template <int Group, bool kUpper, class V, int... Lane>
FB_INLINE V zip(V a, V b, LaneList<Lane...>) {
  return __builtin_shufflevector(
      a, b, (Lane / Group * Group + Lane % Group / 2 + (kUpper ? Group / 2 : 0) + Lane % 2 * kLanes<V>)...);
}

template <class H, int... Lane>
FB_INLINE auto joined(H low, H high, LaneList<Lane...>) {
  return __builtin_shufflevector(low, high, Lane...);
}

// Shuffles are quick only within 16 bytes. So a vector is two such groups, read from rows that lie Group apart, and the
// two squares that they make are turned at once.
template <int Group, int Groups, class T>
FB_INLINE void transpose_block(T* to, i64 to_stride, const T* from, i64 from_stride) {
  using Half = Vec<T, Group>;
  using V = Vec<T, Group * Groups>;
  constexpr AllLanes<Group * Groups> kAll;
  V rows[Group];
  FB_UNROLL
  for (int row = 0; row < Group; ++row) {
    const Half low = read<Half>(from + row * from_stride);
    if constexpr (Groups == 1) {
      rows[row] = low;
    } else {
      rows[row] = joined(low, read<Half>(from + (row + Group) * from_stride), kAll);
    }
  }
  FB_UNROLL
  for (int round = 0; round < __builtin_ctz(Group); ++round) {
    V next[Group];
    FB_UNROLL
    for (int row = 0; row < Group / 2; ++row) {
      next[2 * row] = zip<Group, false>(rows[row], rows[row + Group / 2], kAll);
      next[2 * row + 1] = zip<Group, true>(rows[row], rows[row + Group / 2], kAll);
    }
    FB_UNROLL
    for (int row = 0; row < Group; ++row) rows[row] = next[row];
  }
  FB_UNROLL
  for (int row = 0; row < Group; ++row) write(to + row * to_stride, rows[row]);
}

template <class T>
__attribute__((noinline)) void transpose_elements(T* to, i64 to_stride, const T* from, i64 from_stride, i64 rows,
                                                  i64 columns) {
  constexpr int kColumns = sizeof(T) == 1 ? 8 : 16 / sizeof(T);
  constexpr int kGroups = FB_AVX2 && sizeof(T) > 1 ? 2 : 1;
  constexpr int kRows = kColumns * kGroups;
  if (rows < kRows || columns < kColumns) {
    for (i64 row = 0; row < rows; ++row) {
      for (i64 column = 0; column < columns; ++column) to[column * to_stride + row] = from[row * from_stride + column];
    }
    return;
  }
  // The last block of each direction overlaps the one before it, which does a copy no harm.
  for (i64 next_row = 0; next_row < rows; next_row += kRows) {
    const i64 row = index_min(next_row, rows - kRows);
    for (i64 next_column = 0; next_column < columns; next_column += kColumns) {
      const i64 column = index_min(next_column, columns - kColumns);
      transpose_block<kColumns, kGroups>(to + column * to_stride + row, to_stride, from + row * from_stride + column,
                                         from_stride);
    }
  }
}

// `rows` and `columns` are those of `from`.
template <class S>
FB_INLINE void transpose(S* to, i64 to_stride, const S* from, i64 from_stride, i64 rows, i64 columns) {
  using T = Unsigned<sizeof(S)>;
  transpose_elements(reinterpret_cast<T*>(to), to_stride, reinterpret_cast<const T*>(from), from_stride, rows, columns);
}

}  // namespace fb
