#pragma once

#include "codegen/triton/values.h"
#include "schedule/triton_schedule.h"

namespace flyback::triton {

// The body of a kernel of the Rows or Columns form, once `values` knows its axis that is not reduced.
void write_reduction(PythonWriter& code, ValueWriter& values, const TritonSchedule& schedule, DType index_type);

}  // namespace flyback::triton
