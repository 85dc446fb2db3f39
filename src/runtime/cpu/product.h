// Matrix products on the CPU, through oneDNN's sgemm.
#pragma once

#include "runtime/host.h"

namespace flyback {

// As MatMul describes it, in float32. It keeps nothing between calls, and reads weights where they lie.
void multiply_on_cpu(Host& host, const TensorInfo& out, const TensorInfo& a, const TensorInfo& b,
                     const TensorInfo* bias);

}  // namespace flyback
