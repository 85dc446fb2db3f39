// What a kernel assumes of its arguments. Its signature, the packing of its launch and its guards all come from this
// one value, so they cannot disagree.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "plan/dtype.h"

namespace flyback {

struct Assumptions {
  bool multiple_of_16 = false;  // of a pointer: its address in bytes
  bool equal_to_1 = false;
  bool fits_32_bits = false;

  // All that holds of a value.
  static constexpr Assumptions of(std::int64_t value) {
    return {value % 16 == 0, value == 1,
            value >= std::numeric_limits<std::int32_t>::min() && value <= std::numeric_limits<std::int32_t>::max()};
  }
  // What both hold.
  friend constexpr Assumptions operator&(Assumptions a, Assumptions b) {
    return {a.multiple_of_16 && b.multiple_of_16, a.equal_to_1 && b.equal_to_1, a.fits_32_bits && b.fits_32_bits};
  }
  [[nodiscard]] constexpr bool hold_for(std::int64_t value) const { return (*this & of(value)) == *this; }
  friend constexpr bool operator==(Assumptions, Assumptions) = default;
};

inline constexpr int kTensorMapBytes = 128;

struct Parameter {
  enum class Kind : std::uint8_t {
    Pointer,
    Size,
    Scalar,  // the one element of a CPU tensor, which a GPU kernel takes by value
    Reach,   // a bound on every index that the kernel computes: guarded, never passed
    Faults,  // the host's word that a GPU kernel sets for a bad index, in place of a device assertion
    Real,    // a float. Its argument holds the bits of a double
    Map,     // a tensor map for TMA, by value. Its argument is the base, as for a Pointer
  };
  Kind kind = Kind::Pointer;
  DType dtype = DType::Int64;  // the element of a Pointer, Scalar or Map; the type of a Real or Size
  bool written = false;
  Assumptions assumed;

  [[nodiscard]] constexpr bool takes_buffer() const {
    return kind == Kind::Pointer || kind == Kind::Scalar || kind == Kind::Map;
  }
  // The bytes that the argument takes in a launch. 0 means that it is left out of the signature and the launch.
  [[nodiscard]] constexpr int passed_bytes() const {
    switch (kind) {
      case Kind::Pointer:
      case Kind::Faults: return 8;
      case Kind::Scalar:
      case Kind::Real: return bytes_of(dtype);
      case Kind::Size: return assumed.equal_to_1 ? 0 : std::min(bytes_of(dtype), assumed.fits_32_bits ? 4 : 8);
      case Kind::Map: return kTensorMapBytes;
      case Kind::Reach: return 0;
    }
    return 0;
  }
  friend constexpr bool operator==(const Parameter&, const Parameter&) = default;
};

using Specialisation = std::vector<Parameter>;

inline bool has_small_indices(const Specialisation& parameters) {
  return std::ranges::any_of(
      parameters, [](const Parameter& p) { return p.kind == Parameter::Kind::Reach && p.assumed.fits_32_bits; });
}

}  // namespace flyback
