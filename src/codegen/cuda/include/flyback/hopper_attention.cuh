// Attention on Hopper. A block stays for many tiles of queries, and streams each one's keys and values through shared
// memory by TMA. Each warpgroup has 64 of the queries. It takes the softmax of one block of keys while the tensor cores
// multiply the weights of the block before, and the warpgroups take turns at starting products, so that one's
// exponentials also overlap another's.
#pragma once

#include "flyback/attention_tiles.cuh"
#include "flyback/wgmma.cuh"

namespace fb {

// score(faults, scaled, batch, head, query, key) gives a score, and keeps(faults, batch, head, query, key) says whether
// it counts, within a partial block. They see only queries and keys that exist, and set `faults` for a bad index.
template <bool kChanges, class Score, class Keeps>
struct Rules {
  static constexpr bool kChangesScores = kChanges;
  Score score;
  Keeps keeps;
  volatile i32* fault_word;  // the host's, or null

  // A call such as an assertion would keep the products from overlapping.
  FB_METHOD void report_fault() const {
    if (fault_word == nullptr) __trap();
    *fault_word = 1;
  }
};

// Eager adds a mask of bools too, so a NaN that it hides stays.
template <class Mask>
FB_INLINE float add_mask(float score, Mask mask) {
  if constexpr (kSame<Mask, u8>) {
    return score + (mask != 0 ? 0.0F : -infinity<float>());
  } else {
    return score + static_cast<float>(widen(mask));
  }
}

// Contiguous [batch, head, query], or null. Each is multiplied by `factor`.
struct RowResults {
  float* data = nullptr;
  float factor = 1;

  FB_METHOD void set(i64 row, float value) const {
    if (data != nullptr) data[row] = value * factor;
  }
};

// A tensor [batch, head, row, column]. Where it only repeats along one of the first two, its map has that size as 1.
struct HeadMap {
  const TensorMap* map;
  bool has_batches;
  bool has_heads;

  FB_METHOD Corner at(int batch, int head, int row, int column = 0) const {
    return {column, row, has_heads ? head : 0, has_batches ? batch : 0};
  }
};

// kDepth and kWidth are the columns of a key and of a value, padded to 64 or 128. Unless the rules change the scores,
// `scale` is positive.
template <class T, int kDepth, int kWidth, int kGroups, int kStages, class Keys, class Rules>
struct HopperAttention {
  static constexpr int kRows = 64 * kGroups;
  static constexpr int kThreads = (kGroups + 1) * kWarpGroup;

  HeadMap query;
  HeadMap key;
  HeadMap value;
  HeadMap result;
  AttentionSizes sizes;
  float scale;
  Keys visited;
  Rules rules;
  RowResults log_sums = {};
  RowResults maxima = {};

 private:
  using QueryBoxes = SwizzledTile<kRows, kDepth>;
  using KeyBoxes = SwizzledTile<kBlockKeys, kDepth>;
  using ValueBoxes = SwizzledTile<kBlockKeys, kWidth>;
  using ResultBoxes = SwizzledTile<64, kWidth>;
  using Scores = float[kBlockKeys / 2];
  using Weights = u32[kBlockKeys / 16][4];
  using Sums = float[kWidth / 2];

  static constexpr float kLog2E = 1.4426950408889634F;
  static constexpr int kWarps = 4 * kGroups;
  static constexpr int kKeysAt = QueryBoxes::kBytes;
  static constexpr int kValuesAt = kKeysAt + kStages * KeyBoxes::kBytes;
  static constexpr int kResultsAt = kValuesAt + kStages * ValueBoxes::kBytes;
  static constexpr int kBarriersAt = kResultsAt + kGroups * ResultBoxes::kBytes;

  struct Rings {
    Ring<kStages> keys;
    Ring<kStages> values;
    Ring<1> queries;

    FB_METHOD explicit Rings(u32 memory)
        : keys{{memory + kBarriersAt}},
          values{{keys.barriers.address + Ring<kStages>::kBytes}},
          queries{{values.barriers.address + Ring<kStages>::kBytes}} {}

    FB_METHOD Ring<1> results(int group) const { return {{queries.barriers.address + (group + 1) * Ring<1>::kBytes}}; }
  };

