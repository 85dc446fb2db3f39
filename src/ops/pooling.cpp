// Pooling over the last two or three dims. A small window is unrolled into pointwise nodes; a large one is reduced.
#include <algorithm>
#include <limits>

#include "ops/table.h"

namespace flyback {
namespace {

constexpr std::int64_t kMaxUnrolledWindow = 49;
constexpr std::int64_t kMinReadsToSeparate = 8;  // of each input element

// The windows along one dim. A window has `taps` places, `dilation` apart; those outside [0, end) are padding.
struct Span {
  Expr start;
  Expr taps;
  std::int64_t dilation;
  Expr end;
  Expr count;  // what an average divides by
};

using Spans = std::vector<Span>;

template <int rank>
Spans sliding(const Site& s) {
  const Shape& input = s.meta(0).layout.sizes;
  const std::vector<Expr> axes = coordinates(s.shape());
  Spans spans;
  for (std::size_t k = 0, dim = input.size() - rank; k < rank; ++k, ++dim) {
    auto setting = [&](Key key, std::int64_t otherwise) {
      const std::vector<std::int64_t> given = s.integers(key);
      return given.empty() ? otherwise : given[std::min(k, given.size() - 1)];
    };
    const std::int64_t taps = setting("kernel_size", 1);
    const std::int64_t padding = setting("padding", 0);
    const Expr start = axes[dim] * setting("stride", taps) - padding;
    const std::int64_t reach = s.flag("count_include_pad") ? padding : 0;
    spans.push_back(
        {start, taps, setting("dilation", 1), input[dim], min(start + taps, input[dim] + reach) - max(start, -reach)});
  }
  return spans;
}

template <int rank>
Spans adaptive(const Site& s) {
  const Shape& input = s.meta(0).layout.sizes;
  const std::vector<Expr> axes = coordinates(s.shape());
  Spans spans;
  for (std::size_t dim = input.size() - rank; dim < input.size(); ++dim) {
    const Expr& from = input[dim];
    const Expr& to = s.shape()[dim];
    require(from != 0 && to != 0, "it pools an empty dim");
    if (const std::optional<Expr> taps = exact_div(from, to)) {
      spans.push_back({axes[dim] * *taps, *taps, 1, from, *taps});
      continue;
    }
    const Expr start = floor_div(axes[dim] * from, to);
    const Expr end = ceil_div((axes[dim] + 1) * from, to);
    spans.push_back({start, floor_div(from + 2 * to - 2, to), 1, end, end - start});
  }
  return spans;
}

// Elements of the windows, as tensors of the shape `sizes`.
struct Tap {
  Shape sizes;
  std::vector<Expr> at;
  Expr margin;    // negative in the padding
  Expr position;  // row-major over the pooled dims

