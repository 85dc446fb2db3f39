#include "tuning/contest.h"

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <sstream>
#include <utility>

#include "codegen/assemble.h"
#include "codegen/headers.h"
#include "support/log.h"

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
  int percent_faster = 0;  // 0 if the default stays

  [[nodiscard]] Outcome outcome(const char* how) const {
    return {candidate, concat(how, ": best of ", timed, ", ",
                              percent_faster == 0 ? "" : concat(percent_faster, "% faster than "), "the default")};
  }
};

// Other work on the machine only ever adds time, so best times are compared.
Verdict judge(const Samples& samples, const std::vector<int>& candidates) {
  Verdict verdict{candidates[0], static_cast<int>(samples.size())};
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

Outcome not_tuned(const Error& error) {
  const std::string reason = error.what();
  return {std::nullopt, "not tuned: " + reason.substr(0, reason.find('\n'))};
}

}  // namespace

std::int64_t typical_bytes(const Plan& plan, const Launch& launch) {
  std::int64_t bytes = 0;
  for (const LaunchArgument& argument : launch.arguments) {
    if (argument.buffer < 0) continue;
    const Buffer& buffer = plan.buffers[argument.buffer];
    bytes += span_of(buffer.layout).hint() * bytes_of(buffer.dtype);
  }
  return bytes;
}

void require_large_enough(const Plan& plan, const Launch& launch) {
  const std::int64_t fewest = plan.kernels[launch.kernel].device == Device::Cuda ? kFewestGpuBytes : kFewestCpuBytes;
  if (typical_bytes(plan, launch) < fewest) throw Error("it is too small to matter");
}

Contest::Contest(const Plan& plan) : sizes_(plan.symbol_count), is_traced_(plan.symbol_count) {
  for (const Binding& input : plan.inputs) {
    note_size(input.integer);
    if (input.kind != Binding::Kind::Tensor) continue;
    for (const Expr& size : plan.buffers[input.buffer].layout.sizes) note_size(size);
    for (const Expr& stride : plan.buffers[input.buffer].layout.strides) note_size(stride);
  }
}

void Contest::draw_from_any_seed(const Plan& plan) {
  for (const Step& step : plan.steps) {
    const auto* call = std::get_if<HostCall>(&step);
    if (call == nullptr || !std::holds_alternative<ReserveRandom>(call->routine)) continue;
    for (const Binding& result : call->results) note_size(result.integer);
  }
}

void Contest::note_size(const Expr& size) {
  const Atom* atom = size.as_atom();
  if (atom == nullptr || atom->kind != AtomKind::Symbol) return;
  sizes_[atom->id] = atom->hint;
  is_traced_[atom->id] = true;
}

std::int64_t Contest::traced(const Expr& size) const {
  size.for_each_atom([&](const Atom& atom) {
    if (atom.kind == AtomKind::Symbol && !is_traced_.at(atom.id)) throw Error("only a run finds its arguments");
  });
  return size.evaluate(sizes_);
}

void Contest::fix(Expr& size, std::string& identity) const {
  size = traced(size);
  identity += concat(' ', size.constant());
}

void Contest::fix(int& buffer, const Plan& plan, std::string& identity) {
  if (std::ranges::count(buffers_, buffer) == 0) {
    const Buffer& whole = plan.buffers[buffers_.emplace_back(buffer)];
    trial_.buffers.push_back({whole.dtype, whole.device, {{traced(span_of(whole.layout))}, {1}, 0}});
  }
  buffer = static_cast<int>(std::ranges::find(buffers_, buffer) - buffers_.begin());
  identity += concat(' ', trial_.buffers[buffer].dtype, '#', buffer);
}

void Contest::fix(Launch& launch, const Plan& plan, std::string& identity) {
  for (Expr* size : {&launch.work, &launch.grain, &launch.scratch_bytes, &launch.grid_y, &launch.grid_z}) {
    fix(*size, identity);
  }
  const Specialisation& parameters = plan.kernels[launch.kernel].parameters;
  for (std::size_t k = 0; k < parameters.size(); ++k) {
    LaunchArgument& argument = launch.arguments[k];
    fix(argument.value, identity);
    if (argument.buffer < 0) continue;
    if (parameters[k].takes_buffer() && plan.buffers[argument.buffer].dtype != parameters[k].dtype) {
      throw Error("it reads a tensor as another type");
    }
    fix(argument.buffer, plan, identity);
  }
  for (TensorMap& map : launch.maps) {
    for (Expr& size : map.sizes) fix(size, identity);
    for (Expr& stride : map.byte_strides) fix(stride, identity);
  }
}

void Contest::fix(MatMul& product, const Plan& plan, std::string& identity) {
  for (TensorRef* tensor : {&product.out, &product.a, &product.b, product.bias ? &*product.bias : nullptr}) {
    if (tensor == nullptr) continue;
    fix(tensor->buffer, plan, identity);
    for (Expr& size : tensor->layout.sizes) fix(size, identity);
    for (Expr& stride : tensor->layout.strides) fix(stride, identity);
    fix(tensor->layout.offset, identity);
  }
}

