// Makes the plans and the bundle of a declared kernel.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <vector>

#include "plan/plan.h"

namespace flyback {

// What a KernelSet is made of, as a Python value.
struct DeclaredPlans {
  std::vector<std::shared_ptr<const Plan>> plans;
};

void bind_kernel_writer(nanobind::module_& module);

}  // namespace flyback
