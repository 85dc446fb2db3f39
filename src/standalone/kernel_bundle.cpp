#include "standalone/kernel_bundle.h"

#include <array>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

#include "runtime/cuda/devices.h"
#include "standalone/variant_choice.h"

namespace flyback {

struct KernelBundle::State {
  const KernelSet& kernels_of(const VariantChoice& choice) {
    const std::scoped_lock lock(mutex);
    const std::pair key(choice.variant, choice.uses_ptx);
    if (const auto found = sets.find(key); found != sets.end()) return found->second;
    return sets.emplace(key, KernelSet(entries_to_run(choice))).first->second;
  }

  std::shared_ptr<const BundleFile> file;
  std::mutex mutex;
  std::map<std::pair<const Variant*, bool>, KernelSet> sets;
  std::array<OnGpu, KernelSet::kMostDevices> devices;
  std::array<std::atomic<bool>, KernelSet::kMostDevices> is_known{};
};

KernelBundle::KernelBundle(const std::filesystem::path& path)
    : KernelBundle(std::make_shared<const BundleFile>(path)) {}

KernelBundle::KernelBundle(std::shared_ptr<const BundleFile> file) : state_(std::make_unique<State>()) {
  if (!file->bundle().is_kernel()) throw BundleError("expected a kernel's bundle, but this is a model's");
  state_->file = std::move(file);
}

KernelBundle::~KernelBundle() = default;

const Bundle& KernelBundle::bundle() const { return state_->file->bundle(); }

KernelBundle::OnGpu KernelBundle::on_target(const Target& target) const {
  const VariantChoice choice = choose_for_capability(bundle(), target.compute_capability);
  return {choice.variant != nullptr ? &state_->kernels_of(choice) : nullptr, target.compute_capability,
          target.multiprocessors};
}

KernelBundle::OnGpu KernelBundle::on_device(int ordinal) const {
  if (ordinal < 0 || ordinal >= KernelSet::kMostDevices) throw InputError(concat("there is no cuda:", ordinal));
  if (!state_->is_known[ordinal].load(std::memory_order_acquire)) {
    const OnGpu found = on_target(any_cuda_target(ordinal));
    const std::scoped_lock lock(state_->mutex);
    if (!state_->is_known[ordinal]) state_->devices[ordinal] = found;
    state_->is_known[ordinal] = true;
  }
  return state_->devices[ordinal];
}

std::string KernelBundle::why_no_code(int compute_capability) const {
  return concat("it has code for ", describe_targets(bundle()), ", but not for sm_", compute_capability);
}

std::string declined(const Bundle& kernel, const std::string& reason) {
  return concat("the kernel ", kernel.signature, " does not take this call: ", reason);
}

}  // namespace flyback
