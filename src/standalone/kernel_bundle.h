// A kernel's bundle, ready to be asked about any GPU and to run on any that it has code for.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "bundle/file.h"
#include "runtime/kernel_set.h"

namespace flyback {

// Any number of threads may use it at once.
class KernelBundle {
 public:
  struct OnGpu {
    const KernelSet* kernels = nullptr;  // null if the bundle has no code for it
    int compute_capability = 0;
    int multiprocessors = 0;
  };

  // A model's bundle is a BundleError. This needs no GPU.
  explicit KernelBundle(const std::filesystem::path& path);
  explicit KernelBundle(std::shared_ptr<const BundleFile> file);
  KernelBundle(const KernelBundle&) = delete;
  KernelBundle& operator=(const KernelBundle&) = delete;
  ~KernelBundle();

  [[nodiscard]] const Bundle& bundle() const;

  // The code that such a GPU would run, with no need for one.
  [[nodiscard]] OnGpu on_target(const Target& target) const;
  // Takes no lock after the first call for a device. A GPU older than sm_80 has no code; a missing one is an error.
  [[nodiscard]] OnGpu on_device(int ordinal) const;

  // As "it has code for sm_90 only, sm_100 only, but not for sm_80".
  [[nodiscard]] std::string why_no_code(int compute_capability) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// The message for a call that no variant takes.
std::string declined(const Bundle& kernel, const std::string& reason);

}  // namespace flyback
