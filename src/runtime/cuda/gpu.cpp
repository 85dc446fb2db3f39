#include "runtime/cuda/gpu.h"

#include <map>
#include <span>

#include "support/error.h"

namespace flyback {
namespace {

// A kernel must ask for more than these.
constexpr int kUsualSharedBytes = 48 * 1024;
constexpr int kPortableClusterBlocks = 8;

constexpr std::uintptr_t kPerThreadStream = 2;  // CU_STREAM_PER_THREAD

std::mutex open_gpus_mutex;
std::map<int, std::shared_ptr<Gpu>> open_gpus;

int cluster_blocks(const LaunchNeeds& needs) { return needs.cluster[0] * needs.cluster[1] * needs.cluster[2]; }

// Returns how many of `attributes` it set.
unsigned describe_needs(const LaunchNeeds& needs, std::span<CudaDriver::LaunchAttribute> attributes) {
  using Attribute = CudaDriver::LaunchAttribute;
  unsigned count = 0;
  if (cluster_blocks(needs) > 1) {
    const auto side = [&](int axis) { return static_cast<unsigned>(needs.cluster[axis]); };
    attributes[count++] = {Attribute::Cluster, {side(0), side(1), side(2)}};
    attributes[count++] = {Attribute::ClusterScheduling, {CudaDriver::kSpreadClusters}};
  }
  if (needs.is_cooperative) attributes[count++] = {Attribute::Cooperative, {1}};
  if (needs.starts_early) attributes[count++] = {Attribute::EarlyStart, {1}};
  return count;
}

}  // namespace

std::shared_ptr<Gpu> Gpu::open(int ordinal) {
  const std::scoped_lock lock(open_gpus_mutex);
  std::shared_ptr<Gpu>& gpu = open_gpus[ordinal];
  if (!gpu) gpu.reset(new Gpu(ordinal));
  return gpu;
}

void Gpu::forget_all() {
  const std::scoped_lock lock(open_gpus_mutex);
  open_gpus.clear();
}

Gpu::Gpu(int ordinal) : driver_(cuda_driver()) {
  CudaDriver::DeviceId device = 0;
  driver_.check(driver_.get_device(&device, ordinal), concat("find cuda:", ordinal));
  driver_.check(driver_.retain_primary_context(&context_, device), concat("open cuda:", ordinal));
  driver_.check(driver_.get_device_attribute(&multiprocessors_, CudaDriver::kMultiprocessorCount, device),
                concat("query cuda:", ordinal));
}

GpuKernel Gpu::load(const KernelCode& kernel) {
  const ContextScope context(*this);
  const SetUpScope set_up(driver_);
  const std::scoped_lock lock(mutex_);
  // The driver is given the map's copy of the binary, which stays: it may load the code lazily.
  auto& [binary, module] = *modules_.try_emplace(kernel.binary, nullptr).first;
  const std::string action = "load the GPU kernel " + kernel.name;
  if (module == nullptr) {
    CudaDriver::Module loaded = nullptr;
    driver_.check(driver_.load_module(&loaded, binary.data()), action);
    module = loaded;
  }
  GpuKernel result{nullptr, &kernel, static_cast<unsigned>(kernel.block_threads)};
  driver_.check(driver_.get_function(&result.function, module, kernel.name.c_str()), action);
  // Static shared memory counts towards the usual limit too, so this does not wait until the dynamic part is over it.
  if (const int bytes = kernel.needs.shared_bytes; bytes > kUsualSharedBytes / 2) {
    driver_.check(driver_.set_function_attribute(result.function, CudaDriver::kMostDynamicSharedBytes, bytes),
                  concat("give the GPU kernel ", kernel.name, " ", bytes, " bytes of shared memory"));
  }
  if (cluster_blocks(kernel.needs) > kPortableClusterBlocks) {
    driver_.check(driver_.set_function_attribute(result.function, CudaDriver::kAllowsLargeClusters, 1), action);
  }
  return result;
}

void Gpu::launch(const GpuKernel& kernel, const Grid& grid, void** arguments, void* stream) const {
  const LaunchNeeds& needs = kernel.code->needs;
  std::array<CudaDriver::LaunchAttribute, 4> attributes;
  CudaDriver::LaunchConfig config{{},
                                  {kernel.block_threads, 1, 1},
                                  static_cast<unsigned>(needs.shared_bytes),
                                  stream,
                                  attributes.data(),
                                  describe_needs(needs, attributes)};
  for (std::size_t axis = 0; axis < grid.size(); ++axis) {
    if (grid[axis] > kLargestGrid[axis]) {
      throw InputError(concat("the tensors are too large for ", kernel.code->name, ": it needs ", grid[axis],
                              " blocks along ", "xyz"[axis], ", and a GPU takes at most ", kLargestGrid[axis]));
    }
    config.grid[axis] = static_cast<unsigned>(grid[axis]);
  }
  const CudaDriver::Result result =
      config.attribute_count > 0
          ? driver_.launch_with_attributes(&config, kernel.function, arguments, nullptr)
          : driver_.launch_kernel(kernel.function, config.grid[0], config.grid[1], config.grid[2], kernel.block_threads,
                                  1, 1, config.shared_bytes, stream, arguments, nullptr);
  if (result != CudaDriver::kSuccess) driver_.fail(result, "launch " + kernel.code->name);
}

CublasLt::Handle Gpu::cublas_handle() {
  const std::scoped_lock lock(mutex_);
  if (cublas_handle_ == nullptr) {
    const CublasLt& lt = cublas_lt();
    CublasLt::Handle handle = nullptr;
    lt.check(lt.create(&handle), "start");
    cublas_handle_ = handle;
  }
  return cublas_handle_;
}

CudaDriver::Result Gpu::wait_for_all_work() {
  const std::scoped_lock lock(capture_mutex_);
  return driver_.wait_for_context();
}

const void* identity_of_stream(void* stream) {
  if (reinterpret_cast<std::uintptr_t>(stream) != kPerThreadStream) return stream;
  thread_local const char marker = 0;
  return &marker;
}

ContextScope::ContextScope(const Gpu& gpu) : gpu_(gpu) { renew(); }

ContextScope::~ContextScope() {
  if (has_switched_) gpu_.driver().set_current_context(previous_);
}

void ContextScope::renew() {
  const CudaDriver& driver = gpu_.driver();
  CudaDriver::Context current = nullptr;
  driver.check(driver.get_current_context(&current), "read the current CUDA context");
  if (current == gpu_.context()) return;
  driver.check(driver.set_current_context(gpu_.context()), "switch to the GPU's context");
  previous_ = current;
  has_switched_ = true;
}

SetUpScope::SetUpScope(const CudaDriver& driver) : driver_(driver) {
  driver_.check(driver_.exchange_capture_mode(&mode_), "set the stream capture mode");
}

SetUpScope::~SetUpScope() { driver_.exchange_capture_mode(&mode_); }

}  // namespace flyback
