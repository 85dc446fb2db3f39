// Picks the variant of a bundle that suits this machine.
#pragma once

#include <string_view>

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

}  // namespace flyback
