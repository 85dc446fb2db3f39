#include "codegen/triton/emit.h"

#include "codegen/triton/function.h"

namespace flyback {

const char* triton_obstacle(const Kernel& kernel) {
  for (const Write& write : kernel.writes) {
    if (!write.accumulates) continue;
    if (write.reduction == Reduction::Prod) return "Triton has no atomic product";
    if (write.reduction != Reduction::Sum && is_float(write.storage)) return "Triton's atomic extremes lose a NaN";
  }
  return nullptr;
}

EmittedTriton emit_triton(const Specialised& kernel, const std::string& name, const Target& target, int candidate) {
  const TritonSchedule schedule = schedule_for_triton(kernel.kernel, target, candidate);
  triton::PythonWriter code;
  triton::write_function(code, name, schedule, kernel.parameters, false);
  TritonCall call = triton::call_of(kernel.parameters, kernel.arguments);
  call.grid[0] = kernel.in_plan(schedule.programs);
  return {triton::make_module(name, code.text(), call, schedule.warps), call, to_string(schedule)};
}

}  // namespace flyback
