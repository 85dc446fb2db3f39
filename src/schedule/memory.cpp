#include "schedule/memory.h"

#include <algorithm>
#include <numeric>

namespace flyback {
namespace {

using Source = ProgramBuffer::Source;

// A dead buffer waits this many steps for a taker, which keeps planning linear.
constexpr int kLongestWait = 64;
// Reuse saves a trip to the allocator, which is worth this share of what the peak adds to both ends of the run.
constexpr double kPeakSlack = 0.02;
// An output's address changes from call to call. A small one on a GPU gets memory of its own, or every step that had
// used its memory before would change too, and could not be replayed.
constexpr double kSmallOutputBytes = 1 << 20;

// In steps: a step is a task, or all the parts of a combo.
struct Life {
  int first = -1;
  int last = -1;
  int last_users = 0;  // how many tasks of its last step use it
  int heir = -1;       // the buffer that takes over its memory
  int inherits = -1;   // the buffer whose memory it takes over
};

class MemoryPlanner {
 public:
  explicit MemoryPlanner(Program& program) : program_(program), lives_(program.buffers.size()) {
    for (int t = 0; t < std::ssize(program_.tasks); ++t) {
      if (!program_.tasks[t].shares_launch) first_tasks_.push_back(t);
      auto [used, written] = buffers_used(program_, program_.tasks[t]);
      used.insert(used.end(), written.begin(), written.end());
      sort_distinct(used);
      for (const int buffer : used) touch(buffer, static_cast<int>(first_tasks_.size()) - 1);
    }
    end_ = static_cast<int>(first_tasks_.size());
    first_tasks_.push_back(static_cast<int>(program_.tasks.size()));
    for (Operand& output : program_.outputs) for_each_buffer(output, [&](int& buffer, bool) { touch(buffer, end_); });
  }

  std::vector<MemorySteps> run() {
    for_each_kernel([&](const Task& task, Kernel& kernel, int step) { write_in_place(task, kernel, step); });
    hand_on_dead_buffers();
    std::vector<MemorySteps> steps(program_.tasks.size() + 1);
    for (int buffer = 0; buffer < std::ssize(lives_); ++buffer) {
      const Life& life = lives_[buffer];
      if (life.first < 0) continue;
      std::vector<Step>& before = steps[first_tasks_[life.first]].before;
      if (life.inherits >= 0) {
        before.emplace_back(Reuse{buffer, life.inherits});
      } else if (about(buffer).source == Source::Allocated) {
        before.emplace_back(Allocate{buffer});
      }
      if (life.heir < 0 && life.last < end_) steps[first_tasks_[life.last + 1] - 1].after.emplace_back(Release{buffer});
    }
    return steps;
  }

  std::vector<int> find_owners() {
    std::vector<int> owners(lives_.size());
    std::iota(owners.begin(), owners.end(), 0);
    for_each_kernel([&](const Task& task, Kernel copy, int step) {
      write_in_place(task, copy, step);
      for (const Write& write : copy.writes) {
        if (const int giver = lives_[write.buffer].inherits; giver >= 0) owners[write.buffer] = owners[giver];
      }
    });
    return owners;
  }

 private:
  [[nodiscard]] const ProgramBuffer& about(int buffer) const { return program_.buffers[buffer]; }
  [[nodiscard]] double bytes(int buffer) const { return typical_bytes(about(buffer)); }

  template <class Visit>
  void for_each_kernel(const Visit& visit) {
    for (int step = 0; step < end_; ++step) {
      for (int t = first_tasks_[step]; t < first_tasks_[step + 1]; ++t) {
        if (Kernel* kernel = program_.tasks[t].kernel()) visit(program_.tasks[t], *kernel, step);
      }
    }
  }

  void touch(int buffer, int step) {
    Life& life = lives_[buffer];
    if (life.first < 0) life.first = step;
    life.last_users = life.last == step ? life.last_users + 1 : 1;
    life.last = step;
  }

  [[nodiscard]] bool can_give(int buffer) const {
    const ProgramBuffer& giver = about(buffer);
    const bool is_ours = giver.source == Source::Allocated || giver.is_donated ||
                         (giver.source == Source::FreshResult && giver.may_alias.empty());
    return is_ours && !giver.escapes && lives_[buffer].heir < 0 && giver.dtype != DType::Other &&
           is_dense(giver.layout);
  }

  [[nodiscard]] bool can_take(int buffer, int step) const {
    if (about(buffer).device == Device::Cuda && about(buffer).escapes && bytes(buffer) <= kSmallOutputBytes)
      return false;
    return about(buffer).source == Source::Allocated && lives_[buffer].first == step && lives_[buffer].inherits < 0 &&
           is_dense(about(buffer).layout);
  }

