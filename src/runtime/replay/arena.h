// Places blocks of memory in one allocation.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace flyback {

struct ArenaBlock {
  std::int64_t bytes = 0;
  std::size_t first = 0;  // the steps during which it is in use
  std::size_t last = 0;
  std::int64_t offset = 0;
};

// Sets the offsets, which are sums of blocks' sizes, so that blocks in use at once lie apart. Returns the total size.
std::int64_t pack_arena(std::span<ArenaBlock> blocks);

}  // namespace flyback
