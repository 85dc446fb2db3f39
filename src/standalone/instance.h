// A model with its own copy of the buffers that it changes.
#pragma once

#include <flyback/flyback.h>

#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "standalone/caller.h"
#include "standalone/fault_word.h"
#include "standalone/generator.h"
#include "standalone/model.h"

namespace flyback {

// Any number of threads may use it at once. flyback.h describes its functions.
class ModelInstance {
 public:
  explicit ModelInstance(std::shared_ptr<const LoadedModel> model);

  // `outputs` start as null.
  void run(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
           const flyback_run_options& options);
  void reset(void* stream);
  void seed(std::uint64_t seed) { generator_.seed(seed); }
  void wait(void* stream);

 private:
  struct State {
    std::byte* data;
    const std::byte* initial;
    std::size_t bytes;
  };

  std::vector<std::byte*> place_storages();
  void copy_initial_state(void* stream);
  void take_turn_on(void* stream);
  void run_with_state(std::span<const DLTensor> inputs, std::span<DLManagedTensorVersioned*> outputs,
                      const flyback_run_options& options);
  std::unique_ptr<ModelCaller> take_caller();
  void return_caller(std::unique_ptr<ModelCaller> caller) noexcept;

  std::shared_ptr<const LoadedModel> model_;
  Pages state_memory_;
  std::vector<State> states_;
  std::vector<BundleValue> weights_;
  std::unique_ptr<const FaultWord> faults_;  // null unless a kernel takes one
  Generator generator_;

  // With state it is held for a whole run, and there is only ever one caller.
  std::mutex mutex_;
  std::vector<std::unique_ptr<ModelCaller>> idle_callers_;
  std::size_t caller_count_ = 0;
  std::optional<const void*> latest_stream_;  // where work on the state may be queued
  bool needs_reset_ = false;
};

}  // namespace flyback
