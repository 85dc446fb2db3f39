// One call of a model: takes in the caller's tensors, runs the first entry that fits, and hands back the outputs.
#pragma once

#include <flyback/flyback.h>

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include "standalone/bundle_host.h"

namespace flyback {

// It serves one call at a time, and is kept for the next.
class ModelCaller {
 public:
  // As BundleHost takes them.
  ModelCaller(const LoadedModel& model, std::span<BundleValue> weights, const FaultWord* faults, Generator& generator);

  // The spans' counts have been checked, and `outputs` start as null, as they are left after an exception.
  void call(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
            const flyback_run_options& options);

  // Whether the latest call went far enough to write to the instance's state.
  [[nodiscard]] bool has_reached_state() const;

 private:
  void call_model(std::span<const DLTensor> inputs);
  void check(std::size_t index, const DLTensor& input) const;
  [[noreturn]] void reject(std::size_t index, const std::string& found) const;
  HostValue admit(std::size_t index, const DLTensor& input);
  TensorInfo as_given(std::size_t index, const DLTensor& input);
  void run_entry();
  void finish() noexcept;

  const LoadedModel& model_;
  BundleHost host_;
  HeldValues inputs_;
  HeldValues stand_ins_;  // by input: the copy that the plan writes to in its place, or null
  HeldValues outputs_;
  std::vector<HostValue> arguments_;
  std::vector<std::int64_t> strides_;
  int entry_ = 0;
  std::size_t steps_begun_ = 0;
};

}  // namespace flyback
