// A norm's backward sums along its rows for the input's gradient, and down its columns for the weights'. These passes
// make both from one reading of memory: the kernel over the rows keeps partial sums of the columns as it goes.
#pragma once

#include "plan/target.h"
#include "schedule/program.h"

namespace flyback {

// Before splitting and fusion, which then leave those sums alone. False if there are none.
bool set_column_sums_apart(Program& program, const Target& target);

// After fusion. The sums that no kernel takes are split as any others, and are then still to be fused.
void fold_column_sums(Program& program, const Target& target);

}  // namespace flyback
