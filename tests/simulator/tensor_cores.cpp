// wgmma, mma, and the loads and stores of their fragments.
//
// A wgmma is computed as it is issued, and its wait checks that it could as well have been computed then: its operands
// in shared memory have not changed, and no other instruction has touched its sums.
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

constexpr int kWarpRows = 16;
constexpr int kDepthBytes = 32;

// A row of A, or a column of B.
using Line = std::array<float, kDepthBytes>;

// A sum's register has this, plus the number of its group, in the 32 bits that a float leaves free.
constexpr u64 kSumMark = 0x5a3c0000;

Action with_all_lanes(WarpAction action) {
  return with_warp([action = std::move(action)](Warp& warp, u32 lanes) {
    if (lanes != ~0U) throw Fault("some of the warp's lanes have exited");
    action(warp, lanes);
  });
}

// Each register holds a part of 8 lines and 16 bytes of depth. They go first across the lines, and then deeper.
std::vector<Line> lines_in_registers(const Warp& warp, const std::vector<int>& registers, Type type) {
  const u64 eights = registers.size() / 2;
  const u64 in_word = 4 / type.bytes();
  std::vector<Line> lines(8 * eights);
  for (u64 lane = 0; lane < kLanes; ++lane) {
    for (u64 r = 0; r < registers.size(); ++r) {
      for (u64 e = 0; e < in_word; ++e) {
        lines[r % eights * 8 + lane / 4][(r / eights * 4 + lane % 4) * in_word + e] =
            type.value_of(warp.lanes[lane][registers[r]] >> e * type.bits);
      }
    }
  }
  return lines;
}

int row_of_sum(int lane, u64 sum) { return lane / 4 + static_cast<int>(sum / 2 % 2) * 8; }

// `from` is empty for sums that start at 0.
void multiply(Warp& warp, const std::vector<Line>& a, const std::vector<Line>& b, int depth, const std::vector<int>& to,
              const std::vector<int>& from, u64 mark) {
  for (int lane = 0; lane < kLanes; ++lane) {
    const Thread& t = warp.lanes[lane];
    for (u64 sum = 0; sum < to.size(); ++sum) {
      const Line& row = a[row_of_sum(lane, sum)];
      const Line& column = b[sum / 4 * 8 + lane % 4 * 2 + sum % 2];
      std::array<float, 4> parts{};  // apart, so that the loop is vectorised
      for (int k = 0; k < depth; k += 4) {
        for (int i = 0; i < 4; ++i) parts[i] += row[k + i] * column[k + i];
      }
      const double before = from.empty() ? 0 : kFloat32.value_of(t[from[sum]]);
      t[to[sum]] = mark << 32 | kFloat32.word_of(before + parts[0] + parts[1] + parts[2] + parts[3]);
    }
  }
}

// Some lines of an operand in shared memory, as they were when a wgmma was issued.
class SharedOperand {
 public:
  SharedOperand(const Warp& warp, int descriptor_register, bool is_across, int first_line, int lines)
      : is_across_(is_across), block_(warp.lanes[0].block) {
    const Thread& t = warp.lanes[0];
    const u64 descriptor = t[descriptor_register];
    for (const Thread& other : warp.lanes) {
      if (other[descriptor_register] != descriptor) throw Fault("the lanes disagree on a wgmma's descriptor");
    }
    if ((descriptor >> 49 & 7) != 0) throw Fault("the simulator does not have a descriptor's base offset");
    const auto field = [&](int start) { return static_cast<u32>(descriptor >> start & 0x3fff) * kChunk; };
    const u32 span = std::array{16, 128, 64, 32}[descriptor >> 62];
    const u32 leading = field(16);
    const u32 stride = field(32);
    const bool is_plain = span == kChunk;
    for (int number = 0; number < 2 * lines; ++number) {
      const auto [line, byte] = start_of_chunk(number);
      const u32 side = first_line + line;
      const u32 k = byte / 2;
      const u32 within = !is_across ? side / 8 * stride + side % 8 * span + (is_plain ? byte / kChunk * leading : byte)
                         : is_plain ? side / 8 * stride + k / 8 * leading + k % 8 * span
                                    : 2 * side / span * leading + 2 * side % span + k / 8 * stride + k % 8 * span;
      const u32 offset = swizzled(field(0) + within, span);
      Chunk& chunk = chunks_.emplace_back(Chunk{offset, is_fenced_for(t, offset), {}});
      std::memcpy(chunk.data.data(), &block_->shared[offset], kChunk);
    }
  }

