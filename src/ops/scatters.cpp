#include "ops/table.h"

namespace flyback {

void add_scatters(Table& /*table*/) {}

}  // namespace flyback
