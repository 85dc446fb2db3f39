#include "support/parallel.h"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <exception>
#include <fstream>
#include <optional>
#include <system_error>
#include <thread>
#include <vector>

#include "support/interrupt.h"

namespace flyback {
namespace {

// In processors, rounded up. An unlimited quota reads "max" in cgroup v2 and -1 in v1.
std::optional<std::size_t> container_quota() {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (std::ifstream file("/sys/fs/cgroup/cpu.max"); file) {
    file >> quota >> period;
  } else {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<std::size_t>((quota + period - 1) / period);
}

}  // namespace

std::size_t usable_processors() {
  std::size_t count = std::max(1U, std::thread::hardware_concurrency());
  cpu_set_t mask;
  if (sched_getaffinity(0, sizeof(mask), &mask) == 0) count = static_cast<std::size_t>(CPU_COUNT(&mask));
  return std::min(count, container_quota().value_or(count));
}

void parallel_for(std::size_t count, std::size_t threads, const std::function<void(std::size_t)>& work) {
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  const auto take_work = [&, watch = InterruptWatch::current()] {
    InterruptWatch::current() = watch;
    for (std::size_t index = next++; index < count; index = next++) {
      try {
        stop_if_interrupted();
        work(index);
      } catch (...) {
        errors[index] = std::current_exception();
        next = count;
      }
    }
  };

  std::vector<std::jthread> workers;
  while (workers.size() + 1 < std::min(threads, count)) {
    try {
      workers.emplace_back(take_work);
    } catch (const std::system_error&) {
      break;  // At the system's limit on threads, those that did start do the work.
    }
  }
  take_work();
  workers.clear();

  stop_if_interrupted();  // which is also why any compiler that got the signal has failed
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace flyback
