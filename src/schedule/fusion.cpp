#include "schedule/fusion.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"
#include "schedule/join_kernels.h"

namespace flyback {
namespace {

// Kernels that only share an input are joined if they are this close, since moving one far keeps its results alive for
// long, and if that input is this much of the smaller one's traffic.
constexpr int kFurthestSibling = 32;
constexpr std::size_t kSiblingsTried = 4;
constexpr double kLeastSharedTraffic = 0.25;

double traffic(const Kernel& kernel) {
  double bytes = 0;
  for (const Access& access : accesses_of(kernel)) bytes += access.bytes;
  return bytes;
}

// A task's number is its place in the order. Two that are joined take the place of one, and leave the other empty.
class Fuser {
 public:
  explicit Fuser(Program& program)
      : program_(program),
        nodes_(program.tasks.size()),
        moved_to_(program.tasks.size()),
        last_writer_(program.buffers.size(), -1),
        readers_(program.buffers.size()),
        reads_left_(program.buffers.size()) {
    std::iota(moved_to_.begin(), moved_to_.end(), 0);
    for (int t = 0; t < std::ssize(nodes_); ++t) {
      nodes_[t].use = buffers_used(program_, program_.tasks[t]);
      for (const int buffer : nodes_[t].use.reads) ++reads_left_[buffer];
    }
  }

  void run() {
    int barrier = -1;
    for (int t = 0; t < std::ssize(nodes_); ++t) {
      link(t);
      // A fallback may define a size, or assert a fact, that later kernels rely on.
      if (barrier >= 0) nodes_[t].before.push_back(barrier);
      if (is_fallback(program_.tasks[t])) barrier = t;
      for (int grown = t; grown >= 0 && can_join(grown);) grown = join_one(grown);
    }
    std::vector<Task> kept;
    for (int t = 0; t < std::ssize(nodes_); ++t) {
      if (place(t) != t) continue;
      Kernel* kernel = program_.tasks[t].kernel();
      if (kernel != nullptr) drop_unread_writes(*kernel);
      if (kernel == nullptr || !kernel->writes.empty()) kept.push_back(std::move(program_.tasks[t]));
    }
    program_.tasks = std::move(kept);
  }

 private:
  struct Node {
    BufferUse use;
    std::vector<int> before;  // tasks that must run first
    std::vector<int> after;
  };

  int place(int task) {
    while (moved_to_[task] != task) task = moved_to_[task] = moved_to_[moved_to_[task]];
    return task;
  }

  [[nodiscard]] bool can_join(int task) const {
    return program_.tasks[task].kernel() != nullptr && !program_.tasks[task].stays_apart;
  }

  void link(int task) {
    const auto follow = [&](int earlier) {
      if (earlier < 0 || earlier == task) return;
      nodes_[task].before.push_back(earlier);
      nodes_[place(earlier)].after.push_back(task);
    };
    for (const int buffer : nodes_[task].use.reads) {
      follow(last_writer_[buffer]);
      readers_[buffer].push_back(task);
    }
    for (const int buffer : nodes_[task].use.writes) {
      follow(std::exchange(last_writer_[buffer], task));
      for (const int reader : std::exchange(readers_[buffer], {})) follow(reader);
    }
  }

  struct Candidate {
    double bytes = 0;
    bool is_producer = false;
  };

  std::vector<std::pair<int, Candidate>> candidates(int task) {
    std::map<int, Candidate> found;
    const auto add = [&](int original, double bytes, bool is_producer) {
      const int other = original < 0 ? task : place(original);
      if (other == task || !can_join(other)) return;
      if (!is_producer && std::abs(task - other) > kFurthestSibling) return;
      found[other].bytes += bytes;
      found[other].is_producer |= is_producer;
    };
    const Kernel& kernel = *program_.tasks[task].kernel();
    for (const Access& access : accesses_of(kernel)) {
      if (access.is_write) continue;
      add(last_writer_[access.buffer], 2 * access.bytes, true);
      const std::span readers = readers_[access.buffer];
      for (const int reader : readers.last(std::min(readers.size(), kSiblingsTried))) add(reader, access.bytes, false);
    }
    std::vector<std::pair<int, Candidate>> ranked(found.rbegin(), found.rend());
    std::erase_if(ranked, [&](const auto& other) {
      return !other.second.is_producer &&
             other.second.bytes <
                 kLeastSharedTraffic * std::min(traffic(kernel), traffic(*program_.tasks[other.first].kernel()));
    });
    std::ranges::stable_sort(ranked, std::greater(), [](const auto& other) { return other.second.bytes; });
    return ranked;
  }

