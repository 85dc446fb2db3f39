// How a generated CUDA function takes its parameters.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "codegen/c_text.h"
#include "plan/specialisation.h"

namespace flyback::cuda {

// For those that are passed. A pointer is bK, or gK if it is among `staged`.
std::vector<std::string> declare(const Specialisation& parameters, bool is_restricted,
                                 std::span<const int> staged = {});

// The first lines of its body: the types `index` and `count`, and each size as sK.
void name_sizes(CodeWriter& code, const Specialisation& parameters);

}  // namespace flyback::cuda
