#include "runtime/replay/replayer.h"

#include <algorithm>
#include <utility>

#include "support/log.h"
#include "support/text.h"

namespace flyback {
namespace {

constexpr std::size_t kMostSizes = 16;
constexpr std::size_t kMostRecordingsOfSpan = 48;  // all sizes together

// In plain runs of the same steps. Replays earn back what they save and every run earns a little, so captures that do
// not pay dwindle to a small share of the time.
constexpr double kLayoutCost = 1;
constexpr double kCaptureCost = 6;
constexpr double kAllowancePerRun = 1.0 / 32;
constexpr double kMostCredit = kCaptureCost * kMostRecordingsOfSpan;

}  // namespace

ReplayState::ReplayState(const PreparedPlan& program, ReplayMode mode) : mode_(mode) {
  if (program.gpu && mode != ReplayMode::Off && environment_allows_replay()) spans_ = find_spans(*program.plan);
}

void ReplayState::fail(const std::string& reason) {
  log(LogLevel::Decisions, concat("a plan launches plainly from now on: ", reason));
  const std::scoped_lock lock(mutex_);
  if (!has_failed_.exchange(true)) failure_ = reason;
}

std::string ReplayState::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

Replayer::Replayer(const PreparedPlan& program, ReplayState& state, const Span& span)
    : program_(program), state_(state), span_(span), credit_(kMostCredit * static_cast<double>(span.gpu_steps)) {}

std::span<StretchGraphs> Replayer::stretches_at(const SizeValues& sizes) {
  if (state_.has_failed()) {
    known_.clear();
    return {};
  }
  const auto steps = static_cast<double>(span_.gpu_steps);
  earn(kAllowancePerRun * steps);
  symbols_.clear();
  for (const int symbol : span_.symbols) symbols_.push_back(sizes[symbol]);
  if (const auto found = std::ranges::find(known_, symbols_, &SizedSpan::symbols); found != known_.end()) {
    known_.splice(known_.begin(), known_, found);
    return found->stretches;
  }
  // Layouts must leave enough for a capture, or they would take all that is earned.
  if (!state_.is_trial() && (!has_seen_lately() || credit_ < (kLayoutCost + kCaptureCost) * steps)) return {};

  earn(-kLayoutCost * steps);
  SizedSpan sized{symbols_, {}};
  const SizeOf size_of = [&](const Expr& size) { return sizes.value_of(size); };
  std::vector<Stretch> stretches = find_stretches(*program_.plan, span_, size_of);
  sized.stretches.reserve(stretches.size());
  for (Stretch& stretch : stretches) sized.stretches.emplace_back(program_, span_, std::move(stretch));
  if (known_.size() == kMostSizes) known_.pop_back();
  return known_.emplace_front(std::move(sized)).stretches;
}

void Replayer::launch(StretchGraphs& graphs, StretchGraphs::Turn turn) {
  turn.time = ++time_;
  const StretchGraphs::Outcome outcome = state_.is_trial() ? graphs.launch_and_try_capture(turn)
                                                           : graphs.launch(turn, credit_ > 0 && !state_.has_failed());
  if (!outcome.failure.empty()) state_.fail(outcome.failure);
  earn(static_cast<double>(outcome.replayed_steps));
  if (!outcome.has_captured) return;
  earn(-kCaptureCost * static_cast<double>(graphs.stretch().work.size()));
  drop_excess_recordings();
}

void Replayer::earn(double steps) {
  credit_ = std::min(credit_ + steps, kMostCredit * static_cast<double>(span_.gpu_steps));
}

bool Replayer::has_seen_lately() {
  if (std::ranges::find(recent_, symbols_) != recent_.end()) return true;
  if (recent_.size() == kMostSizes) recent_.pop_back();
  recent_.push_front(symbols_);
  return false;
}

void Replayer::drop_excess_recordings() {
  while (true) {
    std::size_t recorded_steps = 0;
    StretchGraphs* oldest = nullptr;
    for (SizedSpan& sized : known_) {
      for (StretchGraphs& graphs : sized.stretches) {
        if (graphs.recordings() == 0) continue;
        recorded_steps += graphs.recordings() * graphs.stretch().work.size();
        if (oldest == nullptr || graphs.oldest_use() < oldest->oldest_use()) oldest = &graphs;
      }
    }
    if (oldest == nullptr || recorded_steps <= kMostRecordingsOfSpan * span_.gpu_steps) return;
    oldest->drop_oldest();
  }
}

}  // namespace flyback
