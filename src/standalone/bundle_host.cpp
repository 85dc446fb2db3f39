#include "standalone/bundle_host.h"

#include <algorithm>
#include <cstring>
#include <limits>

#include "standalone/copy.h"
#include "standalone/dl_tensor.h"
#include "support/error.h"

namespace flyback {
namespace {

// More than any allocator has, if the count overflows. Empty `strides` stand for contiguous ones.
std::size_t bytes_spanned(DType dtype, Dims sizes, Dims strides) {
  if (std::ranges::find(sizes, 0) != sizes.end()) return 0;
  std::int64_t span = 1;
  bool overflows = false;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    std::int64_t reach = 0;
    overflows |= sizes[dim] < 0 ||
                 __builtin_mul_overflow(sizes[dim] - 1, strides.empty() ? span : strides[dim], &reach) ||
                 __builtin_add_overflow(span, reach, &span);
  }
  overflows |= __builtin_mul_overflow(span, bytes_of(dtype), &span);
  return overflows ? std::numeric_limits<std::size_t>::max() : span;
}

}  // namespace

BundleHost::BundleHost(const LoadedModel& model, std::span<BundleValue> weights, const FaultWord* faults,
                       Generator& generator)
    : model_(model), weights_(weights), faults_(faults), generator_(generator) {}

void BundleHost::begin(const flyback_run_options& options) {
  stream_ = options.stream;
  allocator_ = options.allocator != nullptr ? *options.allocator : model_.pool->allocator();
  threads_ = options.cpu_threads;
}

void BundleHost::end() noexcept { thread_limit_.reset(); }

BundleValue& BundleHost::take_value(std::size_t rank) {
  if (idle_ == nullptr) idle_ = &values_.emplace_back();
  BundleValue& value = *idle_;
  value.dims.resize(2 * rank);
  idle_ = value.next_idle;
  value.references = 1;
  value.integer.reset();
  value.is_constant = false;
  return value;
}

BundleValue& BundleHost::make_tensor(std::byte* data, DType dtype, Device device, Dims sizes, Dims strides) {
  const std::size_t rank = sizes.size();
  BundleValue& value = take_value(rank);
  const std::span<std::int64_t> dims(value.dims);
  std::ranges::copy(sizes, dims.begin());
  if (strides.empty()) {
    fill_contiguous_strides(sizes, dims.last(rank));
  } else {
    std::ranges::copy(strides, dims.last(rank).begin());
  }
  value.tensor = {data, dtype, device, dims.first(rank), dims.last(rank)};
  return value;
}

Memory BundleHost::take_memory(Device device, std::size_t bytes) const {
  return {device == model_.device() ? allocator_ : model_.cpu_pool->allocator(), device, bytes, stream_};
}

HostValue BundleHost::borrow(std::byte* data, DType dtype, Dims sizes) {
  return make_tensor(data, dtype, model_.device(), sizes, {}).handle();
}

HostValue BundleHost::contiguous_copy(const TensorInfo& tensor) {
  BundleValue source{};
  source.tensor = tensor;
  return copy(source.handle(), {});
}

void BundleHost::copy_into(const TensorInfo& to, const TensorInfo& from) {
  if (to.device == Device::Cuda) {
    copy_on_gpu(*model_.gpu, model_.copy_kernel, to, from, stream_);
  } else {
    copy_on_cpu(to, from);
  }
}

void BundleHost::pass_weights(int plan, std::span<HostValue> inputs) {
  const std::vector<int>& weights = model_.variant().plans[plan].weights;
  std::ranges::transform(weights, inputs.last(weights.size()).begin(), [&](int at) { return weights_[at].handle(); });
}

