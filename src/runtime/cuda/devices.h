// The GPUs of this machine.
#pragma once

#include <string>
#include <vector>

#include "plan/target.h"

namespace flyback {

// Describes a GPU and this processor. A missing or old driver, or a GPU older than sm_80, is a ToolchainError.
Target cuda_target(int ordinal);
// The same, for a GPU of any age.
Target any_cuda_target(int ordinal);

// A line each on the driver, every GPU and cuBLASLt. What is missing is described, not thrown.
std::vector<std::string> describe_cuda_runtime();

}  // namespace flyback
