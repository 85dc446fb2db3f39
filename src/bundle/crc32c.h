// CRC-32C (Castagnoli), as RFC 3720 defines it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace flyback {

// `before` is the checksum of whatever precedes `bytes`.
std::uint32_t crc32c(std::span<const std::byte> bytes, std::uint32_t before = 0);

// The same, without the processor's instruction for it.
std::uint32_t portable_crc32c(std::span<const std::byte> bytes, std::uint32_t before = 0);

}  // namespace flyback
