// The state of one cluster while it runs. A launch's clusters run one after another.
#pragma once

#include <deque>
#include <span>

#include "program.h"

namespace simulator {

inline constexpr int kLanes = 32;
inline constexpr int kChunk = 16;  // the bytes that copies and tensor cores move together

struct Block;
struct Cluster;

// These two are laid out as in ptx_simulator.py.
struct Buffer {
  u64 start;
  u64 bytes;
  u64 is_written;
};

struct Launch {
  std::array<u32, 3> grid;
  std::array<u32, 3> cluster;
  u32 threads;
  u32 shared_bytes;
  u32 starts_early;
  u32 seed;
  const Buffer* buffers;
  u64 buffer_count;
  const u8* arguments;  // end to end
  const u64* argument_bytes;
  u64 argument_count;
};

// Work that is committed in groups, and ends no sooner than a wait demands.
struct AsyncGroups {
  std::deque<std::pair<u64, std::function<void()>>> unfinished;  // each with its group's number
  u64 committed = 0;
  u64 finished = 0;

  void add(std::function<void()> finish) { unfinished.emplace_back(committed, std::move(finish)); }
  void finish_all_but(u64 latest) {
    if (committed - finished > latest) finished = committed - latest;
    for (; !unfinished.empty() && unfinished.front().first < finished; unfinished.pop_front()) {
      unfinished.front().second();
    }
  }
};

struct Thread {
  enum class State : u8 { Running, Gathering, Sleeping, Exited };
  struct Call {
    int return_to;
    const Function* callee;
    u64 result_address;
  };

  u64* registers = nullptr;
  int pc = 0;  // of the next instruction
  State state = State::Running;
  bool carry = false;
  bool may_touch_global = true;
  u32 index = 0;
  Warp* warp = nullptr;
  Block* block = nullptr;
  std::vector<u8> local;
  std::vector<Call> calls;
  u64 steps = 0;

  u32 partners = 0;  // the lanes that it is gathering with, and what they will do
  const WarpAction* gathered_action = nullptr;
  const u64* watched = nullptr;  // the count of phases that it sleeps on, and what that was
  u64 seen = 0;
  int failed_poll = -1;
  u64 cluster_arrivals = 0;
  u64 cluster_waits = 0;

  u64 fenced_at = 0;  // by the cluster's clock
  AsyncGroups copies;
  AsyncGroups bulk_stores;

  u64& operator[](int reg) const { return registers[reg]; }
  [[nodiscard]] u32 word(int reg) const { return static_cast<u32>(registers[reg]); }
  [[nodiscard]] bool holds(int predicate) const { return (registers[predicate] & 1) != 0; }
  [[nodiscard]] u64 address(const Operand& operand) const { return registers[operand.registers[0]] + operand.offset; }
  void sleep_on(const u64& phases) {
    state = State::Sleeping;
    watched = &phases;
    seen = phases;
  }
};

struct Warp {
  std::span<Thread> lanes;
  u32 live = 0;
  AsyncGroups products;
  u64 product_trail = 0;  // a hash of the wgmmas that it has issued
  u32 sloth = 0;          // it takes one turn in 2^sloth
  u32 stragglers = 0;     // lanes that sit most of those out
};

// An mbarrier.
struct PhaseBarrier {
  i64 expected = 0;
  i64 missing = 0;
  i64 missing_bytes = 0;
  u64 phases = 0;

  void count(i64 arrivals, i64 bytes);
};

struct NumberedBarrier {
  u32 expected = 0;  // 0 for all the threads that have not exited
  u32 arrived = 0;
  u64 phases = 0;
};

struct Block {
  // The last ordinary store to a chunk of shared memory, unless a bulk copy has landed on it since.
  struct Store {
    const Thread* by = nullptr;
    u64 at = 0;
  };

  Cluster* cluster = nullptr;
  std::array<u32, 3> index{};
  u32 rank = 0;
  std::vector<Thread> threads;
  std::vector<Warp> warps;
  u32 live_warps = 0;
  std::vector<u8> shared;
  std::vector<Store> stores;
  std::map<u32, PhaseBarrier> phase_barriers;
  std::array<NumberedBarrier, 16> numbered_barriers;
};

// Bytes on their way to a block's shared memory, which a barrier there counts.
struct Delivery {
  Block* block;
  const Thread* sender;
  int pc;  // as the sender had it
  std::function<void()> land;
};

struct Cluster {
  const Program& program;
  const Launch& launch;
  std::vector<u8>& parameters;
  std::vector<Block> blocks = {};
  std::vector<Delivery> deliveries = {};
  u32 live_threads = 0;
  u32 missing_at_barrier = 0;
  u64 barrier_phases = 0;
  u64 clock = 0;  // counts ordinary stores to shared memory
};

// memory.cpp. Each of these checks the range, and the alignment if it takes one.

enum class Access : u8 { Read, Write };

struct SharedPlace {
  Block* block;
  u32 offset;

  [[nodiscard]] u8* data() const { return block->shared.data() + offset; }
};

SharedPlace shared_place(const Thread& thread, u32 address, u64 bytes, u64 alignment);
// The same where the instruction cannot reach another block of the cluster.
SharedPlace own_shared_place(const Thread& thread, u32 address, u64 bytes, u64 alignment);
u8* global_data(const Thread& thread, u64 address, u64 bytes, u64 alignment, Access access);
u8* generic_data(Thread& thread, u64 address, u64 bytes, u64 alignment, Access access);
void note_store(const Thread& thread, SharedPlace place);
// Whether fence.proxy.async has come after the chunk's last ordinary store, in the thread that stored or in `reader`.
bool is_fenced(const Thread& reader, u32 offset);

// As TMA and wgmma permute the chunks of rows that are `span` bytes long. A span of 16 leaves them in place.
constexpr u32 swizzled(u32 offset, u32 span) { return offset ^ (offset >> 3 & (span - kChunk)); }

// control.cpp

inline constexpr int kWholeWarp = -1;

// Runs `action` once all the lanes that the register `mask` names have come, but for those that have exited.
// With no action, they may meet from different instructions.
Action with_warp(WarpAction action, int mask = kWholeWarp);

// barriers.cpp

PhaseBarrier& barrier_at(SharedPlace place);
// The barriers that wait for all threads stop waiting for this one, which has just exited.
void excuse_from_barriers(const Thread& thread);

// tensor_cores.cpp

// Whether a register's contents come from a wgmma that the warp has not waited for.
bool is_unfinished_sum(const Warp& warp, u64 contents);

}  // namespace simulator
