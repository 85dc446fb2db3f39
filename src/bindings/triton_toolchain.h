// flyback._triton_toolchain, as the compiler calls it.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "triton/toolchain.h"

namespace flyback {

// Null for None. The result may be called and dropped on any thread, with or without the GIL.
std::shared_ptr<const TritonToolchain> triton_toolchain_of(nanobind::handle toolchain);

}  // namespace flyback
