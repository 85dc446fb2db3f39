// Copies of tensors: between any strides on one device, and from one device to another.
#pragma once

#include <dlpack/dlpack.h>

#include "runtime/cuda/gpu.h"
#include "runtime/host.h"

namespace flyback {

// The two have one dtype and the same sizes. Strides may be negative, and the data may have any alignment.
void copy_on_cpu(const TensorInfo& to, const TensorInfo& from);

// The same, with a variant's `strided_copy`. The GPU's context must be current.
void copy_on_gpu(const Gpu& gpu, const GpuKernel& kernel, const TensorInfo& to, const TensorInfo& from, void* stream);

// As flyback_copy_to() describes it.
DLManagedTensorVersioned* copy_to_device(const DLTensor& tensor, DLDevice device, void* stream);

}  // namespace flyback
