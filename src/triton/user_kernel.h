// A user's Triton kernel, as one node of a graph calls it.
#pragma once

#include <array>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "plan/plan.h"
#include "triton/binary.h"

namespace flyback {

// The op of a host call that becomes a launch. Its operands are UserKernel::tensors.
inline constexpr std::string_view kUserLaunch = "flyback.launch";

// An argument that is not a constexpr. A tuple's leaves count one by one.
struct UserArgument {
  std::string name;
  Parameter::Kind kind = Parameter::Kind::Size;  // Pointer, Size, Real or Map
  int tensor = -1;                               // of a Pointer or Map: in UserKernel::tensors
  Expr value;                                    // of a Size, or the bits of a Real
  DType dtype = DType::Other;                    // of a Size or Real; Other lets an integer's value decide
  bool may_equal_1 = true;                       // whether Triton may be told so
  bool may_be_aligned = true;
  Shape sizes;  // of a Map over contiguous memory, in place of its tensor's layout
};

// One way to launch the kernel. An autotuned kernel has several.
struct UserConfig {
  std::string description;  // which it is and why, for explain
  std::array<Expr, 3> grid;
  std::vector<UserArgument> arguments;
  // Takes a parameter for each argument. It throws InputError if Triton cannot build that.
  std::function<TritonBinary(const Specialisation&, const Target&)> build;
};

struct UserTensor {
  int value = -1;
  int storage = -1;  // equal for tensors that share memory in eager, which merging equal nodes does not change
  int result = -1;   // the value that it has afterwards, if the kernel writes it
};

struct UserKernel {
  std::string name;
  std::string source;
  std::string obstacle;  // if set, why only PyTorch can run it
  bool needs_tuning = false;
  std::vector<UserTensor> tensors;
  std::function<std::vector<UserConfig>()> configs;  // the most wanted first
};

}  // namespace flyback
