#include "autotune.h"

#include <algorithm>
#include <chrono>
#include <cmath>
#include <filesystem>
#include <optional>
#include <set>
#include <sstream>
#include <utility>

#include "codegen/emit.h"
#include "codegen/headers.h"
#include "support/log.h"
#include "toolchain/build.h"
#include "toolchain/cache.h"

namespace flyback {
namespace {

// A kernel that touches less takes about as long as its launch, or as waking the threads.
constexpr std::int64_t kFewestGpuBytes = 1 << 20;
constexpr std::int64_t kFewestCpuBytes = 1 << 18;

// A candidate must be this much faster than the default at its best, and ahead of it in three rounds of four.
constexpr double kClearWin = 1.03;

// What is remembered of a contest.
struct Verdict {
  int candidate = 0;
  int timed = 0;
  int percent_faster = 0;
};

// One kernel's distinct schedules, the default first. Launch K of `trial` runs kernel K, at constant sizes.
struct Contest {
  int kernel = -1;
  Plan trial = {};
  std::vector<int> candidates = {};
  std::vector<BuildRequest> requests = {};
  std::string key = {};
};

// The sizes that a plan was traced with. Those that only a run finds have hints too, but these may break its bounds.
class TracedSizes {
 public:
  explicit TracedSizes(const Plan& plan) : values_(plan.symbol_count), is_known_(plan.symbol_count) {
    for (const Binding& input : plan.inputs) {
      note(input.integer);
      if (input.kind != Binding::Kind::Tensor) continue;
      for (const Expr& size : plan.buffers[input.buffer].layout.sizes) note(size);
      for (const Expr& stride : plan.buffers[input.buffer].layout.strides) note(stride);
    }
  }

  [[nodiscard]] std::int64_t operator()(const Expr& size) const {
    size.for_each_atom([&](const Atom& atom) {
      if (atom.kind == AtomKind::Symbol && !is_known_.at(atom.id)) throw Error("only a run finds its arguments");
    });
    return size.evaluate(values_);
  }

 private:
  void note(const Expr& size) {
    const Atom* atom = size.as_atom();
    if (atom == nullptr || atom->kind != AtomKind::Symbol) return;
    values_[atom->id] = atom->hint;
    is_known_[atom->id] = true;
  }

  std::vector<std::int64_t> values_;
  std::vector<bool> is_known_;
};

std::int64_t typical_bytes(const Plan& plan, const Launch& launch) {
  std::int64_t bytes = 0;
  for (const LaunchArgument& argument : launch.arguments) {
    if (argument.buffer < 0) continue;
    const Buffer& buffer = plan.buffers[argument.buffer];
    bytes += span_of(buffer.layout).hint() * bytes_of(buffer.dtype);
  }
  return bytes;
}

// For each kernel, the step that launches it on the most memory.
std::vector<int> largest_launches(const Plan& plan) {
  std::vector<int> steps(plan.kernels.size(), -1);
  std::vector<std::int64_t> most(plan.kernels.size(), -1);
  for (int step = 0; step < std::ssize(plan.steps); ++step) {
    const auto* launch = std::get_if<Launch>(&plan.steps[step]);
    if (launch == nullptr || typical_bytes(plan, *launch) <= most[launch->kernel]) continue;
    most[launch->kernel] = typical_bytes(plan, *launch);
    steps[launch->kernel] = step;
  }
  return steps;
}

// `samples` are by launch and then by round. Other work on the machine only ever adds time, so best times are compared.
Verdict judge(const std::vector<std::vector<double>>& samples, const std::vector<int>& candidates) {
  Verdict verdict{.timed = static_cast<int>(samples.size())};
  double best = kClearWin;
  for (std::size_t k = 1; k < samples.size(); ++k) {
    std::size_t wins = 0;
    for (std::size_t round = 0; round < samples[k].size(); ++round) {
      wins += samples[0][round] > samples[k][round] ? 1 : 0;
    }
    if (wins == 0 || wins * 4 < samples[k].size() * 3 || std::ranges::min(samples[k]) <= 0) continue;
    const double gain = std::ranges::min(samples[0]) / std::ranges::min(samples[k]);
    if (gain < best) continue;
    best = gain;
    verdict.candidate = candidates[k];
    verdict.percent_faster = static_cast<int>(std::lround((gain - 1) * 100));
  }
  return verdict;
}

class Tuner {
 public:
  Tuner(const AtenGraph& aten, const Facts& facts, CompileOptions options, const Stopwatch& stopwatch)
      : target_(options.target), stopwatch_(stopwatch) {
    options.candidates.clear();
    variants_.emplace_back(compile_to_source(aten, facts, options));
    choices.resize(first().plan.kernels.size());
    notes.resize(choices.size());
    for (int candidate = 1; candidate < kCandidates && !choices.empty(); ++candidate) {
      options.candidates.assign(choices.size(), candidate);
      try {
        variants_.emplace_back(compile_to_source(aten, facts, options));
      } catch (const Error& error) {
        log(LogLevel::Decisions, concat("candidate ", candidate, " is left out: ", error.what()));
        variants_.emplace_back();
      }
    }
  }

