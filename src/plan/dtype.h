// Element types.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace flyback {

enum class DType : std::uint8_t {
  Bool,
  UInt8,
  Int8,
  Int16,
  Int32,
  Int64,
  Float16,
  BFloat16,
  Float32,
  Float64,
  // Only a declared Triton kernel takes these. A graph has Other in their place.
  UInt16,
  UInt32,
  UInt64,
  // A kernel only converts these, and only on Hopper.
  Float8E4M3,
  Float8E5M2,
  Other,  // any type that only host calls handle: complex, quantised
};

struct DTypeInfo {
  std::string_view name;
  int bytes;
  DType computed_as;  // the type that holds a value inside a kernel
};

inline constexpr std::array<DTypeInfo, 16> kDTypes{{
    {"bool", 1, DType::Bool},
    {"u8", 1, DType::Int32},
    {"i8", 1, DType::Int32},
    {"i16", 2, DType::Int32},
    {"i32", 4, DType::Int32},
    {"i64", 8, DType::Int64},
    {"f16", 2, DType::Float32},
    {"bf16", 2, DType::Float32},
    {"f32", 4, DType::Float32},
    {"f64", 8, DType::Float64},
    {"u16", 2, DType::Other},
    {"u32", 4, DType::Other},
    {"u64", 8, DType::Other},
    {"f8e4m3", 1, DType::Float32},
    {"f8e5m2", 1, DType::Float32},
    {"other", 0, DType::Other},
}};

constexpr const DTypeInfo& info(DType dtype) { return kDTypes[static_cast<std::size_t>(dtype)]; }
constexpr int bytes_of(DType dtype) { return info(dtype).bytes; }
constexpr DType compute_type(DType dtype) { return info(dtype).computed_as; }
constexpr bool is_half(DType dtype) { return dtype == DType::Float16 || dtype == DType::BFloat16; }
constexpr bool is_float8(DType dtype) { return dtype == DType::Float8E4M3 || dtype == DType::Float8E5M2; }
constexpr bool is_float(DType dtype) { return dtype >= DType::Float16 && dtype <= DType::Float64; }
constexpr bool is_integer(DType dtype) { return dtype >= DType::UInt8 && dtype <= DType::Int64; }
inline std::string to_string(DType dtype) { return std::string(info(dtype).name); }

}  // namespace flyback
