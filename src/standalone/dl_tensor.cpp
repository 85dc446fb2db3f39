#include "standalone/dl_tensor.h"

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "support/text.h"

namespace flyback {
namespace {

constexpr std::int64_t kMostElements = std::int64_t{1} << 56;  // so that no count of bytes overflows

struct ManagedTensor {
  static constexpr std::size_t kUsualRank = 6;

  DLManagedTensorVersioned managed;
  std::shared_ptr<MemoryPool> pool;  // outlives `memory`
  Memory memory;
  std::array<std::int64_t, 2 * kUsualRank> few_dims;
  std::vector<std::int64_t> many_dims;
};

std::string describe_dtype(DLDataType dtype) {
  if (const DType known = from_dlpack(dtype); known != DType::Other) return to_string(known);
  const std::string lanes = dtype.lanes == 1 ? "" : concat("x", dtype.lanes);
  switch (dtype.code) {
    case kDLInt: return concat("i", dtype.bits, lanes);
    case kDLUInt: return concat("u", dtype.bits, lanes);
    case kDLFloat: return concat("f", dtype.bits, lanes);
    case kDLComplex: return concat("complex", dtype.bits, lanes);
    default: return concat("(DLPack type ", dtype.code, " of ", dtype.bits, lanes, " bits)");
  }
}

}  // namespace

std::string describe_device(DLDevice device) {
  if (is_on(device, {kDLCPU, 0})) return "cpu";
  if (device.device_type == kDLCUDA) return concat("cuda:", device.device_id);
  return concat("a device of DLPack type ", static_cast<int>(device.device_type));
}

std::string describe_tensor(const DLTensor& tensor) {
  return concat(describe_dtype(tensor.dtype), "[", join(sizes_of(tensor)), "] on ", describe_device(tensor.device));
}

const char* flaw_of(const DLTensor& tensor) {
  if (tensor.ndim < 0) return "a tensor with a negative rank";
  if (tensor.ndim > 0 && tensor.shape == nullptr) return "a tensor whose shape is null";
  std::int64_t elements = 1;
  bool is_empty = false;
  for (const std::int64_t size : sizes_of(tensor)) {
    if (size < 0) return "a tensor with a negative size";
    is_empty |= size == 0;
    if (__builtin_mul_overflow(elements, std::max<std::int64_t>(size, 1), &elements) || elements > kMostElements) {
      return "a tensor with more than 2^56 elements";
    }
  }
  return !is_empty && tensor.data == nullptr ? "a tensor whose data is null" : nullptr;
}

std::int64_t element_count(Dims sizes) {
  std::int64_t elements = 1;
  for (const std::int64_t size : sizes) elements *= size;
  return elements;
}

void fill_contiguous_strides(Dims sizes, std::span<std::int64_t> strides) {
  std::int64_t stride = 1;
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    strides[dim] = stride;
    stride *= std::max<std::int64_t>(sizes[dim], 1);
  }
}

bool is_contiguous(Dims sizes, Dims strides) {
  std::int64_t stride = 1;
  bool matches = true;
  for (std::size_t dim = sizes.size(); dim-- > 0;) {
    matches &= sizes[dim] == 1 || strides[dim] == stride;
    stride *= sizes[dim];
  }
  return matches || stride == 0;
}

DLManagedTensorVersioned* make_managed_tensor(std::byte* data, DLDataType dtype, DLDevice device, Dims sizes,
                                              Memory memory, std::shared_ptr<MemoryPool> pool) {
  auto owner = std::make_unique_for_overwrite<ManagedTensor>();
  owner->pool = std::move(pool);
  owner->memory = std::move(memory);
  const std::size_t rank = sizes.size();
  if (rank > ManagedTensor::kUsualRank) owner->many_dims.resize(2 * rank);
  std::int64_t* dims = owner->many_dims.empty() ? owner->few_dims.data() : owner->many_dims.data();
  std::ranges::copy(sizes, dims);
  fill_contiguous_strides(sizes, {dims + rank, rank});
  owner->managed = {
      .version = {1, 0},  // nothing here is newer, and consumers may refuse what they do not know
      .manager_ctx = owner.get(),
      .deleter = [](DLManagedTensorVersioned* self) { delete static_cast<ManagedTensor*>(self->manager_ctx); },
      .flags = 0,
      .dl_tensor = {data, device, static_cast<std::int32_t>(rank), dtype, dims, dims + rank, 0}};
  return &owner.release()->managed;
}

}  // namespace flyback
