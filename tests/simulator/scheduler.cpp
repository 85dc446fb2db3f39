// Runs a launch. The seed decides the order of clusters, warps and lanes, which of them lag, and when copies land.
#include <cstring>
#include <numeric>
#include <random>

#include "machine.h"

namespace simulator {
namespace {

using State = Thread::State;
using Dims = std::array<u32, 3>;

constexpr u64 kMostSharedBytes = 227 * 1024;
constexpr u32 kMostClusterBlocks = 16;
constexpr u64 kMostSteps = 50'000'000;  // of one thread, after which it is taken to loop for ever
constexpr int kStepsInTurn = 4096;

u32 volume(Dims sizes) { return sizes[0] * sizes[1] * sizes[2]; }
Dims place_in(Dims sizes, u32 number) {
  return {number % sizes[0], number / sizes[0] % sizes[1], number / sizes[0] / sizes[1]};
}

std::string name_of(const Block& block) {
  return "block (" + std::to_string(block.index[0]) + ", " + std::to_string(block.index[1]) + ", " +
         std::to_string(block.index[2]) + ")";
}

class ClusterRun {
 public:
  ClusterRun(Cluster cluster, Dims index, int start, std::vector<u64>& registers, std::minstd_rand& random)
      : cluster_(std::move(cluster)), program_(cluster_.program), random_(random) {
    const Launch& launch = cluster_.launch;
    cluster_.blocks.resize(volume(launch.cluster));
    cluster_.live_threads = cluster_.missing_at_barrier = volume(launch.cluster) * launch.threads;
    registers.resize(cluster_.live_threads * program_.registers.size());
    for (u32 rank = 0; rank < cluster_.blocks.size(); ++rank) {
      Block& block = cluster_.blocks[rank];
      block.cluster = &cluster_;
      block.rank = rank;
      for (int dim = 0; dim < 3; ++dim)
        block.index[dim] = index[dim] * launch.cluster[dim] + place_in(launch.cluster, rank)[dim];
      start_block(block, start, &registers[u64{rank} * launch.threads * program_.registers.size()]);
    }
  }

  void run() {
    for (u64 round = 0; cluster_.live_threads > 0; ++round) {
      if (round % 256 == 0) choose_paces();
      bool can_go_on = false;
      for (Warp* warp : warps_) {
        if (!wake(*warp)) continue;
        can_go_on = true;
        if (random_() % (1U << warp->sloth) == 0) take_turn(*warp);
      }
      if (!can_go_on && cluster_.deliveries.empty()) report_deadlock();
      if (!can_go_on || random_() % (1U << delivery_sloth_) == 0) land_some();
    }
  }

 private:
  void start_block(Block& block, int start, u64* registers) {
    const Launch& launch = cluster_.launch;
    block.shared.assign(program_.shared_end + launch.shared_bytes, kGarbageByte);
    block.stores.resize(block.shared.size() / kChunk + 1);
    block.threads.resize(launch.threads);
    block.live_warps = (launch.threads + kLanes - 1) / kLanes;
    block.warps.resize(block.live_warps);
    for (u32 index = 0; index < launch.threads; ++index) {
      Thread& t = block.threads[index];
      t.index = index;
      t.block = &block;
      t.warp = &block.warps[index / kLanes];
      t.warp->lanes = {&t - index % kLanes, index % kLanes + 1};
      t.warp->live |= 1U << index % kLanes;
      t.pc = start;
      t.may_touch_global = launch.starts_early == 0;
      t.local.assign(program_.local_bytes, kGarbageByte);
      t.registers = registers + index * program_.registers.size();
      const std::array<u64, kSpecialRegisters.size()> special{index,
                                                              0,
                                                              0,
                                                              launch.threads,
                                                              1,
                                                              1,
                                                              block.index[0],
                                                              block.index[1],
                                                              block.index[2],
                                                              launch.grid[0],
                                                              launch.grid[1],
                                                              launch.grid[2],
                                                              index % kLanes,
                                                              block.rank,
                                                              cluster_.blocks.size()};
      std::ranges::copy(program_.registers, t.registers);
      std::ranges::copy(special, t.registers);
      for (const int reg : program_.shared_addresses) t[reg] |= block.rank << kRankShift;
    }
    for (Warp& warp : block.warps) warps_.push_back(&warp);
  }

