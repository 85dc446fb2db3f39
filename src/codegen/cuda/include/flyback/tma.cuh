// Copies of tiles between global and shared memory, by Hopper's copy engine, and the swizzled layout that they take.
#pragma once

#include "flyback/barrier.cuh"

namespace fb {

// A kernel takes one by value, as a __grid_constant__ parameter.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// Where a box starts in a tensor of four dims, innermost first. What lies outside reads as 0, and is not written.
struct Corner {
  int column;
  int row;
  int matrix = 0;
  int batch = 0;
};

#define FB_BOX(map, at) "l"(map), "r"((at).column), "r"((at).row), "r"((at).matrix), "r"((at).batch)

FB_INLINE void prefetch_map(const TensorMap* map) { asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory"); }

// Into L2, which stays coherent, so earlier kernels need not have ended.
FB_INLINE void prefetch_box(const TensorMap* map, Corner at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::FB_BOX(map, at) : "memory");
}

// To the same place in each of the cluster's kBlocks blocks, whose barriers each count the whole box's bytes.
template <int kBlocks = 1>
FB_INLINE void load_box(u32 to, const TensorMap* map, Corner at, Barrier landed) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%5], [%0, {%1, %2, %3, %4}], "
        "[%6];"
        :
        : FB_BOX(map, at), "r"(to), "r"(landed.address)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
        "[%5], [%0, {%1, %2, %3, %4}], [%6], %7;"
        :
        : FB_BOX(map, at), "r"(to), "r"(landed.address), "h"(static_cast<unsigned short>((1 << kBlocks) - 1))
        : "memory");
  }
}

FB_INLINE void store_box(const TensorMap* map, Corner at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];"
               :
               : FB_BOX(map, at), "r"(from)
               : "memory");
}

#undef FB_BOX

// Until this thread's stores have read their shared memory.
FB_INLINE void await_stored_boxes() {
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Between a thread's own writes to shared memory and a barrier after which the copy engine reads them.
FB_INLINE void fence_before_copies() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A tile of 16-bit elements, as boxes of up to 128 bytes a row that lie one after another. The copy engine permutes
// each row's 16-byte chunks, so that a column of chunks falls in all the banks. It starts at a multiple of 1024 bytes.
template <int kRows, int kColumns>
struct SwizzledTile {
  static constexpr int kBoxColumns = kColumns % 64 == 0 ? 64 : 32;
  static constexpr int kBoxes = kColumns / kBoxColumns;
  static constexpr int kBoxBytes = kRows * kBoxColumns * 2;
  static constexpr int kBytes = kBoxes * kBoxBytes;
  u32 start;

  FB_METHOD u32 address(u32 row, u32 column) const {
    const u32 within = (row * kBoxColumns + column % kBoxColumns) * 2;
    return start + column / kBoxColumns * kBoxBytes + (within ^ (within >> 3 & (kBoxColumns * 2 - 16)));
  }

  FB_METHOD void store(const TensorMap* map, Corner at) const {
    FB_EACH(box, kBoxes) {
      store_box(map, {at.column + box * kBoxColumns, at.row, at.matrix, at.batch}, start + box * kBoxBytes);
    }
    await_stored_boxes();
  }

  // A warp's 16 rows from `top`, as the tensor cores leave them in its registers.
  template <class T>
  FB_METHOD void put_rows(int top, const float (&sums)[kColumns / 2]) const {
    const int lane = lane_in_warp();
    FB_EACH(square, kColumns / 16) {
      u32 pairs[4];
      FB_EACH(p, 4) pairs[p] = narrow_pair<T>(sums[8 * square + 2 * p], sums[8 * square + 2 * p + 1]);
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                   :
                   : "r"(address(top + lane % 16, 16 * square + lane / 16 * 8)), "r"(pairs[0]), "r"(pairs[1]),
                     "r"(pairs[2]), "r"(pairs[3])
                   : "memory");
    }
  }
};

}  // namespace fb
