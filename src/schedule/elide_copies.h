#pragma once

#include "schedule/program.h"

namespace flyback {

// Drops a copy whose source is not read again, and lets what follows work in the source's memory. A scatter into an
// input that the graph then updates, such as a key-value cache, thereby writes only the elements that change.
void elide_copies(Program& program);

}  // namespace flyback
