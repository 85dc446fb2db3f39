// Times each kernel's candidate schedules.
#pragma once

#include <vector>

#include "tuning/contest.h"

namespace flyback {

// An outcome for each kernel of the plan that these options give.
std::vector<Outcome> tune_schedules(const AtenGraph& aten, const Facts& facts, CompileOptions options,
                                    Referee& referee);

}  // namespace flyback
