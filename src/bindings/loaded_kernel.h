// Calls a kernel's bundle on PyTorch's tensors.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

void bind_loaded_kernel(nanobind::module_& module);

}  // namespace flyback
