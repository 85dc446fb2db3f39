// The order in which the blocks of a persistent matrix product take its tiles.
#pragma once

#include "flyback/math.cuh"

namespace fb {

struct Tile {
  int batch;   // or the group
  int top;     // its first row
  int bottom;  // where the rows of its matrix or group end
  int across;  // counted in tiles
};

// A cluster takes kSharers tiles that lie above each other. These go down a band of rows before they go across, so that
// the tiles in flight share their operands in L2. With kGrouped, the rows are cut into `batches` groups at `ends`.
template <int kRows, int kSharers, bool kGrouped>
class TileOrder {
 public:
  FB_METHOD TileOrder(int batches, int rows, int tiles_across, const int* ends, u32 cluster, u32 clusters, u32 rank)
      : batches_(batches),
        rows_(rows),
        tiles_across_(tiles_across),
        ends_(ends),
        turn_(cluster),
        clusters_(clusters),
        rank_(rank),
        batch_(kGrouped ? -1 : 0),
        end_(kGrouped ? 0 : rows) {}

  // False once the block has no more.
  FB_METHOD bool next(Tile& tile) {
    if constexpr (kGrouped) {
      while (turn_ >= turns_in_batch()) {
        turn_ -= turns_in_batch();
        if (++batch_ >= batches_) return false;
        begin_ = end_;
        end_ = index_min(index_max(ends_[batch_], begin_), rows_);  // in case they were found to be bad
      }
    } else {
      batch_ += turn_ / turns_in_batch();
      turn_ %= turns_in_batch();
      if (batch_ >= batches_) return false;
    }
    const u32 band = turn_ / (kBand * tiles_across_);
    const u32 within = turn_ % (kBand * tiles_across_);
    const u32 height = index_min(turns_down() - band * kBand, kBand);
    const u32 across = within / height;
    const u32 down = (band * kBand + within % height) * kSharers + rank_;
    // Every other band goes back, and so starts with the columns that are in L2.
    tile = {batch_, begin_ + int(down * kRows), end_, int(band % 2 == 0 ? across : tiles_across_ - 1 - across)};
    turn_ += clusters_;
    return true;
  }

 private:
  static constexpr u32 kBand = 16 / kSharers;

  FB_METHOD u32 turns_down() const { return (u32(end_ - begin_) + kRows * kSharers - 1) / (kRows * kSharers); }
  FB_METHOD u32 turns_in_batch() const { return turns_down() * tiles_across_; }

  int batches_;
  int rows_;
  u32 tiles_across_;
  const int* ends_;
  u32 turn_;  // within the batch
  u32 clusters_;
  u32 rank_;
  int batch_;
  int begin_ = 0;
  int end_;
};

}  // namespace fb
