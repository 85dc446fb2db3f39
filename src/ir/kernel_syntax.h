// What the kernel's printer, parser and verifier must agree on.
#pragma once

#include <array>
#include <string_view>

#include "ir/loop.h"

namespace flyback {

// An Apply goes by its op's name.
inline constexpr std::array<std::string_view, 13> kInstrKinds{
    "constant", "index", "test",        "random",        "supplied", "load", "apply",
    "convert",  "round", "check_index", "check_divisor", "reduce",   "scan"};
static_assert(kInstrKinds.size() == static_cast<std::size_t>(InstrKind::Scan) + 1);

// What stands before the = of a write that accumulates, for each Reduction.
inline constexpr std::array<std::string_view, kReductions.size()> kAccumulations{"+",      "*",      "min",      "max",
                                                                                 "argmin", "argmax", "logsumexp"};

}  // namespace flyback