 public:
  static constexpr int kSharedBytes = kBarriersAt + 2 * Ring<kStages>::kBytes + (kGroups + 1) * Ring<1>::kBytes;

  FB_METHOD void run() const {
    extern __shared__ __align__(1024) u8 shared_memory[];
    const u32 memory = shared_address(shared_memory);
    const int warp = warp_in_block();
    if (threadIdx.x == 0) start_barriers(Rings(memory));
    publish_barriers<1>();
    wait_for_earlier_kernels();
    if (warp >= kWarps) {
      lower_registers_to<kGroups == 2 ? 40 : 32>();
      if (lane_in_warp() > 0) return;
      if (warp == kWarps + 3) {
        load_tiles(memory);
      } else if (warp < kWarps + kGroups) {
        store_tiles(memory, warp - kWarps);
      }
    } else {
      raise_registers_to<kGroups == 2 ? 232 : 160>();
      attend(memory, warp);
    }
  }

 private:
  FB_METHOD void start_barriers(const Rings& rings) const {
    prefetch_map(query.map);
    prefetch_map(key.map);
    prefetch_map(value.map);
    rings.keys.start(1, kWarps);
    rings.values.start(1, kWarps);
    rings.queries.start(1, kWarps);
    FB_EACH(group, kGroups) rings.results(group).start(4, 1);
  }

  FB_METHOD QueryOrder<kRows> order() const {
    constexpr int kKeysInL2 = (32 << 20) / ((kDepth + kWidth) * 2);
    constexpr int kFewHeads = 16;  // so that several blocks read each at a time
    const i64 key_heads = sizes.batches * sizes.key_heads;
    const bool fits_l2 = key_heads <= kFewHeads || key_heads * sizes.keys <= kKeysInL2;
    return {sizes, !Keys::kIsUneven ? Dealing::ByHead : fits_l2 ? Dealing::LongestFirst : Dealing::InPairs};
  }

  template <class Boxes, class Stages>
  static FB_METHOD void load(Stages& ring, u32 first_stage, const HeadMap& from, int batch, int head, int row) {
    ring.await_free();
    ring.full().arrive_expecting(Boxes::kBytes);
    FB_EACH(box, Boxes::kBoxes) {
      const u32 to = first_stage + ring.stage * Boxes::kBytes + box * Boxes::kBoxBytes;
      load_box(to, from.map, from.at(batch, head, row, 64 * box), ring.full());
    }
    ring.advance();
  }

  // In the order of use, but for the queries, whose place comes free late.
  FB_METHOD void load_tiles(u32 memory) const {
    Rings rings(memory);
    QueryOrder<kRows> tiles = order();
    for (QueryTile tile; tiles.next(tile);) {
      const auto blocks = visited.of(tile, sizes);
      const int key_head = tile.head / (sizes.heads / sizes.key_heads);
      int before = 0;
#pragma unroll 1
      for (int number = 0; number <= blocks.count && blocks.count > 0; ++number) {
        const int left = number < blocks.count ? blocks[number].left : 0;
        if (number < blocks.count) load<KeyBoxes>(rings.keys, memory + kKeysAt, key, tile.batch, key_head, left);
        if (number == 0) load<QueryBoxes>(rings.queries, memory, query, tile.batch, tile.head, tile.top);
        if (number > 0) load<ValueBoxes>(rings.values, memory + kValuesAt, value, tile.batch, key_head, before);
        before = left;
      }
    }
  }

  static FB_METHOD ResultBoxes staged(u32 memory, int group) {
    return {memory + kResultsAt + group * ResultBoxes::kBytes};
  }

  FB_METHOD void store_tiles(u32 memory, int group) const {
    Ring<1> ring = Rings(memory).results(group);
    QueryOrder<kRows> tiles = order();
    for (QueryTile tile; tiles.next(tile); ring.advance()) {
      ring.await_full();
      const int top = tile.top + 64 * group;
      if (top < sizes.queries) staged(memory, group).store(result.map, result.at(tile.batch, tile.head, top));
      ring.free().arrive();
    }
  }

