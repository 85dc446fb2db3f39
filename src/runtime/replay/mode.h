// Whether a plan's GPU work is replayed as CUDA graphs.
#pragma once

#include <cstdint>

namespace flyback {

enum class ReplayMode : std::uint8_t {
  Off,
  On,
  Trial,  // for explain: every run launches plainly and then captures, only to see whether that fails
};

// False if FLYBACK_REPLAY is 0.
bool environment_allows_replay();

}  // namespace flyback
