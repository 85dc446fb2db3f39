// One GPU, as every plan in the process shares it.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <unordered_map>

#include "plan/plan.h"
#include "runtime/cuda/cublas_lt.h"
#include "runtime/cuda/driver.h"

namespace flyback {

struct GpuKernel {
  CudaDriver::Function function = nullptr;
  const KernelCode* code = nullptr;
  unsigned block_threads = 0;
};

using Grid = std::array<std::int64_t, 3>;

// It works in the device's primary context, which is the one that PyTorch uses. What it loads stays for the life of the
// process, since a captured CUDA graph may refer to it.
class Gpu {
 public:
  static std::shared_ptr<Gpu> open(int ordinal);

  // For tests that replace the driver or cuBLASLt: the next open() starts afresh.
  static void forget_all();

  [[nodiscard]] const CudaDriver& driver() const { return driver_; }
  [[nodiscard]] CudaDriver::Context context() const { return context_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }

  // Loads each distinct binary once. `kernel` must outlive the result.
  GpuKernel load(const KernelCode& kernel);

  // These need the context to be current.
  void launch(const GpuKernel& kernel, const Grid& grid, void** arguments, void* stream) const;
  CublasLt::Handle cublas_handle();
  // The driver refuses this during any capture, so it takes turns with ours.
  CudaDriver::Result wait_for_all_work();

 private:
  friend class GraphRecorder;

  explicit Gpu(int ordinal);

  const CudaDriver& driver_;
  CudaDriver::Context context_ = nullptr;
  int multiprocessors_ = 0;
  std::mutex mutex_;
  std::unordered_map<std::string, CudaDriver::Module> modules_;
  CublasLt::Handle cublas_handle_ = nullptr;
  std::mutex capture_mutex_;
  void* capture_stream_ = nullptr;
};

// Equal only for the same queue of work, which equal handles need not be.
const void* identity_of_stream(void* stream);

// Makes a GPU's context the thread's current one for a scope.
class ContextScope {
 public:
  explicit ContextScope(const Gpu& gpu);
  ContextScope(const ContextScope&) = delete;
  ContextScope& operator=(const ContextScope&) = delete;
  ~ContextScope();

  // Makes it current again, after code that may have changed it.
  void renew();

 private:
  const Gpu& gpu_;
  CudaDriver::Context previous_ = nullptr;
  bool has_switched_ = false;
};

// While a stream is captured into a CUDA graph, the driver refuses calls that a replay would not repeat. This allows
// them for a scope, for set-up that is only needed once.
class SetUpScope {
 public:
  explicit SetUpScope(const CudaDriver& driver);
  SetUpScope(const SetUpScope&) = delete;
  SetUpScope& operator=(const SetUpScope&) = delete;
  ~SetUpScope();

 private:
  const CudaDriver& driver_;
  int mode_ = CudaDriver::kCaptureModeRelaxed;
};

}  // namespace flyback
