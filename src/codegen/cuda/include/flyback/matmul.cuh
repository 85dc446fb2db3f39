// Hopper's matrix product. A block stays for many tiles, and its warps have three jobs:
//
// - One loader keeps a ring of stages full of the operands, by TMA.
// - A warpgroup of multipliers for each 64 rows drives the tensor cores. It adds the bias, rounds the tile into shared
//   memory, and goes straight on to the next.
// - Meanwhile the finishers run the epilogue over the staged tile, or have TMA store it. A block's last tile has
//   nothing to hide behind, so the multipliers help with that one.
#pragma once

#include "flyback/memory.cuh"
#include "flyback/product_tiles.cuh"
#include "flyback/wgmma.cuh"

namespace fb {

enum class Scales { None, OfTensors, OfRows };

// A tiling derives from this. It also has the types A, B and Out, and kRows, kColumns and kStages.
struct ProductDefaults {
  static constexpr int kLoadedRows = 0;  // if the product has fewer rows than a tile
  static constexpr int kFinishers = 3;   // warps
  static constexpr int kSharers = 1;     // blocks that each load a part of B for all
  static constexpr int kSplit = 1;       // blocks that share the depth of one tile, which is then their only one
  static constexpr int kMultiplierRegisters = 0;
  static constexpr int kHelperRegisters = 0;
  static constexpr int kPrefetchedSteps = 0;  // of B, while the kernel ahead still runs

  // Whether an operand's memory runs along the result's rows or columns, and not along the depth.
  static constexpr bool kAcrossA = false;
  static constexpr bool kAcrossB = false;
  // An operand with no batch serves them all.
  static constexpr bool kBatchedA = false;
  static constexpr bool kBatchedB = false;
  // Groups of columns start at multiples of 8. For groups of the depth, see corner_of.
  static constexpr Groups kGroups = Groups::None;
  static constexpr bool kPaired = false;  // a tile's two halves are the same columns of two products
  static constexpr bool kHasBias = false;
  static constexpr Scales kScales = Scales::None;
  // The tensor cores keep few bits of a float8 sum, so each step's is added up outside them.
  static constexpr bool kPromotes = false;
};

template <class Tiling>
class Matmul {
  using A = typename Tiling::A;
  using B = typename Tiling::B;
  using Out = typename Tiling::Out;

  static constexpr int kRows = Tiling::kRows;
  static constexpr int kLoadedRows = Tiling::kLoadedRows > 0 ? Tiling::kLoadedRows : kRows;
  static constexpr int kColumns = Tiling::kColumns;
  static constexpr int kProducts = Tiling::kPaired ? 2 : 1;
  static constexpr int kWidth = kColumns / kProducts;  // of the result
  static constexpr int kStepDepth = 128 / sizeof(A);
  static constexpr int kSharers = Tiling::kSharers;
  static constexpr int kSplit = Tiling::kSplit;
  static constexpr int kCluster = kSharers * kSplit;
  static constexpr int kMultipliers = kRows / 16;  // warps
  static constexpr int kFinishers = Tiling::kFinishers;
  static constexpr Groups kGroups = Tiling::kGroups;
  static constexpr int kBoxesOfB = Tiling::kAcrossB ? kColumns / 64 : Tiling::kPaired || kSharers > 1 ? 2 : 1;
  // A like kernel then starts after this one's last load, and its prefetches fill the time in which memory would idle.
  static constexpr bool kAdmitsLate = Tiling::kPrefetchedSteps > 0;

  using Stages = Ring<Tiling::kStages>;
  using Staging = SwizzledTile<kLoadedRows, kColumns>;
  using Order = TileOrder<kRows, kWidth, kSharers, kGroups>;
  using Sums = float[kColumns / 2];

  // Shared memory. The tensor cores read 64 rows of A however few are loaded, so what follows must be there.
  static constexpr int kBytesOfA = kLoadedRows * 128;
  static constexpr int kStageBytes = kBytesOfA + kColumns * 128;
  static constexpr int kStagingAt = Tiling::kStages * kStageBytes;
  static constexpr int kSharesAt = kStagingAt + Staging::kBytes;
  static constexpr int kShareBytes = kLoadedRows * kColumns * sizeof(float);
  static constexpr int kBarriersAt = kSharesAt + (kSplit - 1) * kShareBytes + (kRows - kLoadedRows) * 128;

