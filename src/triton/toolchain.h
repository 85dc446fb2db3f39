// Triton as a compiler of generated kernels. It is Python, so the bindings supply it.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "plan/specialisation.h"
#include "plan/target.h"
#include "triton/binary.h"

namespace flyback {

struct TritonFormal {
  std::string name;
  Parameter parameter;          // a Pointer, Size, Real or Map. A Size that is assumed to be 1 becomes a constant
  std::vector<int> block = {};  // of a Map
};

// A Python module, and how to build its kernel.
struct TritonSource {
  std::string name;  // of the kernel, among the module's functions
  std::string text;
  std::vector<TritonFormal> formals;  // all of the kernel's parameters, in order
  int warps = 4;
  int stages = 1;
  bool asserts = false;  // it calls tl.device_assert, which must not be dropped
};

struct BuiltTriton {
  TritonBinary binary;
  bool from_cache = false;
};

struct TritonToolchain {
  enum class Descriptors : std::uint8_t { None, Experimental, Stable };
  Descriptors descriptors = Descriptors::None;  // which API this Triton has for TMA descriptors from the host

  // One result for each source, built in parallel, with floats never contracted. A failure is a ToolchainError that
  // shows the source and Triton's message.
  std::function<std::vector<BuiltTriton>(const std::vector<TritonSource>&, const Target&)> build;
};

}  // namespace flyback
