// A Bundle as bytes: the two sections of its file that lie between the header and the storages.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "bundle/file.h"

namespace flyback {

struct Description {
  Bundle bundle;
  std::vector<std::uint32_t> checksums;  // of each storage
};

struct EncodedDescription {
  std::string description;
  std::string kernels;
};

// Both throw BundleError. Decoding checks the limits and the expressions, and leaves the rest to validate().
EncodedDescription encode(const Bundle& bundle, const std::vector<std::uint32_t>& checksums);
Description decode(Bytes description, Bytes kernels);

}  // namespace flyback
