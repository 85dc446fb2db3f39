// The first 64 bytes of a bundle.
#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>

#include "bundle/crc32c.h"

namespace flyback {

static_assert(std::endian::native == std::endian::little, "bundles are little-endian, and are read in place");

struct BundleHeader {
  static constexpr std::array<char, 8> kMagic{'\x89', 'F', 'L', 'Y', 'B', 'A', 'C', 'K'};
  static constexpr std::uint32_t kVersion = 1;

  std::array<char, 8> magic = kMagic;
  std::uint32_t version = kVersion;
  std::uint32_t flags = 0;  // none has a meaning yet
  std::uint64_t file_bytes = 0;
  std::uint64_t description_bytes = 0;
  std::uint64_t kernel_bytes = 0;
  std::uint32_t description_checksum = 0;
  std::uint32_t kernel_checksum = 0;
  std::array<std::byte, 12> reserved{};
  std::uint32_t checksum = 0;

  [[nodiscard]] std::span<const std::byte> bytes() const { return std::as_bytes(std::span(this, 1)); }
  [[nodiscard]] std::uint32_t computed_checksum() const {
    return crc32c(bytes().first(offsetof(BundleHeader, checksum)));
  }
};

static_assert(sizeof(BundleHeader) == 64);

// Each storage starts at the next multiple of this in the file. The gaps hold zeros.
inline constexpr std::size_t kStorageAlignment = 64;

constexpr std::size_t gap_after(std::uint64_t offset) { return (0 - offset) % kStorageAlignment; }

}  // namespace flyback
