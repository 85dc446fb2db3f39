// Element types by the names that PyTorch's users know.
#pragma once

#include <array>
#include <cstddef>
#include <string_view>

#include "plan/dtype.h"

namespace flyback {

constexpr std::string_view long_name(DType dtype) {
  constexpr std::array<std::string_view, kDTypes.size()> kNames{
      "bool",    "uint8",   "int8",   "int16",  "int32",  "int64",         "float16",     "bfloat16",
      "float32", "float64", "uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2", "another dtype"};
  return kNames[static_cast<std::size_t>(dtype)];
}

}  // namespace flyback
