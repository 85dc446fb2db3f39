// The part of a benchmark program that differs between flyback, AOTInductor and a bare kernel.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "device.h"

namespace flyback::bench {

// A contiguous tensor on the device.
struct Input {
  void* data = nullptr;
  std::string dtype;  // "int64", "float32" or "bfloat16"
  std::vector<std::int64_t> sizes;
};

class Runner {
 public:
  virtual ~Runner() = default;

  // The inputs stay where they are until the next bind.
  virtual void bind(std::span<Input> inputs) = 0;
  // Frees the last output and makes the next. On a GPU it only queues the work, on the default stream.
  virtual void run() = 0;
  // Contiguous, and on the device.
  virtual std::span<const std::byte> output() = 0;
  // The most that a run holds of outputs and intermediates, where that can be seen.
  virtual std::size_t planned_bytes() { return 0; }
};

// Each program links one definition.
std::unique_ptr<Runner> load(const std::string& path, Device& device);

}  // namespace flyback::bench
