#pragma once

#include <nanobind/nanobind.h>

namespace flyback {

// Adds the class BundleWriter.
void bind_bundle_writer(nanobind::module_& module);

}  // namespace flyback