  [[nodiscard]] std::vector<Line> lines(Type type, float scale) const {
    std::vector<Line> lines(chunks_.size() / 2);
    const int bytes = type.bytes();
    for (int number = 0; number < std::ssize(chunks_); ++number) {
      const auto [line, byte] = start_of_chunk(number);
      const std::array<u8, kChunk>& data = chunks_[number].data;
      for (int e = 0; e * bytes < kChunk; ++e) {
        const u64 word = bytes == 1 ? data[e] : data[2 * e] | data[2 * e + 1] << 8;
        (is_across_ ? lines[line + e][byte / bytes] : lines[line][byte / bytes + e]) = scale * type.value_of(word);
      }
    }
    return lines;
  }

  [[nodiscard]] bool is_all_fenced() const { return std::ranges::all_of(chunks_, &Chunk::is_fenced); }

  // A bit for each line, modulo 32, that has changed or had no fence.
  [[nodiscard]] u32 doubtful_lines() const {
    u32 found = 0;
    for (int number = 0; number < std::ssize(chunks_); ++number) {
      const Chunk& chunk = chunks_[number];
      if (chunk.is_fenced && std::memcmp(chunk.data.data(), &block_->shared[chunk.offset], kChunk) == 0) continue;
      found |= (is_across_ ? 0xffU : 1U) << start_of_chunk(number).first % 32;
    }
    return found;
  }

 private:
  struct Chunk {
    u32 offset;
    bool is_fenced;
    std::array<u8, kChunk> data;
  };

  static bool is_fenced_for(const Thread& t, u32 offset) {
    own_shared_place(t, t.block->rank << kRankShift | offset, kChunk, kChunk);
    return is_fenced(t, offset);
  }

  // Its line, and its byte of the depth. A chunk runs along the depth, or across eight lines of 16-bit elements.
  [[nodiscard]] std::pair<int, int> start_of_chunk(int number) const {
    return is_across_ ? std::pair{number / 16 * 8, number % 16 * 2} : std::pair{number / 2, number % 2 * kChunk};
  }

  bool is_across_;
  const Block* block_;
  std::vector<Chunk> chunks_;
};

// A kernel may multiply rows of A that it never loaded, and drop their sums. So a race on A only spoils its rows.
void finish_product(Warp& warp, const std::optional<SharedOperand>& a, const SharedOperand& b,
                    const std::vector<int>& sums) {
  if (b.doubtful_lines() != 0) throw Fault("shared memory changed while a wgmma was reading it");
  const u32 rows = a ? a->doubtful_lines() : 0;
  for (int lane = 0; lane < kLanes && rows != 0; ++lane) {
    for (u64 sum = 0; sum < sums.size(); ++sum) {
      if ((rows >> row_of_sum(lane, sum) & 1) != 0) warp.lanes[lane][sums[sum]] |= low_bits(31);
    }
  }
}

// Takes the shape, which must have `rows` rows and 32 bytes of depth, and the types. Gives those of A and B.
std::pair<Type, Type> take_form(Statement& s, int rows) {
  const Type sum = s.take_type();
  const Type a = s.take_type();
  const Type b = s.take_type();
  const u64 columns = 2 * s.operands.at(0).registers.size();
  const std::string shape =
      "m" + std::to_string(rows) + "n" + std::to_string(columns) + "k" + std::to_string(kDepthBytes / a.bytes());
  if (sum.bits != 32 || !a.is_float() || a.bits > 16 || !s.take(shape)) throw Unsupported{};
  return {a, b};
}

