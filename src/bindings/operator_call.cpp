#include "bindings/operator_call.h"

#include <algorithm>
#include <bit>
#include <exception>
#include <optional>
#include <string>
#include <utility>

#include "bindings/torch_dispatcher.h"
#include "support/error.h"

namespace flyback {
namespace {

using Tensor = TorchApi::Tensor;

struct OutOfMemory : std::exception {};

bool is_empty(const TensorInfo& tensor) { return std::ranges::find(tensor.sizes, 0) != tensor.sizes.end(); }

// False only if each dim steps over all the dims with smaller strides.
bool may_overlap_itself(const TensorInfo& tensor) {
  for (std::size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    if (tensor.sizes[dim] == 1) continue;
    std::uint64_t reach = 0;
    for (std::size_t other = 0; other < tensor.sizes.size(); ++other) {
      if (other != dim && tensor.strides[other] <= tensor.strides[dim]) {
        reach += static_cast<std::uint64_t>(tensor.sizes[other] - 1) * tensor.strides[other];
      }
    }
    if (std::cmp_less_equal(tensor.strides[dim], reach)) return true;
  }
  return false;
}

std::uintptr_t begin_of(const TensorInfo& tensor) { return reinterpret_cast<std::uintptr_t>(tensor.data); }

std::uintptr_t end_of(const TensorInfo& tensor) {
  std::uint64_t span = 1;
  for (std::size_t dim = 0; dim < tensor.sizes.size(); ++dim) {
    span += static_cast<std::uint64_t>(tensor.sizes[dim] - 1) * tensor.strides[dim];
  }
  return begin_of(tensor) + span * bytes_of(tensor.dtype);
}

bool has_elements(const KernelArgument& argument) {
  return argument.kind == Binding::Kind::Tensor && !is_empty(argument.tensor);
}

}  // namespace

// PyTorch as the host of a kernel's plan, with no Python. A value is one of the call's arguments, or a tensor's handle.
class OperatorCall::AtenHost final : public Host {
 public:
  explicit AtenHost(const OperatorCall& call) : call_(call), is_on_gpu_(call.device_type_ == api_.cuda_device) {}

  static HostValue value_of(const KernelArgument& argument) {
    return reinterpret_cast<HostValue>(reinterpret_cast<std::uintptr_t>(&argument) | kArgumentTag);
  }

  bool read_tensor(HostValue value, TensorInfo& tensor) override {
    tensor = argument_of(value).tensor;
    return argument_of(value).kind == Binding::Kind::Tensor;
  }
  std::optional<std::int64_t> read_integer(HostValue value) override {
    const KernelArgument& argument = argument_of(value);
    return argument.kind == Binding::Kind::Integer ? std::optional(argument.integer) : std::nullopt;
  }
  std::optional<double> read_real(HostValue value) override {
    const KernelArgument& argument = argument_of(value);
    if (argument.kind == Binding::Kind::Integer) return static_cast<double>(argument.integer);
    return argument.kind == Binding::Kind::Real ? std::optional(std::bit_cast<double>(argument.integer)) : std::nullopt;
  }
  std::string type_name(HostValue /*value*/) override { return "another kind of argument"; }

  Allocation allocate(DType dtype, Device /*device*/, Dims sizes, Dims strides) override {
    Tensor tensor = nullptr;
    if (api_.empty_strided(std::ssize(sizes), sizes.data(), strides.data(),
                           api_.dtype_codes[static_cast<std::size_t>(dtype)], call_.device_type_,
                           is_on_gpu_ ? call_.device_ : -1, &tensor) != 0) {
      throw OutOfMemory();
    }
    void* data = nullptr;
    if (api_.get_data_ptr(tensor, &data) != 0) {
      api_.delete_tensor(tensor);
      api_.fail("read a new tensor's address");
    }
    return {reinterpret_cast<HostValue>(tensor), static_cast<std::byte*>(data)};
  }
  // As a tensor, since raw memory would come from the current device.
  Allocation allocate_bytes(Device device, std::int64_t bytes) override {
    const std::int64_t stride = 1;
    return allocate(DType::UInt8, device, {&bytes, 1}, {&stride, 1});
  }
  void release(HostValue value) noexcept override {
    if (!is_argument(value)) api_.delete_tensor(reinterpret_cast<Tensor>(value));
  }
  HostValue share(HostValue value) override {
    if (is_argument(value)) return value;
    Tensor shared = nullptr;
    api_.check(dispatcher_api().share_tensor(reinterpret_cast<Tensor>(value), &shared), "share a tensor");
    return reinterpret_cast<HostValue>(shared);
  }
  void* stream() override {
    void* stream = nullptr;
    if (is_on_gpu_) api_.check(torch_cuda_api().get_current_stream(call_.device_, &stream), "find the current stream");
    return stream;
  }

