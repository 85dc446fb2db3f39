#include "runtime/cpu/launch.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <new>

#include "support/error.h"

namespace flyback {
namespace {

constexpr std::size_t kScratchAlignment = 64;
constexpr int kNoScratch = -1;  // a status beside those of CpuStatus

// Null if there is no memory.
void* thread_scratch(std::size_t bytes) {
  struct Free {
    void operator()(void* memory) const { std::free(memory); }
  };
  thread_local std::unique_ptr<void, Free> memory;
  thread_local std::size_t capacity = 0;
  if (bytes > capacity) {
    const std::size_t rounded = (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
    memory.reset(std::aligned_alloc(kScratchAlignment, rounded));
    capacity = memory ? rounded : 0;
  }
  return memory.get();
}

struct Job {
  CpuEntry* entry;
  void* const* arguments;
  std::int64_t scratch_bytes;
  std::atomic<int> failure = 0;
};

void run_items(std::int64_t begin, std::int64_t end, void* context) {
  Job& job = *static_cast<Job*>(context);
  void* scratch = job.scratch_bytes > 0 ? thread_scratch(job.scratch_bytes) : nullptr;
  const bool lacks_scratch = job.scratch_bytes > 0 && scratch == nullptr;
  const int status = lacks_scratch ? kNoScratch : job.entry(job.arguments, begin, end, scratch);
  if (status != 0) job.failure = status;
}

[[noreturn]] void throw_failure(int status) {
  switch (status) {
    case kNoScratch: throw std::bad_alloc();
    case static_cast<int>(CpuStatus::IndexOutOfRange):
      throw IndexError("index out of range: an index tensor holds a value outside the dimension that it indexes");
    case static_cast<int>(CpuStatus::DivisionByZero): throw InputError("ZeroDivisionError: integer division by zero");
    default: throw InternalError(concat("flyback bug: a CPU kernel returned the unknown status ", status));
  }
}

}  // namespace

void launch_on_cpu(Host& host, CpuEntry* entry, void* const* arguments, const CpuWork& work) {
  Job job{entry, arguments, work.scratch_bytes};
  if (work.is_parallel()) {
    host.parallel_for(work.items, std::max<std::int64_t>(work.grain, 1), run_items, &job);
  } else {
    run_items(0, work.items, &job);
  }
  if (job.failure != 0) throw_failure(job.failure);
}

}  // namespace flyback