  // A few blocks, warps and lanes fall far behind, so that the others run as far ahead as the barriers let them.
  void choose_paces() {
    std::ranges::shuffle(warps_, random_);
    const Block* late = &cluster_.blocks[random_() % cluster_.blocks.size()];
    const u32 lateness = cluster_.blocks.size() > 1 && random_() % 2 == 0 ? 5 : 0;
    for (Warp* warp : warps_) {
      warp->sloth = std::max<u32>(random_() % 4 == 0 ? random_() % 7 : 0, warp->lanes[0].block == late ? lateness : 0);
      warp->stragglers = random_() % 4 == 0 ? random_() : 0;
    }
    delivery_sloth_ = random_() % 8;
  }

  void land_some() {
    std::vector<Delivery>& deliveries = cluster_.deliveries;
    for (u64 count = (deliveries.size() + 7) / 8; count > 0; --count) {
      std::swap(deliveries[random_() % deliveries.size()], deliveries.back());
      blaming(*deliveries.back().sender, deliveries.back().pc, deliveries.back().land);
      deliveries.pop_back();
    }
  }

  // Whether any lane can run.
  static bool wake(Warp& warp) {
    bool can_run = false;
    for (Thread& t : warp.lanes) {
      if (t.state == State::Sleeping && *t.watched != t.seen) t.state = State::Running;
      can_run |= t.state == State::Running;
    }
    return can_run;
  }

  void take_turn(Warp& warp) {
    const u64 count = warp.lanes.size();
    const u64 first = random_();
    const u64 stride = random_() % 2 == 0 ? 1 : count - 1;
    const u32 held_back = random_() % 8 == 0 ? 0 : warp.stragglers;
    for (u64 turn = 0; turn < count; ++turn) {
      Thread& t = warp.lanes[(first + turn * stride) % count];
      if (t.state == State::Running && (held_back >> t.index % kLanes & 1) == 0) blaming(t, t.pc, [&] { run_lane(t); });
    }
    for (const Thread& t : warp.lanes) {
      if (t.state == State::Gathering) blaming(t, t.pc, [&] { run_if_gathered(t); });
    }
  }

  void run_lane(Thread& t) {
    const Warp& warp = *t.warp;
    const bool awaits_sums = !warp.products.unfinished.empty();
    for (int step = 0; step < kStepsInTurn && t.state == State::Running; ++step, ++t.steps) {
      const Instruction& instruction = program_.code[t.pc++];
      if (t.holds(instruction.guard) == instruction.is_guard_negated) continue;
      if (awaits_sums &&
          std::ranges::any_of(instruction.used, [&](int reg) { return is_unfinished_sum(warp, t[reg]); })) {
        throw Fault("a wgmma's sum is used before its wait");
      }
      instruction.action(t);
    }
    if (t.steps > kMostSteps) throw Fault("the thread seems to loop for ever");
    if (t.state == State::Exited) retire(t);
  }

  static void run_if_gathered(const Thread& first) {
    Warp& warp = *first.warp;
    const u32 lanes = first.partners & warp.live;
    for (u32 left = lanes; left != 0; left &= left - 1) {
      const Thread& t = warp.lanes[std::countr_zero(left)];
      if (t.state != State::Gathering || t.partners != first.partners || t.gathered_action != first.gathered_action)
        return;
    }
    for (u32 left = lanes; left != 0; left &= left - 1) warp.lanes[std::countr_zero(left)].state = State::Running;
    if (first.gathered_action != nullptr) (*first.gathered_action)(warp, lanes);
  }

  void retire(const Thread& t) {
    Block& block = *t.block;
    if (!t.bulk_stores.unfinished.empty())
      throw Fault("the thread exits while a TMA store may still read shared memory");
    if (!t.warp->products.unfinished.empty()) throw Fault("the thread exits before the wait for a wgmma");
    --cluster_.live_threads;
    t.warp->live &= ~(1U << t.index % kLanes);
    if (t.warp->live == 0) --block.live_warps;
    excuse_from_barriers(t);
    if (block.live_warps > 0) return;
    for (const Delivery& delivery : cluster_.deliveries) {
      if (delivery.block == &block)
        throw Fault("the block exits with a copy still to land in it, from " + place_of(*delivery.sender, delivery.pc));
    }
    for (u64 warp = 0; warp < block.warps.size(); ++warp) {
      if (block.warps[warp].product_trail != block.warps[warp / 4 * 4].product_trail) {
        throw Fault("the warps of warpgroup " + std::to_string(warp / 4) + " did not issue the same wgmmas");
      }
    }
  }

