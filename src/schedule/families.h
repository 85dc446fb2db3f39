// Finds the parts of a combo that can run the same code, so that build time does not grow with their number.
#pragma once

#include <vector>

#include "schedule/specialise.h"

namespace flyback {

struct Family {
  Kernel kernel;
  Specialisation parameters;
  std::vector<int> parts;                              // which of those given
  std::vector<std::vector<LaunchArgument>> arguments;  // for each
};

// Parts that differ only in sizes, strides and offsets become one kernel, which takes those as further parameters. It
// keeps all that they have in common, such as a stride of 1 or a multiple of 8, so its vectors are as wide as theirs.
std::vector<Family> find_families(const std::vector<Specialised>& parts);

}  // namespace flyback
