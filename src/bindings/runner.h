// The callable that stands for one compiled graph.
#pragma once

#include <nanobind/nanobind.h>

#include <functional>
#include <memory>
#include <string>

#include "plan/plan.h"
#include "runtime/replay/mode.h"

namespace flyback {

namespace nb = nanobind;

class Runner {
 public:
  // Called with the GIL held, which it may release.
  using Specialise = std::function<std::shared_ptr<const Plan>(const Facts&)>;

  // `cuda_device` is the ordinal of the plans' GPU, or -1. `constants` follow the inputs of every call. `first` was
  // made for `facts`.
  //
  // `callee_of(callee)` returns (function, args, kwargs) for a host call. A Slot(index) among them, however deep in
  // lists, tuples and dicts, stands for that operand. The function's result is flattened depth first through lists,
  // tuples and dict values to match HostCall::results, or ignored if there are none.
  Runner(int cuda_device, const nb::list& constants, nb::object callee_of, Specialise specialise, Facts facts,
         std::shared_ptr<const Plan> first, ReplayMode replay);
  Runner(Runner&&) noexcept;
  ~Runner();

  // AOTAutograd's boxed call: it empties `inputs`, so that each can die at its last use. Runs the first plan whose
  // guards hold, and asks for a more general one if there is none.
  nb::list call(nb::list inputs);

  // Why one of its plans gave up on CUDA graphs. Empty if none has.
  [[nodiscard]] std::string replay_failure() const;

 private:
  class State;
  std::unique_ptr<State> state_;
};

// Adds the class Slot. Runner itself is left to the caller, which knows how to make one.
void bind_runner(nb::module_& module);

}  // namespace flyback
