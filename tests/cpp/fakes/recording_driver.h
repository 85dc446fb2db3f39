// A CUDA driver that runs no kernels and records what it is asked. Its memory is the CPU's.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <span>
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
  std::vector<std::uint64_t> arguments;  // each zero-extended, if the kernel was declared; of a map, its base
  std::array<unsigned, 3> grid{};
  LaunchNeeds needs = {};  // as the launch gave them
};

// Innermost first, as the driver takes them.
struct RecordedMap {
  void* base = nullptr;
  std::vector<std::uint64_t> sizes;
  std::vector<std::uint64_t> byte_strides;
  std::vector<std::uint32_t> box;
  int element_type = 0;
  int swizzle = 0;
  int fill = 0;
};

// It stands in for the system's driver while it lives, and must outlive the executors made meanwhile. It has two GPUs.
// As the real one does, it refuses work in the wrong context, and set-up during a capture unless that is relaxed.
class RecordingDriver {
 public:
  static constexpr CudaDriver::Result kInvalidValue = 1;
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

  std::size_t capacity = std::size_t{1} << 30;
  std::function<void(const RecordedLaunch&, void** arguments)> on_launch;  // may do a kernel's work

  int modules_loaded = 0;
  std::vector<std::string> images;  // each module's, up to its first null byte
  std::vector<RecordedLaunch> launches;
  std::vector<RecordedMap> maps;
  int allocations = 0;
  std::size_t allocated_bytes = 0;
  std::size_t uploaded_bytes = 0;
  int pinned_blocks = 0;
  std::vector<void*> waits;  // for streams
  int context_waits = 0;
  float clock_milliseconds = 0;  // what a timing event records; on_launch may advance it
  int timing_events = 0;

  static inline thread_local int current_device = -1;  // of the thread's context
  static inline thread_local int capture_mode = 0;

  RecordingDriver() {
    self = this;
    current_device = -1;
    fill_queries();
    fill_contexts();
    fill_kernels();
    fill_memory();
    fill_copies();
    fill_timing();
    replace_cuda_driver(&table_);
    Gpu::forget_all();
  }
  RecordingDriver(const RecordingDriver&) = delete;
  RecordingDriver& operator=(const RecordingDriver&) = delete;
  ~RecordingDriver() {
    Gpu::forget_all();
    replace_cuda_driver(nullptr);
    for (const auto& [memory, bytes] : blocks_) std::free(const_cast<char*>(memory));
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
    unsigned most_shared_bytes = 48 * 1024;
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
    table_.load_module = [](CudaDriver::Module* module, const void* image) {
      if (current_device < 0) return kInvalidContext;
      if (!allows_set_up()) return kCaptureUnsupported;
      if (self->load_result != 0) return self->load_result;
      ++self->modules_loaded;
      self->images.emplace_back(static_cast<const char*>(image));
      return give(module, handle_of<CudaDriver::Module>(current_device));
    };
    table_.get_function = [](CudaDriver::Function* function, CudaDriver::Module module, const char* name) {
      self->functions_.push_back({name, device_of(module)});
      return give(function, reinterpret_cast<CudaDriver::Function>(&self->functions_.back()));
    };
    table_.set_function_attribute = [](CudaDriver::Function handle, int attribute, int value) {
      if (attribute != CudaDriver::kMostDynamicSharedBytes) return CudaDriver::kSuccess;
      if (value > 227 * 1024) return kInvalidValue;
      return give(&reinterpret_cast<Function*>(handle)->most_shared_bytes, static_cast<unsigned>(value));
    };
    table_.launch_with_attributes = launch;
    table_.launch_kernel = [](CudaDriver::Function handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                              unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream,
                              void** arguments, void**) {
      const CudaDriver::LaunchConfig config{
          {grid_x, grid_y, grid_z}, {block_x, block_y, block_z}, shared_bytes, stream, nullptr, 0};
      return launch(&config, handle, arguments, nullptr);
    };
    table_.encode_tensor_map = [](CudaDriver::EncodedMap* map, int type, unsigned rank, void* base,
                                  const std::uint64_t* sizes, const std::uint64_t* strides, const std::uint32_t* box,
                                  const std::uint32_t*, int, int swizzle, int, int fill) {
      if (current_device < 0) return kInvalidContext;
      if (reinterpret_cast<std::uintptr_t>(base) % 16 != 0) return kInvalidValue;
      self->maps.push_back(
          {base, {sizes, sizes + rank}, {strides, strides + rank - 1}, {box, box + rank}, type, swizzle, fill});
      return give(map, {{reinterpret_cast<std::uintptr_t>(base)}});
    };
  }

