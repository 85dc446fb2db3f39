// The values that pass between the compiler and the Triton adapter.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

void bind_triton_types(nanobind::module_& module);

}  // namespace flyback
