// What has run in this process.
#pragma once

#include <cstdint>

namespace flyback {

struct RunCounts {
  std::int64_t kernel_launches = 0;
  std::int64_t library_calls = 0;   // matrix products, and host calls that are library calls
  std::int64_t fallback_calls = 0;  // the other host calls
};

RunCounts run_counts();

// A run reports once, when it ends or fails.
void add_run_counts(const RunCounts& counts);

}  // namespace flyback