  static FB_METHOD void start_scores(Scores& scores, u32 memory, const Ring<kStages>& keys, int group) {
    const Operand<false> a(memory + group * 64 * 128);
    const Operand<false> b = Operand<false>(memory + kKeysAt).after(keys.stage * KeyBoxes::kBytes);
    pin(scores);
    begin_products();
    FB_EACH(k, kDepth / 16) {
      start_product<T, T>(scores, a.after(k / 4 * QueryBoxes::kBoxBytes).step(k % 4),
                          b.after(k / 4 * KeyBoxes::kBoxBytes).step(k % 4), k > 0);
    }
    end_products();
  }

  static FB_METHOD void start_sums(Sums& sums, const Weights& weights, u32 memory, const Ring<kStages>& values,
                                   bool adds) {
    const Operand<true> b =
        Operand<true>(memory + kValuesAt, ValueBoxes::kBoxBytes).after(values.stage * ValueBoxes::kBytes);
    values.await_full();
    pin(sums);
    begin_products();
    FB_EACH(k, kBlockKeys / 16) start_product<T>(sums, weights[k], b.step(k), adds || k > 0);
    end_products();
  }

  template <class Stages>
  static FB_METHOD void hand_back(Stages& ring) {
    if (lane_in_warp() == 0) ring.free().arrive();
    ring.advance();
  }

  // `row` is the first of the thread's two.
  FB_METHOD void apply_rules(Scores& scores, const QueryTile& tile, int row, KeyBlock block, bool& faults) const {
    const int first = block.left + lane_in_warp() % 4 * 2;
    // Unclamped, the two rows have nearly the same distances to their keys, and share what is computed from those.
    const auto query_of = [&](int i) {
      const int query = row + i / 2 % 2 * 8;
      return sizes.queries % kRows == 0 ? query : index_min(query, sizes.queries - 1);
    };
    const auto key_of = [&](int i) { return first + i / 4 * 8 + i % 2; };
    const bool is_whole = visited.stay_below(sizes.keys);
    const auto real_key_of = [&](int i) { return is_whole ? key_of(i) : index_min(key_of(i), sizes.keys - 1); };
    if constexpr (Rules::kChangesScores) {
      FB_EACH(i, kBlockKeys / 2)
      scores[i] = rules.score(faults, scores[i] * scale, tile.batch, tile.head, query_of(i), real_key_of(i));
    }
    if (!block.is_partial) return;
    FB_EACH(i, kBlockKeys / 2) {
      const bool is_kept = rules.keeps(faults, tile.batch, tile.head, query_of(i), real_key_of(i));
      scores[i] = (is_whole || key_of(i) < sizes.keys) && is_kept ? scores[i] : -infinity<float>();
    }
  }

  // Of a thread's two rows, over the blocks so far. Each of a row's four lanes has a part of the total.
  struct Softmax {
    float top[2] = {-infinity<float>(), -infinity<float>()};
    float total[2] = {0, 0};
    float shrink[2];  // what the latest block did to the weights before it

    // Turns the scores into weights, exp2(factor * (score - top)).
    FB_METHOD void take(Scores& scores, float factor) {
      float offsets[2];
      FB_EACH(half, 2) {
        float highest = top[half];
        FB_EACH(i, kBlockKeys / 4) highest = fmaxf(highest, scores[i / 2 * 4 + 2 * half + i % 2]);
        FB_EACH(bit, 2) highest = fmaxf(highest, __shfl_xor_sync(~0U, highest, 1 << bit));
        // While every key so far is masked, the weights are to be 0 and not NaN.
        const float base = highest == -infinity<float>() ? 0 : highest;
        shrink[half] = quick_exp2((top[half] - base) * factor);
        top[half] = highest;
        // Scaling before subtracting saves an instruction, but would lose the differences between huge scores.
        float offset = base * factor;
        if (fabsf(offset) > 1024) {
          FB_EACH(i, kBlockKeys / 4) scores[i / 2 * 4 + 2 * half + i % 2] -= base;
          offset = 0;
        }
        offsets[half] = offset;
      }
      FB_EACH(half, 2) total[half] *= shrink[half];
      FB_EACH(i, kBlockKeys / 2) {
        scores[i] = quick_exp2(fmaf(scores[i], factor, -offsets[i / 2 % 2]));
        total[i / 2 % 2] += scores[i];
      }
    }
  };

