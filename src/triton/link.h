// Joins a kernel that Triton built to a call of it, as steps of a plan.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <vector>

#include "plan/plan.h"
#include "triton/binary.h"

namespace flyback {

// An argument that is not a constexpr. A tuple's leaves count one by one.
struct TritonArgument {
  std::string name;     // for messages
  Parameter parameter;  // a Pointer, Size, Real or Map: what Triton was told, and so what is packed and guarded
  LaunchArgument value;

  // Of a Map, in elements. The last stride is 1.
  Shape sizes = {};
  std::vector<Expr> strides = {};
};

struct TritonCall {
  std::vector<TritonArgument> arguments;  // in the kernel's order
  std::array<Expr, 3> grid{1, 1, 1};      // in programs
};

struct LinkedTriton {
  KernelCode code;
  Launch launch;                     // its `kernel` is left to the caller
  std::vector<int> first_arguments;  // in the launch, for each of the call's
  std::vector<int> scratch_buffers;  // to allocate before the launch, and release after it
  // What TMA and the grid's limits ask of sizes, where that is not proved. A launch that breaks one is an error.
  std::vector<Condition> conditions;
};

// `add_buffer` gives a scratch buffer its number in the plan. An error names the kernel: a cubin whose parameters are
// not the launch's, too much shared or tensor memory for the target, or a call that no sizes could make legal.
LinkedTriton link_triton(const TritonBinary& binary, const TritonCall& call, const Target& target,
                         const std::function<int(Buffer)>& add_buffer);

}  // namespace flyback
