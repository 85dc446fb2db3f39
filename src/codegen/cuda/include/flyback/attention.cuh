// Attention in one pass over the keys, with the scores kept in registers.
//
// A block takes 64 queries of one head, 16 to a warp, and streams tiles of keys and values through shared memory. If
// there are only 16 queries in all, as in decoding, its warps each take a part of every tile instead.
#pragma once

#include "flyback/attention_parts.cuh"

namespace fb {

// kDepth and kWidth are the columns of the keys and of the values.
template <class T, class Mask, int kDepth, int kWidth, bool kCausal>
struct Attention {
  static constexpr int kThreads = 128;
  static constexpr int kRows = 64;
  // How many blocks a multiprocessor's registers hold without spilling.
  static constexpr int kResidentBlocks =
      kDepth <= 64 && kWidth <= 64 && (kSame<Mask, NoMask> || (kSame<Mask, u8> && !kCausal)) ? 3 : 2;

  AttentionOperands<T, Mask> x;

  FB_METHOD void run() const {
    __shared__ Shared shared;
    if (x.queries <= 16) {
      attend<true>(shared);
    } else {
      attend<false>(shared);
    }
  }

 private:
  static_assert(kDepth % 8 == 0 && kDepth <= 128 && kWidth % 8 == 0 && kWidth <= 128);

  using Scores = Scoring<Mask>;
  static constexpr int kDepthSteps = (kDepth + 15) / 16;
  static constexpr int kWidthSteps = (kWidth + 15) / 16;
  static constexpr int kRowChunks = kDepth <= 64 && kWidth <= 64 ? 8 : 16;
  // Three stages of two tiles fill the 48 KB that a block may have without asking.
  static constexpr int kStages = 3;
  static constexpr int kTileKeys = 512 / kRowChunks;
  static constexpr int kTileParts = kTileKeys / 16;

  struct Tile {
    Chunk chunks[kTileKeys * kRowChunks];

    // Each row is shuffled, so that the same chunk of eight rows lies in eight different banks.
    FB_METHOD Chunk* at(int row, int chunk) { return &chunks[row * kRowChunks + (chunk ^ (row & 7))]; }
  };

  struct Stage {
    Tile keys;
    Tile values;
  };

  // What a lane has of its two rows, which are 8 apart, after some of the keys.
  struct Sums {
    float top[2];    // the largest score
    float total[2];  // of the weights in this lane's columns, relative to `top`
    float values[2 * kWidthSteps][4];
  };

  // Sums are an odd number of words apart, and so in different banks.
  struct SharedSums {
    Sums sums;
    float gap;
  };

  union Shared {
    Stage stages[kStages];
    SharedSums parts[kTileParts - 1][32];
  };

  FB_INLINE int lane() { return static_cast<int>(threadIdx.x % 32); }
  FB_INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
  FB_INLINE int clamped(i64 count, int most) { return count < 0 ? 0 : static_cast<int>(least(count, most)); }

  FB_INLINE u32 load_pair(const T* from, bool is_aligned) {
    return is_aligned ? *reinterpret_cast<const u32*>(from) : from[0].bits | u32{from[1].bits} << 16;
  }

  // Whatever lies past the last row or column becomes zeros, since a weight of 0 would not cancel a NaN.
  template <int kColumns>
  FB_INLINE void fetch(Tile& tile, const Heads<const T>& source, const T* first_row, int rows) {
    constexpr int kRowsAtOnce = kThreads / kRowChunks;
    const int chunk = static_cast<int>(threadIdx.x % kRowChunks);
    const int row = static_cast<int>(threadIdx.x / kRowChunks);
    const T* from = first_row + row * source.row_stride + 8 * chunk;
    Chunk* to = tile.at(row, chunk);
    FB_EACH(pass, kTileKeys / kRowsAtOnce) {
      const bool wanted = pass * kRowsAtOnce < rows - row && 8 * chunk < kColumns;
      if (source.is_aligned()) {
        start_copy(to, from, wanted);
      } else {
        FB_EACH(w, 4) to->word[w] = wanted ? load_pair(from + 2 * w, false) : 0;
      }
      from += kRowsAtOnce * source.row_stride;
      to += kRowsAtOnce * kRowChunks;  // the shuffle repeats every 8 rows
    }
  }

  FB_METHOD void load_queries(u32 (&to)[kDepthSteps][4], u32 batch, u32 head, const i64 (&rows)[2]) const {
    FB_EACH(r, 2) {
      const T* from = x.query.row(batch, head, rows[r]) + lane() % 4 * 2;
      FB_EACH(c, 2 * kDepthSteps) {
        to[c / 2][c % 2 * 2 + r] = 8 * c < kDepth ? load_pair(from + 8 * c, x.query.is_aligned()) : 0;
      }
    }
  }