  // Returns the joint kernel's place, or -1 if no candidate would join.
  int join_one(int task) {
    std::vector<std::string> refusals;
    for (const auto& [other, candidate] : candidates(task)) {
      const auto joined = join(std::min(task, other), std::max(task, other));
      if (const int* place = std::get_if<int>(&joined)) return *place;
      const std::string reason(std::get<Refusal>(joined).reason);
      if (candidate.is_producer && std::ranges::count(refusals, reason) == 0) refusals.push_back(reason);
    }
    program_.tasks[task].refusals = std::move(refusals);
    return -1;
  }

  // A kernel cannot see that a fallback's result is part of a buffer that it writes.
  [[nodiscard]] bool overwrites_alias(const Node& reader, const Node& writer) const {
    return std::ranges::any_of(reader.use.reads, [&](int buffer) {
      return std::ranges::any_of(program_.buffers[buffer].may_alias,
                                 [&](int alias) { return std::ranges::binary_search(writer.use.writes, alias); });
    });
  }

  std::variant<int, Refusal> join(int first, int second) {
    const auto is_outside = [&](int other) { return place(other) <= first || place(other) >= second; };
    const bool can_hoist = std::ranges::all_of(nodes_[second].before, is_outside);
    if (!can_hoist && !std::ranges::all_of(nodes_[first].after, is_outside)) {
      return Refusal{"another step has to run between them"};
    }
    if (overwrites_alias(nodes_[first], nodes_[second]) || overwrites_alias(nodes_[second], nodes_[first])) {
      return Refusal{"one would overwrite what the other has yet to read"};
    }
    auto joint = join_kernels(*program_.tasks[first].kernel(), *program_.tasks[second].kernel());
    if (const auto* refusal = std::get_if<Refusal>(&joint)) return *refusal;
    const int kept = can_hoist ? first : second;
    absorb(kept, can_hoist ? second : first, std::get<Kernel>(std::move(joint)));
    return kept;
  }

  void absorb(int kept, int gone, Kernel joint) {
    moved_to_[gone] = kept;
    Node& node = nodes_[kept];
    Task& task = program_.tasks[kept];
    const auto gather = [&](std::vector<int>& tasks, const std::vector<int>& more) {
      tasks.insert(tasks.end(), more.begin(), more.end());
      for (int& other : tasks) other = place(other);
      std::erase(tasks, kept);
      sort_distinct(tasks);
    };
    gather(node.before, nodes_[gone].before);
    gather(node.after, nodes_[gone].after);
    task.origins.insert(task.origins.end(), program_.tasks[gone].origins.begin(), program_.tasks[gone].origins.end());
    sort_distinct(task.origins);
    task.work = std::move(joint);

    for (const int buffer : node.use.reads) --reads_left_[buffer];
    for (const int buffer : nodes_[gone].use.reads) --reads_left_[buffer];
    node.use = buffers_used(program_, task);
    for (const int buffer : node.use.reads) ++reads_left_[buffer];
    drop_unread_writes(*task.kernel());
    nodes_[gone] = {};
    program_.tasks[gone] = {};
  }

  [[nodiscard]] bool is_unread(int buffer) const {
    const ProgramBuffer& about = program_.buffers[buffer];
    return reads_left_[buffer] == 0 && !about.escapes && about.source == ProgramBuffer::Source::Allocated;
  }

  void drop_unread_writes(Kernel& kernel) const {
    std::erase_if(kernel.writes, [&](const Write& write) { return is_unread(write.buffer); });
    drop_unused_instructions(kernel);
  }

  Program& program_;
  std::vector<Node> nodes_;
  std::vector<int> moved_to_;
  std::vector<int> last_writer_;
  std::vector<std::vector<int>> readers_;  // since the last write
  std::vector<int> reads_left_;            // how many tasks, joined or not, load from each buffer
};

}  // namespace

void fuse(Program& program) { Fuser(program).run(); }

}  // namespace flyback
