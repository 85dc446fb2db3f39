// Checks a bundle against what plan/bundle.h and plan/routine.h promise.
#pragma once

#include "plan/bundle.h"

namespace flyback {

// A BundleError unless every index, count, rank and device is right and every weight lies inside its storage. Nothing
// can show that a kernel stays inside its buffers, so a valid bundle is safe to inspect, not to run.
void validate(const Bundle& bundle);

}  // namespace flyback
