#pragma once

#include "compile.h"
#include "schedule/memory.h"
#include "schedule/program.h"

namespace flyback {

// Writes the plan's steps, the reports and the source of each distinct kernel. The binaries are left to be built.
void assemble(Program program, const std::vector<MemorySteps>& memory, const AtenGraph& aten, const Facts& facts,
              const CompileOptions& options, Compiled& compiled);

}  // namespace flyback
