// What `flyback doctor` says of the compilers.
#pragma once

#include <string>
#include <vector>

namespace flyback {

// Lines of the form "subject: finding", on the host compiler, the CPU and NVRTC. Each compiler is tried on a small
// kernel; if it is missing or fails, its line holds the error and the cure.
std::vector<std::string> describe_toolchain();

}  // namespace flyback
