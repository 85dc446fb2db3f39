// Encodes the descriptor that a kernel's TMA copies go by.
#pragma once

#include <cstdint>
#include <string>

#include "plan/plan.h"
#include "runtime/cuda/driver.h"
#include "runtime/host.h"

namespace flyback {

// `sizes` and `byte_strides` are the values of the map's. A tensor that TMA cannot describe is an InputError.
void encode_tensor_map(const CudaDriver& driver, const TensorMap& map, std::uintptr_t base, Dims sizes,
                       Dims byte_strides, const std::string& kernel, CudaDriver::EncodedMap& encoded);

}  // namespace flyback
