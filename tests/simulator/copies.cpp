// Asynchronous copies. A copy may touch shared memory at any time from its start to its end. So a destination holds
// garbage for all that time, and a source must not change in it.
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

// In place of CUtensorMap's opaque bytes, as ptx_simulator.py packs it. Dims are innermost first.
struct TensorMap {
  static constexpr u32 kMark = 0x70616d74;
  u64 base;
  u32 mark;
  u32 rank;
  u32 element_bytes;
  u32 swizzle_span;
  std::array<u32, 5> sizes;
  std::array<u32, 5> box;
  std::array<u64, 5> byte_strides;
};

// Up to a chunk of a copy.
struct Piece {
  u32 offset;  // in shared memory
  u32 bytes;
  std::array<u8, kChunk> data = {};
  u8* global = nullptr;  // of a store
};
using Pieces = std::vector<Piece>;

void spoil(Block& block, const Pieces& pieces) {
  for (const Piece& piece : pieces) std::memset(&block.shared[piece.offset], kGarbageByte, piece.bytes);
}

void land(Block& block, const Pieces& pieces) {
  for (const Piece& piece : pieces) {
    std::memcpy(&block.shared[piece.offset], piece.data.data(), piece.bytes);
    block.stores[piece.offset / kChunk] = {};
  }
}

void deliver(const Thread& t, SharedPlace barrier, const Pieces& pieces) {
  spoil(*barrier.block, pieces);
  t.block->cluster->deliveries.push_back(
      {barrier.block, &t, t.pc, [pieces, &block = *barrier.block, &counter = barrier_at(barrier)] {
         land(block, pieces);
         i64 bytes = 0;
         for (const Piece& piece : pieces) bytes += piece.bytes;
         counter.count(0, -bytes);
       }});
}

const TensorMap& map_at(Thread& t, const Operand& tensor) {
  const auto& map = *reinterpret_cast<const TensorMap*>(generic_data(t, t.address(tensor), 128, 64, Access::Read));
  if (map.mark != TensorMap::kMark) throw Fault("this is not the address of a tensor map");
  return map;
}

// Each piece has as many bytes as lie within the tensor, which may be none. But an H100 stores all of a chunk that
// the end of a row cuts.
Pieces pieces_of_box(Thread& t, const Operand& tensor, u32 shared_address, Access access) {
  const TensorMap& map = map_at(t, tensor);
  if (map.rank + 1 != tensor.registers.size()) throw Fault("the tensor map has another rank");
  const auto corner = [&](u32 dim) -> i64 { return static_cast<int>(t.word(tensor.registers[1 + dim])); };
  if (corner(0) * map.element_bytes % kChunk != 0) throw Fault("a box's first column is misaligned");
  const u32 row_bytes = map.box[0] * map.element_bytes;
  u32 bytes = map.element_bytes;
  for (u32 dim = 0; dim < map.rank; ++dim) {
    if (access == Access::Write && corner(dim) < 0) throw Fault("a box that is stored starts before its tensor");
    bytes *= map.box[dim];
  }
  const u32 start = shared_place(t, shared_address, bytes, 128).offset;
  Pieces pieces;
  for (u32 at = 0; at < bytes; at += kChunk) {
    const i64 first = corner(0) * map.element_bytes + at % row_bytes;
    i64 inside = first < 0 ? 0 : std::clamp<i64>(i64{map.sizes[0]} * map.element_bytes - first, 0, kChunk);
    if (inside > 0 && access == Access::Write) inside = kChunk;
    u64 address = map.base + first;
    for (u32 dim = 1, row = at / row_bytes; dim < map.rank; row /= map.box[dim++]) {
      const i64 index = corner(dim) + row % map.box[dim];
      if (index < 0 || index >= map.sizes[dim]) inside = 0;
      address += index * map.byte_strides[dim];
    }
    pieces.push_back({swizzled(start + at, map.swizzle_span), static_cast<u32>(inside)});
    if (inside > 0) pieces.back().global = global_data(t, address, inside, kChunk, access);
  }
  return pieces;
}

Action decode_box_load(Statement& s) {
  const int mask = s.take("multicast::cluster") ? s.reg(3) : -1;
  return [mask, to = s.operands.at(0), tensor = s.operands.at(1), barrier = s.operands.at(2)](Thread& t) {
    Pieces pieces = pieces_of_box(t, tensor, t.address(to), Access::Read);
    for (Piece& piece : pieces) {
      std::copy_n(piece.global, piece.bytes, piece.data.begin());
      piece.bytes = kChunk;
    }
    const u32 counter = t.address(barrier);
    const u32 rank = static_cast<u32>(t.address(to)) >> kRankShift;
    if (counter >> kRankShift != rank) throw Fault("a copy's barrier is in another block than its destination");
    for (u32 ranks = mask < 0 ? 1U << rank : t.word(mask) & 0xffff; ranks != 0; ranks &= ranks - 1) {
      const u32 theirs = std::countr_zero(ranks) << kRankShift | (counter & low_bits(kRankShift));
      deliver(t, shared_place(t, theirs, 8, 8), pieces);
    }
  };
}

