// Builds CPU kernels into shared objects.
#pragma once

#include <string>
#include <vector>

#include "plan/target.h"
#include "toolchain/compiler.h"

namespace flyback {

class HostCompiler final : public KernelCompiler {
 public:
  // Finds $CXX, else c++, g++ or clang++, and starts no process. Throws a ToolchainError if there is none.
  explicit HostCompiler(CpuIsa isa);

  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] std::string compile(const BuildRequest& request) const override;

  // The compiler's path, then any further words of $CXX.
  [[nodiscard]] const std::vector<std::string>& command() const { return command_; }

  // The first line of what --version prints.
  [[nodiscard]] std::string version() const;

 private:
  std::vector<std::string> command_;
  std::vector<std::string> flags_;
  std::vector<std::string> stamps_;
  bool has_gold_ = false;
};

// 235 or 222, the newer of the glibc releases 2.35 and 2.22 whose x86-64 vector math this system has; else 0.
int libmvec_level();

}  // namespace flyback
