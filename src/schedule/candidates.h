#pragma once

#include <algorithm>

namespace flyback {

// A kernel has this many schedules that are worth timing, some of which may come out equal. The first is the cost
// model's choice.
inline constexpr int kCandidates = 6;

// One of the cost model's choices, as a candidate varies it.
constexpr int scaled(int value, double factor) { return std::max(static_cast<int>(value * factor), 1); }

}  // namespace flyback
