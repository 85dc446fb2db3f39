#include "standalone/copy.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "standalone/dl_tensor.h"
#include "standalone/memory.h"
#include "support/error.h"

namespace flyback {
namespace {

// fb::StridedCopy in codegen/cuda/include/flyback/strided_copy.cuh.
struct StridedCopy {
  static constexpr std::size_t kMostDims = 16;
  static constexpr std::int64_t kBlockThreads = 256;
  static constexpr std::int64_t kMostBlocks = 1 << 16;

  std::byte* to;
  const std::byte* from;
  std::int64_t elements;
  std::array<std::int64_t, kMostDims> sizes;
  std::array<std::int64_t, kMostDims> to_strides;
  std::array<std::int64_t, kMostDims> from_strides;
  std::int32_t rank;
  std::int32_t element_bytes;
};
static_assert(sizeof(StridedCopy) == 416);

struct CopyDim {
  std::int64_t size;
  std::int64_t to_stride;
  std::int64_t from_stride;

  [[nodiscard]] bool is_dense() const { return to_stride == 1 && from_stride == 1; }
};

// As few dims as describe the copy, and at least one.
std::vector<CopyDim> merged_dims(const TensorInfo& to, const TensorInfo& from) {
  std::vector<CopyDim> dims;
  for (std::size_t index = 0; index < to.sizes.size(); ++index) {
    const CopyDim dim{to.sizes[index], to.strides[index], from.strides[index]};
    if (dim.size == 1) continue;
    if (!dims.empty() && dims.back().to_stride == dim.size * dim.to_stride &&
        dims.back().from_stride == dim.size * dim.from_stride) {
      dims.back() = {dims.back().size * dim.size, dim.to_stride, dim.from_stride};
    } else {
      dims.push_back(dim);
    }
  }
  if (dims.empty()) dims.push_back({1, 1, 1});
  return dims;
}

// Walks the outer dims, until at most `most_dims` are left for `copy`.
template <class Copy>
void copy_in_parts(std::byte* to, const std::byte* from, std::span<const CopyDim> dims, int element_bytes,
                   std::size_t most_dims, const Copy& copy) {
  if (dims.size() <= most_dims) return copy(to, from, dims);
  for (std::int64_t at = 0; at < dims[0].size; ++at) {
    copy_in_parts(to + at * dims[0].to_stride * element_bytes, from + at * dims[0].from_stride * element_bytes,
                  dims.subspan(1), element_bytes, most_dims, copy);
  }
}

template <int kBytes>
void copy_row(std::byte* to, const std::byte* from, std::span<const CopyDim> dims) {
  const CopyDim row = dims[0];
  if (row.is_dense()) {
    std::memcpy(to, from, row.size * kBytes);
    return;
  }
  for (std::int64_t at = 0; at < row.size; ++at) {
    std::memcpy(to + at * row.to_stride * kBytes, from + at * row.from_stride * kBytes, kBytes);
  }
}

// A decoding loop copies at every step, and the driver's own allocations are slow.
std::shared_ptr<MemoryPool> pool_for_copies(const std::shared_ptr<Gpu>& gpu) {
  static std::mutex mutex;
  // Never destroyed, since the driver may shut down first.
  static auto& pools = *new std::map<const Gpu*, std::shared_ptr<MemoryPool>>;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<MemoryPool>& pool = pools[gpu.get()];
  if (!pool) pool = std::make_shared<MemoryPool>(gpu);
  return pool;
}

void check_transfer(const DLTensor& tensor, DLDevice device) {
  if (const char* flaw = flaw_of(tensor)) throw InputError(concat("cannot copy ", flaw));
  const auto refuse = [&](const std::string& reason) {
    throw InputError(concat("cannot copy ", describe_tensor(tensor), " to ", describe_device(device), ": ", reason));
  };
  const bool from_cpu = is_on(tensor.device, {kDLCPU, 0});
  if ((!from_cpu && tensor.device.device_type != kDLCUDA) ||
      (device.device_type != kDLCPU && device.device_type != kDLCUDA)) {
    refuse("expected the CPU or a CUDA GPU");
  }
  if (!from_cpu && device.device_type == kDLCUDA && !is_on(tensor.device, device)) refuse("expected one GPU, not two");
  if (tensor.dtype.bits % 8 != 0 || tensor.dtype.lanes != 1) refuse("expected elements of whole bytes, in one lane");
  if (tensor.strides == nullptr) return;
  const Dims strides(tensor.strides, tensor.ndim);
  if (!is_contiguous(sizes_of(tensor), strides)) {
    refuse(concat("expected a contiguous tensor, but got strides [", join(strides), "]"));
  }
}

}  // namespace

void copy_on_cpu(const TensorInfo& to, const TensorInfo& from) {
  if (element_count(to.sizes) == 0) return;
  const int bytes = bytes_of(to.dtype);
  const auto row = bytes == 1 ? copy_row<1> : bytes == 2 ? copy_row<2> : bytes == 4 ? copy_row<4> : copy_row<8>;
  copy_in_parts(to.data, from.data, merged_dims(to, from), bytes, 1, row);
}

void copy_on_gpu(const Gpu& gpu, const GpuKernel& kernel, const TensorInfo& to, const TensorInfo& from, void* stream) {
  if (element_count(to.sizes) == 0) return;
  const int bytes = bytes_of(to.dtype);
  const auto copy_part = [&](std::byte* part_to, const std::byte* part_from, std::span<const CopyDim> dims) {
    if (dims.size() == 1 && dims[0].is_dense()) {
      gpu.driver().check(gpu.driver().copy_on_device(part_to, part_from, dims[0].size * bytes, stream),
                         "copy a tensor");
      return;
    }
    StridedCopy copy{part_to, part_from, 1, {}, {}, {}, static_cast<std::int32_t>(dims.size()), bytes};
    for (std::size_t dim = 0; dim < dims.size(); ++dim) {
      copy.elements *= dims[dim].size;
      copy.sizes[dim] = dims[dim].size;
      copy.to_strides[dim] = dims[dim].to_stride;
      copy.from_strides[dim] = dims[dim].from_stride;
    }
    void* argument = &copy;
    const std::int64_t blocks = (copy.elements - 1) / StridedCopy::kBlockThreads + 1;
    gpu.launch({kernel.function, kernel.code, StridedCopy::kBlockThreads},
               {std::min(blocks, StridedCopy::kMostBlocks), 1, 1}, &argument, stream);
  };
  copy_in_parts(to.data, from.data, merged_dims(to, from), bytes, StridedCopy::kMostDims, copy_part);
}

DLManagedTensorVersioned* copy_to_device(const DLTensor& tensor, DLDevice device, void* stream) {
  check_transfer(tensor, device);
  const bool from_gpu = tensor.device.device_type == kDLCUDA;
  const bool to_gpu = device.device_type == kDLCUDA;
  const std::shared_ptr<Gpu> gpu =
      from_gpu || to_gpu ? Gpu::open((to_gpu ? device : tensor.device).device_id) : nullptr;
  const std::shared_ptr<MemoryPool> pool = pool_for_copies(to_gpu ? gpu : nullptr);
  const std::size_t bytes = element_count(sizes_of(tensor)) * (tensor.dtype.bits / 8);
  Memory memory(pool->allocator(), to_gpu ? Device::Cuda : Device::Cpu, bytes, stream);
  std::byte* data = memory.data();
  if (bytes > 0 && gpu) {
    const ContextScope context(*gpu);
    const CudaDriver& driver = gpu->driver();
    const auto copy = !to_gpu ? driver.copy_to_host : from_gpu ? driver.copy_on_device : driver.copy_to_device;
    driver.check(copy(data, data_of(tensor), bytes, stream), "copy a tensor");
    driver.check(driver.wait_for_stream(stream), "wait for a copy");
  } else if (bytes > 0) {
    std::memcpy(data, data_of(tensor), bytes);
  }
  return make_managed_tensor(data, tensor.dtype, device, sizes_of(tensor), std::move(memory), pool);
}

}  // namespace flyback
