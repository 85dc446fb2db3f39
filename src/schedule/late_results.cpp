#include "schedule/late_results.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "schedule/memory.h"

namespace flyback {
namespace {

constexpr double kLeastGrowth = 1.5;  // the bytes that a task allocates, over those that it would keep alive
constexpr double kLeastGain = 1 << 20;

// A task, or all the parts of one launch.
struct Unit {
  std::size_t begin = 0;
  std::size_t end = 0;
  BufferUse use = {};
  bool is_put_off = false;
};

std::vector<Unit> units_of(Program& program) {
  std::vector<Unit> units;
  for (std::size_t t = 0; t < program.tasks.size(); ++t) {
    if (!program.tasks[t].shares_launch) units.push_back({t});
    Unit& unit = units.back();
    const BufferUse use = buffers_used(program, program.tasks[t]);
    unit.end = t + 1;
    unit.use.reads.insert(unit.use.reads.end(), use.reads.begin(), use.reads.end());
    unit.use.writes.insert(unit.use.writes.end(), use.writes.begin(), use.writes.end());
    sort_distinct(unit.use.reads);
    sort_distinct(unit.use.writes);
  }
  return units;
}

double peak_of(const Program& program, const std::vector<Unit>& units) {
  std::vector<std::pair<std::size_t, std::size_t>> lives(program.buffers.size(), {units.size(), 0});
  for (std::size_t u = 0; u < units.size(); ++u) {
    for (const std::vector<int>* buffers : {&units[u].use.reads, &units[u].use.writes}) {
      for (const int buffer : *buffers) lives[buffer] = {std::min(lives[buffer].first, u), u};
    }
  }
  std::vector<double> live(units.size() + 1);
  for (std::size_t id = 0; id < lives.size(); ++id) {
    const ProgramBuffer& buffer = program.buffers[id];
    const auto [first, last] = lives[id];
    if (first > last) continue;
    live[buffer.is_saved ? 0 : first] += bytes_to_free(buffer);
    if (!buffer.escapes) live[last + 1] -= bytes_to_free(buffer);
  }
  std::partial_sum(live.begin(), live.end(), live.begin());
  return std::ranges::max(live);
}

void choose(const Program& program, std::vector<Unit>& units) {
  std::vector<int> writers(program.buffers.size());
  for (const Unit& unit : units) {
    for (const int buffer : unit.use.writes) ++writers[buffer];
  }
  // By the later tasks that stay where they are.
  std::vector<bool> is_read(writers.size());
  std::vector<bool> is_written(writers.size());
  for (auto unit = units.rbegin(); unit != units.rend(); ++unit) {
    const Task& task = program.tasks[unit->begin];
    if (is_fallback(task)) return;
    double allocated = 0;
    double held = 0;
    bool can_move = !std::holds_alternative<HostCall>(task.work);
    for (const int id : unit->use.writes) {
      can_move &= writers[id] == 1 && !is_read[id];
      allocated += bytes_to_free(program.buffers[id]);
    }
    for (const int id : unit->use.reads) {
      can_move &= !is_written[id];
      held += bytes_to_free(program.buffers[id]);
    }
    unit->is_put_off = can_move && allocated > kLeastGrowth * held;
    if (unit->is_put_off) continue;
    for (const int id : unit->use.reads) is_read[id] = true;
    for (const int id : unit->use.writes) is_written[id] = true;
  }
}

}  // namespace

void put_off_large_results(Program& program) {
  std::vector<Unit> units = units_of(program);
  const double peak = peak_of(program, units);
  choose(program, units);
  std::ranges::stable_sort(units, {}, &Unit::is_put_off);
  if (peak_of(program, units) > peak - kLeastGain) return;
  std::vector<Task> ordered;
  for (const Unit& unit : units) {
    for (std::size_t t = unit.begin; t < unit.end; ++t) ordered.push_back(std::move(program.tasks[t]));
  }
  program.tasks = std::move(ordered);
}

}  // namespace flyback
