// Text from a file, made safe to print.
#pragma once

#include <string>
#include <string_view>

namespace flyback {

// Each byte that is not printable ASCII becomes "\x1b" or the like, and a very long text is cut short with "...".
std::string printable(std::string_view text);

}  // namespace flyback
