// 2-d pooling. A small window is unrolled into pointwise nodes.
#include <array>
#include <limits>

#include "ops/table.h"

namespace flyback {
namespace {

constexpr std::int64_t kMaxUnrolledWindow = 49;

using Pair = std::array<std::int64_t, 2>;

Pair pair_of(const Site& s, Key key, Pair otherwise) {
  const std::vector<std::int64_t> given = s.integers(key);
  return given.empty() ? otherwise : Pair{given.front(), given.back()};
}

// One element of each window.
struct Tap {
  Value value;    // the padding value outside the input
  Expr position;  // row-major in the input's plane
};

struct Window {
  explicit Window(const Site& s)
      : size(pair_of(s, "kernel_size", {1, 1})),
        stride(pair_of(s, "stride", size)),
        padding(pair_of(s, "padding", {0, 0})),
        dilation(pair_of(s, "dilation", {1, 1})),
        sizes(s.shape()),
        axes(coordinates(sizes)),
        first_dim(static_cast<int>(sizes.size()) - 2) {
    require(size[0] * size[1] <= kMaxUnrolledWindow, "its window is large");
  }

  [[nodiscard]] Expr start(int k) const { return axes[first_dim + k] * stride[k] - padding[k]; }

  [[nodiscard]] std::vector<Tap> taps(Value x, double outside) const {
    std::vector<Tap> all;
    for (std::int64_t n = 0; n < size[0] * size[1]; ++n) {
      std::vector<Expr> at = axes;
      std::vector<Expr> margins;
      for (int k : {0, 1}) {
        const Expr place = start(k) + (k == 0 ? n / size[1] : n % size[1]) * dilation[k];
        at[first_dim + k] = place;
        margins.insert(margins.end(), {place, x.size(first_dim + k) - 1 - place});
      }
      all.push_back({view_or(x, at, least_margin(margins), full(x, outside, sizes)),
                     at[first_dim] * x.size(first_dim + 1) + at[first_dim + 1]});
    }
    return all;
  }

  Pair size, stride, padding, dilation;
  Shape sizes;
  std::vector<Expr> axes;
  int first_dim;
};

Values max_pool(const Site& s) {
  const Window window(s);
  const Value x = s.tensor(0);
  require(is_float(x.dtype()), "it pools integers");
  // Eager starts from the first place that is not padding, and a NaN always takes over.
  auto first_inside = [&](int k) { return max(window.start(k), mod(window.start(k), window.dilation[k])); };
  Value position = s.index(first_inside(0) * x.size(window.first_dim + 1) + first_inside(1), s.shape());
  Value best;
  for (const Tap& tap : window.taps(x, -std::numeric_limits<double>::infinity())) {
    if (!best.is_literal()) {
      position = where((tap.value > best) | ne(tap.value, tap.value), s.index(tap.position, s.shape()), position);
    }
    best = best.is_literal() ? tap.value : maximum(best, tap.value);
  }
  return {best, position};
}

Value average_pool(const Site& s) {
  const Window window(s);
  const Value x = s.math(0);
  require(is_float(x.dtype()) && !s.equals("divisor_override", 0), "it pools integers or divides by 0");
  Value total = 0;
  for (const Tap& tap : window.taps(x, 0)) total = total + tap.value;
  if (s.has("divisor_override")) return total / s.number("divisor_override");

  Expr count = 1;
  for (int k : {0, 1}) {
    const std::int64_t reach = s.flag("count_include_pad") ? window.padding[k] : 0;
    count *= min(window.start(k) + window.size[k], x.size(window.first_dim + k) + reach) - max(window.start(k), -reach);
  }
  return total / cast(s.index(count, s.shape()), x.dtype());
}

Value adaptive_average_pool(const Site& s) {
  const Value x = s.math(0);
  require(is_float(x.dtype()), "it pools integers");
  const int first = x.rank() - static_cast<int>(s.sizes(1).size());
  Shape split(x.sizes().begin(), x.sizes().begin() + first);
  Dims inner;
  for (int dim = first; dim < x.rank(); ++dim) {
    const std::optional<Expr> window = exact_div(x.size(dim), s.shape()[dim]);
    require(window.has_value(), "its windows differ in size");
    split.insert(split.end(), {s.shape()[dim], *window});
    inner.push_back(static_cast<int>(split.size()) - 1);
  }
  return reshape(mean(reshape(x, split), inner), s.shape());
}

}  // namespace

void add_pooling(Table& table) {
  table.add("max_pool2d_with_indices", max_pool);
  table.add("avg_pool2d", average_pool);
  table.add("_adaptive_avg_pool2d _adaptive_avg_pool3d", adaptive_average_pool);
}

}  // namespace flyback
