// Runs a plan.
#pragma once

#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "runtime/host.h"
#include "runtime/replay/mode.h"

namespace flyback {

struct KernelArgument;
struct PreparedPlan;
class ReplayState;

// Any number of runs may be under way at once, on several threads or from within a host call.
class Executor {
 public:
  // Loads the plan's kernels. `cuda_device` is the ordinal of its GPU, or -1.
  explicit Executor(std::shared_ptr<const Plan> plan, int cuda_device = -1, ReplayMode replay = ReplayMode::On);
  ~Executor();

  [[nodiscard]] const Plan& plan() const;
  // Why it gave up on CUDA graphs. Empty if it has not.
  [[nodiscard]] std::string replay_failure() const;

  // Takes over `inputs`, leaving them null, and fills `outputs`, which start as null and then belong to the caller.
  //
  // Returns false if a guard fails. Then nothing has run, the inputs are still the caller's, and `observed` says what
  // holds of them. After an exception every input, intermediate and output has been released. Either way
  // `steps_begun` says how far the run went.
  bool run(Host& host, std::span<HostValue> inputs, std::span<HostValue> outputs, Facts* observed = nullptr,
           std::size_t* steps_begun = nullptr) const;

  // For a Declared plan, whose KernelGuard has passed `arguments` and set `symbols`. It holds no reference to them.
  void run_checked(Host& host, std::span<const KernelArgument> arguments, std::span<const std::int64_t> symbols,
                   std::span<HostValue> outputs) const;

 private:
  struct Frame;
  class Run;

  [[nodiscard]] std::unique_ptr<Frame> take_frame() const;
  void return_frame(std::unique_ptr<Frame> frame) const;

  std::unique_ptr<const PreparedPlan> program_;
  std::unique_ptr<ReplayState> replay_;
  mutable std::mutex mutex_;
  mutable std::vector<std::unique_ptr<Frame>> idle_frames_;
};

}  // namespace flyback
