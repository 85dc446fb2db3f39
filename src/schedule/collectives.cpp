#include "schedule/collectives.h"

#include <algorithm>
#include <utility>

namespace flyback {
namespace {

const HostCall* as_call(const Task& task) { return std::get_if<HostCall>(&task.work); }

bool waits(const Task& task) { return as_call(task) != nullptr && is_wait(as_call(task)->op); }

bool communicates(const Task& task) { return as_call(task) != nullptr && is_collective(as_call(task)->op); }

}  // namespace

void overlap_collectives(Program& program) {
  std::vector<Task>& tasks = program.tasks;
  const auto move = [&](std::size_t from, std::size_t to) {
    const auto at = [&](std::size_t place) { return tasks.begin() + static_cast<std::ptrdiff_t>(place); };
    from < to ? std::rotate(at(from), at(from + 1), at(to + 1)) : std::rotate(at(to), at(from), at(from + 1));
  };
  for (std::size_t t = 0; t < tasks.size(); ++t) {
    if (!communicates(tasks[t]) || waits(tasks[t])) continue;
    std::size_t to = t;
    while (to > 0 && !is_fallback(tasks[to - 1]) && are_independent(program, tasks[t], tasks[to - 1])) --to;
    while (tasks[to].shares_launch) ++to;  // a launch of several products stays whole
    move(t, to);
  }
  for (std::size_t t = tasks.size(); t-- > 0;) {
    if (!waits(tasks[t])) continue;
    // The program may go on to use what it waited for, and not what the wait gave back.
    std::vector<int> awaited;
    for (Operand operand : as_call(tasks[t])->operands)
      for_each_buffer(operand, [&](int& buffer, bool) { awaited.push_back(buffer); });
    const auto can_pass = [&](Task& other) {
      const std::vector<int> reads = buffers_used(program, other).reads;
      return (!is_fallback(other) || communicates(other)) && are_independent(program, tasks[t], other) &&
             std::ranges::find_first_of(reads, awaited) == reads.end();
    };
    std::size_t to = t;
    while (to + 1 < tasks.size() && can_pass(tasks[to + 1])) ++to;
    while (to + 1 < tasks.size() && tasks[to + 1].shares_launch) --to;
    move(t, to);
  }
}

}  // namespace flyback
