// Decides at which sizes a plan's spans are replayed, and bounds the time and memory that go into that.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <list>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "runtime/prepared_plan.h"
#include "runtime/replay/mode.h"
#include "runtime/replay/spans.h"
#include "runtime/replay/stretch_graphs.h"
#include "runtime/size_table.h"

namespace flyback {

// What all the runs of a plan share.
class ReplayState {
 public:
  ReplayState(const PreparedPlan& program, ReplayMode mode);

  [[nodiscard]] std::span<const Span> spans() const { return spans_; }
  [[nodiscard]] bool is_trial() const { return mode_ == ReplayMode::Trial; }

  // Ends replay for good.
  void fail(const std::string& reason);
  [[nodiscard]] bool has_failed() const { return has_failed_; }
  [[nodiscard]] std::string failure() const;

 private:
  ReplayMode mode_;
  std::vector<Span> spans_;
  std::atomic<bool> has_failed_ = false;
  mutable std::mutex mutex_;
  std::string failure_;
};

// For one span. It serves one run at a time, so runs that overlap never share a graph.
class Replayer {
 public:
  Replayer(const PreparedPlan& program, ReplayState& state, const Span& span);

  [[nodiscard]] const Span& span() const { return span_; }

  // Those to run at these sizes, which is none unless the sizes were seen lately. They last until the next call.
  std::span<StretchGraphs> stretches_at(const SizeValues& sizes);

  // Queues the work of one of those. This sets the turn's time.
  void launch(StretchGraphs& graphs, StretchGraphs::Turn turn);

 private:
  struct SizedSpan {
    std::vector<std::int64_t> symbols;
    std::vector<StretchGraphs> stretches;
  };

  void earn(double steps);
  bool has_seen_lately();
  void drop_excess_recordings();

  const PreparedPlan& program_;
  ReplayState& state_;
  const Span& span_;
  std::vector<std::int64_t> symbols_;             // the values of the span's, in this run
  std::deque<std::vector<std::int64_t>> recent_;  // sizes that have not been laid out, the latest first
  std::list<SizedSpan> known_;                    // the one that was used last comes first
  double credit_;                                 // what captures may still cost, in plain steps
  std::uint64_t time_ = 0;
};

}  // namespace flyback
