// PTX's types, and the values that their bits stand for.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

namespace simulator {

using u8 = std::uint8_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;

inline constexpr u64 kGarbage = 0x7fff7fff7fff7fff;  // NaN in every float format of 16 bits or more
inline constexpr u8 kGarbageByte = 0xff;             // and in float8 too

constexpr u64 low_bits(u64 count) { return count < 64 ? (u64{1} << count) - 1 : ~u64{0}; }

struct Type {
  int bits = 0;
  bool is_signed = false;
  int fraction_bits = 0;  // of a float
  int count = 1;          // 2 for a pair in one register

  [[nodiscard]] bool is_float() const { return fraction_bits > 0; }
  [[nodiscard]] int bytes() const { return bits * count / 8; }
  [[nodiscard]] int bias() const { return (1 << (bits - fraction_bits - 2)) - 1; }
  [[nodiscard]] bool has_infinity() const { return bits != 8 || fraction_bits != 3; }
  // Without the sign. e4m3 has its one NaN there.
  [[nodiscard]] u64 first_not_finite() const {
    return low_bits(bits - 1) ^ (has_infinity() ? low_bits(fraction_bits) : 0);
  }

  // A register's bits above its type's mean nothing, so every reader goes through this or `value_of`.
  [[nodiscard]] u64 extend(u64 word) const {
    const int spare = 64 - bits * count;
    return is_signed ? static_cast<i64>(word << spare) >> spare : word << spare >> spare;
  }

  [[nodiscard]] double value_of(u64 word) const {
    if (bits == 32) return std::bit_cast<float>(static_cast<u32>(word));
    if (bits == 64) return std::bit_cast<double>(word);
    const u64 magnitude = word & low_bits(bits - 1);
    double value = std::bit_cast<double>(magnitude << (52 - fraction_bits)) *
                   std::bit_cast<double>(static_cast<u64>(2046 - bias()) << 52);
    if (magnitude >= first_not_finite()) value = has_infinity() && magnitude == first_not_finite() ? INFINITY : NAN;
    return (word >> (bits - 1) & 1) != 0 ? -value : value;
  }

  // Rounds in the host's current mode.
  [[nodiscard]] u64 word_of(double value, bool stays_finite = false) const {
    if (bits == 64) return std::bit_cast<u64>(value);
    if (std::isnan(value)) return low_bits(bits - 1);
    if (bits == 32) return std::bit_cast<u32>(static_cast<float>(value));
    const int exponent = std::clamp(std::ilogb(value), 1 - bias(), bias() + 2);
    const double units = std::fabs(std::nearbyint(std::ldexp(value, fraction_bits - exponent)));
    const double magnitude = std::min<double>(units + ((exponent + bias() - 1) << fraction_bits),
                                              first_not_finite() - (stays_finite ? 1 : 0));
    return u64{std::signbit(value)} << (bits - 1) | static_cast<u64>(magnitude);
  }
};

inline constexpr Type kFloat32{32, false, 23};

inline std::optional<Type> type_named(std::string_view name) {
  if (name.ends_with("x2")) {
    std::optional<Type> pair = type_named(name.substr(0, name.size() - 2));
    if (pair) pair->count = 2;
    return pair;
  }
  if (name == "pred") return Type{1};
  if (name == "e4m3") return Type{8, false, 3};
  if (name == "e5m2") return Type{8, false, 2};
  if (name == "f16") return Type{16, false, 10};
  if (name == "bf16") return Type{16, false, 7};
  if (name == "f32") return Type{32, false, 23};
  if (name == "f64") return Type{64, false, 52};
  if (name.empty() || std::string_view("bus").find(name[0]) == std::string_view::npos) return {};
  for (int bits = 8; const std::string_view width : {"8", "16", "32", "64"}) {
    if (name.substr(1) == width) return Type{bits, name[0] == 's'};
    bits *= 2;
  }
  return {};
}

}  // namespace simulator
