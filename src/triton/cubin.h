// Reads what a cubin says of a kernel.
#pragma once

#include <string_view>
#include <vector>

namespace flyback {

struct CubinKernel {
  std::vector<int> parameter_bytes;
  int static_shared_bytes = 0;  // with the kilobyte that CUDA may reserve
};

// A file that is no cubin, or lacks the kernel, is a ToolchainError.
CubinKernel read_cubin(std::string_view cubin, std::string_view kernel);

}  // namespace flyback