DLManagedTensorVersioned* BundleHost::hand_over(HostValue handle) {
  FLYBACK_ASSERT(handle != nullptr, "a bundle's output is None");
  BundleValue& value = BundleValue::of(handle);
  const auto manage = [&](std::byte* data, DType dtype, Device device, Dims sizes, Memory memory) {
    const bool on_cpu = device == Device::Cpu;
    return make_managed_tensor(data, to_dlpack(dtype), on_cpu ? DLDevice{kDLCPU, 0} : model_.dl_device(), sizes,
                               std::move(memory), on_cpu ? model_.cpu_pool : model_.pool);
  };
  if (value.integer) {
    Memory memory = take_memory(Device::Cpu, sizeof(std::int64_t));
    std::byte* data = memory.data();
    std::memcpy(data, &*value.integer, sizeof(std::int64_t));
    return manage(data, DType::Int64, Device::Cpu, {}, std::move(memory));
  }
  const TensorInfo& tensor = value.tensor;
  if (value.is_unshared() && is_contiguous(tensor.sizes, tensor.strides)) {
    return manage(tensor.data, tensor.dtype, tensor.device, tensor.sizes, std::move(value.owner().memory));
  }
  HeldValues held(*this, 1);
  BundleValue& copied = BundleValue::of(held[0] = copy(handle, {}));
  return manage(copied.tensor.data, tensor.dtype, tensor.device, tensor.sizes, std::move(copied.memory));
}

bool BundleHost::read_tensor(HostValue value, TensorInfo& tensor) {
  tensor = BundleValue::of(value).tensor;
  return !BundleValue::of(value).integer;
}

std::optional<std::int64_t> BundleHost::read_integer(HostValue value) { return BundleValue::of(value).integer; }

std::string BundleHost::type_name(HostValue value) {
  return BundleValue::of(value).integer ? "an integer" : "a tensor";
}

Allocation BundleHost::allocate(DType dtype, Device device, Dims sizes, Dims strides) {
  Memory memory = take_memory(device, bytes_spanned(dtype, sizes, strides));
  BundleValue& value = make_tensor(memory.data(), dtype, device, sizes, strides);
  value.memory = std::move(memory);
  return {value.handle(), value.tensor.data};
}

Allocation BundleHost::allocate_bytes(Device device, std::int64_t bytes) {
  Memory memory = take_memory(device, bytes);
  BundleValue& value = take_value();
  value.memory = std::move(memory);
  return {value.handle(), value.memory.data()};
}

HostValue BundleHost::view(HostValue base, Dims sizes, Dims strides, std::int64_t offset) {
  BundleValue& viewed = BundleValue::of(base);
  const TensorInfo& tensor = viewed.tensor;
  std::byte* data = tensor.data != nullptr ? tensor.data + offset * bytes_of(tensor.dtype) : nullptr;
  BundleValue& value = make_tensor(data, tensor.dtype, tensor.device, sizes, strides);
  value.is_constant = viewed.is_constant;
  value.base = viewed.memory.data() != nullptr ? &viewed : viewed.base;
  if (value.base != nullptr) ++value.base->references;
  return value.handle();
}

HostValue BundleHost::copy(HostValue tensor, Dims strides) {
  const TensorInfo& from = BundleValue::of(tensor).tensor;
  HeldValues held(*this, 1);
  held[0] = allocate(from.dtype, from.device, from.sizes, strides).owner;
  copy_into(BundleValue::of(held[0]).tensor, from);
  return std::exchange(held[0], nullptr);
}

HostValue BundleHost::make_integer(std::int64_t value) {
  BundleValue& made = take_value();
  made.integer = value;
  return made.handle();
}

HostValue BundleHost::share(HostValue value) {
  if (value != nullptr && BundleValue::of(value).references > 0) ++BundleValue::of(value).references;
  return value;
}

void BundleHost::release(HostValue handle) noexcept {
  if (handle == nullptr) return;
  BundleValue& value = BundleValue::of(handle);
  if (value.references == 0) return;
  if (--value.references > 0) return;
  value.memory.reset();
  value.next_idle = std::exchange(idle_, &value);
  if (value.base != nullptr) release(std::exchange(value.base, nullptr)->handle());
}

void BundleHost::limit_threads() {
  if (threads_ != 0 && !thread_limit_) thread_limit_.emplace(threads_);
}

void BundleHost::cpu_matmul(HostValue out, HostValue a, HostValue b, HostValue bias) {
  limit_threads();
  model_.cpu_library->multiply(*this, BundleValue::of(out).tensor, BundleValue::of(a).tensor, BundleValue::of(b).tensor,
                               bias != nullptr ? &BundleValue::of(bias).tensor : nullptr,
                               BundleValue::of(b).is_constant);
}

void BundleHost::parallel_for(std::int64_t count, std::int64_t grain, RangeFunction* body, void* context) {
  if (threads_ == 1) return body(0, count, context);
  limit_threads();
  openmp_parallel_for(count, grain, body, context);
}

}  // namespace flyback
