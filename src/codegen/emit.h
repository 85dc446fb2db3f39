// The back ends: from a kernel to its source, and the shape of its launch.
//
// The kernel is in its final form. Buffer K and symbol sK are parameter K; a size that is assumed to be 1 is already
// gone. The axes that are not reduced come first, each group outermost first, merged as far as the accesses allow.
#pragma once

#include <string>

#include "ir/loop.h"
#include "plan/specialisation.h"

namespace flyback {

// The sizes are in the kernel's symbols, and mean what they do in a Launch.
struct Emitted {
  std::string source;
  std::string schedule;  // a few words for explain, such as "rows, resident, 8 lanes"
  int block_threads = 0;
  Expr work;
  Expr grain = 1;
  Expr scratch_bytes;
};

Emitted emit_cpu(const Kernel& kernel, const Specialisation& parameters, const std::string& name, const Target& target);
Emitted emit_cuda(const Kernel& kernel, const Specialisation& parameters, const std::string& name,
                  const Target& target);

}  // namespace flyback
