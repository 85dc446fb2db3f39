// Whether, and how, two kernels can run as one.
#pragma once

#include <string_view>
#include <variant>

#include "ir/loop.h"

namespace flyback {

struct Refusal {
  std::string_view reason;
};

// One kernel that does what `first` and then `second` do. Their axes are lined up by a buffer that both access, and
// what `second` would read back from memory is handed over directly. All writes stay.
std::variant<Kernel, Refusal> join_kernels(const Kernel& first, const Kernel& second);

}  // namespace flyback
