// Where GPU work goes, and where a library finds its workspace.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>

#include "runtime/host.h"
#include "runtime/scratch_memory.h"

namespace flyback {

struct GpuQueue {
  Host& host;
  void* stream;                         // its GPU's context is current
  std::span<std::byte> workspace = {};  // set aside for the libraries' calls, which take turns
  bool is_our_capture = false;
  std::int64_t largest_workspace = 0;  // that a call has asked for

  [[nodiscard]] bool workspace_sufficed() const { return largest_workspace <= std::ssize(workspace); }
};

// A workspace for one call: the queue's if that is large enough, or else the host's memory. A graph would outlive the
// latter, so a capture gets an address with nothing behind it, and must be thrown away unless workspace_sufficed().
class Workspace {
 public:
  Workspace(GpuQueue& queue, std::int64_t bytes)
      : own_(queue.host, Device::Cuda, queue.is_our_capture || bytes <= std::ssize(queue.workspace) ? 0 : bytes),
        data_(own_.data()) {
    queue.largest_workspace = std::max(queue.largest_workspace, bytes);
    if (bytes <= 0 || data_ != nullptr) return;
    data_ = !queue.workspace.empty() ? queue.workspace.data() : reinterpret_cast<std::byte*>(kNowhere);
  }

  [[nodiscard]] std::byte* data() const { return data_; }

 private:
  static constexpr std::uintptr_t kNowhere = 4096;

  ScratchMemory own_;
  std::byte* data_;
};

}  // namespace flyback
