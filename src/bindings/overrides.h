// Routes an ATen operator's calls to a declared kernel.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

void bind_overrides(nanobind::module_& module);

}  // namespace flyback
