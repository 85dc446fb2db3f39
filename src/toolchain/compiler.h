// What the host compiler and NVRTC have in common.
#pragma once

#include <string>

#include "toolchain/build.h"

namespace flyback {

// A compiler that is set up for one target. Several threads may use it at once.
class KernelCompiler {
 public:
  virtual ~KernelCompiler() = default;

  // All that can change a binary, other than the request: the compiler, its flags and the target.
  [[nodiscard]] virtual std::string identity() const = 0;

  // The binary. A failure is a ToolchainError with the compiler's message.
  [[nodiscard]] virtual std::string compile(const BuildRequest& request) const = 0;

  // The same, while many other threads compile too.
  [[nodiscard]] virtual std::string compile_among_many(const BuildRequest& request) const { return compile(request); }
};

}  // namespace flyback
