#include "bindings/loaded_kernel.h"

namespace flyback {

void bind_loaded_kernel(nanobind::module_& /*module*/) {}

}  // namespace flyback
