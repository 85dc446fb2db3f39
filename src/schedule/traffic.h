#pragma once

#include "schedule/program.h"

namespace flyback {

// Sets each task's `traffic`: every element that it reads or writes counts once, however often that is.
void count_traffic(Program& program);

}  // namespace flyback
