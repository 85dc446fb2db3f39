#include "schedule/combos.h"

#include <algorithm>
#include <numeric>
#include <span>
#include <unordered_map>
#include <utility>

#include "schedule/access_pattern.h"
#include "schedule/axes.h"
#include "schedule/memory.h"

namespace flyback {
namespace {

constexpr double kMegabyte = 1 << 20;
// An H100 moves this much in about the time of a launch. A kernel that moves more joins only its like, whose code it
// can share, and one that takes dozens of launches' time joins none.
constexpr double kSmallBytes = 8 * kMegabyte;
constexpr double kLargestPointwiseBytes = 256 * kMegabyte;
// A longer row wants more threads than a combo's blocks have.
constexpr std::int64_t kLongestReduction = 8192;
// Beyond these a kernel is likely to need more registers than a full multiprocessor leaves each thread.
constexpr std::size_t kMostLightInstructions = 96;
constexpr std::size_t kMostLightAccesses = 12;
// A combo's functions are built one after another, where separate kernels are built side by side.
constexpr std::size_t kMostKinds = 8;
constexpr std::size_t kMostInstructions = 400;
// So that one part's arguments always fit in a launch.
constexpr std::size_t kMostAccesses = 64;
// Allocators hand out memory in larger pieces than this.
constexpr double kUnnoticedBytes = 256 * 1024;
// These keep the pass linear.
constexpr int kFurthestMove = 2048;
constexpr std::size_t kCombosTried = 4;
constexpr std::size_t kMostWriters = 128;

struct Part {
  Device device = Device::Cpu;
  std::size_t kind = 0;  // equal for kernels that do the same arithmetic, whatever their sizes
  std::size_t instructions = 0;
  double bytes = 0;
  bool is_heavy = false;  // in registers or shared memory
  bool is_too_large = false;
};

Part as_part(Kernel kernel) {
  arrange_axes(kernel);
  const std::vector<Access> accesses = accesses_of(kernel);
  const bool reduces = kernel.has_reduced_axes();
  Part part{kernel.device, static_cast<std::size_t>(kernel.device), kernel.body.size()};
  for (const Access& access : accesses) part.bytes += access.bytes;
  part.is_heavy = reduces || access_pattern(kernel).transposed_axis >= 0 ||
                  kernel.body.size() > kMostLightInstructions || accesses.size() > kMostLightAccesses;
  part.is_too_large = part.bytes > (reduces ? kSmallBytes : kLargestPointwiseBytes) ||
                      kernel.points(true).hint() > kLongestReduction || kernel.body.size() > kMostInstructions ||
                      accesses.size() > kMostAccesses || keeps_partial_sums(kernel);
  const auto mix = [&](auto... values) { ((part.kind = part.kind * 8191 + static_cast<std::size_t>(values)), ...); };
  for (const Instr& instr : kernel.body) mix(instr.kind, instr.op, instr.type, instr.storage, instr.reduction);
  for (const Write& write : kernel.writes) mix(write.storage, write.value);
  mix(part.is_heavy);
  return part;
}

// The bytes that are alive at each task, as tasks move. A move only ever lengthens lives here, so this is a bound.
class MemoryProfile {
 public:
  struct Stretch {
    int first = 0;
    int last = 0;
    double bytes = 0;
  };

  MemoryProfile() = default;
  MemoryProfile(const std::vector<Stretch>& lives, std::size_t tasks) : live_(tasks + 2) {
    for (const Stretch& life : lives) {
      live_[life.first] += life.bytes;
      live_[life.last + 1] -= life.bytes;
    }
    std::partial_sum(live_.begin(), live_.end(), live_.begin());
    limit_ = std::ranges::max(live_) + kUnnoticedBytes;
  }

  // Adds the stretches, which lie within [first, last], unless that would raise the peak.
  bool try_add(const std::vector<Stretch>& stretches, int first, int last) {
    if (stretches.empty()) return true;
    std::vector<double> added(static_cast<std::size_t>(last - first) + 2);
    for (const Stretch& stretch : stretches) {
      added[stretch.first - first] += stretch.bytes;
      added[stretch.last + 1 - first] -= stretch.bytes;
    }
    std::partial_sum(added.begin(), added.end(), added.begin());
    for (int t = first; t <= last; ++t) {
      if (live_[t] + added[t - first] > limit_) return false;
    }
    for (int t = first; t <= last; ++t) live_[t] += added[t - first];
    return true;
  }

 private:
  std::vector<double> live_;
  double limit_ = 0;
};

// Each task starts as a group of its own, whose place in the order is the task's number. A kernel then moves up to an
// earlier group, or that group moves down to it.
class Combiner {
 public:
  explicit Combiner(Program& program)
      : program_(program),
        owners_(owners_of_memory(program)),
        groups_(program.tasks.size()),
        memories_(program.buffers.size()) {
    find_uses();
  }

