// Memory that a library needs for one call.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/host.h"

namespace flyback {

// Holds some of the host's memory for a scope. On the CPU it starts on a cache line. With 0 bytes it is null.
class ScratchMemory {
 public:
  ScratchMemory(Host& host, Device device, std::int64_t bytes) : host_(host) {
    if (bytes > 0) allocation_ = host.allocate_bytes(device, device == Device::Cpu ? bytes + kLineBytes : bytes);
  }
  ScratchMemory(const ScratchMemory&) = delete;
  ScratchMemory& operator=(const ScratchMemory&) = delete;
  ~ScratchMemory() {
    if (allocation_.owner != nullptr) host_.release(allocation_.owner);
  }

  [[nodiscard]] std::byte* data() const {
    return allocation_.data + -reinterpret_cast<std::uintptr_t>(allocation_.data) % kLineBytes;
  }

 private:
  static constexpr std::int64_t kLineBytes = 64;

  Host& host_;
  Allocation allocation_;
};

}  // namespace flyback
