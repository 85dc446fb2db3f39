#include "runtime/cuda/gpu.h"

#include <limits>
#include <map>

#include "support/error.h"

namespace flyback {
namespace {

constexpr std::int64_t kMostBlocks = std::numeric_limits<std::int32_t>::max();

std::mutex open_gpus_mutex;
std::map<int, std::shared_ptr<Gpu>> open_gpus;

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
  return result;
}

void Gpu::launch(const GpuKernel& kernel, std::int64_t blocks, void** arguments, void* stream) const {
  if (blocks > kMostBlocks) {
    throw InputError(concat("the tensors are too large for ", kernel.code->name, ": it needs ", blocks,
                            " blocks, and a GPU takes at most ", kMostBlocks));
  }
  const CudaDriver::Result result = driver_.launch_kernel(kernel.function, static_cast<unsigned>(blocks), 1, 1,
                                                          kernel.block_threads, 1, 1, 0, stream, arguments, nullptr);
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
