// Builds GPU kernels into cubins, with NVRTC. It needs neither a GPU nor a driver.
#pragma once

#include <string>
#include <vector>

#include "toolchain/compiler.h"
#include "toolchain/nvrtc_api.h"

namespace flyback {

class CudaCompiler final : public KernelCompiler {
 public:
  // Throws a ToolchainError if NVRTC does not know the GPU.
  CudaCompiler(const NvrtcApi& api, int compute_capability);

  [[nodiscard]] std::string identity() const override;
  [[nodiscard]] std::string compile(const BuildRequest& request) const override;
  [[nodiscard]] std::string compile_among_many(const BuildRequest& request) const override;

 private:
  const NvrtcApi& api_;
  int compute_capability_;
  std::vector<std::string> options_;  // the first names the chip
};

}  // namespace flyback
