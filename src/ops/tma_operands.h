// Puts a template's operands where TMA can reach them.
#pragma once

#include "ops/site.h"

namespace flyback {

// `tensor`, which holds `x`, if its memory runs along `inner` and all else about it is known to be aligned to 16 bytes.
// Otherwise a copy that is so, given that a row of `x` is a multiple of 16 bytes long. Only dims before the last two
// may repeat.
TensorRef place_for_tma(const Site& site, Value x, const std::optional<TensorRef>& tensor, int inner);

}  // namespace flyback
