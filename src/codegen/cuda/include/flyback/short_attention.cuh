// Attention that has too few queries to fill the GPU, so that latency is all that counts.
//
// A block, or a cluster of them, takes 16 rows: the queries of all the heads that share one head of keys. Each warp
// takes 16 keys at a time, straight from global memory into the tensor cores' registers. That needs no shuffle, since a
// product may take its depth and its columns in any order. The warps' sums are then joined in a fixed order.
#pragma once

#include "flyback/attention_parts.cuh"

namespace fb {

// kDepth and kWidth are the columns of the keys and of the values. kBlocks is the size of a cluster. Every row of the
// query, the key and the value starts at a multiple of 16 bytes.
template <class T, class Mask, int kDepth, int kWidth, bool kCausal, int kWarps, int kBlocks>
struct ShortAttention {
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kRows = 16;
  static constexpr int kResidentBlocks = (kDepth <= 64 && kWidth <= 64 ? 16 : 8) / kWarps;

  AttentionOperands<T, Mask> x;

  FB_METHOD void run() const {
    __shared__ WarpSums parts[kWarps];
    __shared__ Inbox inbox;
    const Place place = find_place();
    const int items = place.rows * kQuads;
    // Each block of a cluster finishes every kBlocks-th item, and is sent all the blocks' sums of those.
    const int slots = (items + kBlocks - 1 - rank()) / kBlocks;
    if constexpr (kBlocks > 1) {
      if (thread() == 0) inbox.expect(slots);
      asm volatile("barrier.cluster.arrive.relaxed;");
    }
    share(attend(place), parts[threadIdx.x / 32], place.rows);
    __syncthreads();

    if constexpr (kBlocks > 1) asm volatile("barrier.cluster.wait;" ::: "memory");  // every inbox is ready
#pragma unroll 1
    for (int item = thread(); item < items; item += kThreads) {
      const ItemSums sums = joined<kWarps>([&](int warp) { return parts[warp].read(item / kQuads, item % kQuads); });
      if constexpr (kBlocks > 1) {
        inbox.send(item % kBlocks, item / kBlocks, sums);
      } else {
        store(place, item, sums);
      }
    }
    if constexpr (kBlocks > 1) {
      inbox.await();
#pragma unroll 1
      for (int slot = thread(); slot < slots; slot += kThreads) {
        store(place, slot * kBlocks + rank(), joined<kBlocks>([&](int block) { return inbox.read(block, slot); }));
      }
    }
  }

 private:
  static_assert(kDepth % 8 == 0 && kDepth <= 128 && kWidth % 8 == 0 && kWidth <= 128 && kRows % kBlocks == 0);

  using Scores = Scoring<Mask>;
  static constexpr int kWarpKeys = 16;
  static constexpr int kDepthSteps = (kDepth + 31) / 32;
  static constexpr int kWidthSteps = (kWidth + 63) / 64;
  static constexpr int kQuads = kWidth / 4;

  struct alignas(8) Weights {
    float top;    // the largest score
    float total;  // relative to `top`
  };

  struct alignas(16) Quad {
    float values[4];
  };

  // An item is four columns of a row. These are its sums over some of the keys.
  struct ItemSums {
    Weights weights;
    Quad quad;
  };

  // A lane has two rows, 8 apart. values[w][j][2 * r + e] is for the column 64 * w + 16 * (lane % 4) + 8 * e + j.
  struct LaneSums {
    Weights weights[2];
    float values[kWidthSteps][8][4];
  };

  struct WarpSums {
    Quad quads[kRows][16 * kWidthSteps];
    Weights weights[kRows];

    // Shuffled, so that eight lanes write to different banks.
    FB_METHOD Quad& at(int row, int quad) { return quads[row][quad ^ (quad / 8 % 2 * 2 + row % 2)]; }
    FB_METHOD ItemSums read(int row, int quad) { return {weights[row], at(row, quad)}; }
  };

