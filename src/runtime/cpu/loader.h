// Loads CPU kernels from their bytes.
#pragma once

#include "plan/plan.h"

namespace flyback {

// Each distinct binary is loaded once, and stays for the life of the process.
CpuEntry* load_cpu_kernel(const KernelCode& kernel);

}  // namespace flyback