  [[nodiscard]] bool are_alike(int a, int b) const {
    return about(a).dtype == about(b).dtype && about(a).device == about(b).device &&
           product(about(a).layout.sizes) == product(about(b).layout.sizes);
  }

  void bequeath(int from, int to) {
    lives_[from].heir = to;
    lives_[to].inherits = from;
  }

  static void redirect_loads(Kernel& kernel, const std::vector<std::size_t>& loads, int buffer) {
    for (const std::size_t load : loads) kernel.body[load].buffer = buffer;
  }

  void write_in_place(const Task& task, Kernel& kernel, int step) {
    for (const Write& write : kernel.writes) {
      if (!can_take(write.buffer, step)) continue;
      for (const Instr& instr : kernel.body) {
        const int source = instr.buffer;
        if (instr.kind != InstrKind::Load || instr.index != write.index || lives_[source].last != step ||
            lives_[source].last_users > 1 || (lives_[source].first == step && !about(source).is_donated) ||
            !can_give(source) || multiplies(task, source) || !are_alike(source, write.buffer) ||
            std::ranges::count(kernel.writes, source, &Write::buffer) > 0) {
          continue;
        }
        std::vector<std::size_t> loads;
        for (std::size_t i = 0; i < kernel.body.size(); ++i) {
          if (kernel.body[i].buffer == source) loads.push_back(i);
        }
        redirect_loads(kernel, loads, write.buffer);
        if (updates_in_place_safely(kernel)) {
          bequeath(source, write.buffer);
          break;
        }
        redirect_loads(kernel, loads, source);
      }
    }
  }

  void hand_on_dead_buffers() {
    std::vector<double> live(static_cast<std::size_t>(end_) + 2);
    std::vector<std::vector<int>> born(live.size());
    std::vector<std::vector<int>> dying(live.size());
    for (int buffer = 0; buffer < std::ssize(lives_); ++buffer) {
      const Life& life = lives_[buffer];
      if (life.first < 0 || (about(buffer).source == Source::Input && !about(buffer).is_saved)) continue;
      live[about(buffer).is_saved ? 0 : life.first] += bytes(buffer);
      live[life.heir >= 0 ? life.last : life.last + 1] -= bytes(buffer);
      if (can_take(buffer, life.first)) born[life.first].push_back(buffer);
      if (can_give(buffer)) dying[life.last].push_back(buffer);
    }
    for (std::size_t t = 1; t < live.size(); ++t) live[t] += live[t - 1];
    const double peak = std::ranges::max(live);
    const double limit = peak + kPeakSlack * (peak - std::max(live[0], live[end_]));

    for (int t = 0; t < end_; ++t) {
      for (const int taker : born[t]) {
        const double needed = bytes(taker);
        // The latest to die is the warmest in the cache.
        for (int died = t - 1; died >= std::max(t - kLongestWait, 0); --died) {
          const auto giver = std::ranges::find_if(
              dying[died], [&](int buffer) { return lives_[buffer].heir < 0 && are_alike(buffer, taker); });
          if (giver != dying[died].end()) {
            bequeath(*giver, taker);
            for (int held = died + 1; held < t; ++held) live[held] += needed;
            break;
          }
          if (live[died] + needed > limit) break;
        }
      }
    }
  }

  Program& program_;
  std::vector<int> first_tasks_;  // by step
  int end_ = 0;
  std::vector<Life> lives_;
};

}  // namespace

std::vector<MemorySteps> plan_memory(Program& program) { return MemoryPlanner(program).run(); }

void accept_donations(Program& program, const std::vector<std::size_t>& inputs) {
  constexpr double kLeastShare = 1.0 / 64;  // of them all
  constexpr double kFewestBytes = 1 << 20;
  const auto buffer = [&](std::size_t input) -> ProgramBuffer& {
    return program.buffers.at(program.inputs.at(input).buffer);
  };
  double all = 0;
  for (const std::size_t input : inputs) all += typical_bytes(buffer(input));
  for (const std::size_t input : inputs) {
    buffer(input).is_saved = true;
    buffer(input).is_donated = typical_bytes(buffer(input)) >= std::max(all * kLeastShare, kFewestBytes);
  }
}

std::vector<int> owners_of_memory(Program& program) { return MemoryPlanner(program).find_owners(); }

double typical_bytes(const Buffer& buffer) {
  return static_cast<double>(product(buffer.layout.sizes).hint()) * bytes_of(buffer.dtype);
}

double bytes_to_free(const ProgramBuffer& buffer) {
  return buffer.source == Source::Input && !buffer.is_saved ? 0 : typical_bytes(buffer);
}

}  // namespace flyback
