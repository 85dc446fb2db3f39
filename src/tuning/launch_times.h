#pragma once

#include <optional>
#include <vector>

#include "tuning/contest.h"

namespace flyback {

// The seconds that each of Compiled::launches takes by itself, at the traced sizes and on memory of its own. Nothing
// for one that cannot run on made-up operands.
std::vector<std::optional<double>> time_launches(const Compiled& compiled, const Stopwatch& stopwatch);

}  // namespace flyback
