#include "runtime/counters.h"

#include <atomic>

namespace flyback {
namespace {

std::atomic<std::int64_t> kernel_launches;
std::atomic<std::int64_t> library_calls;
std::atomic<std::int64_t> fallback_calls;
std::atomic<std::int64_t> graph_replays;
std::atomic<std::int64_t> graph_captures;

void add(std::atomic<std::int64_t>& total, std::int64_t count) {
  if (count != 0) total.fetch_add(count, std::memory_order_relaxed);
}

}  // namespace

RunCounts run_counts() {
  return {kernel_launches.load(), library_calls.load(), fallback_calls.load(), graph_replays.load(),
          graph_captures.load()};
}

void add_run_counts(const RunCounts& counts) {
  add(kernel_launches, counts.kernel_launches);
  add(library_calls, counts.library_calls);
  add(fallback_calls, counts.fallback_calls);
  add(graph_replays, counts.graph_replays);
  add(graph_captures, counts.graph_captures);
}

}  // namespace flyback
