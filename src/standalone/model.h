// A bundle, ready to run on one device: its kernels, libraries and weights are loaded.
#pragma once

#include <flyback/flyback.h>

#include <cstddef>
#include <filesystem>
#include <memory>
#include <string_view>
#include <vector>

#include "bundle/file.h"
#include "runtime/cpu/libraries.h"
#include "runtime/cuda/gpu.h"
#include "runtime/executor.h"
#include "runtime/kernel_set.h"
#include "standalone/memory.h"
#include "standalone/variant_choice.h"
#include "standalone/writes.h"

namespace flyback {

struct ModelInput {
  flyback_input_info info{};
  DType dtype = DType::Int64;
  std::vector<std::int64_t> shape;  // what `info` points to

  [[nodiscard]] bool is_scalar() const { return info.is_integer != 0 || info.is_real != 0; }
};

// Nothing changes once it is made, so any number of threads may use it at once.
struct LoadedModel {
  // `device_name` is as choose_variant() takes it.
  LoadedModel(const std::filesystem::path& path, std::string_view device_name, bool verifies_weights);
  LoadedModel(const LoadedModel&) = delete;
  LoadedModel& operator=(const LoadedModel&) = delete;
  ~LoadedModel();

  [[nodiscard]] const Variant& variant() const { return *choice.variant; }
  [[nodiscard]] Device device() const { return gpu ? Device::Cuda : Device::Cpu; }
  [[nodiscard]] DLDevice dl_device() const { return gpu ? DLDevice{kDLCUDA, choice.cuda_device} : DLDevice{kDLCPU, 0}; }

  BundleFile file;
  const Bundle& bundle;
  VariantChoice choice;
  std::shared_ptr<Gpu> gpu;  // null on the CPU

  std::shared_ptr<MemoryPool> pool;      // on its device
  std::shared_ptr<MemoryPool> cpu_pool;  // the same, if that is the CPU
  Pages uploaded;
  std::vector<const std::byte*> storages;  // on its device, as they were exported

  // Each is null unless the variant needs it.
  std::unique_ptr<CpuLibrary> cpu_library;

  std::unique_ptr<const KernelSet> kernels;  // for a kernel's bundle, in place of the next three
  KernelCode copy_code;
  GpuKernel copy_kernel;
  std::vector<std::unique_ptr<const Executor>> executors;  // by plan
  std::vector<PlanWrites> writes;                          // by plan
  std::vector<ModelInput> inputs;
  bool reports_faults = false;  // a kernel takes a fault word
};

}  // namespace flyback
