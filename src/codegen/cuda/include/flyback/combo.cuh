// How a block of a combo finds its part's arguments among the kernel's parameters.
#pragma once

#include "flyback/types.cuh"

// Parameters lie in order in constant memory, each at a multiple of its size. C++ cannot index across them; PTX can.
#define FB_PARAMETER_TABLE(table, kernel) \
  fb::ParameterTable table;               \
  asm("mov.u64 %0, " #kernel "_param_0;" : "=l"(table.start))

namespace fb {

template <class T>
constexpr bool kIsPointer = false;
template <class T>
constexpr bool kIsPointer<T*> = true;

// A column is a run of parameters of one type, and is named by the byte at which it starts.
struct ParameterTable {
  u64 start;

  template <class T>
  FB_METHOD T get(u32 column, u32 row = 0) const {
    const u64 address = start + column + row * u32{sizeof(T)};
    u64 bits;
    if constexpr (sizeof(T) == 8) {
      asm("ld.param.u64 %0, [%1];" : "=l"(bits) : "l"(address));
    } else if constexpr (sizeof(T) == 4) {
      asm("ld.param.u32 %0, [%1];" : "=l"(bits) : "l"(address));
    } else if constexpr (sizeof(T) == 2) {
      asm("ld.param.u16 %0, [%1];" : "=l"(bits) : "l"(address));
    } else {
      asm("ld.param.u8 %0, [%1];" : "=l"(bits) : "l"(address));
    }
    if constexpr (kIsPointer<T>) {
      return static_cast<T>(__cvta_global_to_generic(bits));
    } else {
      T value;
      memcpy(&value, &bits, sizeof(T));
      return value;
    }
  }

  // The last row that is at most `value`, of a sorted column that starts with 0. An empty part is never that row.
  template <u32 kRows>
  FB_METHOD u32 last_at_most(u32 column, u32 value) const {
    if constexpr (kRows == 1) {
      return 0;
    } else {
      const u32 skipped = get<u32>(column, kRows / 2) <= value ? kRows / 2 : 0;
      return skipped + last_at_most<kRows - kRows / 2>(column + skipped * u32{sizeof(u32)}, value);
    }
  }
};

}  // namespace fb
