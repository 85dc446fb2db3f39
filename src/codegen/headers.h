// The headers under codegen/*/include, which the build embeds in the library.
#pragma once

#include <span>

#include "toolchain/build.h"

namespace flyback {

std::span<const Header> cpu_headers();
std::span<const Header> cuda_headers();

}  // namespace flyback