 public:
  static constexpr int kThreads = (kMultipliers + kFinishers + 1) * kWarp;
  static constexpr int kSharedBytes = kBarriersAt + Stages::kBytes + Ring<1>::kBytes + Barrier::kBytes;
  static_assert(kThreads % kWarpGroup == 0 && (kSharers == 1 || kSplit == 1));

  // What all the products of a launch share.
  struct Left {
    const TensorMap* a;
    int batches;
    int rows;
    int depth;
    const float* scales = nullptr;
    const int* group_ends = nullptr;
  };

  // One product, or a pair. A bias may be null.
  struct Part {
    int columns;
    const TensorMap* b[kProducts];
    const Out* bias[kProducts] = {};
    const float* scales = nullptr;
  };

  // A thread's vectors in some rows of a tile, as a generated epilogue names them.
  template <class Index, int U, int V>
  struct Vectors {
    Index row[U];
    bool live[U];
    float products[kProducts][U][V];
  };

  // A tile in shared memory, as one of the `workers` threads that finish it sees it.
  struct Staged {
    Staging memory;
    int part;
    Corner corner;
    int rows;
    int columns;  // from the corner to the end of the matrix
    int worker;
    int workers;

    FB_METHOD void store(const TensorMap* out) const {
      if (worker == 0 && rows > 0) memory.store(out, corner);
    }

    // For rows that TMA cannot reach: aligned vectors, shifted out of two chunks each, and then each row's two ends.
    FB_METHOD void store(Out* out, i64 batch_stride, i64 row_stride) const {
      Out* const first = out + corner.matrix * batch_stride + corner.row * row_stride + corner.column;
      const int width = end_column();
      const auto head_of = [](const Out* row) { return int(-reinterpret_cast<u64>(row) % 16 / 2); };
#pragma unroll 4
      for (int vector = worker; vector < rows * (kWidth / 8); vector += workers) {
        const u32 row = u32(vector) / (kWidth / 8);
        const int column = u32(vector) % (kWidth / 8) * 8;
        Out* const to = first + row * row_stride;
        const int head = head_of(to);
        const Unaligned<Out> around{read_chunk(memory.address(row, column)),
                                    read_chunk(memory.address(row, index_min(column + 8, kWidth - 8))), 2U * head};
        const auto [words] = around.lanes();
        if (head + column + 8 > width) continue;
        *reinterpret_cast<Words<4>*>(to + head + column) = {{words[0], words[1], words[2], words[3]}};
      }
      for (int slot = worker; slot < 16 * rows; slot += workers) {
        Out* const to = first + slot / 16 * row_stride;
        const int head = index_min(head_of(to), width);
        const int column = slot % 16 < 8 ? slot % 8 : width - (width - head) % 8 + slot % 8;
        if (column < (slot % 16 < 8 ? head : width)) to[column] = read_element(memory.address(slot / 16, column));
      }
    }

    // An epilogue's thread stays in a column of vectors while it goes down the rows, so what depends on the column
    // alone is computed once. No vector straddles the matrix's edge.
    template <int V>
    static constexpr int kAbreast = kWidth / V < kWarp ? kWidth / V : kWarp;
    template <int V>
    FB_METHOD int row_step() const {
      return workers / kAbreast<V>;
    }
    template <int V>
    FB_METHOD int first_row() const {
      return worker / kAbreast<V>;
    }
    template <int V>
    FB_METHOD int first_column() const {
      return first_row<V>() < index_min(row_step<V>(), rows) ? worker % kAbreast<V> * V : kWidth;
    }
    template <int V>
    static constexpr int kColumnStep = kAbreast<V> * V;
    FB_METHOD int end_column() const { return index_min(columns, kWidth); }