void Contest::enter(int candidate, const Compiled& from, std::span<const Step> steps) {
  std::vector<Step> rival;
  std::string identity;
  for (Step step : steps) {
    if (auto* launch = std::get_if<Launch>(&step)) {
      if (launch->work.hint() == 0) continue;  // it is for other sizes
      const KernelCode& code = from.plan.kernels[launch->kernel];
      identity += concat('\n', without_name(from.sources[launch->kernel], code.name), code.block_threads);
      fix(*launch, from.plan, identity);
    } else {
      identity += "\nproduct";
      fix(std::get<MatMul>(step), from.plan, identity);
    }
    rival.push_back(std::move(step));
  }
  if (rival.empty()) throw Error("it is for other sizes than were traced");
  if (!identities_.insert(identity).second) return;

  for (Step& step : rival) {
    auto* launch = std::get_if<Launch>(&step);
    if (launch == nullptr) continue;
    const KernelCode& code = trial_.kernels.emplace_back(from.plan.kernels[launch->kernel]);
    requests_.push_back({code.device, code.name, from.sources[launch->kernel], headers_for(code.device)});
    launch->kernel = static_cast<int>(requests_.size()) - 1;
  }
  trial_.rivals.push_back(std::move(rival));
  candidates_.push_back(candidate);
  key_ += concat(candidate, ' ', identity.size(), identity, '\n');
}

std::vector<Outcome> Referee::decide(int count, const std::function<Contest(int)>& prepare) {
  std::vector<Outcome> outcomes(count);
  // A model's layers hold the same contests over again, and each goes by the first with its key.
  std::map<std::string, int> first_by_key;
  std::vector<int> firsts(count);
  std::map<int, Contest> open;
  for (int k = 0; k < count; ++k) {
    firsts[k] = k;
    try {
      Contest contest = prepare(k);
      if (contest.candidates_.size() < 2) throw Error("it has one schedule");
      firsts[k] = first_by_key.try_emplace(contest.key_, k).first->second;
      if (firsts[k] != k) continue;
      if (const std::optional<Outcome> earlier = recall(contest)) {
        outcomes[k] = *earlier;
      } else {
        open.emplace(k, std::move(contest));
      }
    } catch (const Error& error) {
      outcomes[k] = not_tuned(error);
    }
  }
  build_together(open);
  for (auto& [k, contest] : open) {
    try {
      outcomes[k] = hold(contest);
    } catch (const Error& error) {
      outcomes[k] = not_tuned(error);
    }
  }
  for (int k = 0; k < count; ++k) outcomes[k] = outcomes[firsts[k]];
  return outcomes;
}

std::string Referee::key_of(const Contest& contest) const {
  return concat("tuned schedule\n", stopwatch_.device_name(contest.requests_.front().device), '\n', contest.key_);
}

std::optional<Outcome> Referee::recall(const Contest& contest) const {
  std::istringstream stored(cache_.load(key_of(contest)).value_or(""));
  Verdict verdict;
  stored >> verdict.candidate >> verdict.timed >> verdict.percent_faster;
  if (stored.fail() || std::ranges::count(contest.candidates_, verdict.candidate) == 0) return std::nullopt;
  return verdict.outcome("remembered");
}

void Referee::build(const std::vector<BuildRequest>& requests, std::span<std::string* const> binaries) {
  std::vector<BuildResult> results = build_kernels(requests, target_);
  kernels_built += static_cast<int>(std::ranges::count(results, false, &BuildResult::from_cache));
  for (std::size_t k = 0; k < results.size(); ++k) *binaries[k] = std::move(results[k].binary);
}

// One batch keeps all the processors busy. If it fails, each contest builds its own singly and finds which one did.
void Referee::build_together(std::map<int, Contest>& contests) {
  std::vector<BuildRequest> requests;
  std::vector<std::string*> binaries;
  for (auto& [number, contest] : contests) {
    for (std::size_t k = 0; k < contest.requests_.size(); ++k) {
      if (!contest.trial_.kernels[k].binary.empty()) continue;  // Triton has built it
      requests.push_back(contest.requests_[k]);
      binaries.push_back(&contest.trial_.kernels[k].binary);
    }
  }
  try {
    build(requests, binaries);
  } catch (const Error& error) {
    log(LogLevel::Decisions, concat("a candidate did not build: ", error.what()));
  }
}

void Referee::drop_what_fails_to_build(Contest& contest) {
  std::vector<std::vector<Step>>& rivals = contest.trial_.rivals;
  for (auto rival = std::ssize(rivals); rival-- > 0;) {
    try {
      for (const Step& step : rivals[rival]) {
        const auto* launch = std::get_if<Launch>(&step);
        std::string* binary = launch != nullptr ? &contest.trial_.kernels[launch->kernel].binary : nullptr;
        if (binary != nullptr && binary->empty()) build({contest.requests_[launch->kernel]}, {&binary, 1});
      }
    } catch (const Error&) {
      if (rival == 0) throw;
      rivals.erase(rivals.begin() + rival);
      contest.candidates_.erase(contest.candidates_.begin() + rival);
    }
  }
  if (rivals.size() < 2) throw Error("no other schedule could be built");
}

Outcome Referee::hold(Contest& contest) {
  drop_what_fails_to_build(contest);
  const Verdict verdict = judge(stopwatch_.time(contest.trial_), contest.candidates_);
  // Processes that tune side by side follow the first to finish, so that they give the same bits.
  if (const std::optional<Outcome> earlier = recall(contest)) return *earlier;
  try {
    cache_.store(key_of(contest), concat(verdict.candidate, ' ', verdict.timed, ' ', verdict.percent_faster));
  } catch (const std::filesystem::filesystem_error& error) {
    log(LogLevel::Decisions, concat("cannot remember a tuned schedule: ", error.what()));  // the build has warned
  }
  return verdict.outcome("tuned");
}

}  // namespace flyback
