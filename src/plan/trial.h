// Rival ways to do one piece of work, which the compiler hands to the runtime to be timed.
#pragma once

#include <vector>

#include "plan/plan.h"

namespace flyback {

// All of it is for one device, and every size is a constant.
struct Trial {
  std::vector<Buffer> buffers;
  std::vector<KernelCode> kernels;
  std::vector<std::vector<Step>> rivals;  // of launches, and on a GPU of matrix products too
};

// Seconds, by rival and then by round.
using Samples = std::vector<std::vector<double>>;

}  // namespace flyback
