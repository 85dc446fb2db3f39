// Finds what a variant's plans write to, apart from their own memory.
#pragma once

#include <cstddef>
#include <limits>
#include <vector>

#include "plan/bundle.h"

namespace flyback {

struct PlanWrites {
  static constexpr std::size_t kNever = std::numeric_limits<std::size_t>::max();

  std::vector<bool> inputs;
  std::size_t first_step_on_state = kNever;  // the steps before it leave an instance as it was
};

// By plan.
std::vector<PlanWrites> find_writes(const Bundle& bundle, const Variant& variant);

}  // namespace flyback
