#include "standalone/instance.h"

#include <cstring>
#include <utility>

#include "support/error.h"

namespace flyback {
namespace {

std::optional<ContextScope> enter_gpu(const LoadedModel& model) {
  if (!model.gpu) return std::nullopt;
  return std::optional<ContextScope>(std::in_place, *model.gpu);
}

void wait_for(const Gpu& gpu, void* stream) {
  gpu.driver().check(gpu.driver().wait_for_stream(stream), "wait for the GPU");
}

void check_count(const char* what, const std::vector<std::string>& names, std::size_t count) {
  if (count == names.size()) return;
  throw InputError(concat("expected ", names.size(), " ", what, names.size() == 1 ? "" : "s", " (", join(names),
                          "), but got ", count));
}

void check_counts(const Bundle& bundle, std::size_t inputs, std::size_t outputs) {
  if (bundle.is_kernel() && outputs == 0 && !bundle.outputs.empty()) {
    if (inputs == bundle.inputs.size() + bundle.outputs.size()) return;
    throw InputError(concat("with an output count of 0, expected the inputs (", join(bundle.inputs),
                            ") and then the outputs (", join(bundle.outputs), "), but got ", inputs, " in all"));
  }
  check_count("input", bundle.inputs, inputs);
  check_count("output", bundle.outputs, outputs);
}

}  // namespace

ModelInstance::ModelInstance(std::shared_ptr<const LoadedModel> model)
    : model_(std::move(model)), weights_(model_->bundle.weights.size()) {
  const std::optional<ContextScope> context = enter_gpu(*model_);
  const std::vector<std::byte*> storages = place_storages();
  for (std::size_t index = 0; index < weights_.size(); ++index) {
    const Weight& weight = model_->bundle.weights[index];
    std::byte* storage = storages.at(weight.storage);
    std::byte* data = storage != nullptr ? storage + weight.offset * bytes_of(weight.dtype) : nullptr;
    weights_[index].tensor = {data, weight.dtype, model_->device(), weight.sizes, weight.strides};
    weights_[index].is_constant = !model_->bundle.storages[weight.storage].is_state;
  }
  if (model_->gpu && model_->reports_faults) faults_ = std::make_unique<const FaultWord>(model_->gpu, !states_.empty());
  copy_initial_state(nullptr);
  if (model_->gpu && !states_.empty()) wait_for(*model_->gpu, nullptr);
  return_caller(take_caller());
}

std::vector<std::byte*> ModelInstance::place_storages() {
  const std::vector<Storage>& storages = model_->bundle.storages;
  const auto is_own = [&](std::size_t index) { return storages[index].is_state && model_->storages[index] != nullptr; };
  std::size_t total = 0;
  for (std::size_t index = 0; index < storages.size(); ++index) {
    if (is_own(index)) total += round_up(storages[index].bytes, kGpuAlignment);
  }
  state_memory_ = model_->pool->take_pages(total);
  std::byte* next = state_memory_.data();
  std::vector<std::byte*> places;
  for (std::size_t index = 0; index < storages.size(); ++index) {
    places.push_back(is_own(index) ? next : const_cast<std::byte*>(model_->storages[index]));
    if (!is_own(index)) continue;
    states_.push_back({next, model_->storages[index], static_cast<std::size_t>(storages[index].bytes)});
    next += round_up(storages[index].bytes, kGpuAlignment);
  }
  return places;
}

void ModelInstance::copy_initial_state(void* stream) {
  for (const State& state : states_) {
    if (model_->gpu) {
      const CudaDriver& driver = model_->gpu->driver();
      driver.check(driver.copy_on_device(state.data, state.initial, state.bytes, stream), "reset an instance");
    } else {
      std::memcpy(state.data, state.initial, state.bytes);
    }
  }
}

// Work on another stream could overtake that on the last. That one may be gone, so it cannot be asked.
void ModelInstance::take_turn_on(void* stream) {
  if (!model_->gpu) return;
  const void* identity = identity_of_stream(stream);
  if (latest_stream_ && *latest_stream_ != identity) {
    model_->gpu->driver().check(model_->gpu->wait_for_all_work(), "wait for the instance's last run");
  }
  latest_stream_ = identity;
}

void ModelInstance::run(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
                        const flyback_run_options& options) {
  check_counts(model_->bundle, inputs.size(), outputs.size());
  const std::optional<ContextScope> context = enter_gpu(*model_);
  if (!states_.empty()) return run_with_state(inputs, outputs, options);
  if (faults_) faults_->check();
  std::unique_ptr<ModelCaller> caller = take_caller();
  try {
    caller->call(inputs, outputs, options);
  } catch (...) {
    return_caller(std::move(caller));
    throw;
  }
  return_caller(std::move(caller));
}

void ModelInstance::run_with_state(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
                                   const flyback_run_options& options) {
  const std::scoped_lock lock(mutex_);
  if (faults_) faults_->check();
  if (needs_reset_) {
    throw InputError("an earlier run failed while it was changing the instance's buffers: reset the instance");
  }
  take_turn_on(options.stream);
  ModelCaller& caller = *idle_callers_.front();
  try {
    caller.call(inputs, outputs, options);
  } catch (...) {
    needs_reset_ = caller.has_reached_state();
    throw;
  }
}

void ModelInstance::reset(void* stream) {
  const std::optional<ContextScope> context = enter_gpu(*model_);
  const std::scoped_lock lock(mutex_);
  if (!states_.empty()) take_turn_on(stream);
  if (faults_) {
    wait_for(*model_->gpu, stream);  // or a queued kernel could set the word again
    faults_->clear();
  }
  needs_reset_ = true;
  copy_initial_state(stream);
  needs_reset_ = false;
}

void ModelInstance::wait(void* stream) {
  if (!model_->gpu) return;
  const ContextScope context(*model_->gpu);
  wait_for(*model_->gpu, stream);
  if (faults_) faults_->check();
}

std::unique_ptr<ModelCaller> ModelInstance::take_caller() {
  const std::scoped_lock lock(mutex_);
  if (idle_callers_.empty()) {
    idle_callers_.reserve(++caller_count_);  // so that its return cannot throw
    return std::make_unique<ModelCaller>(*model_, weights_, faults_.get(), generator_);
  }
  std::unique_ptr<ModelCaller> caller = std::move(idle_callers_.back());
  idle_callers_.pop_back();
  return caller;
}

void ModelInstance::return_caller(std::unique_ptr<ModelCaller> caller) noexcept {
  const std::scoped_lock lock(mutex_);
  idle_callers_.push_back(std::move(caller));
}

}  // namespace flyback
