// The text of a kernel's draws, in the terms of random.cuh.
#pragma once

#include <string>

#include "codegen/c_text.h"
#include "ir/loop.h"

namespace flyback::cuda {

bool has_draws(const Kernel& kernel);

// Declares each draw's stream. It may read global memory.
void open_streams(CodeWriter& code, const Kernel& kernel);

// `position` has the type `count`.
std::string draw_formula(const Kernel& kernel, const Instr& instr, const std::string& position);

}  // namespace flyback::cuda
