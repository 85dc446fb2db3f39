// Picks the variant of a bundle that suits this machine.
#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "plan/bundle.h"

namespace flyback {

struct VariantChoice {
  const Variant* variant = nullptr;
  int cuda_device = -1;   // the ordinal, or -1 for the CPU
  bool uses_ptx = false;  // its cubins are for an older GPU
};

// `device` is as in flyback_load_options, and empty for the default. If nothing suits, a ToolchainError says what the
// bundle has and what was found.
VariantChoice choose_variant(const Bundle& bundle, std::string_view device, CpuIsa isa = host_isa());

// For a GPU that need not be there, so with no ordinal. The variant is null if none suits.
VariantChoice choose_for_capability(const Bundle& bundle, int capability);

// As "sm_80 and newer, sm_90 only".
std::string describe_targets(const Bundle& bundle);

// Whether a kernel takes a fault word.
bool reports_faults(const Variant& variant);

// The driver tells PTX from a cubin by its content.
inline void switch_to_ptx(KernelCode& kernel) { kernel.binary = std::move(kernel.ptx); }

// One of the variant's plans, with the code that the device takes. The bundle must outlive it.
std::shared_ptr<const Plan> plan_to_run(const VariantChoice& choice, std::size_t index);
std::vector<std::shared_ptr<const Plan>> entries_to_run(const VariantChoice& choice);

}  // namespace flyback
