#pragma once

#include <cstdint>
#include <map>

#include "plan/target.h"

namespace flyback {

// When Hopper's templates take the place of a library.
enum class Templates : std::uint8_t { WhereQuicker, Always, Never };

// Their instructions are those of sm_90a, which no other chip has.
constexpr bool has_templates(const Target& target) { return target.compute_capability == 90; }

// By ATen node: whether timing gave its product to the template. A cost model decides for the others.
using TimedProducts = std::map<int, bool>;

}  // namespace flyback
