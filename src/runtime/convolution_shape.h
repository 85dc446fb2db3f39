// A convolution's sizes and settings as one flat value, which libraries' plans are kept by.
#pragma once

#include <array>
#include <compare>
#include <cstdint>
#include <string>

#include "plan/routine.h"
#include "runtime/host.h"

namespace flyback {

struct ConvolutionShape {
  using Sizes = std::array<std::int64_t, 5>;    // of a tensor; the first `rank` count
  using Spatial = std::array<std::int64_t, 3>;  // the first `rank - 2` count

  ConvolutionShape(const Convolution& convolution, const TensorInfo& out, const TensorInfo& input,
                   const TensorInfo& filters);

  // Of a dense tensor with dim 1 innermost. A tensor's own may differ in dims of size 1, which misleads libraries.
  [[nodiscard]] Sizes strides_of(const Sizes& sizes) const;
  // For messages: "convolve float32[1, 3, 8, 8] with [4, 3, 3, 3] (stride ...)".
  [[nodiscard]] std::string action() const;

  friend auto operator<=>(const ConvolutionShape&, const ConvolutionShape&) = default;

  Sizes filter_sizes{};
  Sizes input_sizes{};
  Sizes out_sizes{};
  Spatial stride{};
  Spatial padding{};
  Spatial dilation{};
  std::int64_t groups;
  int rank;
  DType dtype;
  bool transposed;
};

}  // namespace flyback