  void run() {
    for (int t = 0; t < std::ssize(groups_); ++t) {
      Task& task = program_.tasks[t];
      groups_[t].place = t;
      groups_[t].tasks = {t};
      const int ready = follow_earlier_tasks(t);
      const Kernel* kernel = task.kernel();
      const int group = kernel != nullptr && !kernel->has_scan() && task.products.empty() ? find_group(t, ready) : t;
      for (const int memory : uses_[t].reads) memories_[memory].readers.push_back(group);
      for (const int memory : uses_[t].writes) memories_[memory].writers.back().group = group;
      if (const auto* call = std::get_if<HostCall>(&task.work)) note_call(*call, t);
    }
    std::ranges::stable_sort(groups_, {}, &Group::place);
    std::vector<Task> ordered;
    for (const Group& group : groups_) {
      for (const int t : group.tasks) {
        ordered.push_back(std::move(program_.tasks[t]));
        ordered.back().shares_launch |= t != group.tasks.front();
      }
    }
    program_.tasks = std::move(ordered);
  }

 private:
  struct Writer {
    int group = -1;
    Interval places;
  };

  // Buffers that pass their memory on in place count as one, so every order that is legal here keeps that reuse.
  struct Memory {
    int first = -1;
    int last = -1;
    double bytes = 0;             // 0 if it is not ours to free
    std::vector<Writer> writers;  // of places that do not overlap, as in a long cat
    int writable_after = -1;      // what the first of them waited for
    std::vector<int> readers;     // groups
  };

  struct Group {
    int place = 0;
    std::vector<int> tasks;
    bool is_awaited = false;  // a later task depends on it, so it stays where it is
    Device device = Device::Other;
    std::vector<std::size_t> kinds;
    std::size_t instructions = 0;
    double light_bytes = 0;
    bool has_heavy_part = false;
    bool has_large_part = false;
  };

  void find_uses() {
    const auto touch = [&](int& buffer, int task) {
      buffer = owners_[buffer];
      Memory& memory = memories_[buffer];
      if (memory.first < 0) memory.first = task;
      memory.last = task;
    };
    for (int t = 0; t < std::ssize(groups_); ++t) {
      BufferUse& use = uses_.emplace_back(buffers_used(program_, program_.tasks[t]));
      for (int& buffer : use.reads) touch(buffer, t);
      for (int& buffer : use.writes) touch(buffer, t);
      sort_distinct(use.writes);
    }
    for (Operand output : program_.outputs) {
      for_each_buffer(output, [&](int& buffer, bool) { touch(buffer, static_cast<int>(groups_.size())); });
    }
    std::vector<MemoryProfile::Stretch> lives;
    for (std::size_t buffer = 0; buffer < memories_.size(); ++buffer) {
      Memory& memory = memories_[buffer];
      if (memory.first < 0) continue;
      if (program_.buffers[buffer].is_saved) memory.first = 0;
      memory.bytes = bytes_to_free(program_.buffers[buffer]);
      lives.push_back({memory.first, memory.last, memory.bytes});
    }
    profile_ = MemoryProfile(lives, groups_.size());
  }

  [[nodiscard]] Interval places_written(int task, int memory) const {
    const Kernel* kernel = program_.tasks[task].kernel();
    if (kernel == nullptr) return {};
    const auto goes_there = [&](const Write& write) { return owners_[write.buffer] == memory; };
    if (std::ranges::count_if(kernel->writes, goes_there) != 1) return {};
    return std::ranges::find_if(kernel->writes, goes_there)->index.range();
  }

  // Pins the group, and returns its place.
  int await(int group) {
    groups_[group].is_awaited = true;
    return groups_[group].place;
  }

  int await_writers(const Memory& memory) {
    int ready = -1;
    for (const Writer& writer : memory.writers) ready = std::max(ready, await(writer.group));
    return ready;
  }

  // Returns the last place of anything that must run before the task.
  int follow_earlier_tasks(int task) {
    int ready = -1;
    for (const int read : uses_[task].reads) ready = std::max(ready, await_writers(memories_[read]));
    for (const int written : uses_[task].writes) {
      Memory& memory = memories_[written];
      const Interval places = places_written(task, written);
      const bool overlaps = std::ranges::any_of(memory.writers, [&](const Writer& other) {
        return other.places.low <= places.high && places.low <= other.places.high;
      });
      if (overlaps || !memory.readers.empty() || memory.writers.size() == kMostWriters) {
        int& after = memory.writable_after;
        after = std::max(after, await_writers(memory));
        for (const int reader : memory.readers) after = std::max(after, await(reader));
        memory.writers.clear();
        memory.readers.clear();
      }
      memory.writers.push_back({task, places});
      ready = std::max(ready, memory.writable_after);
    }
    return ready;
  }

  // A fallback may define a size or assert a fact that later kernels rely on, and may change a tensor that it keeps.
  void note_call(const HostCall& call, int task) {
    const bool defines = std::ranges::count(call.results, Binding::Kind::Integer, &Binding::kind) > 0;
    if (!call.is_library || defines) last_definition_ = task;
    if (!call.is_library && !(uses_[task].reads.empty() && uses_[task].writes.empty())) last_fallback_ = task;
  }