    template <class Index, int U, int V>
    FB_METHOD Vectors<Index, U, V> vectors(int top, int column) const {
      Vectors<Index, U, V> at;
      FB_EACH(u, U) {
        at.live[u] = top + u * row_step<V>() < rows;
        const int row = at.live[u] ? top + u * row_step<V>() : top;
        at.row[u] = corner.row + row;
        FB_EACH(p, kProducts) {
          const u32 address = memory.address(row, column + p * kWidth);
          if constexpr (V == 1) {
            at.products[p][u][0] = widen(read_element(address));
          } else {
            const Pack<Out, V> chunk = read_chunk(address);
            FB_EACH(l, V) at.products[p][u][l] = chunk[l];
          }
        }
      }
      return at;
    }
  };

  // `finish` takes a Staged.
  template <int kParts, class Finish>
  static FB_METHOD void run(const Left& left, const Part (&parts)[kParts], Finish finish) {
    extern __shared__ __align__(1024) u8 shared_memory[];
    const Block<kParts> block{left, parts, shared_address(shared_memory)};
    const int warp = warp_in_block();
    if (threadIdx.x == 0) block.start_barriers();
    if (threadIdx.x == kThreads - kWarp) block.prefetch();
    publish_barriers<kCluster>();
    wait_for_earlier_kernels<!kAdmitsLate>();
    if (warp >= kMultipliers) {
      lower_registers_to<Tiling::kHelperRegisters>();
      if (warp < kMultipliers + kFinishers) {
        block.finish_tiles(finish);
      } else if (lane_in_warp() == 0) {
        block.load_tiles();
      }
    } else {
      raise_registers_to<Tiling::kMultiplierRegisters>();
      block.multiply_tiles(warp, finish);
    }
  }

