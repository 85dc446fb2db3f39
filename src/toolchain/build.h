// Turns kernel source into machine code, through the disk cache and on a pool of threads.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "plan/target.h"

namespace flyback {

// A header that generated source may #include by `name`.
struct Header {
  std::string_view name;
  std::string_view text;
};

struct BuildRequest {
  Device device = Device::Cpu;
  std::string name;  // for messages
  std::string source;
  std::span<const Header> headers;
  bool as_ptx = false;  // of a GPU kernel: text that the driver can build for newer chips
};

struct BuildResult {
  std::string binary;  // a shared object for the CPU, a cubin or PTX for a GPU
  bool from_cache = false;
};

// One result for each request, in order. A failure is a ToolchainError with the compiler's message.
std::vector<BuildResult> build_kernels(const std::vector<BuildRequest>& requests, const Target& target);

}  // namespace flyback
