// Loads, stores and atomics, and the checks on every access.
#include <cstring>

#include "machine.h"

namespace simulator {
namespace {

std::string described(const char* space, u64 bytes) {
  return "an access of " + std::to_string(bytes) + " bytes to " + space + " memory";
}

void check_alignment(const char* space, u64 address, u64 bytes, u64 alignment) {
  if (address % alignment == 0) return;
  throw Fault(described(space, bytes) + " is misaligned: it is " + std::to_string(address % alignment) +
              " past a multiple of " + std::to_string(alignment));
}

bool is_within(u64 address, u64 bytes, u64 start, u64 size) {
  return address - start <= size && bytes <= size - (address - start);
}

u8* private_data(const char* space, std::vector<u8>& memory, u64 offset, u64 bytes, u64 alignment) {
  if (!is_within(offset, bytes, 0, memory.size())) throw Fault(described(space, bytes) + " is out of range");
  check_alignment(space, offset, bytes, alignment);
  return memory.data() + offset;
}

// An instruction's address, with the state space that it names.
class Reference {
 public:
  Reference(Statement& s, std::size_t operand)
      : base_(s.reg(operand)),
        offset_(s.operands[operand].offset),
        space_(s.take_one_of({"shared", "shared::cta", "shared::cluster", "global"})) {
    s.ignore({"param", "local", "const", "nc", "volatile", "weak", "relaxed", "acquire", "release", "acq_rel", "cta",
              "cluster", "gpu", "sys", "ca", "cg", "cs"});
  }

  u8* data(Thread& t, u64 bytes, Access access) const {
    const u64 address = t[base_] + offset_;
    if (space_ < 0) return generic_data(t, address, bytes, bytes, access);
    if (space_ == kGlobal) return global_data(t, address, bytes, bytes, access);
    const SharedPlace place = (space_ == kOfCluster ? shared_place : own_shared_place)(t, address, bytes, bytes);
    if (access == Access::Write) note_store(t, place);
    return place.data();
  }

