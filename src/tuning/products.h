// Times each launch of Hopper's matrix product against cuBLASLt and the kernels that it would take in.
#pragma once

#include "tuning/contest.h"

namespace flyback {

// As CompileOptions::timed_products.
TimedProducts tune_products(const AtenGraph& aten, const Facts& facts, const CompileOptions& options, Referee& referee);

}  // namespace flyback