  HostValue view(HostValue /*base*/, Dims /*sizes*/, Dims /*strides*/, std::int64_t /*offset*/) override { refuse(); }
  HostValue copy(HostValue /*tensor*/, Dims /*strides*/) override { refuse(); }
  HostValue make_integer(std::int64_t /*value*/) override { refuse(); }
  void call(const HostCall& /*call*/, std::span<const HostValue> /*operands*/,
            std::span<HostValue> /*results*/) override {
    refuse();
  }
  void cpu_matmul(HostValue /*out*/, HostValue /*a*/, HostValue /*b*/, HostValue /*bias*/) override { refuse(); }
  void parallel_for(std::int64_t /*count*/, std::int64_t /*grain*/, RangeFunction* /*body*/,
                    void* /*context*/) override {
    refuse();
  }

 private:
  static constexpr std::uintptr_t kArgumentTag = 1;

  [[noreturn]] static void refuse() { throw InputError("an override's plan may only allocate and launch"); }
  static bool is_argument(HostValue value) { return (reinterpret_cast<std::uintptr_t>(value) & kArgumentTag) != 0; }
  static const KernelArgument& argument_of(HostValue value) {
    if (!is_argument(value)) refuse();
    return *reinterpret_cast<const KernelArgument*>(reinterpret_cast<std::uintptr_t>(value) & ~kArgumentTag);
  }

  const TorchApi& api_ = torch_api();
  const OperatorCall& call_;
  bool is_on_gpu_;
};

void OperatorCall::add(const KernelArgument& argument) { arguments_.at(count_++) = argument; }

KernelArgument& OperatorCall::add_layout(Tensor tensor) {
  const TorchApi& api = torch_api();
  tensors_.at(count_) = tensor;
  KernelArgument& argument = arguments_[count_++];
  std::int32_t dtype = 0;
  std::int64_t rank = 0;
  std::int64_t* sizes = nullptr;
  std::int64_t* strides = nullptr;
  if (api.get_dtype(tensor, &dtype) == 0 && api.get_dim(tensor, &rank) == 0 && api.get_sizes(tensor, &sizes) == 0 &&
      api.get_strides(tensor, &strides) == 0) {
    argument.kind = Binding::Kind::Tensor;
    argument.tensor = {nullptr, api.dtype_of(dtype), Device::Other, Dims(sizes, rank), Dims(strides, rank)};
  }
  return argument;
}

void OperatorCall::add_tensor(Tensor tensor) {
  const TorchApi& api = torch_api();
  TensorInfo& info = add_layout(tensor).tensor;
  std::int32_t type = 0;
  std::int32_t index = 0;
  if (api.get_device_type(tensor, &type) != 0 || api.get_device_index(tensor, &index) != 0) return;
  if (type != device_type_) {
    if (type == api.cpu_device) info.device = Device::Cpu;
    return;
  }
  index = std::max(index, 0);
  if (device_ < 0) device_ = index;
  void* data = nullptr;
  const TorchApi::Status status = has_out()
                                      ? api.get_data_ptr(tensor, &data)
                                      : dispatcher_api().get_const_data_ptr(tensor, const_cast<const void**>(&data));
  if (status == 0 && index == device_) info.device = Device::Cuda;
  info.data = static_cast<std::byte*>(data);
}

void OperatorCall::add_stand_in(Tensor tensor, std::uintptr_t storage) {
  const TorchApi& api = torch_api();
  TensorInfo& info = add_layout(tensor).tensor;
  std::int64_t offset = 0;
  api.check(api.get_storage_offset(tensor, &offset), "read a tensor's offset");
  const std::uintptr_t element_bytes = info.dtype == DType::Other ? 1 : bytes_of(info.dtype);
  info.device = Device::Cuda;
  info.data = reinterpret_cast<std::byte*>(storage + offset * element_bytes);
}

const char* OperatorCall::obstacle() const {
  for (std::size_t index = 0; index < count_; ++index) {
    if (!has_elements(arguments_[index])) continue;
    const TensorInfo& tensor = arguments_[index].tensor;
    if (tensor.data == nullptr) return "a tensor has no memory";
    if (dispatcher_api().has_names(tensors_[index])) return "a tensor has named dims";
    if (index < inputs_) continue;
    if (may_overlap_itself(tensor)) return "out overlaps itself";
    for (const KernelArgument& earlier : arguments().first(index)) {
      if (has_elements(earlier) && begin_of(earlier.tensor) < end_of(tensor) &&
          begin_of(tensor) < end_of(earlier.tensor)) {
        return "out overlaps another argument";
      }
    }
  }
  return nullptr;
}

bool OperatorCall::launch(const KernelSet& kernels, int plan, std::span<Tensor> results) const {
  AtenHost host(*this);
  std::array<HostValue, kMostArguments> inputs{};
  std::array<HostValue, kMostArguments> outputs{};
  std::ranges::transform(arguments(), inputs.begin(), AtenHost::value_of);
  const std::size_t made = has_out() ? 0 : results.size();
  try {
    kernels.run(plan, device_, host, {inputs.data(), count_}, {outputs.data(), made});
  } catch (const OutOfMemory&) {
    return false;
  }
  for (std::size_t index = 0; index < made; ++index) results[index] = reinterpret_cast<Tensor>(outputs[index]);
  return true;
}

}  // namespace flyback