  // In a lane's scores and mask, [n][2 * r + c] is for its row r and this key, counted from the lane's first.
  FB_INLINE int key_of(int n, int c) { return 8 * n + c; }

  template <int kGroups>
  FB_METHOD void load_mask(Mask (&to)[kGroups][4], const Mask* const (&rows)[2], i64 first_key, i64 end) const {
    const i64 first = first_key + lane() % 4 * 2;
    const int count = clamped(end - first, 8 * kGroups);
    FB_EACH(n, kGroups) FB_EACH(c, 2) {
      FB_EACH(r, 2) to[n][2 * r + c] = Mask{};
      // Rows that are the same then share one load.
      if (key_of(n, c) < count) {
        FB_EACH(r, 2) to[n][2 * r + c] = (rows[r] + first * x.mask.column_stride)[key_of(n, c) * x.mask.column_stride];
      }
    }
  }

  template <int kGroups>
  FB_METHOD void score(float (&scores)[kGroups][4], const u32 (&rows)[kDepthSteps][4], Tile& tile, int first,
                       const Mask (&masks)[kGroups][4]) const {
    FB_EACH(d, kDepthSteps) FB_EACH(k, kGroups / 2) {
      u32 b[4];
      load_matrices<false>(b, tile.at(first + 16 * k + lane() / 16 * 8 + lane() % 8, 2 * d + lane() / 8 % 2));
      multiply_add<T>(scores[2 * k], rows[d], b[0], b[1]);
      multiply_add<T>(scores[2 * k + 1], rows[d], b[2], b[3]);
    }
    FB_EACH(n, kGroups) FB_EACH(e, 4) scores[n][e] = Scores::score(scores[n][e], x.scale, masks[n][e]);
  }

  // Hides the keys that lie past the last one or, if the attention is causal, past a row's own.
  template <int kGroups>
  FB_INLINE void hide_later_keys(float (&scores)[kGroups][4], const i64 (&rows)[2], i64 first_key, i64 end) {
    FB_EACH(r, 2) {
      const i64 row_end = kCausal ? least(end, rows[r] + 1) : end;
      const int count = clamped(row_end - first_key - lane() % 4 * 2, 8 * kGroups);
      FB_EACH(n, kGroups) FB_EACH(c, 2) {
        if (key_of(n, c) >= count) scores[n][2 * r + c] = -infinity<float>();
      }
    }
  }

  // Makes one row's sums relative to a top that is no lower, and gives what to measure new scores from.
  FB_INLINE float raise_top(Sums& sums, int r, float top) {
    const float origin = Scores::finite_top(top);
    const float factor = Scores::weight(sums.top[r], origin);
    sums.top[r] = top;
    sums.total[r] *= factor;
    FB_EACH(n, 2 * kWidthSteps) FB_EACH(c, 2) sums.values[n][2 * r + c] *= factor;
    return origin;
  }

  template <int kGroups>
  FB_INLINE void accumulate(Sums& sums, float (&scores)[kGroups][4], Tile& tile, int first) {
    FB_EACH(r, 2) {
      // fmaxf passes over a NaN, which still reaches the total through its weight.
      float top = sums.top[r];
      FB_EACH(n, kGroups) top = fmaxf(top, fmaxf(scores[n][2 * r], scores[n][2 * r + 1]));
      FB_EACH(step, 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, 1 << step));
      const float origin = raise_top(sums, r, top);
      FB_EACH(n, kGroups) FB_EACH(c, 2) {
        scores[n][2 * r + c] = Scores::weight(scores[n][2 * r + c], origin);
        sums.total[r] += scores[n][2 * r + c];
      }
    }
    FB_EACH(k, kGroups / 2) {
      u32 weights[4];
      FB_EACH(m, 4) {
        const float* pair = &scores[2 * k + m / 2][m % 2 * 2];
        weights[m] = narrow_pair<T>(pair[0], pair[1]);
      }
      FB_EACH(w, kWidthSteps) {
        u32 b[4];
        load_matrices<true>(b, tile.at(first + 16 * k + lane() % 16, 2 * w + lane() / 16));
        multiply_add<T>(sums.values[2 * w], weights, b[0], b[1]);
        multiply_add<T>(sums.values[2 * w + 1], weights, b[2], b[3]);
      }
    }
  }

  // Adds the other warps' sums to the first's.
  FB_INLINE void gather_parts(Sums& sums, Shared& shared, int warp) {
    __syncthreads();
    if (warp > 0 && warp < kTileParts) shared.parts[warp - 1][lane()].sums = sums;
    __syncthreads();
    if (warp > 0) return;
    FB_EACH(part, kTileParts - 1) FB_EACH(r, 2) {
      const Sums& other = shared.parts[part][lane()].sums;
      const float factor = Scores::weight(other.top[r], raise_top(sums, r, fmaxf(sums.top[r], other.top[r])));
      sums.total[r] = fmaf(other.total[r], factor, sums.total[r]);
      FB_EACH(n, 2 * kWidthSteps) FB_EACH(c, 2) {
        sums.values[n][2 * r + c] = fmaf(other.values[n][2 * r + c], factor, sums.values[n][2 * r + c]);
      }
    }
  }

