// The source and the launch of a fused attention kernel, whose body is in flyback/attention.cuh or short_attention.cuh.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "codegen/cuda/template_call.h"
#include "ops/attention.h"
#include "plan/target.h"
#include "schedule/program.h"

namespace flyback {

// `is_aligned` says whether a buffer may be assumed to start at a multiple of 16 bytes.
EmittedTemplate emit_attention(const FusedAttention& attention, const std::vector<ProgramBuffer>& buffers,
                               const std::function<bool(int)>& is_aligned, const Target& target);

}  // namespace flyback
