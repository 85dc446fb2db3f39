// The barriers of a warp, a block and a cluster, and those in shared memory.
#include "machine.h"

namespace simulator {
namespace {

constexpr i64 kMostCounted = (1 << 20) - 1;

void release_if_complete(NumberedBarrier& barrier, const Block& block) {
  if (barrier.arrived == 0 || barrier.arrived < (barrier.expected > 0 ? barrier.expected : kLanes * block.live_warps))
    return;
  barrier.arrived = 0;
  ++barrier.phases;
}

void arrive_at_cluster(Cluster& cluster) {
  if (--cluster.missing_at_barrier > 0) return;
  cluster.missing_at_barrier = cluster.live_threads;
  ++cluster.barrier_phases;
}

// A warp counts as 32 threads, however many of them are left.
Action decode_numbered_barrier(Statement& s) {
  const bool waits = s.take_one_of({"sync", "arrive"}) == 0;
  s.ignore({"cta", "aligned"});
  return with_warp([waits, number = s.reg(0), count = s.reg_or(1, -1)](Warp& warp, u32 lanes) {
    const Thread& first = warp.lanes[std::countr_zero(lanes)];
    if (first.word(number) >= first.block->numbered_barriers.size()) throw Fault("there is no barrier of this number");
    NumberedBarrier& barrier = first.block->numbered_barriers[first.word(number)];
    const u32 expected = count < 0 ? 0 : first.word(count);
    if (expected % kLanes != 0) throw Fault("a barrier's count is not a multiple of 32");
    if (barrier.arrived > 0 && barrier.expected != expected) throw Fault("warps disagree on a barrier's count");
    barrier.expected = expected;
    barrier.arrived += kLanes;
    for (Thread& t : warp.lanes) {
      if (waits && t.state != Thread::State::Exited) t.sleep_on(barrier.phases);
    }
    release_if_complete(barrier, *first.block);
  });
}

Action decode_cluster_barrier(Statement& s) {
  s.ignore({"relaxed", "release", "acquire", "aligned"});
  if (s.take_one_of({"arrive", "wait"}) == 0) {
    return [](Thread& t) {
      if (t.cluster_arrivals++ > t.cluster_waits)
        throw Fault("a second arrival at the cluster's barrier, with no wait");
      arrive_at_cluster(*t.block->cluster);
    };
  }
  return [](Thread& t) {
    if (t.cluster_waits++ == t.cluster_arrivals) throw Fault("a wait at the cluster's barrier, with no arrival");
    if (t.block->cluster->barrier_phases < t.cluster_waits) t.sleep_on(t.block->cluster->barrier_phases);
  };
}

Action decode_phase_barrier(Statement& s) {
  const int space = s.take_one_of({"shared", "shared::cta", "shared::cluster"});
  if (space < 0) throw Unsupported{};
  const auto locate = [place_of = space == 2 ? shared_place : own_shared_place](const Thread& t, const Operand& at) {
    return place_of(t, t.address(at), 8, 8);
  };
  s.ignore({"b64", "relaxed", "release", "acquire", "cta", "cluster"});
  if (s.take("init")) {
    return [locate, at = s.operands.at(0), count = s.reg(1)](Thread& t) {
      if (t.word(count) == 0 || t.word(count) > kMostCounted) throw Fault("an mbarrier's count is out of range");
      const SharedPlace place = locate(t, at);
      place.block->phase_barriers[place.offset] = {t.word(count), t.word(count)};
    };
  }
  if (s.take("arrive")) {
    return [locate, expects = s.take("expect_tx"), at = s.operands.at(1), count = s.reg_or(2, kTrue)](Thread& t) {
      barrier_at(locate(t, at)).count(expects ? 1 : t.word(count), expects ? t.word(count) : 0);
    };
  }
  if (s.take("expect_tx")) {
    return [locate, at = s.operands.at(0), bytes = s.reg(1)](Thread& t) {
      barrier_at(locate(t, at)).count(0, t.word(bytes));
    };
  }
  if (s.take_one_of({"try_wait", "test_wait"}) < 0 || !s.take("parity")) throw Unsupported{};
  return [locate, d = s.reg(0), at = s.operands.at(1), parity = s.reg(2)](Thread& t) {
    const PhaseBarrier& barrier = barrier_at(locate(t, at));
    const bool has_ended = barrier.phases % 2 != t[parity] % 2;
    t[d] = has_ended ? 1 : 0;
    // A second failure in one place is a spin, which need not go on until the phase changes.
    if (!has_ended && t.failed_poll == t.pc) t.sleep_on(barrier.phases);
    t.failed_poll = has_ended ? -1 : t.pc;
  };
}

}  // namespace

void PhaseBarrier::count(i64 arrivals, i64 bytes) {
  missing -= arrivals;
  missing_bytes += bytes;
  if (missing < 0) throw Fault("more arrivals at an mbarrier than its phase expects");
  if (std::abs(missing_bytes) > kMostCounted) throw Fault("an mbarrier's count of bytes is out of range");
  if (missing > 0 || missing_bytes != 0) return;
  missing = expected;
  ++phases;
}

PhaseBarrier& barrier_at(SharedPlace place) {
  const auto found = place.block->phase_barriers.find(place.offset);
  if (found == place.block->phase_barriers.end()) throw Fault("an mbarrier is used before mbarrier.init");
  return found->second;
}

void excuse_from_barriers(const Thread& thread) {
  Cluster& cluster = *thread.block->cluster;
  if (thread.cluster_arrivals <= cluster.barrier_phases) arrive_at_cluster(cluster);
  for (NumberedBarrier& barrier : thread.block->numbered_barriers) release_if_complete(barrier, *thread.block);
}

Action decode_barrier(Statement& s) {
  if (s.name == "mbarrier") return decode_phase_barrier(s);
  if (s.name != "bar" && s.name != "barrier") return {};
  if (s.take("warp") && s.take("sync")) return with_warp({}, s.reg(0));
  return s.take("cluster") ? decode_cluster_barrier(s) : decode_numbered_barrier(s);
}

}  // namespace simulator