  static CudaDriver::Result launch(const CudaDriver::LaunchConfig* config, CudaDriver::Function handle,
                                   void** arguments, void**) {
    using Attribute = CudaDriver::LaunchAttribute;
    const Function& function = *reinterpret_cast<Function*>(handle);
    if (function.device != current_device) return kInvalidContext;
    if (config->shared_bytes > function.most_shared_bytes) return kInvalidValue;
    if (self->launch_result != 0) return self->launch_result;
    const auto all = [](const std::array<unsigned, 3>& sides) { return sides[0] * sides[1] * sides[2]; };
    RecordedLaunch launch{function.name, all(config->grid), all(config->block), config->stream, current_device, {},
                          config->grid};
    launch.needs.shared_bytes = static_cast<int>(config->shared_bytes);
    for (const auto& [id, value] : std::span(config->attributes, config->attribute_count)) {
      if (id == Attribute::Cluster) std::copy_n(value.begin(), 3, launch.needs.cluster.begin());
      launch.needs.is_cooperative |= id == Attribute::Cooperative && value[0] == 1;
      launch.needs.starts_early |= id == Attribute::EarlyStart && value[0] == 1;
    }
    if (self->on_launch) self->on_launch(launch, arguments);
    for (const int bytes : self->signatures[function.name]) {
      std::memcpy(&launch.arguments.emplace_back(0), *arguments++, std::min(bytes, 8));
    }
    self->launches.push_back(launch);
    return CudaDriver::kSuccess;
  }

  void fill_memory() {
    table_.allocate = [](void** memory, std::size_t bytes) {
      if (current_device < 0) return kInvalidContext;
      if (!allows_set_up()) return kCaptureUnsupported;
      if (bytes == 0) return kInvalidValue;
      if (bytes > self->capacity - self->allocated_bytes) return CudaDriver::kOutOfMemory;
      if (posix_memalign(memory, 256, bytes) != 0) return CudaDriver::kOutOfMemory;
      self->blocks_[static_cast<char*>(*memory)] = bytes;
      self->allocated_bytes += bytes;
      ++self->allocations;
      return CudaDriver::kSuccess;
    };
    table_.free = [](void* memory) {
      if (current_device < 0) return kInvalidContext;
      self->allocated_bytes -= self->blocks_.at(static_cast<char*>(memory));
      self->blocks_.erase(static_cast<char*>(memory));
      std::free(memory);
      return CudaDriver::kSuccess;
    };
    table_.allocate_pinned = [](void** memory, std::size_t bytes, unsigned) {
      if (current_device < 0) return kInvalidContext;
      ++self->pinned_blocks;
      return give(memory, std::memset(std::malloc(bytes), 1, bytes));
    };
    table_.map_pinned = [](void** on_device, void* memory, unsigned) { return give(on_device, memory); };
    table_.free_pinned = [](void* memory) {
      --self->pinned_blocks;
      std::free(memory);
      return CudaDriver::kSuccess;
    };
  }

  [[nodiscard]] bool is_on_device(const void* memory, std::size_t bytes) const {
    const auto* begin = static_cast<const char*>(memory);
    auto block = blocks_.upper_bound(begin);
    if (block == blocks_.begin()) return false;
    --block;
    return begin + bytes <= block->first + block->second;
  }

  template <bool kToDevice, bool kFromDevice>
  static CudaDriver::Result copy(void* to, const void* from, std::size_t bytes, void*) {
    if (current_device < 0) return kInvalidContext;
    if (self->is_on_device(to, bytes) != kToDevice || self->is_on_device(from, bytes) != kFromDevice) {
      return kInvalidValue;
    }
    if (!kFromDevice) self->uploaded_bytes += bytes;
    std::memcpy(to, from, bytes);
    return CudaDriver::kSuccess;
  }

  void fill_copies() {
    table_.copy_to_device = copy<true, false>;
    table_.copy_to_host = copy<false, true>;
    table_.copy_on_device = copy<true, true>;
    table_.wait_for_stream = [](void* stream) {
      self->waits.push_back(stream);
      return current_device < 0 ? kInvalidContext : CudaDriver::kSuccess;
    };
    table_.wait_for_context = [] {
      ++self->context_waits;
      return current_device < 0 ? kInvalidContext : CudaDriver::kSuccess;
    };
  }

  void fill_timing() {
    table_.get_capture_status = [](void*, int* status) { return give(status, self->is_capturing ? 1 : 0); };
    table_.create_timing_event = [](void** event, unsigned) {
      if (current_device < 0) return kInvalidContext;
      ++self->timing_events;
      return give<void*>(event, new float);
    };
    table_.destroy_timing_event = [](void* event) {
      --self->timing_events;
      delete static_cast<float*>(event);
      return CudaDriver::kSuccess;
    };
    table_.record_timing_event = [](void* event, void*) {
      return give(static_cast<float*>(event), self->clock_milliseconds);
    };
    table_.time_between_events = [](float* milliseconds, void* start, void* end) {
      return give(milliseconds, *static_cast<float*>(end) - *static_cast<float*>(start));
    };
  }

  static inline RecordingDriver* self = nullptr;
  CudaDriver table_;
  std::deque<Function> functions_;
  std::map<const char*, std::size_t> blocks_;
};

}  // namespace flyback
