// The sm_80 instructions that feed and drive the tensor cores.
//
// A warp holds an 8 x 8 matrix of 16-bit elements as one word in each lane: lane 4 * r + c has the elements 2 * c and
// 2 * c + 1 of row r.
#pragma once

#include "flyback/math.cuh"

namespace fb {

struct alignas(16) Chunk {
  u32 word[4];
};

FB_INLINE u32 shared_address(const void* pointer) { return static_cast<u32>(__cvta_generic_to_shared(pointer)); }

// Starts a copy from global to shared memory. If it is not wanted, nothing is read and zeros are written.
FB_INLINE void start_copy(Chunk* to, const void* from, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               :
               : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from)), "r"(wanted ? 16 : 0)
               : "memory");
}

FB_INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest few.
template <int kLatest>
FB_INLINE void await_copy_groups() {
  asm volatile("cp.async.wait_group %0;" : : "n"(kLatest) : "memory");
}

// Four matrices from shared memory. Lane 8 * m + r names row r of matrix m.
template <bool kTransposed>
FB_INLINE void load_matrices(u32 (&to)[4], const Chunk* row) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(shared_address(row))
                 : "memory");
  }
}

// sum += a @ transpose(b). `a` is 16 x 16: its top left, bottom left, top right and bottom right. `b` is 8 x 16.
// `sum` is 16 x 8: the lane's two elements of the top half, and then of the bottom.
template <class T>
FB_INLINE void multiply_add(float (&sum)[4], const u32 (&a)[4], u32 b_left, u32 b_right) {
  if constexpr (kSame<T, bf16>) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b_left), "r"(b_right));
  }
}

}  // namespace fb
