#include "runtime/replay/stretch_graphs.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <numeric>
#include <utility>
#include <variant>

#include "runtime/scratch_memory.h"
#include "support/error.h"

namespace flyback {
namespace {

// Roughly what each costs the host, in halves of a kernel's launch.
constexpr int kPatchCost = 1;
constexpr int kLaunchCost = 2;
constexpr int kGraphCost = 3;
constexpr int kLibraryCallCost = 4;

constexpr std::size_t kFewestGraphSteps = 3;
// A model's layers may share one compiled graph, and then each comes back only after all the others.
constexpr std::size_t kMostMisses = 48;
// A recording may be costly and yet the best there is, as when every kernel draws random numbers.
constexpr std::uint64_t kUsesPerSearch = 8;

// PyTorch's allocator keeps blocks of up to 1 MiB apart from larger ones. Small tensors that the caller keeps would
// take a small arena's place between calls, so one that has moved a few times asks for more than that.
constexpr int kMostArenaMoves = 4;
constexpr std::int64_t kSettledArenaBytes = (1 << 20) + 512;

}  // namespace

StretchGraphs::StretchGraphs(const PreparedPlan& program, const Span& span, Stretch stretch)
    : gpu_(program.gpu), stretch_(std::move(stretch)), sources_(*program.plan, span, stretch_) {
  for (const std::size_t step : stretch_.work) {
    is_library_call_.push_back(!std::holds_alternative<GpuLaunch>(program.steps[step]));
    plain_cost_ += is_library_call_.back() ? kLibraryCallCost : kLaunchCost;
  }
}

std::int64_t StretchGraphs::arena_bytes() const {
  const std::int64_t bytes = stretch_.arena_bytes + workspace_bytes_;
  return arena_moves_ < kMostArenaMoves ? bytes : std::max(bytes, kSettledArenaBytes);
}

StretchGraphs::Outcome StretchGraphs::launch(const Turn& turn, bool may_capture) {
  Outcome outcome;
  const void* stream = identity_of_stream(turn.stream);
  GpuQueue queue{
      turn.host, turn.stream, {turn.arena + stretch_.arena_bytes, static_cast<std::size_t>(workspace_bytes_)}};
  sources_.read(turn.values, turn.arena, turn.host, now_);
  const int cost = choose_recording(stream);
  if (cost < plain_cost_) {
    replay(turn, queue, outcome);
  } else {
    issue(0, stretch_.work.size(), turn, queue);
  }
  workspace_bytes_ = std::max(workspace_bytes_, queue.largest_workspace);
  if (!outcome.failure.empty() || !queue.workspace_sufficed() || !looks_for_better(cost)) return outcome;

  // What has changed since the most similar miss is taken to keep changing.
  if (const Miss* earlier = may_capture ? nearest_miss(stream) : nullptr) {
    find_changes(earlier->snapshot);
    std::vector<Piece> pieces = cut_around_changes();
    const int expected = cost_of(pieces) + patches_in(pieces) * kPatchCost;
    if (cost < plain_cost_ ? 2 * expected <= cost : 4 * expected <= 3 * plain_cost_) {
      if (std::optional<Recording> recording = capture(std::move(pieces), turn, queue.workspace, outcome)) {
        recordings_.push_front(std::move(*recording));
      }
    }
  }
  note_miss(stream);
  return outcome;
}

StretchGraphs::Outcome StretchGraphs::launch_and_try_capture(const Turn& turn) {
  Outcome outcome;
  GpuQueue queue{turn.host, turn.stream};
  issue(0, stretch_.work.size(), turn, queue);
  const ScratchMemory workspace(turn.host, Device::Cuda, queue.largest_workspace);
  changed_.clear();
  capture(cut_around_changes(), turn, {workspace.data(), static_cast<std::size_t>(queue.largest_workspace)}, outcome);
  return outcome;
}

// Whether there is too little left to gain from another capture.
bool StretchGraphs::is_cheap(int cost) const {
  return cost <= std::max(plain_cost_ / 8, kGraphCost + 2 * kLibraryCallCost);
}

bool StretchGraphs::looks_for_better(int cost) {
  return cost >= plain_cost_ || (!is_cheap(cost) && recordings_.front().costly_uses++ % kUsesPerSearch == 0);
}

int StretchGraphs::cost_of(std::span<const Piece> pieces) const {
  int cost = 0;
  for (const Piece& piece : pieces) {
    if (piece.is_captured) {
      cost += kGraphCost;
      continue;
    }
    for (std::size_t at = piece.begin; at < piece.end; ++at) {
      cost += is_library_call_[at] ? kLibraryCallCost : kLaunchCost;
    }
  }
  return cost;
}

void StretchGraphs::find_changes(const Snapshot& earlier) {
  changed_.clear();
  for (std::size_t source = 0; source < now_.size(); ++source) {
    if (now_[source] != earlier[source]) std::ranges::copy(sources_.users(source), std::back_inserter(changed_));
  }
  std::ranges::sort(changed_);
  changed_.erase(std::unique(changed_.begin(), changed_.end()), changed_.end());
}

// If one beats plain launches, it comes first afterwards and `changed_` is against it. Returns the run's cost.
int StretchGraphs::choose_recording(const void* stream) {
  int least = plain_cost_;
  auto best = recordings_.end();
  auto compared = best;
  for (auto each = recordings_.begin(); each != recordings_.end(); ++each) {
    const auto has_moved = [&](std::size_t source) { return now_[source] != each->snapshot[source]; };
    if (each->stream != stream || std::ranges::any_of(each->pinned, has_moved)) continue;
    find_changes(each->snapshot);
    compared = each;
    const auto patches =
        std::ranges::count_if(changed_, [&](std::size_t at) { return each->nodes[at].graph != nullptr; });
    const int cost = each->cost + static_cast<int>(patches) * kPatchCost;
    if (cost >= least) continue;
    least = cost;
    best = each;
    if (is_cheap(cost)) break;
  }
  if (best == recordings_.end()) return least;
  if (best != compared) find_changes(best->snapshot);
  recordings_.splice(recordings_.begin(), recordings_, best);
  return least;
}

void StretchGraphs::replay(const Turn& turn, GpuQueue& queue, Outcome& outcome) {
  Recording& recording = recordings_.front();
  recording.last_use = turn.time;
  try {
    for (const std::size_t at : changed_) {
      const auto [graph, node] = recording.nodes[at];
      if (graph != nullptr) turn.steps.patch(stretch_.work[at], turn.host, *graph, node);
    }
  } catch (const ToolchainError& error) {
    outcome.failure = error.what();
  } catch (...) {
    recordings_.pop_front();  // it is half patched
    throw;
  }
  recording.snapshot = now_;
  for (const Piece& piece : recording.pieces) {
    if (piece.is_captured && outcome.failure.empty()) {
      try {
        piece.graph->launch(turn.stream);
        turn.counts += piece.counts;
        outcome.replayed_steps += piece.end - piece.begin;
        continue;
      } catch (const ToolchainError& error) {
        outcome.failure = error.what();
      }
    }
    issue(piece.begin, piece.end, turn, queue);
  }
}

void StretchGraphs::issue(std::size_t begin, std::size_t end, const Turn& turn, GpuQueue& queue) const {
  for (std::size_t at = begin; at < end; ++at) turn.steps.issue(stretch_.work[at], queue, turn.counts);
}

const StretchGraphs::Miss* StretchGraphs::nearest_miss(const void* stream) const {
  const Miss* nearest = nullptr;
  std::size_t least = 0;
  for (const Miss& miss : misses_) {
    if (miss.stream != stream) continue;
    std::size_t distance = std::transform_reduce(now_.begin(), now_.end(), miss.snapshot.begin(), std::size_t{0},
                                                 std::plus(), std::not_equal_to());
    if (miss.snapshot[Sources::kArena] != now_[Sources::kArena]) distance += now_.size();
    if (nearest != nullptr && distance >= least) continue;
    nearest = &miss;
    least = distance;
  }
  return nearest;
}

void StretchGraphs::note_miss(const void* stream) {
  const auto is_here = [&](const Miss& miss) { return miss.stream == stream; };
  const auto has_arena = [&](const Miss& miss) { return miss.snapshot[Sources::kArena] == now_[Sources::kArena]; };
  if (arena_moves_ < kMostArenaMoves && std::ranges::any_of(misses_, is_here) &&
      std::ranges::none_of(misses_, has_arena)) {
    ++arena_moves_;
  }
  if (misses_.size() == kMostMisses) misses_.pop_back();
  misses_.push_front({stream, now_});
}

std::vector<StretchGraphs::Piece> StretchGraphs::cut_around_changes() const {
  std::vector<Piece> pieces;
  std::size_t begin = 0;
  const auto end_run = [&](std::size_t end) {
    if (end > begin) pieces.push_back({begin, end, end - begin >= kFewestGraphSteps});
  };
  for (const std::size_t at : changed_) {
    if (!is_library_call_[at]) continue;
    end_run(at);
    pieces.push_back({at, at + 1, false});
    begin = at + 1;
  }
  end_run(stretch_.work.size());
  return pieces;
}

int StretchGraphs::patches_in(std::span<const Piece> pieces) const {
  std::ptrdiff_t count = 0;
  for (const Piece& piece : pieces) {
    if (!piece.is_captured) continue;
    count += std::ranges::lower_bound(changed_, piece.end) - std::ranges::lower_bound(changed_, piece.begin);
  }
  return static_cast<int>(count);
}

std::optional<StretchGraphs::Recording> StretchGraphs::capture(std::vector<Piece> pieces, const Turn& turn,
                                                               std::span<std::byte> workspace, Outcome& outcome) const {
  Recording recording{identity_of_stream(turn.stream),
                      now_,
                      {},
                      std::move(pieces),
                      std::vector<KernelNode>(stretch_.work.size()),
                      0,
                      turn.time};
  recording.cost = cost_of(recording.pieces);
  std::vector<bool> is_pinned(stretch_.work.size());
  // A wait for the whole GPU would fail during the capture, and would spoil it.
  if (!turn.host.pause_other_threads()) return std::nullopt;
  try {
    GraphRecorder recorder(gpu_);
    if (!recorder.has_stream()) return std::nullopt;
    outcome.has_captured = true;
    GpuQueue queue{turn.host, recorder.stream(), workspace, true};
    for (Piece& piece : recording.pieces) {
      if (!piece.is_captured) continue;
      piece.graph = recorder.capture([&] {
        for (std::size_t at = piece.begin; at < piece.end; ++at) {
          turn.steps.issue(stretch_.work[at], queue, piece.counts);
          if (!is_library_call_[at]) recording.nodes[at].node = recorder.latest_node();
        }
      });
      for (std::size_t at = piece.begin; at < piece.end; ++at) {
        is_pinned[at] = is_library_call_[at];
        if (!is_library_call_[at]) recording.nodes[at].graph = piece.graph.get();
      }
      piece.counts.graph_replays = 1;
      ++turn.counts.graph_captures;
    }
    if (!queue.workspace_sufficed()) return std::nullopt;
  } catch (const Error& error) {
    outcome.failure = error.what();
    return std::nullopt;
  }
  for (std::size_t source = 0; source < now_.size(); ++source) {
    if (std::ranges::any_of(sources_.users(source), [&](std::size_t at) { return is_pinned[at]; })) {
      recording.pinned.push_back(source);
    }
  }
  return recording;
}

}  // namespace flyback