  static FB_METHOD void round_weights(Weights& weights, const Scores& scores) {
    FB_EACH(i, kBlockKeys / 4) weights[i / 4][i % 4] = narrow_pair<T>(scores[2 * i], scores[2 * i + 1]);
  }

  FB_METHOD float unit() const { return Rules::kChangesScores ? 1 : scale; }

  FB_METHOD void attend(u32 memory, int warp) const {
    const int group = warp / 4;
    const int own_turn = 1 + group;
    const int next_turn = 1 + (group + 1) % kGroups;
    if (group == kGroups - 1) signal(next_turn, 2 * kWarpGroup);
    Rings rings(memory);
    Ring<1> staging = rings.results(group);
    bool faults = false;
    QueryOrder<kRows> tiles = order();
    for (QueryTile tile; tiles.next(tile); staging.advance()) {
      auto blocks = visited.of(tile, sizes);
      // The compiler must know that the loop is uniform, but not how short it is: flattened, it spills.
      blocks.count = __shfl_sync(~0U, blocks.count, 0);
      const int row = tile.top + 16 * warp + lane_in_warp() / 4;
      Softmax softmax;
      Sums sums;
      if (blocks.count > 0) {
        Scores scores;
        Weights weights;
        const auto weigh = [&](int number, KeyBlock block) {
          pin(scores);
          hand_back(rings.keys);
          if (number + 1 == blocks.count) hand_back(rings.queries);
          apply_rules(scores, tile, row, block, faults);
          softmax.take(scores, unit() * kLog2E);
        };
        const KeyBlock first = blocks[0];
        rings.queries.await_full();
        rings.keys.await_full();
        start_scores(scores, memory, rings.keys, group);
        await_products<0>();
        weigh(0, first);
        round_weights(weights, scores);
#pragma unroll 1
        for (int number = 1; number < blocks.count; ++number) {
          const KeyBlock block = blocks[number];
          rings.keys.await_full();
          meet(own_turn, 2 * kWarpGroup);
          start_scores(scores, memory, rings.keys, group);
          start_sums(sums, weights, memory, rings.values, number > 1);
          signal(next_turn, 2 * kWarpGroup);
          await_products<1>();
          weigh(number, block);
          pin(scores);
          await_products<0>();
          pin(sums);
          hand_back(rings.values);
          round_weights(weights, scores);
          FB_EACH(i, kWidth / 2) sums[i] *= softmax.shrink[i / 2 % 2];
        }
        start_sums(sums, weights, memory, rings.values, blocks.count > 1);
        await_products<0>();
        pin(sums);
        hand_back(rings.values);
      }
      normalise(sums, softmax, tile, row);
      staging.await_free();
      staged(memory, group).template put_rows<T>(warp % 4 * 16, sums);
      fence_before_copies();
      staging.full().arrive_as_warp();
    }
    if (group == 0) meet(own_turn, 2 * kWarpGroup);  // which leaves no barrier half reached
    if (faults) rules.report_fault();
  }

  // A row with no keys gives zeros.
  FB_METHOD void normalise(Sums& sums, const Softmax& softmax, const QueryTile& tile, int row) const {
    FB_EACH(half, 2) {
      float total = softmax.total[half];
      FB_EACH(bit, 2) total += __shfl_xor_sync(~0U, total, 1 << bit);
      const float share = quotient(1.0F, total);
      FB_EACH(i, kWidth / 4) {
        float& sum = sums[i / 2 * 4 + 2 * half + i % 2];
        sum = total == 0 ? 0 : sum * share;
      }
      if (lane_in_warp() % 4 > 0 || row + 8 * half >= sizes.queries) continue;
      const i64 place = (i64{tile.batch} * sizes.heads + tile.head) * sizes.queries + row + 8 * half;
      log_sums.set(place, softmax.top[half] * unit() + logf(total));
      maxima.set(place, softmax.top[half] * unit());
    }
  }
};

}  // namespace fb