Action decode_box_store(const Statement& s) {
  return [tensor = s.operands.at(0), from = s.operands.at(1)](Thread& t) {
    const std::vector<u8>& shared = own_shared_place(t, t.address(from), kChunk, kChunk).block->shared;
    Pieces pieces = pieces_of_box(t, tensor, t.address(from), Access::Write);
    for (Piece& piece : pieces) {
      if (piece.bytes > 0 && !is_fenced(t, piece.offset)) {
        throw Fault("a TMA store reads what a thread has stored, with no fence.proxy.async between");
      }
      std::copy_n(&shared[piece.offset], piece.bytes, piece.data.begin());
    }
    t.bulk_stores.add([&shared, pieces = std::move(pieces)] {
      for (const Piece& piece : pieces) {
        if (std::memcmp(&shared[piece.offset], piece.data.data(), piece.bytes) != 0) {
          throw Fault("shared memory changed while a TMA store was reading it");
        }
        std::copy_n(piece.data.begin(), piece.bytes, piece.global);
      }
    });
  };
}

Action decode_remote_store(Statement& s) {
  s.ignore({"weak", "shared::cluster", "mbarrier::complete_tx::bytes", "v2", "v4"});
  return [type = s.take_type(), to = s.operands.at(0), values = s.operands.at(1).registers,
          barrier = s.operands.at(2)](Thread& t) {
    const u32 bytes = values.size() * type.bytes();
    const SharedPlace place = shared_place(t, t.address(to), bytes, bytes);
    const SharedPlace counter = shared_place(t, t.address(barrier), 8, 8);
    if (counter.block != place.block) throw Fault("a copy's barrier is in another block than its destination");
    Piece piece{place.offset, bytes};
    for (u64 i = 0; i < values.size(); ++i) std::memcpy(&piece.data.at(i * type.bytes()), &t[values[i]], type.bytes());
    deliver(t, counter, {piece});
  };
}

Action decode_small_copy(Statement& s) {
  s.ignore({"ca", "cg", "shared", "shared::cta", "global"});
  return [to = s.operands.at(0), from = s.operands.at(1), size = s.reg(2), wanted = s.reg_or(3, s.reg(2))](Thread& t) {
    const u32 bytes = t.word(size);
    if (t.word(wanted) > bytes) throw Fault("a copy reads more than it writes");
    const SharedPlace place = own_shared_place(t, t.address(to), bytes, bytes);
    Pieces pieces{{place.offset, bytes}};
    if (t.word(wanted) > 0) {
      std::copy_n(global_data(t, t.address(from), t.word(wanted), bytes, Access::Read), t.word(wanted),
                  pieces[0].data.begin());
    }
    spoil(*t.block, pieces);
    t.copies.add([&t, place, pieces] {
      land(*t.block, pieces);
      note_store(t, place);
    });
  };
}

Action decode_prefetch(Statement& s) {
  s.modifiers.clear();
  return [tensor = s.operands.at(0)](Thread& t) { map_at(t, tensor); };
}

}  // namespace

Action decode_copy(Statement& s) {
  if (s.name == "st" && s.take("async")) return decode_remote_store(s);
  if (s.name == "prefetch" && s.take("tensormap")) return decode_prefetch(s);
  if (s.name != "cp" || !s.take("async")) return {};
  const bool is_bulk = s.take("bulk");
  AsyncGroups Thread::* const groups = is_bulk ? &Thread::bulk_stores : &Thread::copies;
  if (s.take("commit_group")) return [groups](Thread& t) { ++(t.*groups).committed; };
  if (s.take("wait_group")) {
    s.take("read");
    return [groups, latest = s.reg(0)](Thread& t) { (t.*groups).finish_all_but(t[latest]); };
  }
  if (s.take("wait_all")) {
    return [](Thread& t) {
      ++t.copies.committed;
      t.copies.finish_all_but(0);
    };
  }
  if (!is_bulk) return decode_small_copy(s);
  if (!s.take("tensor")) throw Unsupported{};
  if (s.take("prefetch")) return decode_prefetch(s);
  s.ignore({"1d", "2d", "3d", "4d", "5d", "tile", "global", "shared::cta", "shared::cluster", "L2::cache_hint"});
  return s.take_one_of({"bulk_group", "mbarrier::complete_tx::bytes"}) == 0 ? decode_box_store(s) : decode_box_load(s);
}

}  // namespace simulator