 private:
  static FB_METHOD Pack<Out, 8> read_chunk(u32 address) {
    Pack<Out, 8> pack;
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
                 : "r"(address));
    return pack;
  }
  struct Quad {
    float value[4];
  };
  static FB_METHOD Quad read_quad(u32 address) {
    Quad quad;
    asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
                 : "=f"(quad.value[0]), "=f"(quad.value[1]), "=f"(quad.value[2]), "=f"(quad.value[3])
                 : "r"(address));
    return quad;
  }
  static FB_METHOD Out read_element(u32 address) {
    Out element;
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(element.bits) : "r"(address));
    return element;
  }

  // Where a tile lies among the parts.
  struct Place {
    Part part;
    int number;
    int left;
  };

  // What is applied to a tile before it is rounded. It is read before the products, which hide the latency. A warp's
  // lanes take turns at pairs of columns, and hand them round.
  struct Trimmings {
    static constexpr int kTurns = (kColumns + 63) / 64;
    Out bias[kTurns][2];
    float column_scales[kTurns][2];
    float row_scales[2];

    FB_METHOD Trimmings(const Left& left, const Tile& tile, const Place& place, int warp) {
      const Part& part = place.part;
      FB_EACH(turn, kTurns) FB_EACH(i, 2) {
        const int within = 64 * turn + 2 * lane_in_warp() + i;
        const int column = place.left + within % kWidth;
        const bool is_inside = column < part.columns;
        if constexpr (Tiling::kHasBias) {
          const Out* from = within < kWidth ? part.bias[0] : part.bias[kProducts - 1];
          bias[turn][i] = from != nullptr && is_inside ? from[column] : Out{};
        }
        if constexpr (Tiling::kScales == Scales::OfRows) {
          const i64 first = kGroups == Groups::OfColumns ? 0 : i64{tile.batch} * part.columns;
          column_scales[turn][i] = is_inside ? part.scales[first + column] : 0;
        }
      }
      FB_EACH(half, 2) {
        const int row = tile.top + 16 * warp + 8 * half + lane_in_warp() / 4;
        if constexpr (Tiling::kScales == Scales::OfTensors) row_scales[half] = *left.scales * *part.scales;
        if constexpr (Tiling::kScales == Scales::OfRows) {
          row_scales[half] =
              row < tile.bottom ? left.scales[(kGroups == Groups::OfRows ? 0 : i64{tile.batch} * left.rows) + row] : 0;
        }
      }
    }

    // Through `scratch`, shared memory of the warp's own, a lane gets four scales at a time. Shuffles would give one.
    FB_METHOD void scale_columns(Sums& sums, u32 scratch) const {
      const int lane = lane_in_warp();
      const u32 own = scratch + lane % 4 * 16;
      FB_EACH(turn, kTurns) {
        asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(own + (4 * turn + lane / 8) * 64 + lane / 4 % 2 * 8),
                     "f"(column_scales[turn][0]), "f"(column_scales[turn][1])
                     : "memory");
      }
      __syncwarp();
      FB_EACH(square, kColumns / 16) {
        const Quad scales = read_quad(own + square * 64);
        FB_EACH(i, 8) sums[8 * square + i] *= scales.value[i / 4 * 2 + i % 2];
      }
      __syncwarp();
    }

    FB_METHOD void apply(Sums& sums, u32 scratch) const {
      if constexpr (Tiling::kScales == Scales::OfRows) scale_columns(sums, scratch);
      FB_EACH(eighth, kColumns / 8) {
        const int holder = eighth % 8 * 4 + lane_in_warp() % 4;
        float* own = sums + 4 * eighth;
        if constexpr (Tiling::kScales != Scales::None) FB_EACH(i, 4) own[i] *= row_scales[i / 2];
        if constexpr (Tiling::kHasBias) {
          const Out(&held)[2] = bias[eighth / 8];
          const Pack<Out, 2> pair{{__shfl_sync(~0U, held[0].bits | u32{held[1].bits} << 16, holder)}};
          FB_EACH(i, 4) own[i] += pair[i % 2];
        }
      }
    }
  };

  template <int kParts>
  struct Block {
    const Left& left;
    const Part (&parts)[kParts];
    u32 memory;

    FB_METHOD Stages stages() const { return {{memory + kBarriersAt}}; }
    FB_METHOD Ring<1> staged_tiles() const { return {{memory + kBarriersAt + Stages::kBytes}}; }
    FB_METHOD Barrier shares_landed() const { return {memory + kSharedBytes - Barrier::kBytes}; }
    FB_METHOD u32 rank() const { return kCluster > 1 ? rank_in_cluster() : 0; }

    // At least one. The last share of a split may reach past the end, and read zeros.
    FB_METHOD int steps(const Tile& tile) const {
      const int depth = kGroups == Groups::OfDepth ? index_max(tile.end - tile.begin, 1) : left.depth;
      return (depth + kSplit * kStepDepth - 1) / (kSplit * kStepDepth);
    }
    FB_METHOD int first_step(const Tile& tile) const { return kSplit > 1 ? rank() * steps(tile) : 0; }
    FB_METHOD int end_step(const Tile& tile) const { return first_step(tile) + steps(tile); }

    // Of an operand's box, whose first row or column of the result is `side`.
    //
    // A group of the depth must see nothing of its neighbours. So the map's matrices overlap, each starting one row or
    // 16 bytes further along the depth, and the group takes the one that starts with it. Its last step ends with it,
    // and its first starts before that matrix, where the copy engine reads zeros.
    template <bool kAcross, bool kBatched>
    FB_METHOD Corner corner_of(const Tile& tile, int side, int step) const {
      int depth = step * kStepDepth;
      int matrix = kBatched ? tile.batch : 0;
      if constexpr (kGroups == Groups::OfDepth) {
        constexpr u32 kUnit = kAcross ? 1 : 16 / sizeof(A);
        depth += int(u32(tile.end - tile.begin) / kUnit * kUnit) - steps(tile) * kStepDepth;
        matrix = tile.begin / kUnit;
      }
      return kAcross ? Corner{side, depth, matrix} : Corner{depth, side, matrix};
    }

    static FB_METHOD int tiles_across(const Part& part) { return (part.columns + kWidth - 1) / kWidth; }

    FB_METHOD Order order() const {
      int across = 0;
      FB_EACH(p, kParts) across += tiles_across(parts[p]);
      return {left.batches,
              left.rows,
              across,
              left.group_ends,
              blockIdx.x / kCluster,
              gridDim.x / kCluster,
              kSharers > 1 ? rank() : 0};
    }

    FB_METHOD Place place_of(const Tile& tile) const {
      Place place{parts[0], 0, (kGroups == Groups::OfColumns ? tile.begin : 0) + tile.across * kWidth};
      int before = 0;
      FB_EACH(p, kParts) {
        if (p > 0 && tile.across >= before) place = {parts[p], p, (tile.across - before) * kWidth};
        before += tiles_across(parts[p]);
      }
      return place;
    }

    FB_METHOD void start_barriers() const {
      stages().start(1, kMultipliers * kSharers);
      staged_tiles().start(kMultipliers, kFinishers);
      if constexpr (kSplit > 1) {
        shares_landed().start(1);
        if (rank() == 0) shares_landed().arrive_expecting((kSplit - 1) * kShareBytes);
      }
    }

    // Calls visit(offset, map, corner) for those of a step's boxes of B that this block loads.
    template <class Visit>
    FB_METHOD void for_each_box_of_b(const Tile& tile, const Place& place, int step, Visit visit) const {
      constexpr int kBoxColumns = kColumns / kBoxesOfB;
      FB_EACH(box, kBoxesOfB) {
        if (kSharers > 1 && (box + step) % kSharers != rank()) continue;
        const int column = place.left + box * kBoxColumns % kWidth;
        visit(box * kBoxColumns * 128, place.part.b[box * kBoxColumns / kWidth],
              corner_of<Tiling::kAcrossB, Tiling::kBatchedB>(tile, column, step));
      }
    }

    FB_METHOD void prefetch() const {
      prefetch_map(left.a);
      FB_EACH(p, kParts) FB_EACH(i, kProducts) prefetch_map(parts[p].b[i]);
      if constexpr (Tiling::kPrefetchedSteps > 0 && kGroups == Groups::None) {
        Tile tile;
        if (!order().next(tile) || tile.top > 0) return;
        const int end = index_min(end_step(tile), first_step(tile) + Tiling::kPrefetchedSteps);
#pragma unroll 1
        for (int step = first_step(tile); step < end; ++step) {
          for_each_box_of_b(tile, place_of(tile), step,
                            [](int, const TensorMap* b, Corner at) { prefetch_box(b, at); });
        }
      }
    }

    FB_METHOD void load_tiles() const {
      Stages ring = stages();
      Order tiles = order();
      for (Tile tile; tiles.next(tile);) {
        const Place place = place_of(tile);
#pragma unroll 1
        for (int step = first_step(tile); step < end_step(tile); ++step, ring.advance()) {
          ring.await_free();
          ring.full().arrive_expecting(kStageBytes);
          const u32 stage = memory + ring.stage * kStageBytes;
          FB_EACH(box, Tiling::kAcrossA ? kRows / 64 : 1) {
            const Corner at = corner_of<Tiling::kAcrossA, Tiling::kBatchedA>(tile, tile.top + 64 * box, step);
            load_box(stage + box * 64 * 128, left.a, at, ring.full());
          }
          for_each_box_of_b(tile, place, step, [&](int offset, const TensorMap* b, Corner at) {
            load_box<kSharers>(stage + kBytesOfA + offset, b, at, ring.full());
          });
        }
      }
      if constexpr (kAdmitsLate) admit_next_kernel();
      // The other blocks' warps still arrive at this one's barriers, which must be there.
      if constexpr (kSharers > 1) {
        for (int stage = 0; stage < Tiling::kStages; ++stage, ring.advance()) ring.await_free();
      }
    }

    FB_METHOD void hand_back(Barrier free) const {
      if (lane_in_warp() >= kSharers) return;
      kSharers > 1 ? free.arrive_in_block(lane_in_warp()) : free.arrive();
    }

    FB_METHOD void start_step(Sums& sums, const Stages& ring, int warp, bool adds) const {
      const Operand<Tiling::kAcrossA> a(memory + warp / 4 * 64 * 128);
      const Operand<Tiling::kAcrossB> b(memory + kBytesOfA, Tiling::kAcrossB ? 64 * 128 : 16);
      const u32 stage = ring.stage * kStageBytes;
      ring.await_full();
      pin(sums);
      begin_products();
      FB_EACH(k, 4) start_product<A, B>(sums, a.after(stage).step(k), b.after(stage).step(k), adds || k > 0);
      end_products();
    }

    FB_METHOD void multiply(Sums& sums, Stages& ring, int warp, int steps) const {
      // The compiler must know that the loop is uniform, or it waits for each product.
      if constexpr (kGroups == Groups::OfDepth) steps = __shfl_sync(~0U, steps, 0);
      __builtin_assume(steps > 0);
      if constexpr (Tiling::kPromotes) FB_EACH(i, kColumns / 2) sums[i] = 0;
      Barrier in_use{};
#pragma unroll 1
      for (int step = 0; step < steps; ++step, ring.advance()) {
        if constexpr (Tiling::kPromotes) {
          Sums latest;
          start_step(latest, ring, warp, false);
          await_products<0>();
          pin(latest);
          hand_back(ring.free());
          FB_EACH(i, kColumns / 2) sums[i] += latest[i];
        } else {
          start_step(sums, ring, warp, step > 0);
          await_products<1>();
          if (step > 0) hand_back(in_use);
          in_use = ring.free();
        }
      }
      if constexpr (!Tiling::kPromotes) {
        await_products<0>();
        pin(sums);
        hand_back(in_use);
      }
    }

    // The first block adds the others' shares in their order, so the bits repeat.
    FB_METHOD void join_shares(Sums& sums) const {
      const auto place = [&](u32 share, int quad) {
        return memory + kSharesAt + share * kShareBytes + (quad * 2 * kLoadedRows + threadIdx.x) * 16;
      };
      if (rank() > 0) {
        const u32 landed = address_in_block(shares_landed().address, 0);
        FB_EACH(quad, kColumns / 8) {
          const float* own = sums + 4 * quad;
          asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];"
                       :
                       : "r"(address_in_block(place(rank() - 1, quad), 0)), "f"(own[0]), "f"(own[1]), "f"(own[2]),
                         "f"(own[3]), "r"(landed)
                       : "memory");
        }
        return;
      }
      shares_landed().wait(0);
      FB_EACH(share, kSplit - 1) FB_EACH(quad, kColumns / 8) {
        const Quad theirs = read_quad(place(share, quad));
        FB_EACH(i, 4) sums[4 * quad + i] += theirs.value[i];
      }
    }

    FB_METHOD Staged staged(const Tile& tile, int worker, bool is_last) const {
      const Place place = place_of(tile);
      return {{memory + kStagingAt},
              place.number,
              {place.left, tile.top, kGroups == Groups::OfRows || kGroups == Groups::OfColumns ? 0 : tile.batch},
              index_min(tile.bottom - tile.top, kLoadedRows),
              (kGroups == Groups::OfColumns ? tile.end : place.part.columns) - place.left,
              worker,
              (kFinishers + (is_last ? kMultipliers : 0)) * kWarp};
    }

    template <class Finish>
    FB_METHOD void multiply_tiles(int warp, const Finish& finish) const {
      const bool has_rows = 16 * warp < kLoadedRows;
      Stages ring = stages();
      Ring<1> staging = staged_tiles();
      Order tiles = order();
      Tile tile;
      if (!tiles.next(tile)) return;
      while (true) {
        const Trimmings trimmings(left, tile, place_of(tile), warp);
        Sums sums;
        multiply(sums, ring, warp, steps(tile));
        if constexpr (kSplit > 1) {
          if (has_rows) join_shares(sums);
          if (rank() > 0) return;
        }
        staging.await_free();
        if (has_rows) {
          const Staging to{memory + kStagingAt};
          trimmings.apply(sums, to.address(16 * warp, 0));
          to.template put_rows<Out>(16 * warp, sums);
        }
        fence_before_copies();
        staging.full().arrive_as_warp();
        if (kSplit > 1 || !tiles.next(tile)) break;
        staging.advance();
      }
      staging.await_full();
      finish(staged(tile, kFinishers * kWarp + threadIdx.x, true));
    }

    template <class Finish>
    FB_METHOD void finish_tiles(const Finish& finish) const {
      if (kSplit > 1 && rank() > 0) return;
      Ring<1> staging = staged_tiles();
      Order tiles = order();
      Tile next;
      for (bool has_more = tiles.next(next); has_more; staging.advance()) {
        const Tile tile = next;
        has_more = kSplit == 1 && tiles.next(next);
        staging.await_full();
        finish(staged(tile, threadIdx.x - kMultipliers * kWarp, !has_more));
        staging.free().arrive_as_warp();
      }
    }
  };
};

}  // namespace fb
