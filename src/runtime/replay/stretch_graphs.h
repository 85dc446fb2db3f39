// The CUDA graphs of one stretch at one set of sizes: which of them serves a run, and when to capture another.
#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "runtime/counters.h"
#include "runtime/cuda/graph.h"
#include "runtime/cuda/queue.h"
#include "runtime/gpu_steps.h"
#include "runtime/replay/sources.h"
#include "runtime/replay/stretches.h"

namespace flyback {

// Our own kernels can be patched, but a library's cannot. So a recording serves any run in which the library calls
// that it captured have the same addresses, and those that were seen to move are left between its graphs.
class StretchGraphs {
 public:
  // One run of the stretch, whose buffers all have their addresses.
  struct Turn {
    GpuSteps& steps;
    const RunValues& values;
    Host& host;
    void* stream;
    std::byte* arena;  // of arena_bytes()
    RunCounts& counts;
    std::uint64_t time = 0;  // it grows from turn to turn
  };

  struct Outcome {
    std::size_t replayed_steps = 0;
    bool has_captured = false;
    std::string failure;  // of a capture or a replay. The work was queued all the same
  };

  StretchGraphs(const PreparedPlan& program, const Span& span, Stretch stretch);
  StretchGraphs(StretchGraphs&&) = default;  // NOLINT(performance-noexcept-move-constructor): a deque's may throw

  [[nodiscard]] const Stretch& stretch() const { return stretch_; }
  // With the libraries' workspace, which is learnt from the first run.
  [[nodiscard]] std::int64_t arena_bytes() const;

  // Queues the stretch's work. A capture comes after that, so the GPU is busy meanwhile and the libraries are set up.
  Outcome launch(const Turn& turn, bool may_capture);
  // Queues it plainly, and captures graphs that are thrown away.
  Outcome launch_and_try_capture(const Turn& turn);

  [[nodiscard]] std::size_t recordings() const { return recordings_.size(); }
  // Of the recording that was used longest ago. There must be one.
  [[nodiscard]] std::uint64_t oldest_use() const { return recordings_.back().last_use; }
  void drop_oldest() { recordings_.pop_back(); }

 private:
  // A part of Stretch::work.
  struct Piece {
    std::size_t begin;
    std::size_t end;
    bool is_captured;
    std::unique_ptr<CudaGraph> graph = nullptr;
    RunCounts counts = {};
  };

  struct KernelNode {
    CudaGraph* graph = nullptr;  // null unless the step is a kernel of ours in a graph
    CudaDriver::Node node = nullptr;
  };

  struct Recording {
    const void* stream = nullptr;
    Snapshot snapshot;                // what its graphs hold
    std::vector<std::size_t> pinned;  // the sources of the library calls in its graphs
    std::vector<Piece> pieces;
    std::vector<KernelNode> nodes;  // by place in Stretch::work
    int cost = 0;                   // with nothing to patch
    std::uint64_t last_use = 0;
    std::uint64_t costly_uses = 0;
  };

  struct Miss {
    const void* stream;
    Snapshot snapshot;
  };

  [[nodiscard]] bool is_cheap(int cost) const;
  bool looks_for_better(int cost);
  [[nodiscard]] int cost_of(std::span<const Piece> pieces) const;
  void find_changes(const Snapshot& earlier);
  int choose_recording(const void* stream);
  void replay(const Turn& turn, GpuQueue& queue, Outcome& outcome);
  void issue(std::size_t begin, std::size_t end, const Turn& turn, GpuQueue& queue) const;

  [[nodiscard]] const Miss* nearest_miss(const void* stream) const;
  void note_miss(const void* stream);
  [[nodiscard]] std::vector<Piece> cut_around_changes() const;
  [[nodiscard]] int patches_in(std::span<const Piece> pieces) const;
  std::optional<Recording> capture(std::vector<Piece> pieces, const Turn& turn, std::span<std::byte> workspace,
                                   Outcome& outcome) const;

  std::shared_ptr<Gpu> gpu_;
  Stretch stretch_;
  Sources sources_;
  std::vector<bool> is_library_call_;  // by place in Stretch::work
  int plain_cost_ = 0;
  std::int64_t workspace_bytes_ = 0;
  int arena_moves_ = 0;

  std::list<Recording> recordings_;  // the one that was used last comes first
  std::deque<Miss> misses_;          // runs that no recording served well, the latest first

  Snapshot now_;
  std::vector<std::size_t> changed_;  // the steps that find_changes() found, in order
};

}  // namespace flyback
