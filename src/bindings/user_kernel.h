// Reads a user's Triton kernel from python/flyback/_user_kernels.
#pragma once

#include <nanobind/nanobind.h>

#include "triton/user_kernel.h"

namespace flyback {

// `launch` is a launch.Launch. The result may be called, copied and destroyed without the GIL.
UserKernel user_kernel_of(nanobind::handle launch);

}  // namespace flyback
