// The order in which the blocks of a persistent matrix product take its tiles.
#pragma once

#include "flyback/math.cuh"

namespace fb {

// What the ends of the groups cut up.
enum class Groups { None, OfRows, OfColumns, OfDepth };

struct Tile {
  int batch;   // or the group
  int top;     // its first row
  int bottom;  // where the rows of its matrix or group end
  int across;  // counted in tiles
  int begin;   // of its group
  int end;
};

// A cluster takes kSharers tiles that lie above each other. These go down a band of rows before they go across, so that
// the tiles in flight share their operands in L2. Any groups are as many as `batches`, and no end is past the matrix.
template <int kRows, int kWidth, int kSharers, Groups kGroups>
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
        batch_(kIsUneven ? -1 : 0) {}

  // False once the block has no more.
  FB_METHOD bool next(Tile& tile) {
    if constexpr (kIsUneven) {
      while (turn_ >= turns_in_batch()) {
        turn_ -= turns_in_batch();
        if (++batch_ >= batches_) return false;
        enter_group(end_);
      }
    } else {
      batch_ += turn_ / turns_in_batch();
      turn_ %= turns_in_batch();
      if (batch_ >= batches_) return false;
      if constexpr (kGroups == Groups::OfDepth) enter_group(batch_ > 0 ? ends_[batch_ - 1] : 0);
    }
    const u32 band = turn_ / (kBand * tiles_across());
    const u32 within = turn_ % (kBand * tiles_across());
    const u32 height = index_min(turns_down() - band * kBand, kBand);
    const u32 across = within / height;
    const u32 down = (band * kBand + within % height) * kSharers + rank_;
    // Every other band goes back, and so starts with the columns that are in L2.
    tile = {batch_,   top() + int(down * kRows),
            bottom(), int(band % 2 == 0 ? across : tiles_across() - 1 - across),
            begin_,   end_};
    turn_ += clusters_;
    return true;
  }

 private:
  static constexpr u32 kBand = 16 / kSharers;
  static constexpr bool kIsUneven = kGroups == Groups::OfRows || kGroups == Groups::OfColumns;

  FB_METHOD void enter_group(int begin) {
    begin_ = begin;
    end_ = index_max(ends_[batch_], begin_);  // an end that was found to be bad is 0
    if constexpr (kGroups == Groups::OfRows) end_ = index_min(end_, rows_);
  }

  FB_METHOD int top() const { return kGroups == Groups::OfRows ? begin_ : 0; }
  FB_METHOD int bottom() const { return kGroups == Groups::OfRows ? end_ : rows_; }
  FB_METHOD u32 tiles_across() const {
    return kGroups == Groups::OfColumns ? (u32(end_ - begin_) + kWidth - 1) / kWidth : tiles_across_;
  }
  FB_METHOD u32 turns_down() const { return (u32(bottom() - top()) + kRows * kSharers - 1) / (kRows * kSharers); }
  FB_METHOD u32 turns_in_batch() const { return turns_down() * tiles_across(); }

  int batches_;
  int rows_;
  u32 tiles_across_;
  const int* ends_;
  u32 turn_;  // within the batch
  u32 clusters_;
  u32 rank_;
  int batch_;
  int begin_ = 0;
  int end_ = 0;
};

}  // namespace fb
