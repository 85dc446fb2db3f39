#include "runtime/cuda/tensor_map.h"

#include <algorithm>
#include <array>

#include "support/error.h"

namespace flyback {

void encode_tensor_map(const CudaDriver& driver, const TensorMap& map, std::uintptr_t base, Dims sizes,
                       Dims byte_strides, const std::string& kernel, CudaDriver::EncodedMap& encoded) {
  const std::size_t rank = sizes.size();
  const Dims outer = byte_strides.first(rank - 1);
  const auto refuse = [&](const char* need) {
    throw InputError(concat(kernel, " has a tensor descriptor with sizes [", join(sizes), "] and outer strides of [",
                            join(outer), "] bytes, but TMA needs ", need));
  };
  if (base % 16 != 0) refuse("its base to be aligned to 16 bytes");
  if (std::ranges::any_of(outer, [](std::int64_t stride) { return stride % 16 != 0; })) {
    refuse("those strides to be multiples of 16");
  }
  if (std::ranges::min(sizes) <= 0 || !Assumptions::of(std::ranges::max(sizes)).fits_32_bits) {
    refuse("each size to be from 1 to 2^31 - 1");
  }

  // The driver takes the innermost dim first.
  std::array<std::uint64_t, kMostTensorMapDims> dims{};
  std::array<std::uint64_t, kMostTensorMapDims> strides{};
  std::array<std::uint32_t, kMostTensorMapDims> box{};
  std::ranges::reverse_copy(sizes, dims.begin());
  std::ranges::reverse_copy(outer, strides.begin());
  std::ranges::reverse_copy(map.box, box.begin());
  constexpr std::array<std::uint32_t, kMostTensorMapDims> kEveryElement{1, 1, 1, 1, 1};
  const CudaDriver::Result result = driver.encode_tensor_map(
      &encoded, map.element_type, rank, reinterpret_cast<void*>(base),  // NOLINT(performance-no-int-to-ptr)
      dims.data(), strides.data(), box.data(), kEveryElement.data(), 0, map.swizzle, CudaDriver::kPromoteTo128Bytes,
      map.fills_with_nan ? 1 : 0);
  if (result != CudaDriver::kSuccess) driver.fail(result, "encode a tensor descriptor for " + kernel);
}

}  // namespace flyback
