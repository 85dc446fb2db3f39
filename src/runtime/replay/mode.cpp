#include "runtime/replay/mode.h"

#include <cstdlib>
#include <string_view>

namespace flyback {

bool environment_allows_replay() {
  const char* variable = std::getenv("FLYBACK_REPLAY");
  return variable == nullptr || std::string_view(variable) != "0";
}

}  // namespace flyback
