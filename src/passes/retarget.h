#pragma once

#include "ops/aten.h"

namespace flyback {

// The graph with all its tensors on `device`, so that a machine with no GPU can show and build what one would run.
// Strides stay as they were traced, and so does the choice of attention op.
AtenGraph retarget(AtenGraph aten, Device device);

}  // namespace flyback
