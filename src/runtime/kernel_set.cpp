#include "runtime/kernel_set.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <mutex>
#include <utility>

#include "runtime/cuda/gpu.h"
#include "runtime/executor.h"
#include "runtime/kernel_guard.h"
#include "runtime/small_array.h"
#include "support/error.h"

namespace flyback {
namespace {

using Arguments = KernelGuard::Arguments;
using Reason = KernelGuard::Reason;

// A plan on one GPU.
struct LoadedPlan {
  LoadedPlan(std::shared_ptr<const Plan> plan, int cuda_device)
      : multiprocessors(Gpu::open(cuda_device)->multiprocessors()), executor(std::move(plan), cuda_device) {}

  int multiprocessors;
  Executor executor;
};

void release_all(Host& host, std::span<HostValue> values) noexcept {
  for (HostValue& value : values) {
    if (value != nullptr) host.release(std::exchange(value, nullptr));
  }
}

// Reasons that differ only in what they want become one.
std::string merge(const std::vector<Reason>& reasons) {
  std::vector<std::string> clauses;
  for (const Reason& reason : reasons) {
    std::vector<std::string> wanted;
    for (const Reason& other : reasons) {
      const bool is_alike = other.subject == reason.subject && other.found == reason.found;
      if (is_alike && std::ranges::count(wanted, other.wanted) == 0) wanted.push_back(other.wanted);
    }
    std::string clause =
        concat("it needs ", reason.subject, join(wanted, " or "), reason.found.empty() ? "" : ", but ", reason.found);
    if (std::ranges::count(clauses, clause) == 0) clauses.push_back(std::move(clause));
  }
  return join(clauses, "; or ");
}

}  // namespace

KernelArgument read_argument(Host& host, HostValue value) {
  KernelArgument argument;
  if (value == nullptr) return argument;
  if (host.read_tensor(value, argument.tensor)) {
    argument.kind = Binding::Kind::Tensor;
  } else if (const auto integer = host.read_integer(value)) {
    argument = {Binding::Kind::Integer, {}, *integer};
  } else if (const auto real = host.read_real(value)) {
    argument = {Binding::Kind::Real, {}, std::bit_cast<std::int64_t>(*real)};
  }
  return argument;
}

struct KernelSet::State {
  explicit State(std::vector<std::shared_ptr<const Plan>> all) : plans(std::move(all)), loaded(plans.size()) {
    guards.reserve(plans.size());
    for (const std::shared_ptr<const Plan>& plan : plans) guards.emplace_back(*plan);
  }

  int choose(Arguments arguments, int multiprocessors, KernelGuard::Symbols& symbols) const {
    for (std::size_t index = 0; index < guards.size(); ++index) {
      if (guards[index].check(arguments, multiprocessors, symbols).passed()) return static_cast<int>(index);
    }
    return -1;
  }

  const LoadedPlan& load(int index, int cuda_device) {
    if (cuda_device < 0 || cuda_device >= kMostDevices) throw InputError(concat("there is no cuda:", cuda_device));
    std::atomic<const LoadedPlan*>& slot = loaded.at(index)[cuda_device];
    if (const LoadedPlan* plan = slot.load(std::memory_order_acquire)) return *plan;
    const std::scoped_lock lock(mutex);
    if (slot == nullptr) slot = owned.emplace_back(std::make_unique<LoadedPlan>(plans[index], cuda_device)).get();
    return *slot;
  }

  std::vector<std::shared_ptr<const Plan>> plans;
  std::vector<KernelGuard> guards;
  std::vector<std::array<std::atomic<const LoadedPlan*>, kMostDevices>> loaded;
  std::mutex mutex;
  std::vector<std::unique_ptr<LoadedPlan>> owned;
};

KernelSet::KernelSet(std::vector<std::shared_ptr<const Plan>> plans)
    : state_(std::make_unique<State>(std::move(plans))) {}
KernelSet::KernelSet(KernelSet&&) noexcept = default;
KernelSet::~KernelSet() = default;

const Plan& KernelSet::plan(int index) const { return *state_->plans.at(index); }

int KernelSet::choose(Arguments arguments, int multiprocessors) const {
  KernelGuard::Symbols symbols;
  return state_->choose(arguments, multiprocessors, symbols);
}

std::string KernelSet::why_declined(Arguments arguments, int multiprocessors) const {
  KernelGuard::Symbols symbols;
  KernelGuard::Verdict furthest{KernelGuard::Stage::Count};
  std::vector<Reason> reasons;
  for (const KernelGuard& guard : state_->guards) {
    const KernelGuard::Verdict verdict = guard.check(arguments, multiprocessors, symbols);
    if (verdict.passed()) return "";
    if (verdict < furthest) continue;
    if (std::exchange(furthest, verdict) != verdict) reasons.clear();
    reasons.push_back(guard.explain(verdict, arguments, symbols));
  }
  return reasons.empty() ? "it has no variants" : merge(reasons);
}

void KernelSet::run(int index, int cuda_device, Host& host, std::span<HostValue> inputs,
                    std::span<HostValue> outputs) const {
  try {
    const LoadedPlan& loaded = state_->load(index, cuda_device);
    SmallArray<KernelArgument> arguments(inputs.size());
    std::ranges::transform(inputs, arguments.begin(), [&](HostValue value) { return read_argument(host, value); });
    const KernelGuard& guard = state_->guards[index];
    KernelGuard::Symbols symbols;
    if (const auto verdict = guard.check(arguments, loaded.multiprocessors, symbols); !verdict.passed()) {
      throw InputError("the kernel does not take this call: " + merge({guard.explain(verdict, arguments, symbols)}));
    }
    loaded.executor.run_checked(host, arguments, symbols, outputs);
  } catch (...) {
    release_all(host, inputs);
    throw;
  }
  release_all(host, inputs);
}

int KernelSet::launch(Arguments arguments, int cuda_device, int multiprocessors, Host& host,
                      std::span<HostValue> outputs) const {
  KernelGuard::Symbols symbols;
  const int index = state_->choose(arguments, multiprocessors, symbols);
  if (index < 0) return index;
  const std::size_t made = state_->plans[index]->outputs.size();
  FLYBACK_ASSERT(made <= outputs.size(), "the kernel has ", made, " outputs");
  state_->load(index, cuda_device).executor.run_checked(host, arguments, symbols, outputs.first(made));
  return index;
}

}  // namespace flyback
