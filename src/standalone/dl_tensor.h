// Between DLPack's tensors and flyback's.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "runtime/host.h"
#include "standalone/dl_types.h"
#include "standalone/memory.h"

namespace flyback {

// Pinned memory counts as the CPU's.
inline bool is_on(DLDevice found, DLDevice wanted) {
  if (wanted.device_type == kDLCPU) return found.device_type == kDLCPU || found.device_type == kDLCUDAHost;
  return found.device_type == wanted.device_type && found.device_id == wanted.device_id;
}

std::string describe_device(DLDevice device);         // "cuda:1"
std::string describe_tensor(const DLTensor& tensor);  // "f32[2, 3] on cpu", of one that is well formed

// Null if the tensor is well formed. Otherwise what is wrong with it, as "a tensor with a negative size".
const char* flaw_of(const DLTensor& tensor);

inline Dims sizes_of(const DLTensor& tensor) { return {tensor.shape, static_cast<std::size_t>(tensor.ndim)}; }
inline std::byte* data_of(const DLTensor& tensor) { return static_cast<std::byte*>(tensor.data) + tensor.byte_offset; }

std::int64_t element_count(Dims sizes);
void fill_contiguous_strides(Dims sizes, std::span<std::int64_t> strides);
bool is_contiguous(Dims sizes, Dims strides);

// A contiguous tensor at `data`, which lies in `memory`. It keeps `pool` alive, and any thread may call its deleter.
DLManagedTensorVersioned* make_managed_tensor(std::byte* data, DLDataType dtype, DLDevice device, Dims sizes,
                                              Memory memory, std::shared_ptr<MemoryPool> pool);

}  // namespace flyback
