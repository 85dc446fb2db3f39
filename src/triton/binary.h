// A kernel as Triton built it, in terms that hold for every version. python/flyback/_triton fills these in.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "plan/plan.h"

namespace flyback {

// What a host-side descriptor of rank R becomes among the kernel's parameters.
struct DescriptorForm {
  enum class Passing : std::uint8_t {
    MapAlone,      // the tensor map
    MapAndLayout,  // the tensor map, R 32-bit sizes and R 64-bit strides
    Address,  // with no TMA: the base, R 64-bit sizes, R 64-bit strides, `flags`, R 32-bit sizes, the strides again
  };
  Passing passing = Passing::MapAndLayout;

  // As in TensorMap.
  std::vector<int> box;
  int element_type = 0;
  int swizzle = 0;
  bool fills_with_nan = false;

  bool doubles_innermost_size = false;  // in the map alone: each byte holds two values
  std::vector<bool> flags;              // a byte each
};

struct TritonBinary {
  std::string name;  // the entry point
  std::string cubin;
  std::string ptx;  // empty unless newer GPUs can run it
  int warps = 0;
  LaunchNeeds needs;  // the launch multiplies the kernel's grid by the cluster
  int tensor_memory_columns = 0;

  // For each hidden pointer that follows the kernel's own parameters, the bytes that one block needs there.
  std::vector<std::int64_t> scratch_bytes;
  int scratch_alignment = 1;  // the largest

  std::vector<DescriptorForm> descriptors;  // one for each Map parameter
};

}  // namespace flyback
