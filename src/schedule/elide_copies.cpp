#include "schedule/elide_copies.h"

#include <algorithm>
#include <numeric>

namespace flyback {

void elide_copies(Program& program) {
  using Source = ProgramBuffer::Source;
  if (std::ranges::none_of(program.tasks, [](const Task& task) { return task.copy.has_value(); })) return;

  std::vector<int> last_read(program.buffers.size(), -1);
  std::vector<bool> is_changed_by_call(program.buffers.size());
  for (int t = 0; t < std::ssize(program.tasks); ++t) {
    const BufferUse use = buffers_used(program, program.tasks[t]);
    for (const int buffer : use.reads) last_read[buffer] = t;
    if (!std::holds_alternative<HostCall>(program.tasks[t].work)) continue;
    for (const int buffer : use.writes) is_changed_by_call[buffer] = true;
  }
  std::vector<int> renamed(program.buffers.size());
  std::iota(renamed.begin(), renamed.end(), 0);
  const auto resolve = [&](int buffer) {
    while (renamed[buffer] != buffer) buffer = renamed[buffer] = renamed[renamed[buffer]];
    return buffer;
  };
  std::vector<bool> dropped(program.tasks.size());
  const auto is_allocated = [&](int buffer) { return program.buffers[buffer].source == Source::Allocated; };
  const auto is_private = [&](int buffer) { return is_allocated(buffer) && !program.buffers[buffer].escapes; };

  // Between two of our own buffers, the source's writers may as well write the destination.
  for (int t = 0; t < std::ssize(program.tasks); ++t) {
    const auto& copy = program.tasks[t].copy;
    if (copy && is_private(copy->from) && is_allocated(copy->to) && last_read[copy->from] == t) {
      renamed[copy->from] = copy->to;
      dropped[t] = true;
    }
  }

  // An input that is copied out, changed and copied back is changed where it lies.
  std::vector<int> copied_out_by(program.buffers.size(), -1);
  for (int t = 0; t < std::ssize(program.tasks); ++t) {
    const auto& copy = program.tasks[t].copy;
    if (!copy || dropped[t]) continue;
    if (program.buffers[copy->from].source == Source::Input && last_read[copy->from] == t)
      copied_out_by[copy->from] = t;
    const int out = copied_out_by[copy->to];
    const int scratch = resolve(copy->from);
    if (out >= 0 && is_private(scratch) && resolve(program.tasks[out].copy.value().to) == scratch) {
      renamed[scratch] = copy->to;
      dropped[out] = dropped[t] = true;
    }
  }

  // A host call's result cannot be made elsewhere, so its memory serves as the destination.
  for (int t = 0; t < std::ssize(program.tasks); ++t) {
    const auto& copy = program.tasks[t].copy;
    if (!copy || dropped[t] || last_read[copy->from] != t) continue;
    ProgramBuffer& from = program.buffers[copy->from];
    const int to = resolve(copy->to);
    const bool is_ours = from.source == Source::FreshResult && from.may_alias.empty() && !from.escapes;
    if (is_ours && is_dense(from.layout) && is_allocated(to) && is_changed_by_call[copy->to]) {
      from.escapes = program.buffers[to].escapes;
      renamed[to] = copy->from;
      dropped[t] = true;
    }
  }
  for (Operand& output : program.outputs) for_each_buffer(output, [&](int& buffer, bool) { buffer = resolve(buffer); });
  for (ProgramBuffer& buffer : program.buffers) {
    for (int& alias : buffer.may_alias) alias = resolve(alias);
  }

  std::vector<Task> kept;
  for (std::size_t t = 0; t < program.tasks.size(); ++t) {
    if (dropped[t]) continue;
    Task& task = kept.emplace_back(std::move(program.tasks[t]));
    task.copy.reset();
    for_each_buffer(task, [&](int& buffer, bool) { buffer = resolve(buffer); });
  }
  program.tasks = std::move(kept);
}

}  // namespace flyback
