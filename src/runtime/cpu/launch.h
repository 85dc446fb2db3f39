// Runs a CPU kernel's work items.
#pragma once

#include <cstdint>

#include "plan/plan.h"
#include "runtime/host.h"

namespace flyback {

struct CpuWork {
  std::int64_t items = 0;
  std::int64_t grain = 1;
  std::int64_t scratch_bytes = 0;

  [[nodiscard]] bool is_parallel() const { return items > grain; }
};

// Throws for any status but Ok.
void launch_on_cpu(Host& host, CpuEntry* entry, void* const* arguments, const CpuWork& work);

}  // namespace flyback
