#pragma once

#include "schedule/program.h"

namespace flyback {

// Joins each half-precision matrix product on a GPU with the pointwise kernel that first reads it, where that reads
// every element once. The joint task takes the kernel's place, and is marked `is_product`.
void fuse_epilogues(Program& program);

}  // namespace flyback
