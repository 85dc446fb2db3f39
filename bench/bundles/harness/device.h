// Memory and waiting on the CPU or the first GPU, the same for every program. It needs no CUDA toolkit.
#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <stdexcept>
#include <string>

namespace flyback::bench {

// A function of the CUDA driver, which throws if it fails.
template <typename... Parameters>
class DriverCall {
 public:
  explicit DriverCall(const char* name) : name_(name) {
    void* driver = dlopen("libcuda.so.1", RTLD_NOW);
    function_ = reinterpret_cast<int (*)(Parameters...)>(driver ? dlsym(driver, name) : nullptr);
    if (!function_) throw std::runtime_error(dlerror());
  }

  void operator()(Parameters... arguments) const {
    if (const int code = function_(arguments...)) {
      throw std::runtime_error(std::string(name_) + " gave CUDA error " + std::to_string(code));
    }
  }

 private:
  const char* name_;
  int (*function_)(Parameters...);
};

// What it allocates lasts as long as the process.
class Device {
 public:
  explicit Device(bool is_gpu) : is_gpu_(is_gpu) {
    if (!is_gpu) return;
    void* context = nullptr;
    DriverCall<unsigned>("cuInit")(0);
    DriverCall<void**, int>("cuDevicePrimaryCtxRetain")(&context, 0);
    DriverCall<void*>("cuCtxSetCurrent")(context);
  }

  [[nodiscard]] bool is_gpu() const { return is_gpu_; }

  void* allocate(std::size_t bytes) const { return is_gpu_ ? from_driver("cuMemAlloc_v2", bytes) : aligned(bytes); }

  // Host memory that a GPU copies to at full speed.
  void* allocate_pinned(std::size_t bytes) const {
    return is_gpu_ ? from_driver("cuMemAllocHost_v2", bytes) : aligned(bytes);
  }

  // In either direction, in order with the default stream. Call wait() before reading the copy on the host.
  void copy(void* to, const void* from, std::size_t bytes) const {
    if (is_gpu_) {
      static const DriverCall<void*, const void*, std::size_t, void*> copy_async("cuMemcpyAsync");
      copy_async(to, from, bytes, nullptr);
    } else {
      std::memcpy(to, from, bytes);
    }
  }

  void wait() const {
    if (!is_gpu_) return;
    static const DriverCall<void*> synchronize("cuStreamSynchronize");
    synchronize(nullptr);
  }

  static void* aligned(std::size_t bytes) { return std::aligned_alloc(64, (bytes / 64 + 1) * 64); }

 private:
  static void* from_driver(const char* name, std::size_t bytes) {
    void* memory = nullptr;
    const DriverCall<void**, std::size_t> allocate(name);
    allocate(&memory, bytes);
    return memory;
  }

  bool is_gpu_;
};

}  // namespace flyback::bench
