#include "standalone/caller.h"

#include <algorithm>
#include <cstring>

#include "runtime/intake.h"
#include "standalone/dl_tensor.h"
#include "standalone/kernel_call.h"
#include "support/error.h"

namespace flyback {

ModelCaller::ModelCaller(const LoadedModel& model, std::span<BundleValue> weights, const FaultWord* faults,
                         Generator& generator)
    : model_(model),
      host_(model, weights, faults, generator),
      inputs_(host_, model.inputs.size()),
      stand_ins_(host_, model.inputs.size()),
      outputs_(host_, model.bundle.outputs.size()) {}

void ModelCaller::call(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
                       const flyback_run_options& options) {
  steps_begun_ = 0;
  host_.begin(options);
  try {
    if (model_.kernels) {
      call_kernel(model_, host_, inputs, outputs_.all());
    } else {
      call_model(inputs);
    }
    for (std::size_t index = 0; index < outputs.size(); ++index) {
      outputs[index] = host_.hand_over(outputs_[index]);
      outputs_.release(index);
    }
  } catch (...) {
    for (DLManagedTensorVersioned*& output : outputs) {
      if (output != nullptr) output->deleter(output);
      output = nullptr;
    }
    finish();
    throw;
  }
  finish();
}

void ModelCaller::call_model(std::span<const DLTensor> inputs) {
  for (std::size_t index = 0; index < inputs.size(); ++index) check(index, inputs[index]);
  for (std::size_t index = 0; index < inputs.size(); ++index) inputs_[index] = admit(index, inputs[index]);
  run_entry();
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (stand_ins_[index] == nullptr) continue;
    host_.copy_into(as_given(index, inputs[index]), BundleValue::of(stand_ins_[index]).tensor);
  }
}

bool ModelCaller::has_reached_state() const { return steps_begun_ > model_.writes[entry_].first_step_on_state; }

void ModelCaller::finish() noexcept {
  inputs_.release();
  stand_ins_.release();
  outputs_.release();
  host_.end();
}

// All that must hold before the tensor is read. The plan checks its sizes.
void ModelCaller::check(std::size_t index, const DLTensor& input) const {
  const flyback_input_info& expected = model_.inputs[index].info;
  if (const char* flaw = flaw_of(input)) reject(index, flaw);
  if (!is_same(input.dtype, expected.dtype) || input.ndim != expected.ndim ||
      !is_on(input.device, expected.is_integer ? DLDevice{kDLCPU, 0} : model_.dl_device())) {
    reject(index, describe_tensor(input));
  }
  if (!expected.is_written || input.strides == nullptr || element_count(sizes_of(input)) == 0) return;
  for (int dim = 0; dim < input.ndim; ++dim) {
    if (input.shape[dim] > 1 && input.strides[dim] == 0) {
      reject(index, concat("one with a stride of 0 in dim ", dim, ", and the model writes to this input"));
    }
  }
}

void ModelCaller::reject(std::size_t index, const std::string& found) const {
  const Plan& plan = model_.variant().plans[model_.variant().entries.back()].plan;
  const ModelInput& input = model_.inputs[index];
  const std::string expected =
      input.info.is_integer ? "an integer, as i64[] on cpu"
                            : concat(input.dtype, "[", join(plan.buffers[plan.inputs[index].buffer].layout.sizes),
                                     "] on ", describe_device(model_.dl_device()));
  throw InputError(concat("input '", model_.bundle.inputs[index], "': expected ", expected, ", but got ", found));
}

// Plans take contiguous, aligned tensors, so any other is copied.
HostValue ModelCaller::admit(std::size_t index, const DLTensor& input) {
  const ModelInput& expected = model_.inputs[index];
  if (expected.info.is_integer) {
    std::int64_t integer = 0;
    std::memcpy(&integer, data_of(input), sizeof(integer));
    return host_.make_integer(integer);
  }
  const Dims sizes = sizes_of(input);
  if (element_count(sizes) == 0) return host_.borrow(nullptr, expected.dtype, sizes);
  if (is_aligned(data_of(input)) && (input.strides == nullptr || is_contiguous(sizes, {input.strides, sizes.size()}))) {
    return host_.borrow(data_of(input), expected.dtype, sizes);
  }
  HostValue copy = host_.contiguous_copy(as_given(index, input));
  if (expected.info.is_written) stand_ins_[index] = host_.share(copy);
  return copy;
}

// Good until the next call of it.
TensorInfo ModelCaller::as_given(std::size_t index, const DLTensor& input) {
  const Dims sizes = sizes_of(input);
  if (input.strides == nullptr) {
    strides_.resize(sizes.size());
    fill_contiguous_strides(sizes, strides_);
  }
  const Dims strides(input.strides != nullptr ? input.strides : strides_.data(), sizes.size());
  return {data_of(input), model_.inputs[index].dtype, model_.device(), sizes, strides};
}

void ModelCaller::run_entry() {
  const std::span<HostValue> inputs = inputs_.all();
  for (const int entry : model_.variant().entries) {
    entry_ = entry;
    arguments_.resize(inputs.size() + model_.variant().plans[entry].weights.size());
    host_.pass_weights(entry, arguments_);
    // The executor takes over its arguments, unless a guard fails.
    std::swap_ranges(inputs.begin(), inputs.end(), arguments_.begin());
    if (model_.executors[entry]->run(host_, arguments_, outputs_.all(), nullptr, &steps_begun_)) return;
    std::swap_ranges(inputs.begin(), inputs.end(), arguments_.begin());
  }
  throw InputError(
      "these inputs need sizes or offsets beyond 32 bits, and one of the model's Triton kernels does not compile with "
      "64-bit integers");
}

}  // namespace flyback
