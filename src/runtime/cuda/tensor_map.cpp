#include "runtime/cuda/tensor_map.h"

#include <algorithm>
#include <array>

#include "support/error.h"

namespace flyback {
namespace {

// Drivers up to CUDA 13.1 set a bit that is wrong for a small tensor. CUTLASS and Triton clear it too.
void mend_for_old_drivers(const CudaDriver& driver, const TensorMap& map, Dims sizes, Dims outer_strides,
                          CudaDriver::EncodedMap& encoded) {
  constexpr double kSmallBytes = 128 * 1024;
  constexpr int kLastFaultyDriver = 13010;
  // By CUtensorMapDataType. The packed types that follow these count as bytes.
  constexpr std::array kElementBytes{1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4};
  const auto type = static_cast<std::size_t>(map.element_type);
  double span = 1 + static_cast<double>(sizes.back() - 1) * (type < kElementBytes.size() ? kElementBytes[type] : 1);
  for (std::size_t dim = 0; dim < outer_strides.size(); ++dim) {
    span += static_cast<double>(sizes[dim] - 1) * static_cast<double>(outer_strides[dim]);
  }
  int version = 0;
  if (span < kSmallBytes && driver.get_version(&version) == CudaDriver::kSuccess && version <= kLastFaultyDriver) {
    encoded.opaque[1] &= ~(std::uint64_t{1} << 21);
  }
}

}  // namespace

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
  mend_for_old_drivers(driver, map, sizes, outer, encoded);
}

}  // namespace flyback
