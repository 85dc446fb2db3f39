// BundleHost's routines. plan/routine.h says what each does.
#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "standalone/bundle_host.h"
#include "standalone/dl_tensor.h"
#include "support/error.h"

namespace flyback {
namespace {

static_assert(std::endian::native == std::endian::little, "a narrow element is read into the start of a word");

const TensorInfo& tensor_of(HostValue value) {
  FLYBACK_ASSERT(value != nullptr && !BundleValue::of(value).integer, "a routine's operand is not a tensor");
  return BundleValue::of(value).tensor;
}

std::int64_t integer_of(HostValue value) {
  FLYBACK_ASSERT(value != nullptr && BundleValue::of(value).integer, "a routine's operand is not an integer");
  return *BundleValue::of(value).integer;
}

std::vector<std::int64_t> result_sizes(const Convolution& convolution, Dims input, Dims filters) {
  std::vector<std::int64_t> sizes{input[0], convolution.transposed ? filters[1] * convolution.groups : filters[0]};
  for (std::size_t dim = 0; dim + 2 < input.size(); ++dim) {
    const std::int64_t window = convolution.dilation.at(dim) * (filters[dim + 2] - 1) + 1;
    const std::int64_t padding = 2 * convolution.padding.at(dim);
    const std::int64_t stride = convolution.stride.at(dim);
    const std::int64_t size = input[dim + 2];
    sizes.push_back(convolution.transposed ? (size - 1) * stride - padding + window + convolution.output_padding.at(dim)
                                           : (size + padding - window + stride) / stride);
  }
  if (std::ranges::min(sizes) < 1) {
    throw InputError(concat("a convolution of [", join(input), "] with filters of [", join(filters),
                            "] has no result: the input is too small"));
  }
  return sizes;
}

std::vector<std::int64_t> channels_last_strides(Dims sizes) {
  std::vector<std::int64_t> strides(sizes.size(), 1);
  std::int64_t stride = sizes[1];
  for (std::size_t dim = sizes.size() - 1; dim > 1; --dim) {
    strides[dim] = stride;
    stride *= sizes[dim];
  }
  strides[0] = stride;
  return strides;
}

}  // namespace

void BundleHost::call(const HostCall& call, Operands operands, Results results) {
  std::visit(
      [&]<class Kind>(const Kind& routine) {
        if constexpr (std::is_same_v<Kind, std::monostate>) {
          throw BundleError(concat("the bundle calls ", call.op, ", which needs PyTorch"));
        } else {
          perform(routine, operands, results);
        }
      },
      call.routine);
}

// On a GPU the executor convolves.
void BundleHost::perform(const Convolution& convolution, Operands operands, Results results) {
  FLYBACK_ASSERT(!model_.gpu, "a convolution on a GPU has the wrong operands");
  const TensorInfo& input = tensor_of(operands[0]);
  const TensorInfo& filters = tensor_of(operands[1]);
  const TensorInfo* bias = operands.size() > 2 && operands[2] != nullptr ? &tensor_of(operands[2]) : nullptr;
  const std::vector<std::int64_t> sizes = result_sizes(convolution, input.sizes, filters.sizes);
  results[0] = allocate(input.dtype, input.device, sizes, channels_last_strides(sizes)).owner;
  limit_threads();
  model_.cpu_library->convolve(*this, convolution, tensor_of(results[0]), input, filters, bias,
                               BundleValue::of(operands[1]).is_constant);
}

void BundleHost::perform(const Branch& branch, Operands operands, Results results) {
  run_sub_plan(is_true(operands[0]) ? branch.if_true : branch.if_false, operands.subspan(1), results);
  detach(results);
}

void BundleHost::perform(const Loop& loop, Operands operands, Results results) {
  HeldValues current(*this, operands.size());
  HeldValues next(*this, results.size());
  HeldValues condition(*this, 1);
  std::ranges::transform(operands, current.all().begin(), [&](HostValue operand) { return share(operand); });
  while (true) {
    run_sub_plan(loop.condition, current.all(), condition.all());
    if (!is_true(condition[0])) break;
    condition.release();
    run_sub_plan(loop.body, current.all(), next.all());
    std::ranges::swap_ranges(next.all(), current.all());
    next.release();
  }
  std::ranges::swap_ranges(results, current.all());
  detach(results);
}

void BundleHost::perform(const ReadInteger&, Operands operands, Results results) {
  const TensorInfo& tensor = tensor_of(operands[0]);
  const std::uint64_t bits = read_element(tensor);
  const int spare_bits = 64 - 8 * bytes_of(tensor.dtype);
  auto value = static_cast<std::int64_t>(bits << spare_bits) >> spare_bits;
  if (tensor.dtype == DType::UInt8) value = static_cast<std::int64_t>(bits);
  if (tensor.dtype == DType::Bool) value = bits != 0 ? 1 : 0;
  results[0] = make_integer(value);
}

void BundleHost::perform(const Requirement& requirement, Operands operands, Results) {
  if (integer_of(operands[0]) >= 0) return;
  std::string message = requirement.message;
  for (HostValue operand : operands.subspan(1)) {
    const std::size_t at = message.find("{}");
    if (at != std::string::npos) message.replace(at, 2, concat(integer_of(operand)));
  }
  throw InputError(message);
}

void BundleHost::perform(const ReserveRandom&, Operands operands, Results results) {
  std::ranges::transform(generator_.reserve(integer_of(operands[0])), results.begin(),
                         [&](std::int64_t result) { return make_integer(result); });
}

void BundleHost::run_sub_plan(int plan, Operands operands, Results results) {
  HeldValues inputs(*this, operands.size() + model_.variant().plans.at(plan).weights.size());
  std::ranges::transform(operands, inputs.all().begin(), [&](HostValue operand) { return share(operand); });
  pass_weights(plan, inputs.all());
  const bool has_run = model_.executors[plan]->run(*this, inputs.all(), results);
  FLYBACK_ASSERT(has_run, "a guard of sub-plan ", plan, " failed");
}

// A loop that never ran hands back its operands, and the plan may go on to write to one that is an input or state.
void BundleHost::detach(Results results) {
  for (HostValue& result : results) {
    if (result == nullptr) continue;
    BundleValue& value = BundleValue::of(result);
    if (!value.integer && !value.is_constant && !value.is_unshared()) release(std::exchange(result, copy(result, {})));
  }
}

// The bits of the tensor's one element. On a GPU this waits for the stream.
std::uint64_t BundleHost::read_element(const TensorInfo& tensor) {
  if (element_count(tensor.sizes) != 1) {
    throw InputError(concat("expected a tensor of one element to read a value from, but got ", tensor.dtype, "[",
                            join(tensor.sizes), "]"));
  }
  std::uint64_t bits = 0;
  if (tensor.device == Device::Cpu) {
    std::memcpy(&bits, tensor.data, bytes_of(tensor.dtype));
    return bits;
  }
  const CudaDriver& driver = model_.gpu->driver();
  driver.check(driver.copy_to_host(&bits, tensor.data, bytes_of(tensor.dtype), stream_), "read a value from the GPU");
  driver.check(driver.wait_for_stream(stream_), "read a value from the GPU");
  if (faults_ != nullptr) faults_->check();
  return bits;
}

bool BundleHost::is_true(HostValue value) {
  if (value != nullptr && BundleValue::of(value).integer) return integer_of(value) != 0;
  const TensorInfo& tensor = tensor_of(value);
  const std::uint64_t sign = is_float(tensor.dtype) ? std::uint64_t{1} << (8 * bytes_of(tensor.dtype) - 1) : 0;
  return (read_element(tensor) & ~sign) != 0;
}

}  // namespace flyback
