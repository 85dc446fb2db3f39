#include "standalone/model.h"

#include <algorithm>

#include "bundle/describe.h"
#include "runtime/cuda/cublas_lt.h"
#include "standalone/dl_tensor.h"
#include "standalone/library_folders.h"
#include "support/error.h"

namespace flyback {
namespace {

void load_libraries(LoadedModel& model) {
  const std::vector<std::string> libraries = libraries_of(model.variant());
  if (libraries.empty()) return;
  find_library_folders();
  const auto needs = [&](std::string_view name) { return std::ranges::find(libraries, name) != libraries.end(); };
  if (needs("OpenMP")) const ThreadLimit loads_it(1);
  if (needs("oneDNN")) model.cpu_library = std::make_unique<CpuLibrary>();
  if (needs("cuBLASLt")) cublas_lt(model.variant().nvrtc_major);
}

void load_kernels(LoadedModel& model) {
  if (model.bundle.is_kernel()) {
    model.kernels = std::make_unique<const KernelSet>(entries_to_run(model.choice));
    return;
  }
  for (std::size_t index = 0; index < model.variant().plans.size(); ++index) {
    model.executors.push_back(
        std::make_unique<const Executor>(plan_to_run(model.choice, index), model.choice.cuda_device));
  }
  model.reports_faults = reports_faults(model.variant());
  if (!model.gpu) return;
  model.copy_code = model.variant().strided_copy;
  if (model.choice.uses_ptx) switch_to_ptx(model.copy_code);
  model.copy_kernel = model.gpu->load(model.copy_code);
}

// The storages that the variant's plans take. Another variant may keep the same weights in another layout.
std::vector<bool> find_used_storages(const LoadedModel& model) {
  std::vector<bool> used(model.bundle.storages.size());
  for (const BundledPlan& plan : model.variant().plans) {
    for (const int weight : plan.weights) used.at(model.bundle.weights.at(weight).storage) = true;
  }
  return used;
}

void place_weights(LoadedModel& model) {
  const std::vector<bool> used = find_used_storages(model);
  std::vector<Bytes> contents;
  std::size_t total = 0;
  for (std::size_t storage = 0; storage < used.size(); ++storage) {
    contents.push_back(used[storage] ? model.file.contents(static_cast<int>(storage)) : Bytes());
    model.storages.push_back(contents.back().empty() ? nullptr : contents.back().data());
    total += round_up(contents.back().size(), kGpuAlignment);
  }
  if (!model.gpu) return;

  model.uploaded = Pages(model.gpu, total);
  const ContextScope context(*model.gpu);
  const CudaDriver& driver = model.gpu->driver();
  std::byte* next = model.uploaded.data();
  for (std::size_t storage = 0; storage < contents.size(); ++storage) {
    const Bytes bytes = contents[storage];
    if (bytes.empty()) continue;
    driver.check(driver.copy_to_device(next, bytes.data(), bytes.size(), nullptr), "upload the weights");
    model.storages[storage] = next;
    next += round_up(bytes.size(), kGpuAlignment);
  }
  driver.check(driver.wait_for_stream(nullptr), "upload the weights");
}

// Empty for a scalar.
std::vector<std::int64_t> fixed_sizes(const Plan& plan, std::size_t input) {
  std::vector<std::int64_t> sizes;
  if (plan.inputs.at(input).kind != Binding::Kind::Tensor) return sizes;
  for (const Expr& size : plan.buffers.at(plan.inputs[input].buffer).layout.sizes) {
    sizes.push_back(size.is_constant() ? size.constant() : -1);
  }
  return sizes;
}

void describe_input(const LoadedModel& model, std::size_t index, ModelInput& input) {
  const Variant& variant = model.variant();
  const Plan& general = variant.plans.at(variant.entries.back()).plan;
  const Binding& binding = general.inputs.at(index);
  const bool is_tensor = binding.kind == Binding::Kind::Tensor;
  const bool is_real = binding.kind == Binding::Kind::Real;
  if (is_real) input.dtype = DType::Float64;
  if (is_tensor) input.dtype = general.buffers.at(binding.buffer).dtype;
  input.shape = fixed_sizes(general, index);
  input.info = {to_dlpack(input.dtype),
                static_cast<std::int32_t>(input.shape.size()),
                input.shape.data(),
                !is_tensor && !is_real,
                0,
                is_real};
  for (const int entry : variant.entries) {
    if (model.writes.at(entry).inputs.at(index)) input.info.is_written = 1;
    const Plan& plan = variant.plans[entry].plan;
    if (!plan.declared || !is_tensor) continue;
    if (plan.buffers[plan.inputs[index].buffer].dtype != input.dtype) input.info.dtype = {};
    const auto common_size = [](std::int64_t a, std::int64_t b) { return a == b ? a : -1; };
    std::ranges::transform(input.shape, fixed_sizes(plan, index), input.shape.begin(), common_size);
  }
}

}  // namespace

LoadedModel::LoadedModel(const std::filesystem::path& path, std::string_view device_name, bool verifies_weights)
    : file(path), bundle(file.bundle()), choice(choose_variant(bundle, device_name)) {
  if (verifies_weights) file.verify_weights();
  if (choice.cuda_device >= 0) gpu = Gpu::open(choice.cuda_device);
  cpu_pool = std::make_shared<MemoryPool>(nullptr);
  pool = gpu ? std::make_shared<MemoryPool>(gpu) : cpu_pool;
  writes = find_writes(bundle, variant());
  inputs.resize(bundle.inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) describe_input(*this, index, inputs[index]);
  load_libraries(*this);
  load_kernels(*this);
  place_weights(*this);
}

// An output may keep the pool alive for long after.
LoadedModel::~LoadedModel() { pool->trim(); }

}  // namespace flyback