  FB_METHOD void store(const Sums& sums, u32 batch, u32 head, i64 first_row) const {
    FB_EACH(r, 2) {
      float total = sums.total[r];
      FB_EACH(step, 2) total += __shfl_xor_sync(~0U, total, 1 << step);
      const i64 row = first_row + lane() / 4 + 8 * r;
      const float share = __fdividef(1, total);
      FB_EACH(n, kWidth / 8) {
        const u32 pair = narrow_pair<T>(sums.values[n][2 * r] * share, sums.values[n][2 * r + 1] * share);
        T* to = x.result.row(batch, head, row) + 8 * n + lane() % 4 * 2;
        if (row < x.queries) *reinterpret_cast<u32*>(to) = total == 0 ? 0 : pair;
      }
    }
  }

  template <bool kSplitsKeys>
  FB_METHOD void attend(Shared& shared) const {
    constexpr int kWarpKeys = kSplitsKeys ? 16 : kTileKeys;
    const int warp = static_cast<int>(threadIdx.x / 32);
    const u32 blocks = kSplitsKeys ? 1 : static_cast<u32>((x.queries + kRows - 1) / kRows);
    const u32 batch = blockIdx.x / blocks / static_cast<u32>(x.heads);
    const u32 head = blockIdx.x / blocks % static_cast<u32>(x.heads);
    const u32 key_head = head / (static_cast<u32>(x.heads) / static_cast<u32>(x.key_heads));
    // The last queries start first, since they see the most keys if the attention is causal.
    const i64 block_row = i64{blocks - 1 - blockIdx.x % blocks} * kRows;
    const i64 first_row = block_row + (kSplitsKeys ? 0 : 16 * warp);
    const int first_in_tile = kSplitsKeys ? 16 * warp : 0;
    const i64 end = kCausal ? least(x.keys, least(x.queries, block_row + kRows)) : x.keys;
    const bool has_work = first_row < x.queries && first_in_tile < kTileKeys;
    const i64 warp_end = !has_work ? 0 : kCausal ? least(end, first_row + 16) : end;

    const auto fetch_stage = [&](int stage, i64 first) {
      if (first < end) {
        const int count = clamped(end - first, kTileKeys);
        fetch<kDepth>(shared.stages[stage].keys, x.key, x.key.row(batch, key_head, first), count);
        fetch<kWidth>(shared.stages[stage].values, x.value, x.value.row(batch, key_head, first), count);
      }
      end_copy_group();
    };
    FB_EACH(stage, kStages - 1) fetch_stage(stage, stage * kTileKeys);

    // Rows past the last query repeat it, and are not stored.
    const i64 rows[2] = {least(first_row + lane() / 4, x.queries - 1),
                         least(first_row + lane() / 4 + 8, x.queries - 1)};
    const Mask* const mask_rows[2] = {x.mask.row(batch, head, rows[0]), x.mask.row(batch, head, rows[1])};
    u32 query_rows[kDepthSteps][4];
    load_queries(query_rows, batch, head, rows);
    // The mask is read a tile ahead of its use.
    Mask masks[kWarpKeys / 8][4];
    if constexpr (Scores::kMasked) load_mask(masks, mask_rows, first_in_tile, warp_end);

    Sums sums{{-infinity<float>(), -infinity<float>()}, {}, {}};
    int stage = 0;
#pragma unroll 1
    for (i64 tile = 0; tile < end; tile += kTileKeys) {
      const i64 first_key = tile + first_in_tile;
      await_copy_groups<kStages - 2>();
      // After this the tile is whole, and no warp still reads the one before, whose place the next fetch takes.
      __syncthreads();
      fetch_stage(stage == 0 ? kStages - 1 : stage - 1, tile + (kStages - 1) * kTileKeys);
      if (first_key < warp_end) {
        float scores[kWarpKeys / 8][4] = {};
        score(scores, query_rows, shared.stages[stage].keys, first_in_tile, masks);
        if constexpr (Scores::kMasked) load_mask(masks, mask_rows, first_key + kTileKeys, warp_end);
        if (first_key + kWarpKeys > (kCausal ? least(end, first_row + 1) : end)) {
          hide_later_keys(scores, rows, first_key, end);
        }
        accumulate(sums, scores, shared.stages[stage].values, first_in_tile);
      }
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    if constexpr (kSplitsKeys) gather_parts(sums, shared, warp);
    if (kSplitsKeys ? warp == 0 : has_work) store(sums, batch, head, first_row);
  }
};

}  // namespace fb
