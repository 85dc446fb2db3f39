// A CUDA driver that runs nothing and records what it is asked.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <deque>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "plan/plan.h"
#include "runtime/cuda/driver.h"
#include "runtime/cuda/gpu.h"

namespace flyback {

struct RecordedLaunch {
  std::string kernel;
  unsigned blocks = 0;
  unsigned threads = 0;
  void* stream = nullptr;
  int device = -1;                       // whose context was current
  std::vector<std::uint64_t> arguments;  // each zero-extended, if the kernel was declared
};

// It stands in for the system's driver while it lives, and must outlive the executors made meanwhile. It has two GPUs.
// As the real one does, it refuses work in the wrong context, and set-up during a capture unless that is relaxed.
class RecordingDriver {
 public:
  static constexpr CudaDriver::Result kInvalidContext = 201;
  static constexpr CudaDriver::Result kCaptureUnsupported = 900;

  int version = 13000;
  int compute_capability = 90;
  int multiprocessors = 132;
  bool is_capturing = false;
  CudaDriver::Result init_result = 0;
  CudaDriver::Result load_result = 0;
  CudaDriver::Result launch_result = 0;

  // The bytes of each argument, which the real driver reads in the binary.
  std::map<std::string, std::vector<int>> signatures;

  int modules_loaded = 0;
  std::vector<RecordedLaunch> launches;

  static inline thread_local int current_device = -1;  // of the thread's context
  static inline thread_local int capture_mode = 0;

  RecordingDriver() {
    self = this;
    current_device = -1;
    fill_queries();
    fill_contexts();
    fill_kernels();
    replace_cuda_driver(&table_);
    Gpu::forget_all();
  }
  RecordingDriver(const RecordingDriver&) = delete;
  RecordingDriver& operator=(const RecordingDriver&) = delete;
  ~RecordingDriver() {
    Gpu::forget_all();
    replace_cuda_driver(nullptr);
  }

  // Takes the signatures from a plan's specialisations.
  void declare(const Plan& plan) {
    for (const KernelCode& kernel : plan.kernels) {
      std::vector<int>& signature = signatures[kernel.name] = {};
      for (const Parameter& parameter : kernel.parameters) {
        if (parameter.passed_bytes() != 0) signature.push_back(parameter.passed_bytes());
      }
    }
  }

  static bool allows_set_up() { return !self->is_capturing || capture_mode == CudaDriver::kCaptureModeRelaxed; }

 private:
  struct Function {
    std::string name;
    int device;
  };

  // A context or a module is its device's ordinal, plus one so that null is none.
  template <class Handle>
  static Handle handle_of(int device) {
    return reinterpret_cast<Handle>(static_cast<std::intptr_t>(device + 1));
  }
  static int device_of(void* handle) { return static_cast<int>(reinterpret_cast<std::intptr_t>(handle)) - 1; }

  template <class T>
  static CudaDriver::Result give(T* place, T value) {
    *place = value;
    return CudaDriver::kSuccess;
  }

  void fill_queries() {
    table_.init = [](unsigned) { return self->init_result; };
    table_.get_version = [](int* result) { return give(result, self->version); };
    table_.get_error_string = [](int, const char** text) { return give<const char*>(text, "a fake failure"); };
    table_.get_device_count = [](int* count) { return give(count, 2); };
    table_.get_device = [](int* device, int ordinal) { return give(device, ordinal); };
    table_.get_device_name = [](char* name, int length, int) {
      return std::snprintf(name, length, "Fake GPU") > 0 ? 0 : 1;
    };
    table_.get_device_attribute = [](int* value, int attribute, int) {
      if (attribute == CudaDriver::kComputeCapabilityMajor) return give(value, self->compute_capability / 10);
      if (attribute == CudaDriver::kComputeCapabilityMinor) return give(value, self->compute_capability % 10);
      return attribute == CudaDriver::kMultiprocessorCount ? give(value, self->multiprocessors) : 1;
    };
  }

  void fill_contexts() {
    using Context = CudaDriver::Context;
    table_.retain_primary_context = [](Context* context, int device) {
      return give(context, handle_of<Context>(device));
    };
    table_.get_current_context = [](Context* context) { return give(context, handle_of<Context>(current_device)); };
    table_.set_current_context = [](Context context) { return give(&current_device, device_of(context)); };
    table_.exchange_capture_mode = [](int* mode) { return give(mode, std::exchange(capture_mode, *mode)); };
  }

  void fill_kernels() {
    table_.load_module = [](CudaDriver::Module* module, const void*) {
      if (current_device < 0) return kInvalidContext;
      if (!allows_set_up()) return kCaptureUnsupported;
      if (self->load_result != 0) return self->load_result;
      ++self->modules_loaded;
      return give(module, handle_of<CudaDriver::Module>(current_device));
    };
    table_.get_function = [](CudaDriver::Function* function, CudaDriver::Module module, const char* name) {
      self->functions_.push_back({name, device_of(module)});
      return give(function, reinterpret_cast<CudaDriver::Function>(&self->functions_.back()));
    };
    table_.launch_kernel = [](CudaDriver::Function handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                              unsigned block_x, unsigned block_y, unsigned block_z, unsigned, void* stream,
                              void** arguments, void**) {
      const Function& function = *reinterpret_cast<Function*>(handle);
      if (function.device != current_device) return kInvalidContext;
      if (self->launch_result != 0) return self->launch_result;
      RecordedLaunch launch{function.name, grid_x * grid_y * grid_z, block_x * block_y * block_z,
                            stream,        current_device,           {}};
      for (const int bytes : self->signatures[function.name]) {
        std::memcpy(&launch.arguments.emplace_back(0), *arguments++, bytes);
      }
      self->launches.push_back(launch);
      return CudaDriver::kSuccess;
    };
  }

  static inline RecordingDriver* self = nullptr;
  CudaDriver table_;
  std::deque<Function> functions_;
};

}  // namespace flyback
