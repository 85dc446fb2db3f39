#pragma once

#include "plan/target.h"
#include "schedule/program.h"

namespace flyback {

// A long reduction with too few results to occupy the device becomes two kernels: one reduces fixed pieces, and one
// reduces their results. The pieces depend on sizes alone, so every run gives the same bits. Runs before fusion.
void split_reductions(Program& program, const Target& target);

// The same for one task that has not been fused, which becomes the second stage.
std::optional<Task> split_off_first_stage(Program& program, Task& task, const Target& target);

}  // namespace flyback
