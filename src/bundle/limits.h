// What a bundle may hold. docs/bundle-format.md lists these too; a later release may raise them, but never lower them.
#pragma once

#include <cstdint>

namespace flyback::bundle_limits {

inline constexpr std::uint64_t kDescriptionBytes = 1U << 28;
inline constexpr std::uint64_t kUnpackedBytes = 1U << 31;  // the description and every use of a kernel, in memory
inline constexpr std::uint64_t kListItems = 1U << 22;
inline constexpr std::uint64_t kTextBytes = 1U << 24;
inline constexpr std::uint64_t kRank = 64;
inline constexpr std::uint64_t kSymbols = 1U << 16;  // of one plan
inline constexpr int kKernelSymbols = 512;           // of one of a kernel's plans
inline constexpr int kPlanDepth = 64;

// An expression's parts are its atoms and constants, with each shared one counted as often as it occurs.
inline constexpr std::uint64_t kExprDepth = 256;
inline constexpr std::uint64_t kExprFactors = 64;  // of one term
inline constexpr std::uint64_t kExprParts = 1U << 16;
inline constexpr std::uint64_t kAllExprParts = 1U << 28;

}  // namespace flyback::bundle_limits
