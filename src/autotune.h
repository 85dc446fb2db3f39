// Compiles with the choices that timing makes, in place of the cost models'.
#pragma once

#include "compile.h"
#include "tuning/contest.h"

namespace flyback {

// As compile. Each launch's schedule says what was chosen, and why.
Compiled compile_tuned(const AtenGraph& aten, const Facts& facts, CompileOptions options, const Stopwatch& stopwatch);

}  // namespace flyback
