// Puts off the tasks whose results are larger than what they read, as the gradients of weights are at a small batch.
#pragma once

#include "schedule/program.h"

namespace flyback {

// Those that nothing else needs move to the end, in their order, if that lowers the peak.
void put_off_large_results(Program& program);

}  // namespace flyback
