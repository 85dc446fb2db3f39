#include "bindings/kernel_writer.h"

namespace flyback {

void bind_kernel_writer(nanobind::module_& /*module*/) {}

}  // namespace flyback
