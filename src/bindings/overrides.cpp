#include "bindings/overrides.h"

namespace flyback {

void bind_overrides(nanobind::module_& /*module*/) {}

}  // namespace flyback