  // `pc` is past the instruction.
  [[nodiscard]] std::string place_of(const Thread& t, int pc) const {
    const int line = program_.code[pc - 1].line;
    const std::string& text = program_.lines[line];
    return name_of(*t.block) + ", thread " + std::to_string(t.index) + ", PTX line " + std::to_string(line + 1) + ": " +
           text.substr(text.find_first_not_of(" \t"), 160);
  }

  template <class Work>
  void blaming(const Thread& t, const int& pc, const Work& work) const {
    try {
      work();
    } catch (const Fault& fault) {
      throw Fault(std::string(fault.what()) + "\n  in " + place_of(t, pc));
    }
  }

  [[noreturn]] void report_deadlock() const {
    std::string message = "deadlock: no thread can go on. The first of each run of threads that wait alike:";
    for (const Block& block : cluster_.blocks) {
      const Thread* before = nullptr;
      for (const Thread& t : block.threads) {
        if (t.state == State::Exited || (before != nullptr && before->pc == t.pc && before->watched == t.watched))
          continue;
        before = &t;
        message += "\n  " + place_of(t, t.pc);
        for (const auto& [offset, barrier] : block.phase_barriers) {
          if (t.state != State::Sleeping || t.watched != &barrier.phases) continue;
          message += "\n    the mbarrier at byte " + std::to_string(offset - kSharedStart) + " is in phase " +
                     std::to_string(barrier.phases) + ", and lacks " + std::to_string(barrier.missing) +
                     " arrivals and " + std::to_string(barrier.missing_bytes) + " bytes";
        }
      }
    }
    throw Fault(message);
  }

  Cluster cluster_;
  const Program& program_;
  std::minstd_rand& random_;
  std::vector<Warp*> warps_;
  u32 delivery_sloth_ = 0;
};

std::vector<u8> lay_out_arguments(const Program& program, const Function& kernel, const Launch& launch) {
  const std::span sizes(launch.argument_bytes, launch.argument_count);
  if (!std::ranges::equal(kernel.parameters, sizes, {}, &Variable::bytes))
    throw Fault("the arguments do not fit the kernel's parameters");
  std::vector<u8> memory(program.parameter_bytes, kGarbageByte);
  const u8* argument = launch.arguments;
  for (const Variable& parameter : kernel.parameters) {
    std::memcpy(&memory[parameter.address - kParameterWindow], argument, parameter.bytes);
    argument += parameter.bytes;
  }
  return memory;
}

void run_launch(const Program& program, const std::string& name, const Launch& launch) {
  if (!program.functions.contains(name)) throw Fault("the module has no such kernel");
  const Function& kernel = program.functions.at(name);
  if (program.shared_end - kSharedStart + launch.shared_bytes > kMostSharedBytes)
    throw Fault("the launch has too much shared memory");
  if (launch.threads > 1024 || volume(launch.cluster) > kMostClusterBlocks)
    throw Fault("the launch's block or cluster is too large");
  Dims clusters{};
  for (int dim = 0; dim < 3; ++dim) {
    if (launch.grid[dim] % launch.cluster[dim] != 0) throw Fault("the grid is not a whole number of clusters");
    clusters[dim] = launch.grid[dim] / launch.cluster[dim];
  }
  std::vector<u8> parameters = lay_out_arguments(program, kernel, launch);
  std::seed_seq seed{launch.seed};
  std::minstd_rand random(seed);
  std::vector<u32> order(volume(clusters));
  std::iota(order.begin(), order.end(), 0);
  std::ranges::shuffle(order, random);
  std::vector<u64> registers;
  for (const u32 number : order) {
    ClusterRun({program, launch, parameters}, place_in(clusters, number), kernel.start, registers, random).run();
  }
}

}  // namespace
}  // namespace simulator

// Gives null, or the fault's message, which lasts until the next call.
extern "C" const char* simulate(const char* ptx, const char* kernel, const simulator::Launch* launch) {
  thread_local std::string message;
  try {
    simulator::run_launch(simulator::parse(ptx), kernel, *launch);
    return nullptr;
  } catch (const std::exception& error) {
    message = error.what();
    return message.c_str();
  }
}
