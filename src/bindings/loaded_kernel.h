// Calls a kernel's bundle on PyTorch's tensors.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>
#include <optional>
#include <string>

#include "bundle/file.h"

namespace flyback {

// A Python callable. With no `device` it follows its tensors, and loading needs no GPU.
nanobind::object load_kernel(std::shared_ptr<const BundleFile> file, const std::optional<std::string>& device);

void bind_loaded_kernel(nanobind::module_& module);

}  // namespace flyback
