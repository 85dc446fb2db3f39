// A compiled plan as Python's plain data.
#pragma once

#include <nanobind/nanobind.h>

#include "compile.h"

namespace flyback {

// A flyback._saving.plan.Plan, which holds no reference to `compiled`.
nanobind::object describe_plan(const Compiled& compiled, const Target& target);

}  // namespace flyback