  void run() {
    const std::vector<int> steps = largest_launches(first().plan);
    std::vector<Contest> contests;
    for (int kernel = 0; kernel < std::ssize(steps); ++kernel) {
      or_keep_default(kernel, [&] {
        Contest contest = enter(kernel, steps[kernel]);
        if (const std::optional<Verdict> verdict = recall(contest)) return accept(kernel, *verdict, "remembered");
        contests.push_back(std::move(contest));
      });
    }
    build_together(contests);
    for (Contest& contest : contests) or_keep_default(contest.kernel, [&] { decide(contest); });
  }

  // By kernel.
  std::vector<int> choices;
  std::vector<std::string> notes;
  int kernels_built = 0;

 private:
  [[nodiscard]] const Compiled& first() const { return variants_.front(); }

  void or_keep_default(int kernel, const std::function<void()>& attempt) {
    try {
      attempt();
    } catch (const Error& error) {
      const std::string reason = error.what();
      notes[kernel] = "not tuned: " + reason.substr(0, reason.find('\n'));
    }
  }

  // These throw an Error that says why the kernel is not timed.
  void require_worth_timing(int kernel, int step) const {
    const Plan& plan = first().plan;
    const bool is_users = !plan.kernels[kernel].binary.empty() && !first().triton_forms.contains(kernel);
    if (step < 0 || is_users) throw Error("it has one schedule");
    if (std::get<Launch>(plan.steps[step]).work.hint() == 0) throw Error("it is for other sizes than were traced");
    const std::int64_t fewest = plan.kernels[kernel].device == Device::Cuda ? kFewestGpuBytes : kFewestCpuBytes;
    if (typical_bytes(plan, std::get<Launch>(plan.steps[step])) < fewest) throw Error("it is too small to matter");
    const auto needs_real_data = [&](int node) { return std::ranges::binary_search(first().data_bound_nodes, node); };
    for (const KernelReport& launch : first().launches) {
      if (launch.kernel == kernel && std::ranges::any_of(launch.nodes, needs_real_data)) {
        throw Error("its indices need real data");
      }
    }
  }

  [[nodiscard]] Contest enter(int kernel, int step) const {
    require_worth_timing(kernel, step);
    const TracedSizes traced(first().plan);
    Contest contest{kernel};
    contest.key = concat("tuned schedule\n", stopwatch_.device_name(first().plan.kernels[kernel].device), '\n');
    std::vector<int> buffers;  // the plan's, by the trial's
    std::set<std::string> seen;
    for (int candidate = 0; candidate < std::ssize(variants_); ++candidate) {
      const Plan& plan = variants_[candidate].plan;
      if (plan.steps.size() != first().plan.steps.size() || plan.kernels.size() != choices.size()) continue;
      const auto* planned = std::get_if<Launch>(&plan.steps[step]);
      if (planned == nullptr || planned->kernel != kernel) continue;

      Launch launch = *planned;
      const KernelCode& code = plan.kernels[kernel];
      const std::string& source = variants_[candidate].sources[kernel];
      std::string identity = concat(source, code.block_threads);
      for (Expr* size : {&launch.work, &launch.grain, &launch.scratch_bytes, &launch.grid_y, &launch.grid_z}) {
        *size = traced(*size);
        identity += concat(' ', size->constant());
      }
      for (LaunchArgument& argument : launch.arguments) {
        argument.value = traced(argument.value);
        identity += concat(' ', argument.value.constant());
        if (argument.buffer < 0) continue;
        if (std::ranges::count(buffers, argument.buffer) == 0) {
          const Buffer& buffer = plan.buffers[buffers.emplace_back(argument.buffer)];
          contest.trial.buffers.push_back({buffer.dtype, buffer.device, {{traced(span_of(buffer.layout))}, {1}, 0}});
        }
        argument.buffer = static_cast<int>(std::ranges::find(buffers, argument.buffer) - buffers.begin());
      }
      for (TensorMap& map : launch.maps) {
        for (Expr& size : map.sizes) size = traced(size);
        for (Expr& stride : map.byte_strides) stride = traced(stride);
      }
      if (!seen.insert(identity).second) continue;

      contest.key += concat(candidate, ' ', identity.size(), '\n', identity, '\n');
      contest.candidates.push_back(candidate);
      contest.requests.push_back(
          {code.device, code.name, source, code.device == Device::Cuda ? cuda_headers() : cpu_headers()});
      contest.trial.kernels.push_back(code);
      contest.trial.steps.emplace_back(std::move(launch));
    }
    if (contest.candidates.size() < 2) throw Error("it has one schedule");
    return contest;
  }

