// Bundles in Python: the C API on PyTorch's tensors and NumPy's arrays.
#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

// Adds the classes LoadedModel and LoadedInstance, and what the command line asks of a bundle's file.
void bind_loaded_model(nanobind::module_& module);

}  // namespace flyback
