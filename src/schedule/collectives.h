#pragma once

#include "schedule/program.h"

namespace flyback {

// Starts each collective as soon as its operands are ready, and waits for it only where its memory is next used, so
// that the work between overlaps it. Collectives keep their order, which all ranks must share.
void overlap_collectives(Program& program);

}  // namespace flyback
