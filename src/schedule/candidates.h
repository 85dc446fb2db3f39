#pragma once

namespace flyback {

// A kernel has this many schedules that are worth timing, some of which may come out equal. The first is the cost
// model's choice.
inline constexpr int kCandidates = 6;

}  // namespace flyback
