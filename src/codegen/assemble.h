#pragma once

#include "codegen/triton/build.h"
#include "compile.h"
#include "schedule/memory.h"
#include "schedule/program.h"

namespace flyback {

// Writes the plan's steps, the reports and the source of each distinct kernel. The binaries are left to be built,
// and the launches of generated Triton kernels, which it returns, to be linked.
std::vector<UnlinkedLaunch> assemble(Program program, const std::vector<MemorySteps>& memory, const AtenGraph& aten,
                                     const Facts& facts, const CompileOptions& options, Compiled& compiled);

// A kernel is the same one whatever ops it is named after.
std::string without_name(std::string source, const std::string& name);

}  // namespace flyback
