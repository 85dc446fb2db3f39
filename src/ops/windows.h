// Windows over the last dims of a tensor. A small window is unrolled into pointwise nodes; a large one is reduced.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "ops/site.h"

namespace flyback {

// How a window moves along one dim.
struct Slide {
  std::int64_t taps;
  std::int64_t stride;
  std::int64_t padding;
  std::int64_t dilation;

  [[nodiscard]] std::int64_t reach() const { return (taps - 1) * dilation + 1; }
};

// From the op's kernel_size, stride, padding and dilation, for each of the last `rank` dims.
std::vector<Slide> slides_of(const Site& s, int rank);

// The windows along one dim. A window has `taps` places, `dilation` apart; those outside [0, end) are padding.
struct WindowSpan {
  Expr start;
  Expr taps;
  std::int64_t dilation;
  Expr end;
  Expr count;  // what an average divides by
};

// Elements of the windows, as tensors of the shape `sizes`.
struct Tap {
  Shape sizes;
  std::vector<Expr> at;
  Expr margin;    // negative in the padding
  Expr position;  // row-major over the dims that the windows span

  [[nodiscard]] Value read(Value x, Value padding) const { return view_or(x, at, margin, broadcast(padding, sizes)); }
};

// For each element of the shape `sizes`, a window in a tensor of the shape `source`.
struct Windows {
  Shape source;
  Shape sizes;
  std::vector<WindowSpan> spans;

  [[nodiscard]] int first_dim() const { return static_cast<int>(sizes.size() - spans.size()); }

  // One tap for each place in the window, in order, or none if the window is too large.
  [[nodiscard]] std::vector<Tap> unrolled() const;
  // Every tap at once: the window's dims follow `sizes`.
  [[nodiscard]] Tap whole() const;

  [[nodiscard]] Value reduce(Reduction reduction, Value x) const;  // never unrolled
  [[nodiscard]] Value sum(Value x) const;
  [[nodiscard]] Value sum_of(const std::function<Value(const Tap&)>& term) const;
};

Windows sliding_windows(const Shape& source, const Shape& sizes, const std::vector<Slide>& slides,
                        bool counts_padding = false);

// For each element of `image`, the sliding windows that reach over it, as a window in their own shape `pooled`.
Windows covering_windows(const Shape& pooled, const Shape& image, const std::vector<Slide>& slides);

// With the shapes swapped, these are the adaptive windows that cover each element.
Windows adaptive_windows(const Shape& source, const Shape& sizes, int rank);

}  // namespace flyback
