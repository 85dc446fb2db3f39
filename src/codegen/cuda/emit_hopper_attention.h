// The source and the launch of attention on Hopper, whose body is in flyback/hopper_attention.cuh.
#pragma once

#include "codegen/cuda/template_call.h"
#include "ops/flex_attention.h"

namespace flyback {

EmittedTemplate emit_hopper_attention(const FusedAttention& attention, const Program& program, const Target& target);

// With `reports_faults`, a bad index in one of the functions sets the host's word. Otherwise it traps.
EmittedTemplate emit_hopper_attention(const FlexAttention& attention, const Program& program, const Specialiser& known,
                                      const Target& target, bool reports_faults);

}  // namespace flyback
