// Finds the kernels that cannot be timed on made-up operands.
#pragma once

#include <vector>

#include "schedule/program.h"

namespace flyback {

// The ATen nodes, sorted, of each kernel that may find an index out of range when all its operands hold 1, which on a
// GPU would end the process's use of it, and of each that scatters, whose speed depends on where to.
std::vector<int> data_bound_nodes(const Program& program);

}  // namespace flyback