  // It counts the bytes that arrive, which spares the fence over all memory that a cluster's barrier would take.
  struct Inbox {
    Quad quads[kBlocks][kRows * kQuads / kBlocks];
    Weights weights[kBlocks][kRows * kQuads / kBlocks];
    u64 barrier;

    FB_METHOD void expect(int slots) {
      asm volatile(
          "mbarrier.init.shared::cta.b64 [%0], 1;"
          "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
          "fence.mbarrier_init.release.cluster;"
          :
          : "r"(shared_address(&barrier)), "r"(slots * kBlocks * int{sizeof(Quad) + sizeof(Weights)})
          : "memory");
    }

    // Writes to this inbox as a block of the cluster has it.
    FB_METHOD void send(int block, int slot, const ItemSums& sums) {
      const float* values = sums.quad.values;
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%2, %3, %4, %5}, [%1];"
                   :
                   : "r"(in_block(block, &quads[rank()][slot])), "r"(in_block(block, &barrier)), "f"(values[0]),
                     "f"(values[1]), "f"(values[2]), "f"(values[3])
                   : "memory");
      asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%2, %3}, [%1];"
                   :
                   : "r"(in_block(block, &weights[rank()][slot])), "r"(in_block(block, &barrier)),
                     "f"(sums.weights.top), "f"(sums.weights.total)
                   : "memory");
    }

    FB_METHOD void await() {
      u32 is_full = 0;
      while (is_full == 0) {
        asm volatile(
            "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0; selp.u32 %0, 1, 0, "
            "p; }"
            : "=r"(is_full)
            : "r"(shared_address(&barrier))
            : "memory");
      }
    }

    FB_METHOD ItemSums read(int block, int slot) const { return {weights[block][slot], quads[block][slot]}; }

    FB_INLINE u32 in_block(int block, const void* own) {
      u32 address;
      asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
      return address;
    }
  };

  // A block's rows. They run through the heads of a group first, and then through the queries.
  struct Place {
    u32 batch;
    u32 key_head;
    u32 group;
    u32 first_row;
    int rows;

    FB_METHOD u32 head(int row) const { return key_head * group + (first_row + row) % group; }
    FB_METHOD int query(int row) const { return static_cast<int>((first_row + row) / group); }
  };

  FB_INLINE int thread() { return static_cast<int>(threadIdx.x); }
  FB_INLINE int rank() { return static_cast<int>(blockIdx.x % kBlocks); }
  // A lane's place in each of the tensor cores' 8 x 8 matrices.
  FB_INLINE int lane_row() { return static_cast<int>(threadIdx.x % 32 / 4); }
  FB_INLINE int lane_pair() { return static_cast<int>(threadIdx.x % 4); }

  FB_METHOD Place find_place() const {
    const u32 key_heads = static_cast<u32>(x.key_heads);
    const u32 group = static_cast<u32>(x.heads) / key_heads;
    const u32 rows = group * static_cast<u32>(x.queries);
    const u32 tiles = (rows + kRows - 1) / kRows;
    const u32 tile = blockIdx.x / kBlocks;
    // The last rows start first, since they see the most keys if the attention is causal.
    const u32 first_row = (tiles - 1 - tile % tiles) * kRows;
    return {tile / tiles / key_heads, tile / tiles % key_heads, group, first_row,
            rows % kRows == 0 ? kRows : min(static_cast<int>(rows - first_row), kRows)};
  }

  // Zeros if it is not wanted, since a weight of 0 would not cancel a NaN.
  FB_INLINE Chunk load(const T* from, bool wanted) {
    Chunk chunk{};
    if (wanted) {
      asm volatile("ld.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                   : "=r"(chunk.word[0]), "=r"(chunk.word[1]), "=r"(chunk.word[2]), "=r"(chunk.word[3])
                   : "l"(__cvta_generic_to_global(from))
                   : "memory");
    }
    return chunk;
  }

  // A lane's share of a query or a key.
  FB_INLINE void load_row(Chunk (&to)[kDepthSteps], const T* row, bool wanted) {
    FB_EACH(d, kDepthSteps) {
      const int column = 32 * d + 8 * lane_pair();
      to[d] = load(row + column, wanted && column < kDepth);
    }
  }

  // In a lane's scores, [g][2 * r + e] is for its row r and this key.
  FB_INLINE int key_of(int first, int g, int e) { return first + 8 * g + 2 * lane_pair() + e; }

  FB_METHOD LaneSums attend(const Place& place) const {
    constexpr int kStride = kWarpKeys * kWarps * kBlocks;
    const int all_keys = static_cast<int>(x.keys);
    const int end = kCausal ? min(all_keys, place.query(place.rows - 1) + 1) : all_keys;

    Chunk queries[2][kDepthSteps];
    const Mask* mask_rows[2];
    int row_ends[2];
    FB_EACH(r, 2) {
      const int row = min(lane_row() + 8 * r, place.rows - 1);  // those past the last repeat it, and are not stored
      load_row(queries[r], x.query.row(place.batch, place.head(row), place.query(row)), true);
      mask_rows[r] = x.mask.row(place.batch, place.head(row), place.query(row));
      row_ends[r] = kCausal ? min(end, place.query(row) + 1) : end;
    }

    Chunk keys[2][kDepthSteps];
    Mask masks[2][4];
    const auto load_keys = [&](int first) {
      FB_EACH(g, 2) {
        const int at = first + 8 * g + lane_row();
        load_row(keys[g], x.key.row(place.batch, place.key_head, at), at < end);
      }
      FB_EACH(g, 2) FB_EACH(e, 2) FB_EACH(r, 2) {
        const int at = key_of(first, g, e);
        masks[g][2 * r + e] = Scores::kMasked && at < end ? mask_rows[r][at * x.mask.column_stride] : Mask{};
      }
    };
    Chunk values[kWidthSteps][2][2];
    const auto load_values = [&](int first) {
      FB_EACH(w, kWidthSteps) FB_EACH(g, 2) FB_EACH(e, 2) {
        const int at = key_of(first, g, e);
        const int column = 64 * w + 8 * lane_row();
        values[w][g][e] = load(x.value.row(place.batch, place.key_head, at) + column, at < end && column < kWidth);
      }
    };

    LaneSums sums{{{-infinity<float>(), 0}, {-infinity<float>(), 0}}, {}};
    int first = kWarpKeys * (thread() / 32 * kBlocks + rank());
    load_keys(first);
    load_values(first);
    // Each operand's registers are filled again as soon as they are free.
#pragma unroll 1
    for (; first < end; first += kStride) {
      const bool is_last = all_keys <= kStride;
      float scores[2][4] = {};
      multiply_keys(scores, queries, keys);
      FB_EACH(g, 2) FB_EACH(r, 2) FB_EACH(e, 2) {
        float& score = scores[g][2 * r + e];
        score = Scores::score(score, x.scale, masks[g][2 * r + e]);
        if (key_of(first, g, e) >= row_ends[r]) score = -infinity<float>();
      }
      if (!is_last) load_keys(first + kStride);
      weigh(sums, scores);
      multiply_values(sums, scores, values);
      if (is_last) break;
      load_values(first + kStride);
    }
    return sums;
  }

  FB_INLINE void multiply_keys(float (&scores)[2][4], const Chunk (&queries)[2][kDepthSteps],
                               const Chunk (&keys)[2][kDepthSteps]) {
    FB_EACH(d, kDepthSteps) FB_EACH(h, 2) {
      u32 rows[4];
      FB_EACH(m, 4) rows[m] = queries[m % 2][d].word[2 * h + m / 2];
      FB_EACH(g, 2) multiply_add<T>(scores[g], rows, keys[g][d].word[2 * h], keys[g][d].word[2 * h + 1]);
    }
  }

  // Turns scores into weights, and makes the sums so far relative to the new top.
  FB_INLINE void weigh(LaneSums& sums, float (&scores)[2][4]) {
    FB_EACH(r, 2) {
      Weights& weights = sums.weights[r];
      // fmaxf passes over a NaN, which still reaches the total through its weight.
      float top = weights.top;
      FB_EACH(g, 2) top = fmaxf(top, fmaxf(scores[g][2 * r], scores[g][2 * r + 1]));
      FB_EACH(step, 2) top = fmaxf(top, __shfl_xor_sync(~0U, top, 1 << step));
      const float origin = Scores::finite_top(top);
      const float factor = Scores::weight(weights.top, origin);
      weights = {top, weights.total * factor};
      FB_EACH(w, kWidthSteps) FB_EACH(j, 8) FB_EACH(e, 2) sums.values[w][j][2 * r + e] *= factor;
      FB_EACH(g, 2) FB_EACH(e, 2) {
        scores[g][2 * r + e] = Scores::weight(scores[g][2 * r + e], origin);
        weights.total += scores[g][2 * r + e];
      }
    }
  }

  FB_INLINE void multiply_values(LaneSums& sums, const float (&weights)[2][4],
                                 const Chunk (&values)[kWidthSteps][2][2]) {
    u32 rows[4];
    FB_EACH(m, 4) rows[m] = narrow_pair<T>(weights[m / 2][m % 2 * 2], weights[m / 2][m % 2 * 2 + 1]);
    FB_EACH(w, kWidthSteps) FB_EACH(j, 8) {
      u32 pairs[2];  // element j of two neighbouring keys' values
      FB_EACH(g, 2) {
        pairs[g] = __byte_perm(values[w][g][0].word[j / 2], values[w][g][1].word[j / 2], j % 2 == 0 ? 0x5410 : 0x7632);
      }
      multiply_add<T>(sums.values[w][j], rows, pairs[0], pairs[1]);
    }
  }

  FB_INLINE void share(const LaneSums& sums, WarpSums& to, int rows) {
    Weights weights[2] = {sums.weights[0], sums.weights[1]};
    FB_EACH(step, 2) FB_EACH(r, 2) weights[r].total += __shfl_xor_sync(~0U, weights[r].total, 1 << step);
    FB_EACH(r, 2) {
      const int row = lane_row() + 8 * r;
      if (row >= rows) continue;
      if (lane_pair() == 0) to.weights[row] = weights[r];
      FB_EACH(w, kWidthSteps) FB_EACH(k, 4) {
        Quad quad;
        FB_EACH(j, 4) quad.values[j] = sums.values[w][k % 2 * 4 + j][2 * r + k / 2];
        to.at(row, 16 * w + 4 * lane_pair() + k) = quad;
      }
    }
  }

  template <int kParts, class Read>
  FB_INLINE ItemSums joined(const Read& read) {
    ItemSums parts[kParts];
    FB_EACH(p, kParts) parts[p] = read(p);
    ItemSums all{{parts[0].weights.top, 0}, {}};
    FB_EACH(p, kParts) all.weights.top = fmaxf(all.weights.top, parts[p].weights.top);
    FB_EACH(p, kParts) {
      const float factor = Scores::weight(parts[p].weights.top, Scores::finite_top(all.weights.top));
      all.weights.total = fmaf(parts[p].weights.total, factor, all.weights.total);
      FB_EACH(j, 4) all.quad.values[j] = fmaf(parts[p].quad.values[j], factor, all.quad.values[j]);
    }
    return all;
  }

  FB_METHOD void store(const Place& place, int item, const ItemSums& sums) const {
    const int row = item / kQuads;
    const float share = __fdividef(1, sums.weights.total);
    u32 pairs[2];
    FB_EACH(h, 2) pairs[h] = narrow_pair<T>(sums.quad.values[2 * h] * share, sums.quad.values[2 * h + 1] * share);
    T* to = x.result.row(place.batch, place.head(row), place.query(row)) + 4 * (item % kQuads);
    *reinterpret_cast<u64*>(to) = sums.weights.total == 0 ? 0 : pairs[0] | u64{pairs[1]} << 32;
  }
};

}  // namespace fb
