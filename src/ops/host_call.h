// Nodes that PyTorch runs.
#pragma once

#include <string_view>

#include "ops/tensors.h"

namespace flyback {

// Convolution and attention, forward and backward.
bool is_library_op(std::string_view op);

// Adds a call of the ATen node at `position`, with operands and results laid out as in eager.
void add_host_call(Tensors& tensors, int position, bool is_library);

}  // namespace flyback