 private:
  static constexpr int kOfCluster = 2;
  static constexpr int kGlobal = 3;
  int base_;
  i64 offset_;
  int space_;
};

Action decode_load_or_store(Statement& s) {
  const bool loads = s.name == "ld";
  const Reference reference(s, loads ? 1 : 0);
  const Type type = s.take_type();
  s.ignore({"v2", "v4"});
  return [=, registers = s.operands.at(loads ? 0 : 1).registers](Thread& t) {
    u8* data = reference.data(t, registers.size() * type.bytes(), loads ? Access::Read : Access::Write);
    for (const int reg : registers) {
      if (loads) {
        std::memcpy(&t[reg], data, type.bytes());
        t[reg] = type.extend(t[reg]);
      } else {
        std::memcpy(data, &t[reg], type.bytes());
      }
      data += type.bytes();
    }
  };
}

Action decode_atomic(Statement& s) {
  enum Change : u8 { Add, Least, Most, Swap, SwapIfEqual };
  const std::size_t first = s.name == "atom" ? 1 : 0;
  const Reference reference(s, first);
  const int change = s.take_one_of({"add", "min", "max", "exch", "cas"});
  const Type type = s.take_type();
  return [=, d = s.reg(0), b = s.reg(first + 1), c = s.reg_or(first + 2, kTrue)](Thread& t) {
    u8* data = reference.data(t, type.bytes(), Access::Write);
    u64 old = 0;
    std::memcpy(&old, data, type.bytes());
    old = type.extend(old);
    u64 next = type.extend(t[b]);
    const bool is_less = type.is_signed ? static_cast<i64>(next) < static_cast<i64>(old) : next < old;
    if (change == Add) next = type.is_float() ? type.word_of(type.value_of(old) + type.value_of(next)) : old + next;
    if ((change == Least && !is_less) || (change == Most && is_less)) next = old;
    if (change == SwapIfEqual) next = next == old ? t[c] : old;
    std::memcpy(data, &next, type.bytes());
    if (first == 1) t[d] = old;
  };
}

}  // namespace

SharedPlace shared_place(const Thread& thread, u32 address, u64 bytes, u64 alignment) {
  std::vector<Block>& blocks = thread.block->cluster->blocks;
  const u32 rank = address >> kRankShift;
  const u32 offset = address & low_bits(kRankShift);
  const u64 size = thread.block->shared.size() - kSharedStart;
  if (rank >= blocks.size()) throw Fault(described("shared", bytes) + " is out of range of the cluster");
  if (!is_within(offset, bytes, kSharedStart, size)) {
    throw Fault(described("shared", bytes) + " is out of range: at byte " + std::to_string(i64{offset} - kSharedStart) +
                " of " + std::to_string(size));
  }
  if (blocks[rank].live_warps == 0) {
    throw Fault(described("shared", bytes) + " is to the block of rank " + std::to_string(rank) + ", which has exited");
  }
  check_alignment("shared", offset, bytes, alignment);
  return {&blocks[rank], offset};
}

SharedPlace own_shared_place(const Thread& thread, u32 address, u64 bytes, u64 alignment) {
  const SharedPlace place = shared_place(thread, address, bytes, alignment);
  if (place.block != thread.block)
    throw Fault(described("shared", bytes) + " is to another block, which it cannot reach");
  return place;
}

u8* global_data(const Thread& thread, u64 address, u64 bytes, u64 alignment, Access access) {
  const Cluster& cluster = *thread.block->cluster;
  const std::span buffers(cluster.launch.buffers, cluster.launch.buffer_count);
  check_alignment("global", address, bytes, alignment);
  bool is_inside = false;
  for (const Buffer& buffer : buffers) {
    if (!is_within(address, bytes, buffer.start, buffer.bytes)) continue;
    if (!thread.may_touch_global) throw Fault(described("global", bytes) + " comes before griddepcontrol.wait");
    if (access == Access::Read || buffer.is_written != 0) return reinterpret_cast<u8*>(address);
    is_inside = true;
  }
  if (is_inside) throw Fault("a write to a buffer that is not marked as written");
  for (const std::vector<u8>& table : cluster.program.tables) {
    if (is_within(address, bytes, reinterpret_cast<u64>(table.data()), table.size()))
      return reinterpret_cast<u8*>(address);
  }
  std::string message = described("global", bytes) + " is outside the launch's buffers";
  const auto distance = [&](const Buffer& b) {
    return address < b.start ? b.start - address : address + bytes - b.start - b.bytes;
  };
  if (const auto near = std::ranges::min_element(buffers, {}, distance); near != buffers.end()) {
    message += ": at byte " + std::to_string(static_cast<i64>(address - near->start)) + " of the nearest, number " +
               std::to_string(near - buffers.begin()) + ", which has " + std::to_string(near->bytes);
  }
  throw Fault(message);
}

u8* generic_data(Thread& thread, u64 address, u64 bytes, u64 alignment, Access access) {
  const u64 offset = address & low_bits(60);
  switch (address - offset) {
    case kLocalWindow: return private_data("local", thread.local, offset, bytes, alignment);
    case kParameterWindow:
      if (access == Access::Write) throw Fault("a write to the kernel's parameters");
      return private_data("parameter", thread.block->cluster->parameters, offset, bytes, alignment);
    case kSharedWindow: {
      const SharedPlace place = shared_place(thread, offset, bytes, alignment);
      if (access == Access::Write) note_store(thread, place);
      return place.data();
    }
    default: return global_data(thread, address, bytes, alignment, access);
  }
}

void note_store(const Thread& thread, SharedPlace place) {
  place.block->stores[place.offset / kChunk] = {&thread, ++thread.block->cluster->clock};
}

bool is_fenced(const Thread& reader, u32 offset) {
  const Block::Store& store = reader.block->stores[offset / kChunk];
  return store.by == nullptr || std::max(store.by->fenced_at, reader.fenced_at) >= store.at;
}

Action decode_memory(Statement& s) {
  if (s.name == "ld" || s.name == "st") return decode_load_or_store(s);
  if (s.name == "atom" || s.name == "red") return decode_atomic(s);
  if (s.name == "cvta") {
    const bool is_shared = s.take_one_of({"shared", "shared::cta", "shared::cluster"}) >= 0;
    const u64 window = !is_shared ? 0 : s.take("to") ? -kSharedWindow : kSharedWindow;
    s.ignore({"to", "global", "local", "param", "const", "u64"});
    return [window, d = s.reg(0), from = s.operands.at(1)](Thread& t) { t[d] = t.address(from) + window; };
  }
  if (s.name == "mapa") {
    s.ignore({"shared::cluster", "u32", "u64"});
    return [d = s.reg(0), from = s.operands.at(1), rank = s.reg(2)](Thread& t) {
      t[d] = (t.address(from) & ~(u64{0xff} << kRankShift)) | std::min(t.word(rank), 0xffU) << kRankShift;
    };
  }
  if (s.name == "fence" || s.name == "membar") {
    const bool is_for_copies = s.take("proxy") && s.take("async") && !s.take("global");
    s.modifiers.clear();  // every store is seen at once, so no other fence has anything to do
    return [is_for_copies](Thread& t) {
      if (is_for_copies) t.fenced_at = t.block->cluster->clock;
    };
  }
  return {};
}

}  // namespace simulator
