#include "standalone/kernel_call.h"

#include <cstring>
#include <string>

#include "runtime/small_array.h"
#include "standalone/dl_tensor.h"
#include "standalone/kernel_bundle.h"
#include "support/error.h"

namespace flyback {
namespace {

constexpr DLDevice kCpu{kDLCPU, 0};

[[noreturn]] void reject(const Bundle& bundle, std::size_t index, const char* expected, const std::string& found) {
  const std::size_t inputs = bundle.inputs.size();
  const std::string& name = index < inputs ? bundle.inputs[index] : bundle.outputs[index - inputs];
  throw InputError(declined(bundle, concat("it needs '", name, "' to be ", expected, ", but it is ", found)));
}

KernelArgument read_scalar(const LoadedModel& model, std::size_t index, const DLTensor& input) {
  const flyback_input_info& expected = model.inputs[index].info;
  if (input.ndim != 0 || !is_on(input.device, kCpu) || !is_same(input.dtype, expected.dtype)) {
    reject(model.bundle, index, expected.is_real ? "a float, as f64[] on cpu" : "an integer, as i64[] on cpu",
           describe_tensor(input));
  }
  KernelArgument argument{expected.is_real ? Binding::Kind::Real : Binding::Kind::Integer, {}, 0};
  std::memcpy(&argument.integer, data_of(input), sizeof(argument.integer));
  return argument;
}

// `room` has a place for each stride, which is used if the tensor has none.
KernelArgument read_tensor(const LoadedModel& model, const DLTensor& input, std::span<std::int64_t> room) {
  if (input.strides == nullptr) fill_contiguous_strides(sizes_of(input), room);
  Device device = is_on(input.device, kCpu) ? Device::Cpu : Device::Other;
  if (is_on(input.device, model.dl_device())) device = Device::Cuda;
  const Dims strides(input.strides != nullptr ? input.strides : room.data(), room.size());
  return {Binding::Kind::Tensor, {data_of(input), from_dlpack(input.dtype), device, sizes_of(input), strides}, 0};
}

}  // namespace

void call_kernel(const LoadedModel& model, BundleHost& host, std::span<const DLTensor> inputs,
                 std::span<HostValue> outputs) {
  std::size_t dims = 0;
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (const char* flaw = flaw_of(inputs[index])) reject(model.bundle, index, "well formed", flaw);
    dims += inputs[index].ndim;
  }
  const SmallArray<std::int64_t, 128> strides(dims);
  const SmallArray<KernelArgument> arguments(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const DLTensor& input = inputs[index];
    const bool is_scalar = index < model.inputs.size() && model.inputs[index].is_scalar();
    dims -= input.ndim;
    arguments[index] =
        is_scalar ? read_scalar(model, index, input) : read_tensor(model, input, strides.subspan(dims, input.ndim));
  }
  const int multiprocessors = model.gpu->multiprocessors();
  if (model.kernels->launch(arguments, model.choice.cuda_device, multiprocessors, host, outputs) < 0) {
    throw InputError(declined(model.bundle, model.kernels->why_declined(arguments, multiprocessors)));
  }
}

}  // namespace flyback
