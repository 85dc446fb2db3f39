// Hopper's barriers in shared memory, and the rings of stages that they guard. Places in shared memory are 32-bit
// addresses, which stay in uniform registers.
#pragma once

#include "flyback/warp_matrix.cuh"

namespace fb {

inline constexpr int kWarp = 32;
inline constexpr int kWarpGroup = 128;

// The same in all lanes, as the compiler can tell.
FB_INLINE int warp_in_block() { return __shfl_sync(~0U, int(threadIdx.x / kWarp), 0); }
FB_INLINE int lane_in_warp() { return threadIdx.x % kWarp; }

FB_INLINE u32 rank_in_cluster() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The same place in another block of the cluster.
FB_INLINE u32 address_in_block(u32 address, u32 rank) {
  u32 theirs;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(theirs) : "r"(address), "r"(rank));
  return theirs;
}

// A phase ends when `arrivals` threads have arrived, and all the bytes that they announced have landed.
struct Barrier {
  static constexpr int kBytes = 8;
  u32 address;

  FB_METHOD Barrier operator[](int number) const { return {address + number * kBytes}; }

  FB_METHOD void start(int arrivals) const {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address), "r"(arrivals) : "memory");
  }
  FB_METHOD void arrive() const { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory"); }
  FB_METHOD void arrive_in_block(u32 rank) const {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(address, rank)) : "memory");
  }
  FB_METHOD void arrive_expecting(int bytes) const {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  }
  // Once for the warp, after all that its lanes have done.
  FB_METHOD void arrive_as_warp() const {
    __syncwarp();
    if (lane_in_warp() == 0) arrive();
  }

  // Until the phase of this parity has ended. A new barrier acts as if one of parity 1 just had.
  FB_METHOD void wait(u32 parity) const {
    u32 has_ended;
    do {
      asm volatile(
          "{ .reg .pred ended; mbarrier.try_wait.parity.shared::cta.b64 ended, [%1], %2; selp.u32 %0, 1, 0, ended; }"
          : "=r"(has_ended)
          : "r"(address), "r"(parity)
          : "memory");
    } while (has_ended == 0);
  }
};

// After this, all threads of the cluster and the copy engine may use the barriers that one thread has started.
template <int kClusterBlocks>
FB_INLINE void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  __syncthreads();
  if constexpr (kClusterBlocks > 1) asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
}

// One party's place in a ring of stages, each with a barrier that says it is full and one that says it is free.
template <int kStages>
struct Ring {
  static constexpr int kBytes = 2 * kStages * Barrier::kBytes;
  Barrier barriers;
  int stage = 0;
  u32 lap = 0;  // its parity

  FB_METHOD Barrier full() const { return barriers[stage]; }
  FB_METHOD Barrier free() const { return barriers[kStages + stage]; }

  FB_METHOD void start(int fillers, int users) const {
    FB_EACH(each, 2 * kStages) barriers[each].start(each < kStages ? fillers : users);
  }
  FB_METHOD void await_full() const { full().wait(lap); }
  FB_METHOD void await_free() const { free().wait(lap ^ 1); }
  FB_METHOD void advance() {
    if (++stage == kStages) {
      stage = 0;
      lap ^= 1;
    }
  }
};

// Barriers by number, for some of a block's warps. Number 0 is that of __syncthreads.
FB_INLINE void meet(int number, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}
FB_INLINE void signal(int number, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// A whole warpgroup gives registers up, or waits for those that another has given up. 0 leaves them as they are.
template <int kRegisters>
FB_INLINE void lower_registers_to() {
  if constexpr (kRegisters > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
FB_INLINE void raise_registers_to() {
  if constexpr (kRegisters > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace fb
