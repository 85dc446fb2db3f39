// The order in which the blocks of Hopper's attention take its tiles of queries, and the keys that each tile visits.
#pragma once

#include "flyback/math.cuh"

namespace fb {

inline constexpr int kBlockKeys = 128;

struct AttentionSizes {
  int batches;
  int heads;
  int key_heads;
  int queries;
  int keys;
};

struct QueryTile {
  int batch;
  int head;
  int top;  // its first query
};

// Where late queries have more keys, there are two ways to even out the blocks' work. If L2 can serve all the heads at
// once, the longest tiles come first, and the blocks take turns forwards and then backwards. Otherwise they go head by
// head, and take a late tile and an early one together.
enum class Dealing { ByHead, LongestFirst, InPairs };

template <int kRows>
class QueryOrder {
 public:
  FB_METHOD QueryOrder(const AttentionSizes& sizes, Dealing dealing)
      : heads_(sizes.heads),
        all_heads_(sizes.batches * sizes.heads),
        tiles_of_head_((sizes.queries + kRows - 1) / kRows),
        dealing_(dealing) {}

  // False once the block has no more.
  FB_METHOD bool next(QueryTile& tile) {
    u32 head;
    u32 from_last;
    if (dealing_ == Dealing::LongestFirst) {
      const u32 number = round_ * gridDim.x + (round_ % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
      head = number % all_heads_;
      from_last = number / all_heads_;
    } else if (dealing_ == Dealing::ByHead) {
      const u32 number = round_ * gridDim.x + blockIdx.x;
      head = number / tiles_of_head_;
      from_last = number % tiles_of_head_;
    } else {
      const u32 pairs = (tiles_of_head_ + 1) / 2;
      const u32 number = round_ / 2 * gridDim.x + blockIdx.x;
      head = number / pairs;
      // Turning by the head spreads the middle tiles, which are alone, over all the blocks.
      const u32 pair = (number + head) % pairs;
      from_last = round_ % 2 == 0 ? pair : tiles_of_head_ - 1 - pair;
      if (2 * pair + 1 == tiles_of_head_) ++round_;
    }
    ++round_;
    tile = {int(head / heads_), int(head % heads_), int(tiles_of_head_ - 1 - from_last) * kRows};
    return head < all_heads_ && from_last < tiles_of_head_;
  }

 private:
  u32 heads_;
  u32 all_heads_;
  u32 tiles_of_head_;
  Dealing dealing_;
  u32 round_ = 0;
};

// The kBlockKeys keys from `left`. With `is_partial`, some of them may be masked for some queries.
struct KeyBlock {
  int left;
  bool is_partial;
};

// Which keys a query may be kept from.
enum class Masked { None, Later, Any };

// All that a tile of kRows queries may see, from the last to the first.
template <int kRows, Masked kMasked>
struct DenseKeys {
  static constexpr bool kCausal = kMasked == Masked::Later;
  static constexpr bool kIsUneven = kCausal;

  struct OfTile {
    int count;
    int whole;  // the keys that every query sees

    FB_METHOD KeyBlock operator[](int number) const {
      const int left = (count - 1 - number) * kBlockKeys;
      return {left, kMasked == Masked::Any || left + kBlockKeys > whole};
    }
  };

  FB_METHOD bool stay_below(int keys) const { return keys % kBlockKeys == 0; }

  FB_METHOD OfTile of(const QueryTile& tile, const AttentionSizes& sizes) const {
    const int end = kCausal ? index_min(sizes.keys, index_min(tile.top + kRows, sizes.queries)) : sizes.keys;
    return {(end + kBlockKeys - 1) / kBlockKeys, kCausal ? index_min(sizes.keys, tile.top + 1) : sizes.keys};
  }
};

// [batch, head, block of queries, entry]. It repeats along the first two.
struct BlockTable {
  const i32* data = nullptr;
  int batches = 1;
  int heads = 1;
  int blocks = 1;
  int entries = 1;
  i64 batch_stride = 0;
  i64 head_stride = 0;
  i64 block_stride = 0;
  i64 entry_stride = 0;

  FB_METHOD const i32* row(const QueryTile& tile, int block_rows) const {
    return data + u32(tile.batch) % batches * batch_stride + u32(tile.head) % heads * head_stride +
           index_min(tile.top / block_rows, blocks - 1) * block_stride;
  }
};

// Those that a BlockMask lists: first the partial blocks, and then any full ones. Each of the mask's blocks has
// `mask_rows` queries and `mask_blocks` of ours. A number that is out of range counts as the nearest that is not.
struct ListedKeys {
  static constexpr bool kIsUneven = true;

  BlockTable partial_counts;
  BlockTable partial;
  BlockTable full_counts;  // these two may have no data
  BlockTable full;
  int mask_rows;
  int mask_blocks;

  struct OfTile {
    int count;
    int partial_count;
    const ListedKeys& lists;
    const i32* partial;
    const i32* full;
    int keys;

    FB_METHOD KeyBlock operator[](int number) const {
      const bool is_partial = number < partial_count;
      const int entry = (is_partial ? number : number - partial_count) / lists.mask_blocks;
      const int listed =
          is_partial ? partial[entry * lists.partial.entry_stride] : full[entry * lists.full.entry_stride];
      const int last = (keys - 1) / kBlockKeys / lists.mask_blocks;
      const int left =
          (index_min(index_max(listed, 0), last) * lists.mask_blocks + number % lists.mask_blocks) * kBlockKeys;
      return {left, is_partial || left + kBlockKeys > keys};
    }
  };

  FB_METHOD bool stay_below(int keys) const { return keys % (i64{mask_blocks} * kBlockKeys) == 0; }

  FB_METHOD OfTile of(const QueryTile& tile, const AttentionSizes& sizes) const {
    const auto count = [&](const BlockTable& counts, int entries) {
      if (counts.data == nullptr) return 0;
      return index_min(index_max(*counts.row(tile, mask_rows), 0), entries) * mask_blocks;
    };
    const int partial_count = count(partial_counts, partial.entries);
    return {partial_count + count(full_counts, full.entries),
            partial_count,
            *this,
            partial.row(tile, mask_rows),
            full.row(tile, mask_rows),
            sizes.keys};
  }
};

}  // namespace fb
