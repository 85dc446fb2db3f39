// Decides when each buffer gets its memory and gives it up.
#pragma once

#include <vector>

#include "schedule/program.h"

namespace flyback {

struct MemorySteps {
  std::vector<Step> before;
  std::vector<Step> after;
};

// One entry for each task, and a last one for outputs that no task writes. A kernel that reads a buffer for the last
// time may be rewritten to put its result there. Other dead buffers are handed on to later ones of their size, unless
// holding them until then would raise the peak.
// The parts of a combo count as one step: all that they use is held from before the first until after the last.
std::vector<MemorySteps> plan_memory(Program& program);

// Marks these inputs as saved, and lets kernels write over the larger. Each costs a run a look at who else holds it.
void accept_donations(Program& program, const std::vector<std::size_t>& inputs);

// For each buffer, the first to hold its memory if kernels write in place wherever they can; most are their own.
std::vector<int> owners_of_memory(Program& program);

// By the hints.
double typical_bytes(const Buffer& buffer);
// The same, but 0 for an input that stays with the caller.
double bytes_to_free(const ProgramBuffer& buffer);

}  // namespace flyback
