// The back ends: from a kernel to its source, and the shape of its launch.
//
// The kernel is in its final form. Buffer K and symbol sK are parameter K; a size that is assumed to be 1 is already
// gone. The axes that are not reduced come first, each group outermost first, merged as far as the accesses allow.
#pragma once

#include <string>
#include <vector>

#include "ir/loop.h"
#include "plan/plan.h"
#include "schedule/candidates.h"

namespace flyback {

// The sizes are in the kernel's symbols, and mean what they do in a Launch.
struct Emitted {
  std::string source;
  std::string schedule;  // a few words for explain, such as "rows, resident, 8 lanes"
  int block_threads = 0;
  Expr work;
  Expr grain = 1;
  Expr scratch_bytes;
  LaunchNeeds needs = {};
  std::vector<Expr> derived_sizes = {};  // 64-bit arguments that follow the parameters
  int static_shared_bytes = 0;
};

Emitted emit_cpu(const Kernel& kernel, const Specialisation& parameters, const std::string& name, const Target& target,
                 int candidate = 0);
Emitted emit_cuda(const Kernel& kernel, const Specialisation& parameters, const std::string& name, const Target& target,
                  int candidate = 0);

inline constexpr int kComboThreads = 256;

// A kernel as a part of a combo: its #include lines, and the device function `name(fb::u32 block, parameters...)`,
// which all kComboThreads of a block call. It has no needs and no derived sizes.
Emitted emit_cuda_part(const Kernel& kernel, const Specialisation& parameters, const std::string& name,
                       const Target& target);

}  // namespace flyback