Action decode_async_product(Statement& s) {
  const std::pair<Type, Type> types = take_form(s, 64);
  const bool is_a_shared = s.operands.at(1).registers.size() == 1;
  const bool may_cross = types.first.bits == 16;
  const int across_a = may_cross && is_a_shared ? s.reg(6) : -1;
  const int across_b = may_cross ? s.reg(is_a_shared ? 7 : 6) : -1;
  return with_all_lanes([=, sums = s.operands[0].registers, left = s.operands[1].registers, right = s.reg(2),
                         adds = s.reg(3), sign_a = s.reg(4), sign_b = s.reg(5)](Warp& warp, u32) {
    const Thread& t = warp.lanes[0];
    std::optional<SharedOperand> a;
    if (is_a_shared)
      a.emplace(warp, left[0], across_a >= 0 && t.holds(across_a), t.index / kLanes % 4 * kWarpRows, kWarpRows);
    SharedOperand b(warp, right, across_b >= 0 && t.holds(across_b), 0, 2 * sums.size());
    if (!b.is_all_fenced()) throw Fault("a wgmma reads what a thread has stored, with no fence.proxy.async between");
    multiply(warp, a ? a->lines(types.first, 1) : lines_in_registers(warp, left, types.first),
             b.lines(types.second, t[sign_a] == t[sign_b] ? 1 : -1), kDepthBytes / types.first.bytes(), sums,
             t.holds(adds) ? sums : std::vector<int>{}, kSumMark + warp.products.committed);
    warp.product_trail = warp.product_trail * 31 + t.pc;
    warp.products.add([&warp, &sums, a = std::move(a), b = std::move(b)] { finish_product(warp, a, b, sums); });
  });
}

// Lane 8 * m + r names row r of matrix m, and lane 4 * r + c holds that row's elements 2 * c and 2 * c + 1.
Action decode_matrix_move(Statement& s) {
  const bool loads = s.name == "ldmatrix";
  const bool transposes = s.take("trans");
  if (s.take_one_of({"shared", "shared::cta"}) < 0) throw Unsupported{};
  s.ignore({"m8n8", "x1", "x2", "x4", "b16"});
  return with_all_lanes(
      [=, at = s.operands.at(loads ? 1 : 0), registers = s.operands.at(loads ? 0 : 1).registers](Warp& warp, u32) {
        std::array<u8*, kLanes> rows{};
        for (u64 lane = 0; lane < 8 * registers.size(); ++lane) {
          const Thread& t = warp.lanes[lane];
          const SharedPlace place = own_shared_place(t, t.address(at), kChunk, kChunk);
          if (!loads) note_store(t, place);
          rows.at(lane) = place.data();
        }
        for (u64 element = 0; element < 64 * registers.size(); ++element) {
          const u64 row = element / 8 % 8;
          const u64 column = element % 8;
          u8* held = reinterpret_cast<u8*>(&warp.lanes[4 * row + column / 2][registers[element / 64]]) + column % 2 * 2;
          u8* stored = rows[element / 64 * 8 + (transposes ? column : row)] + 2 * (transposes ? row : column);
          std::memcpy(loads ? held : stored, loads ? stored : held, 2);
        }
      });
}

}  // namespace

bool is_unfinished_sum(const Warp& warp, u64 contents) {
  return (contents >> 32) - kSumMark - warp.products.finished <= warp.products.committed - warp.products.finished;
}

Action decode_tensor_core(Statement& s) {
  if (s.name != "wgmma" && s.name != "mma" && s.name != "ldmatrix" && s.name != "stmatrix") return {};
  s.ignore({"sync", "aligned"});
  if (s.name == "mma") {
    const std::pair<Type, Type> types = take_form(s, kWarpRows);
    s.ignore({"row", "col", "f32"});
    return with_all_lanes([types, operands = s.operands](Warp& warp, u32) {
      multiply(warp, lines_in_registers(warp, operands[1].registers, types.first),
               lines_in_registers(warp, operands[2].registers, types.second), kDepthBytes / types.first.bytes(),
               operands[0].registers, operands[3].registers, 0);
    });
  }
  if (s.name != "wgmma") return decode_matrix_move(s);
  if (s.take("mma_async")) return decode_async_product(s);
  if (s.take("fence")) return with_all_lanes([](Warp&, u32) {});
  if (s.take("commit_group")) return with_all_lanes([](Warp& warp, u32) { ++warp.products.committed; });
  if (!s.take("wait_group")) throw Unsupported{};
  return with_all_lanes([latest = s.reg(0)](Warp& warp, u32) { warp.products.finish_all_but(warp.lanes[0][latest]); });
}

}  // namespace simulator
