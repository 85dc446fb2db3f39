#include "ops/table.h"

namespace flyback {

void add_special(Table& /*table*/) {}

}  // namespace flyback
