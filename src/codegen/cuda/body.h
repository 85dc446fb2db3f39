// The body of a CUDA kernel: each thread's coordinates, and the passes of its reductions.
#pragma once

#include "codegen/c_text.h"
#include "codegen/cuda/divisors.h"
#include "schedule/cuda_schedule.h"

namespace flyback::cuda {

// The scope has the types `index` and `count`, the parameters, and `block`, the block's number. Returns the bytes of
// shared memory that it declared.
int write_body(CodeWriter& code, const CudaSchedule& schedule, const Specialisation& parameters, Divisors& divisors);

}  // namespace flyback::cuda
