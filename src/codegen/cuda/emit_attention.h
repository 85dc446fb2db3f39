// The source and the launch of a fused attention kernel, whose body is in flyback/attention.cuh or short_attention.cuh.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "ops/attention.h"
#include "plan/target.h"
#include "schedule/program.h"

namespace flyback {

// Layers that differ only in their buffers and symbols get equal sources. The launch names no kernel yet.
struct EmittedAttention {
  KernelCode code;
  std::string source;
  std::string schedule;
  Launch launch;
};

// `is_aligned` says whether a buffer may be assumed to start at a multiple of 16 bytes.
EmittedAttention emit_attention(const FusedAttention& attention, const std::vector<ProgramBuffer>& buffers,
                                const std::function<bool(int)>& is_aligned, const Target& target);

}  // namespace flyback
