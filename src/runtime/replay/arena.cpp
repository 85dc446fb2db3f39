#include "runtime/replay/arena.h"

#include <algorithm>
#include <functional>
#include <vector>

namespace flyback {

// The largest go first, each into the lowest gap that fits.
std::int64_t pack_arena(std::span<ArenaBlock> blocks) {
  std::vector<ArenaBlock*> by_size;
  for (ArenaBlock& block : blocks) by_size.push_back(&block);
  std::ranges::stable_sort(by_size, std::greater(), &ArenaBlock::bytes);

  std::vector<const ArenaBlock*> placed;  // by offset
  std::int64_t total = 0;
  for (ArenaBlock* block : by_size) {
    block->offset = 0;
    for (const ArenaBlock* other : placed) {
      if (other->last < block->first || block->last < other->first) continue;
      if (block->offset + block->bytes <= other->offset) break;
      block->offset = std::max(block->offset, other->offset + other->bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, block->offset, {}, &ArenaBlock::offset), block);
    total = std::max(total, block->offset + block->bytes);
  }
  return total;
}

}  // namespace flyback
