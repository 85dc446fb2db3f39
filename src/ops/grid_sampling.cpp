#include "ops/table.h"

namespace flyback {

void add_grid_sampling(Table& /*table*/) {}

}  // namespace flyback