  std::vector<BuildResult> build(const std::vector<BuildRequest>& requests) {
    std::vector<BuildResult> results = build_kernels(requests, target_);
    kernels_built += static_cast<int>(std::ranges::count(results, false, &BuildResult::from_cache));
    return results;
  }

  // One batch keeps all the processors busy. If it fails, decide() builds them singly and finds which one did.
  void build_together(std::vector<Contest>& contests) {
    std::vector<BuildRequest> requests;
    std::vector<std::string*> binaries;
    for (Contest& contest : contests) {
      for (std::size_t k = 0; k < contest.requests.size(); ++k) {
        if (!contest.trial.kernels[k].binary.empty()) continue;  // Triton has built it
        requests.push_back(contest.requests[k]);
        binaries.push_back(&contest.trial.kernels[k].binary);
      }
    }
    try {
      std::vector<BuildResult> results = build(requests);
      for (std::size_t k = 0; k < results.size(); ++k) *binaries[k] = std::move(results[k].binary);
    } catch (const Error& error) {
      log(LogLevel::Decisions, concat("a candidate did not build: ", error.what()));
    }
  }

  void decide(Contest& contest) {
    Plan trial;
    trial.buffers = contest.trial.buffers;
    std::vector<int> candidates;
    for (std::size_t k = 0; k < contest.candidates.size(); ++k) {
      KernelCode& code = contest.trial.kernels[k];
      try {
        if (code.binary.empty()) code.binary = build({contest.requests[k]}).front().binary;
      } catch (const Error&) {
        if (k == 0) throw;
        continue;
      }
      std::get<Launch>(trial.steps.emplace_back(contest.trial.steps[k])).kernel = static_cast<int>(candidates.size());
      trial.kernels.push_back(std::move(code));
      candidates.push_back(contest.candidates[k]);
    }
    if (candidates.size() < 2) throw Error("no other schedule could be built");
    const Verdict verdict = judge(stopwatch_.time(trial), candidates);
    // Processes that tune side by side follow the first to finish, so that they give the same bits.
    if (const std::optional<Verdict> earlier = recall(contest)) return accept(contest.kernel, *earlier, "remembered");
    try {
      cache_.store(contest.key, concat(verdict.candidate, ' ', verdict.timed, ' ', verdict.percent_faster));
    } catch (const std::filesystem::filesystem_error& error) {
      log(LogLevel::Decisions, concat("cannot remember a tuned schedule: ", error.what()));  // the build has warned
    }
    accept(contest.kernel, verdict, "tuned");
  }

  [[nodiscard]] std::optional<Verdict> recall(const Contest& contest) const {
    std::istringstream stored(cache_.load(contest.key).value_or(""));
    Verdict verdict;
    stored >> verdict.candidate >> verdict.timed >> verdict.percent_faster;
    if (stored.fail() || std::ranges::count(contest.candidates, verdict.candidate) == 0) return std::nullopt;
    return verdict;
  }

  void accept(int kernel, Verdict verdict, const char* how) {
    choices[kernel] = verdict.candidate;
    notes[kernel] =
        concat(how, ": best of ", verdict.timed, ", ",
               verdict.candidate == 0 ? "" : concat(verdict.percent_faster, "% faster than "), "the default");
  }

  Target target_;
  const Stopwatch& stopwatch_;
  DiskCache cache_;
  std::vector<Compiled> variants_;  // by candidate; empty for one that could not be emitted
};

}  // namespace

Compiled compile_tuned(const AtenGraph& aten, const Facts& facts, CompileOptions options, const Stopwatch& stopwatch) {
  const auto start = std::chrono::steady_clock::now();
  Tuner tuner(aten, facts, options, stopwatch);
  tuner.run();
  const std::chrono::duration<double> spent = std::chrono::steady_clock::now() - start;

  options.candidates = tuner.choices;
  Compiled compiled = compile(aten, facts, options);
  compiled.timings.emplace_back("tune", spent.count());
  compiled.kernels_built += tuner.kernels_built;
  for (KernelReport& launch : compiled.launches) launch.schedule += "; " + tuner.notes.at(launch.kernel);
  for (std::size_t k = 0; k < tuner.notes.size(); ++k) {
    log(LogLevel::Decisions, concat(compiled.plan.kernels[k].name, ": ", tuner.notes[k]));
  }
  return compiled;
}

}  // namespace flyback
