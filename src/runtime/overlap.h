// Dynamo does not guard against inputs that begin to share memory after a graph was traced. A kernel that wrote one of
// them while it read another would race with itself.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "runtime/intake.h"

namespace flyback {

class OverlapFinder {
 public:
  // The inputs that are only read, and whose span of memory meets that of one that a kernel writes. Two written inputs
  // that certainly share elements are an InputError.
  std::span<const std::size_t> find(std::span<const Intake::Entry> inputs, std::span<const Reading> readings);

 private:
  struct Extent {
    std::uintptr_t begin;
    std::uintptr_t end;
    std::size_t input;
    bool is_written;
    bool is_dense;
  };

  // Kept from call to call for their memory.
  std::vector<Extent> extents_;
  std::vector<std::size_t> found_;
};

}  // namespace flyback
