// What a bundle's runtime does for a call that PyTorch would run in a compiled graph.
#pragma once

#include <cstdint>
#include <string>
#include <variant>
#include <vector>

namespace flyback {

// Operands: the input, the filters and, on the CPU only, perhaps a contiguous bias. They have one dtype, which on the
// CPU is float32. The input, the filters and the one result have PyTorch's sizes for a convolution in 2 or 3 dims, and
// are dense with dim 1 innermost: channels-last. No size is 0.
struct Convolution {
  std::vector<std::int64_t> stride;
  std::vector<std::int64_t> padding;
  std::vector<std::int64_t> dilation;
  std::vector<std::int64_t> output_padding;
  std::int64_t groups = 1;
  bool transposed = false;
  bool allow_tf32 = false;

  friend auto operator<=>(const Convolution&, const Convolution&) = default;
};

// The first operand chooses one of two sub-plans: it is a tensor of one element or an integer, and is true unless it is
// 0. The other operands are that plan's inputs, and its outputs are the results.
struct Branch {
  int if_true = -1;
  int if_false = -1;
};

// Both sub-plans take all the operands. While the one output of `condition` is true, as for a Branch, the outputs of
// `body` replace the first operands. Those are then the results.
struct Loop {
  int condition = -1;
  int body = -1;
};

// The one result is the integer that the operand, a tensor of one integer or bool element, holds.
struct ReadInteger {};

// An InputError unless the first operand, an integer, is at least 0. Any others are the integers that the message is
// about: each replaces the next "{}".
struct Requirement {
  std::string message;
};

// Advances the GPU's Philox stream by the one operand, a multiple of 4. The three integer results tell kernels where
// it stood: the seed, the offset and -1; or, while the caller captures a CUDA graph, the addresses on the GPU at which
// a replay leaves those two, and what to add to the offset. It queues no work.
struct ReserveRandom {};

// The first case leaves the call to PyTorch.
using Routine = std::variant<std::monostate, Convolution, Branch, Loop, ReadInteger, Requirement, ReserveRandom>;

}  // namespace flyback