  int find_group(int task, int ready) {
    const Part part = as_part(*program_.tasks[task].kernel());
    std::vector<int> tried;
    if (const auto like = latest_with_kind_.find(part.kind); like != latest_with_kind_.end())
      tried.push_back(like->second);
    for (const int group : std::span(open_).last(std::min(open_.size(), kCombosTried))) {
      if (std::ranges::count(tried, group) == 0) tried.push_back(group);
    }
    const char* refusal = nullptr;
    for (const int number : tried) {
      Group& group = groups_[number];
      const bool can_rise = group.place > std::max(ready, last_definition_);
      const bool can_sink = !group.is_awaited && group.place > last_fallback_;
      if (group.device != part.device || task - group.place > kFurthestMove || (!can_rise && !can_sink)) continue;
      const char* cost = cost_of_joining(group, part);
      if (cost == nullptr && ((can_rise && try_to_rise(task, group)) || (can_sink && try_to_sink(group, task)))) {
        group.tasks.push_back(task);
        groups_[task].tasks.clear();
        return add_part(number, part);
      }
      if (refusal == nullptr) refusal = cost != nullptr ? cost : "sharing a launch would raise peak memory";
    }
    if (refusal != nullptr) program_.tasks[task].refusals.emplace_back(refusal);
    if (part.is_too_large) return task;
    open_.push_back(task);
    return add_part(task, part);
  }

  // Null if there is none.
  static const char* cost_of_joining(const Group& group, const Part& part) {
    const bool is_known = std::ranges::count(group.kinds, part.kind) > 0;
    const bool has_large = group.has_large_part || part.bytes > kSmallBytes;
    const double light_bytes = group.light_bytes + (part.is_heavy ? 0 : part.bytes);
    if (part.is_too_large) return "it is too large to gain from sharing a launch";
    if ((group.has_heavy_part || part.is_heavy) && light_bytes > kSmallBytes)
      return "sharing a launch would lower the occupancy of the lighter kernels";
    if (has_large && (!is_known || group.kinds.size() > 1)) return "a large kernel shares a launch only with its like";
    if (!is_known && (group.kinds.size() == kMostKinds || group.instructions + part.instructions > kMostInstructions))
      return "sharing a launch would make it slow to build";
    return nullptr;
  }

  int add_part(int number, const Part& part) {
    Group& group = groups_[number];
    group.device = part.device;
    if (std::ranges::count(group.kinds, part.kind) == 0) {
      group.kinds.push_back(part.kind);
      group.instructions += part.instructions;
    }
    group.light_bytes += part.is_heavy ? 0 : part.bytes;
    group.has_heavy_part |= part.is_heavy;
    group.has_large_part |= part.bytes > kSmallBytes;
    return latest_with_kind_[part.kind] = number;
  }

  // What the task writes is allocated sooner.
  bool try_to_rise(int task, const Group& group) {
    std::vector<MemoryProfile::Stretch> longer;
    for (const int written : uses_[task].writes) {
      const Memory& memory = memories_[written];
      if (memory.bytes > 0 && memory.first > group.place) longer.push_back({group.place, task - 1, memory.bytes});
    }
    if (!profile_.try_add(longer, group.place, task)) return false;
    for (const int written : uses_[task].writes)
      memories_[written].first = std::min(memories_[written].first, group.place);
    return true;
  }

  // What the group uses is freed later.
  bool try_to_sink(Group& group, int task) {
    std::vector<int> used;
    for (const int t : group.tasks) {
      used.insert(used.end(), uses_[t].reads.begin(), uses_[t].reads.end());
      used.insert(used.end(), uses_[t].writes.begin(), uses_[t].writes.end());
    }
    sort_distinct(used);
    std::erase_if(used, [&](int memory) { return memories_[memory].bytes == 0 || memories_[memory].last >= task; });
    std::vector<MemoryProfile::Stretch> longer;
    longer.reserve(used.size());
    for (const int memory : used) longer.push_back({memories_[memory].last + 1, task, memories_[memory].bytes});
    if (!profile_.try_add(longer, group.place, task)) return false;
    for (const int memory : used) memories_[memory].last = task;
    group.place = task;
    return true;
  }

  Program& program_;
  std::vector<int> owners_;       // by buffer: its memory
  std::vector<Group> groups_;     // by the task that began each
  std::vector<Memory> memories_;  // by the buffer that has it first
  std::vector<BufferUse> uses_;   // by task, of memories
  MemoryProfile profile_;
  std::vector<int> open_;  // the groups of kernels that may take more
  std::unordered_map<std::size_t, int> latest_with_kind_;
  int last_definition_ = -1;
  int last_fallback_ = -1;
};

}  // namespace

void form_combos(Program& program) { Combiner(program).run(); }

}  // namespace flyback
