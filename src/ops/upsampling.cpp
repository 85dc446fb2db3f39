#include "ops/table.h"

namespace flyback {

void add_upsampling(Table& /*table*/) {}

}  // namespace flyback
