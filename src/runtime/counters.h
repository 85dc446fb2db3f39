// What has run in this process.
#pragma once

#include <cstdint>

namespace flyback {

struct RunCounts {
  std::int64_t kernel_launches = 0;
  std::int64_t library_calls = 0;   // matrix products, and host calls that are library calls
  std::int64_t fallback_calls = 0;  // the other host calls
  std::int64_t graph_replays = 0;   // launches of a CUDA graph, whose steps count above too
  std::int64_t graph_captures = 0;

  RunCounts& operator+=(const RunCounts& other) {
    kernel_launches += other.kernel_launches;
    library_calls += other.library_calls;
    fallback_calls += other.fallback_calls;
    graph_replays += other.graph_replays;
    graph_captures += other.graph_captures;
    return *this;
  }
};

RunCounts run_counts();

// A run reports once, when it ends or fails.
void add_run_counts(const RunCounts& counts);

}  // namespace flyback
