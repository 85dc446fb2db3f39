// Between DLPack's element types and flyback's. It is all inline, since flyback-run links to the C API alone.
#pragma once

#include <dlpack/dlpack.h>

#include <cstddef>
#include <cstdint>

#include "plan/dtype.h"

namespace flyback {

constexpr bool is_same(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

constexpr DLDataType to_dlpack(DType dtype) {
  DLDataTypeCode code = is_float(dtype) ? kDLFloat : kDLInt;
  if (dtype == DType::Bool) code = kDLBool;
  if (dtype == DType::UInt8 || (dtype >= DType::UInt16 && dtype <= DType::UInt64)) code = kDLUInt;
  if (dtype == DType::Float8E4M3) code = kDLFloat8_e4m3fn;
  if (dtype == DType::Float8E5M2) code = kDLFloat8_e5m2;
  if (dtype == DType::BFloat16) code = kDLBfloat;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * bytes_of(dtype)), 1};
}

constexpr DType from_dlpack(DLDataType type) {
  for (std::size_t index = 0; index < static_cast<std::size_t>(DType::Other); ++index) {
    if (is_same(type, to_dlpack(static_cast<DType>(index)))) return static_cast<DType>(index);
  }
  return DType::Other;
}

}  // namespace flyback
