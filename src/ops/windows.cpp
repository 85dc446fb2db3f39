#include "ops/windows.h"

#include <algorithm>
#include <span>

namespace flyback {
namespace {

constexpr std::int64_t kMaxUnrolledWindow = 49;
constexpr std::int64_t kMinReadsToSeparate = 8;  // of each input element

Tap tap_at(const Windows& windows, const Shape& sizes, std::span<const Expr> offsets) {
  Tap tap{sizes, coordinates(windows.sizes), 0, 0};
  std::vector<Expr> margins;
  for (std::size_t k = 0, dim = windows.first_dim(); k < windows.spans.size(); ++k, ++dim) {
    const WindowSpan& span = windows.spans[k];
    tap.at[dim] = span.start + offsets[k] * span.dilation;
    margins.insert(margins.end(), {tap.at[dim], span.end - 1 - tap.at[dim]});
    tap.position = tap.position * windows.source[dim] + tap.at[dim];
  }
  tap.margin = least_margin(margins);
  return tap;
}

Value reduce_to(const Shape& sizes, Reduction reduction, Value x) {
  return reshape(reduce(reduction, x, dim_range(static_cast<int>(sizes.size()), x.rank())), sizes);
}

}  // namespace

std::vector<Slide> slides_of(const Site& s, int rank) {
  std::vector<Slide> slides;
  for (std::size_t k = 0; k < static_cast<std::size_t>(rank); ++k) {
    auto setting = [&](Key key, std::int64_t otherwise) {
      const std::vector<std::int64_t> given = s.integers(key);
      return given.empty() ? otherwise : given[std::min(k, given.size() - 1)];
    };
    const std::int64_t taps = setting("kernel_size", 1);
    const Slide slide{taps, setting("stride", taps), setting("padding", 0), setting("dilation", 1)};
    require(std::min({slide.taps, slide.stride, slide.padding + 1, slide.dilation}) > 0, "its window is not valid");
    slides.push_back(slide);
  }
  return slides;
}

std::vector<Tap> Windows::unrolled() const {
  Expr count = 1;
  for (const WindowSpan& span : spans) count *= span.taps;
  if (!count.is_constant() || count.constant() > kMaxUnrolledWindow) return {};
  std::vector<Tap> taps;
  for (std::int64_t n = 0; n < count.constant(); ++n) {
    std::vector<Expr> offsets(spans.size());
    Expr rest = n;
    for (std::size_t k = spans.size(); k-- > 0; rest = floor_div(rest, spans[k].taps)) {
      offsets[k] = mod(rest, spans[k].taps);
    }
    taps.push_back(tap_at(*this, sizes, offsets));
  }
  return taps;
}

Tap Windows::whole() const {
  Shape all = sizes;
  for (const WindowSpan& span : spans) all.push_back(span.taps);
  const std::vector<Expr> axes = coordinates(all);
  return tap_at(*this, all, std::span(axes).last(spans.size()));
}

// Windows that overlap much are reduced one dim at a time, so that neighbours share the work.
Value Windows::reduce(Reduction reduction, Value x) const {
  const Value padding = x.with(x.builder().constant(identity(reduction, x.dtype()), x.dtype(), x.node().device, {}));
  const Tap window = whole();
  if (product(window.sizes).hint() < kMinReadsToSeparate * product(x.sizes()).hint()) {
    return reduce_to(sizes, reduction, window.read(x, padding));
  }
  for (int dim = first_dim(); const WindowSpan& span : spans) {
    Shape pooled = x.sizes();
    pooled[dim] = sizes[dim];
    Tap line{pooled, coordinates(pooled), 0, 0};
    line.sizes.push_back(span.taps);
    line.at[dim] = span.start + coordinates(line.sizes).back() * span.dilation;
    line.margin = least_margin({line.at[dim], span.end - 1 - line.at[dim]});
    x = reduce_to(pooled, reduction, line.read(x, padding));
    ++dim;
  }
  return x;
}

Value Windows::sum(Value x) const {
  if (unrolled().empty()) return reduce(Reduction::Sum, x);
  return sum_of([&](const Tap& tap) { return tap.read(x, full(x, 0, {})); });
}

Value Windows::sum_of(const std::function<Value(const Tap&)>& term) const {
  const std::vector<Tap> taps = unrolled();
  if (taps.empty()) return reduce_to(sizes, Reduction::Sum, term(whole()));
  Value total = 0;
  for (const Tap& tap : taps) total = total + term(tap);
  return total;
}

Windows sliding_windows(const Shape& source, const Shape& sizes, const std::vector<Slide>& slides,
                        bool counts_padding) {
  Windows windows{source, sizes, {}};
  for (std::size_t dim = sizes.size() - slides.size(); const Slide& slide : slides) {
    const Expr start = coordinates(sizes)[dim] * slide.stride - slide.padding;
    const std::int64_t counted = counts_padding ? slide.padding : 0;
    const Expr count = min(start + slide.taps, source[dim] + counted) - max(start, -counted);
    windows.spans.push_back({start, slide.taps, slide.dilation, source[dim++], count});
  }
  return windows;
}

Windows covering_windows(const Shape& pooled, const Shape& image, const std::vector<Slide>& slides) {
  Windows windows{pooled, image, {}};
  for (std::size_t dim = image.size() - slides.size(); const Slide& slide : slides) {
    const Expr place = coordinates(image)[dim] + slide.padding;
    const Expr& all = pooled[dim++];
    const Expr end = min(floor_div(place, slide.stride) + 1, all);
    const Expr taps = ceil_div(slide.reach(), slide.stride);
    const Expr start = floor_div(place - slide.reach(), slide.stride) + 1;
    const bool is_clipped = proves_lt(all, taps);
    windows.spans.push_back({is_clipped ? max(start, 0) : start, is_clipped ? all : taps, 1, end, 0});
  }
  return windows;
}

Windows adaptive_windows(const Shape& source, const Shape& sizes, int rank) {
  Windows windows{source, sizes, {}};
  const std::vector<Expr> axes = coordinates(sizes);
  for (std::size_t dim = sizes.size() - rank; dim < sizes.size(); ++dim) {
    const Expr& from = source[dim];
    const Expr& to = sizes[dim];
    require(from != 0 && to != 0, "it pools an empty dim");
    if (const std::optional<Expr> taps = exact_div(from, to)) {
      windows.spans.push_back({axes[dim] * *taps, *taps, 1, from, *taps});
    } else if (const std::optional<Expr> repeats = exact_div(to, from)) {
      windows.spans.push_back({floor_div(axes[dim], *repeats), 1, 1, from, 1});
    } else {
      const Expr start = floor_div(axes[dim] * from, to);
      const Expr end = ceil_div((axes[dim] + 1) * from, to);
      windows.spans.push_back({start, floor_div(from + 2 * to - 2, to), 1, end, end - start});
    }
  }
  return windows;
}

}  // namespace flyback