  [[nodiscard]] Value read(Value x, Value padding) const { return view_or(x, at, margin, broadcast(padding, sizes)); }
};

Tap tap_at(const Site& s, const Spans& spans, const Shape& sizes, std::span<const Expr> offsets) {
  Tap tap{sizes, coordinates(s.shape()), 0, 0};
  std::vector<Expr> margins;
  for (std::size_t k = 0, dim = tap.at.size() - spans.size(); k < spans.size(); ++k, ++dim) {
    tap.at[dim] = spans[k].start + offsets[k] * spans[k].dilation;
    margins.insert(margins.end(), {tap.at[dim], spans[k].end - 1 - tap.at[dim]});
    tap.position = tap.position * s.meta(0).layout.sizes[dim] + tap.at[dim];
  }
  tap.margin = least_margin(margins);
  return tap;
}

// One tap for each place in the window, in order, or none if the window is too large.
std::vector<Tap> unrolled(const Site& s, const Spans& spans) {
  Expr count = 1;
  for (const Span& span : spans) count *= span.taps;
  if (!count.is_constant() || count.constant() > kMaxUnrolledWindow) return {};
  std::vector<Tap> taps;
  for (std::int64_t n = 0; n < count.constant(); ++n) {
    std::vector<Expr> offsets(spans.size());
    Expr rest = n;
    for (std::size_t k = spans.size(); k-- > 0; rest = floor_div(rest, spans[k].taps)) {
      offsets[k] = mod(rest, spans[k].taps);
    }
    taps.push_back(tap_at(s, spans, s.shape(), offsets));
  }
  return taps;
}

// Every tap at once: the window's dims follow the result's.
Tap whole_window(const Site& s, const Spans& spans) {
  Shape sizes = s.shape();
  for (const Span& span : spans) sizes.push_back(span.taps);
  const std::vector<Expr> axes = coordinates(sizes);
  return tap_at(s, spans, sizes, std::span(axes).last(spans.size()));
}

Value over_window(const Site& s, Reduction reduction, Value x) {
  return reduce(reduction, x, dim_range(static_cast<int>(s.shape().size()), x.rank()));
}

// Windows that overlap much are reduced one dim at a time, so that neighbours share the work.
Value reduce_windows(const Site& s, const Spans& spans, Reduction reduction, Value x) {
  const Value padding = s.constant(identity(reduction, x.dtype()), x.dtype());
  const Tap window = whole_window(s, spans);
  if (product(window.sizes).hint() < kMinReadsToSeparate * product(x.sizes()).hint()) {
    return reshape(over_window(s, reduction, window.read(x, padding)), s.shape());
  }
  for (int dim = x.rank() - static_cast<int>(spans.size()); const Span& span : spans) {
    Shape pooled = x.sizes();
    pooled[dim] = s.shape()[dim];
    Tap line{pooled, coordinates(pooled), 0, 0};
    line.sizes.push_back(span.taps);
    line.at[dim] = span.start + coordinates(line.sizes).back() * span.dilation;
    line.margin = least_margin({line.at[dim], span.end - 1 - line.at[dim]});
    x = reshape(over_window(s, reduction, line.read(x, padding)), pooled);
    ++dim;
  }
  return x;
}

Value position_of(const Site& s, Value best, const Tap& window, Value elements) {
  Shape kept = s.shape();
  kept.resize(window.sizes.size(), 1);
  const Value none = s.index(std::numeric_limits<std::int64_t>::max(), window.sizes);
  const Value position = select(window.margin, s.index(window.position, window.sizes), none);
  const Value is_best = eq(elements, reshape(narrow(best, elements.dtype()), kept));
  const Value first_best = over_window(s, Reduction::Min, where(is_best, position, none));
  const Value last_nan = over_window(s, Reduction::Max, where(ne(elements, elements), position, -1));
  return reshape(where(last_nan < 0, first_best, last_nan), s.shape());
}

// The position is that of the last NaN, or else of the first maximum that is not padding.
template <Spans (*spans_of)(const Site&)>
Values max_pool(const Site& s) {
  const Spans spans = spans_of(s);
  const Value x = s.tensor(0);
  require(x.dtype() != DType::Bool, "it pools bool");
  const Value lowest = s.constant(identity(Reduction::Max, x.dtype()), x.dtype());
  const std::vector<Tap> taps = unrolled(s, spans);
  if (taps.empty()) {
    const Tap window = whole_window(s, spans);
    const Value best = reduce_windows(s, spans, Reduction::Max, widen(x));
    return {best, position_of(s, best, window, window.read(x, lowest))};
  }

  Expr first_inside = 0;
  for (int dim = x.rank() - static_cast<int>(spans.size()); const Span& span : spans) {
    first_inside = first_inside * x.size(dim++) + max(span.start, mod(span.start, span.dilation));
  }
  Value position = s.index(first_inside, s.shape());
  Value best = taps[0].read(x, lowest);
  for (const Tap& tap : std::span(taps).subspan(1)) {
    const Value element = tap.read(x, lowest);
    position = where((element > best) | ne(element, element), s.index(tap.position, s.shape()), position);
    best = maximum(best, element);
  }
  return {best, position};
}

template <Spans (*spans_of)(const Site&)>
Value average_pool(const Site& s) {
  const Spans spans = spans_of(s);
  const std::vector<Tap> taps = unrolled(s, spans);
  const Value x = s.math(0);
  require(is_float(x.dtype()) && !s.equals("divisor_override", 0), "it pools integers or divides by 0");
  const Value zero = full(x, 0, {});
  Value total = 0;
  for (const Tap& tap : taps) total = total + tap.read(x, zero);
  if (taps.empty()) total = reduce_windows(s, spans, Reduction::Sum, x);
  if (s.has("divisor_override")) return total / s.number("divisor_override");

  Expr count = 1;
  for (const Span& span : spans) count *= span.count;
  return total / cast(s.index(count, s.shape()), x.dtype());
}

}  // namespace

void add_pooling(Table& table) {
  table.add("max_pool2d_with_indices", max_pool<sliding<2>>);
  table.add("max_pool3d_with_indices", max_pool<sliding<3>>);
  table.add("adaptive_max_pool2d", max_pool<adaptive<2>>);
  table.add("adaptive_max_pool3d", max_pool<adaptive<3>>);
  table.add("avg_pool2d", average_pool<sliding<2>>);
  table.add("avg_pool3d", average_pool<sliding<3>>);
  table.add("_adaptive_avg_pool2d", average_pool<adaptive<2>>);
  table.add("_adaptive_avg_pool3d", average_pool<adaptive<3>>);
}

}  // namespace flyback
