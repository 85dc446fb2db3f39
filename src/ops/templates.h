#pragma once

#include <cstdint>

#include "plan/target.h"

namespace flyback {

// When Hopper's templates take the place of a library.
enum class Templates : std::uint8_t { WhereQuicker, Always, Never };

// Their instructions are those of sm_90a, which no other chip has.
constexpr bool has_templates(const Target& target) { return target.compute_capability == 90; }

}  // namespace flyback
