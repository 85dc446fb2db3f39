#include "ops/table.h"

namespace flyback {

void add_attention(Table& /*table*/) {}

}  // namespace flyback
