// Has Triton build a plan's generated kernels, all at once, and links each to its launches.
#pragma once

#include <vector>

#include "compile.h"
#include "triton/link.h"

namespace flyback {

// A Launch among a plan's steps that names its kernel and nothing else yet.
struct UnlinkedLaunch {
  int step = -1;
  TritonCall call;
};

// The sources are in `compiled.triton_forms`.
void build_triton_kernels(Compiled& compiled, const std::vector<UnlinkedLaunch>& launches,
                          const CompileOptions& options);

}  // namespace flyback
