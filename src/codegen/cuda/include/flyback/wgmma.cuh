// Hopper's tensor cores. A warpgroup multiplies 64 rows by kColumns over 32 bytes of depth, while it goes on with other
// work. Each warp has 16 of the rows. For each 8 columns, lane 4 * r + c has four sums: those of columns 2 * c and
// 2 * c + 1 in row r, and then in row r + 8.
#pragma once

#include "flyback/tma.cuh"

namespace fb {

// An operand in shared memory, as the copy engine lays out boxes of 128 bytes a row. Those rows run along the depth, or
// if kAcross along the result, with `box_bytes` from one box to the next.
template <bool kAcross>
struct Operand {
  u32 low;  // of its descriptor

  FB_METHOD explicit Operand(u32 address, u32 box_bytes = 16) : low((address & 0x3ffff) >> 4 | box_bytes >> 4 << 16) {}

  FB_METHOD Operand after(u32 bytes) const {
    Operand moved = *this;
    moved.low += bytes >> 4;
    return moved;
  }
  // Within a box.
  FB_METHOD Operand step(int number) const { return after(number * (kAcross ? 16 * 128 : 32)); }

  FB_METHOD u64 descriptor() const {
    constexpr u32 kSwizzleOf128Bytes = 1U << 30;
    constexpr u32 kEightRows = 8 * 128;
    return u64{kSwizzleOf128Bytes | kEightRows >> 4} << 32 | low;
  }
};

// Before a batch of products, if the thread has touched their registers.
FB_INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FB_INLINE void end_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits for all batches but the latest few.
template <int kLatest>
FB_INLINE void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLatest) : "memory");
}

// Keeps the compiler from moving a use of these registers across the beginning of a batch, or the wait for it.
template <int kCount>
FB_INLINE void pin(float (&sums)[kCount]) {
  FB_EACH(i, kCount) asm volatile("" : "+f"(sums[i])::"memory");
}

// An instruction names each of its registers, so there is one for every width.
#define FB_HOLD_4(i) "+f"(sums[i]), "+f"(sums[(i) + 1]), "+f"(sums[(i) + 2]), "+f"(sums[(i) + 3])
#define FB_HOLD_16(i) FB_HOLD_4(i), FB_HOLD_4((i) + 4), FB_HOLD_4((i) + 8), FB_HOLD_4((i) + 12)
#define FB_SUMS_32 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define FB_SUMS_64 FB_SUMS_32 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define FB_SUMS_96 FB_SUMS_64 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define FB_SUMS_128 FB_SUMS_96 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define FB_SUMS_160 FB_SUMS_128 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define FB_SUMS_192 FB_SUMS_160 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define FB_SUMS_224 \
  FB_SUMS_192 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111"
#define FB_SUMS_256 \
  FB_SUMS_224 ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define FB_HOLD_32 FB_HOLD_16(0)
#define FB_HOLD_64 FB_HOLD_32, FB_HOLD_16(16)
#define FB_HOLD_96 FB_HOLD_64, FB_HOLD_16(32)
#define FB_HOLD_128 FB_HOLD_96, FB_HOLD_16(48)
#define FB_HOLD_160 FB_HOLD_128, FB_HOLD_16(64)
#define FB_HOLD_192 FB_HOLD_160, FB_HOLD_16(80)
#define FB_HOLD_224 FB_HOLD_192, FB_HOLD_16(96)
#define FB_HOLD_256 FB_HOLD_224, FB_HOLD_16(112)

#define FB_SHARED_FORM(width, A_, B_, types, operands, adding, transposes)                                            \
  if constexpr (kSame<A, A_> && kSame<B, B_>) {                                                                       \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adding ", 0; wgmma.mma_async.sync.aligned.m64n" #width types \
                 " {" FB_SUMS_##width "}, " operands ", adds, 1, 1" transposes "; }"                                  \
                 : FB_HOLD_##width                                                                                    \
                 : "l"(a.descriptor()), "l"(b.descriptor()), "r"(int{adds}), "n"(int{kAcrossA}), "n"(int{kAcrossB})); \
  }
#define FB_SHARED_FORMS(width, a, b, adding, across_a, across_b)                                          \
  if constexpr (2 * kCount == (width)) {                                                                  \
    FB_SHARED_FORM(width, bf16, bf16, "k16.f32.bf16.bf16", a ", " b, adding, ", " across_a ", " across_b) \
    FB_SHARED_FORM(width, f16, f16, "k16.f32.f16.f16", a ", " b, adding, ", " across_a ", " across_b)     \
    FB_SHARED_FORM(width, f8e4m3, f8e4m3, "k32.f32.e4m3.e4m3", a ", " b, adding, "")                      \
    FB_SHARED_FORM(width, f8e4m3, f8e5m2, "k32.f32.e4m3.e5m2", a ", " b, adding, "")                      \
    FB_SHARED_FORM(width, f8e5m2, f8e4m3, "k32.f32.e5m2.e4m3", a ", " b, adding, "")                      \
  }

// sums = a @ b, or with `adds`, sums += a @ b. Float8 operands lie along the depth.
template <class A, class B, int kCount, bool kAcrossA, bool kAcrossB>
FB_INLINE void start_product(float (&sums)[kCount], Operand<kAcrossA> a, Operand<kAcrossB> b, bool adds) {
  static_assert(kCount % 16 == 0 && kCount <= 128 && (sizeof(A) == 2 || !(kAcrossA || kAcrossB)));
  FB_SHARED_FORMS(32, "%16", "%17", "%18", "%19", "%20")
  FB_SHARED_FORMS(64, "%32", "%33", "%34", "%35", "%36")
  FB_SHARED_FORMS(96, "%48", "%49", "%50", "%51", "%52")
  FB_SHARED_FORMS(128, "%64", "%65", "%66", "%67", "%68")
  FB_SHARED_FORMS(160, "%80", "%81", "%82", "%83", "%84")
  FB_SHARED_FORMS(192, "%96", "%97", "%98", "%99", "%100")
  FB_SHARED_FORMS(224, "%112", "%113", "%114", "%115", "%116")
  FB_SHARED_FORMS(256, "%128", "%129", "%130", "%131", "%132")
}

#define FB_REGISTER_FORM(width, T_, types, left, right, adding)                                                       \
  if constexpr (2 * kCount == (width) && kSame<T, T_>) {                                                              \
    asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adding ", 0; wgmma.mma_async.sync.aligned.m64n" #width types \
                 " {" FB_SUMS_##width "}, {" left "}, " right ", adds, 1, 1, 1; }"                                    \
                 : FB_HOLD_##width                                                                                    \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b.descriptor()), "r"(int{adds}));                  \
  }
#define FB_REGISTER_FORMS(width, left, right, adding)                     \
  FB_REGISTER_FORM(width, bf16, "k16.f32.bf16.bf16", left, right, adding) \
  FB_REGISTER_FORM(width, f16, "k16.f32.f16.f16", left, right, adding)

// The same with `a` in registers: the pairs that eight neighbouring sums of an earlier product round to.
template <class T, int kCount>
FB_INLINE void start_product(float (&sums)[kCount], const u32 (&a)[4], Operand<true> b, bool adds) {
  static_assert(kCount == 32 || kCount == 64);
  FB_REGISTER_FORMS(64, "%32, %33, %34, %35", "%36", "%37")
  FB_REGISTER_FORMS(128, "%64, %65, %66, %67", "%68", "%69")
}

}  // namespace fb
