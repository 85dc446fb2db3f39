// The headers under codegen/*/include, which the build embeds in the library.
#pragma once

#include <span>

#include "toolchain/build.h"

namespace flyback {

std::span<const Header> cpu_headers();
std::span<const Header> cuda_headers();

inline std::span<const Header> headers_for(Device device) {
  return device == Device::Cuda ? cuda_headers() : cpu_headers();
}

}  // namespace flyback
