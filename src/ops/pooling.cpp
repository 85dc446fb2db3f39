// Pooling over the last two or three dims, its gradients, and unpooling.
#include <algorithm>
#include <limits>
#include <span>

#include "ops/indexing.h"
#include "ops/table.h"
#include "ops/windows.h"

namespace flyback {
namespace {

// Where more windows than this overlap, a gradient is scattered to its maximum rather than looked for from there.
constexpr std::size_t kMaxSearchedWindows = 9;

// Each kind of pool gives its windows, and the windows that cover each element of its input.
template <int rank>
struct Sliding {
  static Windows windows(const Site& s, const Shape& input, const Shape& pooled) {
    return sliding_windows(input, pooled, slides_of(s, rank), s.flag("count_include_pad"));
  }
  static Windows covers(const Site& s, const Shape& input, const Shape& pooled) {
    return covering_windows(pooled, input, slides_of(s, rank));
  }
};

template <int rank>
struct Adaptive {
  static Windows windows(const Site& /*s*/, const Shape& input, const Shape& pooled) {
    return adaptive_windows(input, pooled, rank);
  }
  static Windows covers(const Site& s, const Shape& input, const Shape& pooled) { return windows(s, pooled, input); }
};

constexpr std::int64_t kNoPosition = std::numeric_limits<std::int64_t>::max();

// The window's dims follow the result's in `elements` and `positions`.
Value position_of(const Site& s, Value best, Value elements, Value positions) {
  Shape kept = s.shape();
  kept.resize(elements.sizes().size(), 1);
  const Dims window = dim_range(best.rank(), elements.rank());
  const Value is_best = eq(elements, reshape(narrow(best, elements.dtype()), kept));
  const Value first_best = reduce(Reduction::Min, where(is_best, positions, s.index(kNoPosition)), window);
  const Value last_nan = reduce(Reduction::Max, where(ne(elements, elements), positions, -1), window);
  return reshape(where(last_nan < 0, first_best, last_nan), s.shape());
}

// The position is that of the last NaN, or else of the first maximum that is not padding.
template <class Kind>
Values max_pool(const Site& s) {
  const Value x = s.tensor(0);
  const Windows windows = Kind::windows(s, x.sizes(), s.shape());
  require(x.dtype() != DType::Bool, "it pools bool");
  const Value lowest = s.constant(identity(Reduction::Max, x.dtype()), x.dtype());
  const std::vector<Tap> taps = windows.unrolled();
  if (taps.empty()) {
    const Tap all = windows.whole();
    const Value best = windows.reduce(Reduction::Max, widen(x));
    const Value positions = select(all.margin, s.index(all.position, all.sizes), s.index(kNoPosition, all.sizes));
    return {best, position_of(s, best, all.read(x, lowest), positions)};
  }

  Expr first_inside = 0;
  for (int dim = windows.first_dim(); const WindowSpan& span : windows.spans) {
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

// Where the windows start along one dim, given a draw from [0, 1) for each plane. The CPU rounds every step.
Value fractional_starts(const Site& s, Value draw, Value step, const Expr& steps, const Expr& last_start) {
  const DType dtype = s.on_gpu() ? math_type(draw.dtype()) : draw.dtype();
  auto rounded = [&](Value x) { return widen(cast(x, dtype)); };
  const Value stride = rounded(rounded(s.index(last_start)) / rounded(s.index(max(steps - 1, 1))));
  auto place = [&](Value x) { return cast(rounded(rounded(x) * stride), DType::Int64); };
  const Value start = place(rounded(step) + rounded(draw)) - place(draw);
  return where(eq(step, s.index(steps - 1)), s.index(last_start), start);
}

template <int rank>
Values fractional_max_pool(const Site& s) {
  const Value x = s.tensor(0);
  const Value draws = s.tensor("random_samples");
  const int lead = x.rank() - rank;
  require(is_float(x.dtype()) && draws.dtype() == x.dtype(), "it pools integers or its samples differ in dtype");
  require(draws.sizes() == Shape{lead == 2 ? x.size(0) : 1, x.size(lead - 1), rank}, "its samples differ in shape");
  const std::vector<Slide> slides = slides_of(s, rank);
  Places places{s.shape(), coordinates(s.shape()), {}, false};
  for (const Slide& slide : slides) places.sizes.emplace_back(slide.taps);
  Shape planes(x.sizes().begin(), x.sizes().begin() + lead);
  planes.resize(places.sizes.size(), 1);
  auto steps_along = [&](int dim) {
    const Shape line{places.sizes[dim]};
    return along(s.index(coordinates(line)[0], line), dim, x.rank() + rank);
  };

  Value positions = s.index(0, places.sizes);
  for (int k = 0, dim = lead; k < rank; ++k, ++dim) {
    // In two dims the first draw is for the width.
    const Value draw = view(draws, planes, {lead == 2 ? places.at[0] : 0, places.at[lead - 1], rank == 2 ? 1 - k : k});
    const Value start = fractional_starts(s, draw, steps_along(dim), s.shape()[dim], x.size(dim) - slides[k].taps);
    places.indexed.push_back({dim, start + steps_along(dim + rank)});
    positions = positions * s.index(x.size(dim)) + places.indexed.back().index;
  }
  const Value elements = gather(x, places);
  const Value best = reshape(reduce(Reduction::Max, widen(elements), dim_range(x.rank(), elements.rank())), s.shape());
  // It is read again, since of tied zeros eager keeps the first, with its sign.
  const Value position = position_of(s, best, elements, positions);
  Shape flat(x.sizes().begin(), x.sizes().begin() + lead);
  flat.push_back(count_over(x, dim_range(lead, x.rank())));
  std::vector<Expr> at = coordinates(s.shape());
  at.resize(flat.size());
  return {gather(reshape(x, flat), {s.shape(), at, {{lead, position}}}), position};
}

Value divisor_of(const Site& s, const Windows& windows, DType dtype) {
  require(!s.equals("divisor_override", 0), "it divides by 0");
  if (s.has("divisor_override")) return s.operand("divisor_override", dtype);
  Expr count = 1;
  for (const WindowSpan& span : windows.spans) count *= span.count;
  return cast(s.index(count, windows.sizes), dtype);
}

template <class Kind>
Value average_pool(const Site& s) {
  const Value x = s.math(0);
  const bool truncates = x.dtype() == DType::Int64 && !s.on_gpu() && s.has("kernel_size");
  require(is_float(x.dtype()) || truncates, "it pools integers");
  const Windows windows = Kind::windows(s, x.sizes(), s.shape());
  return windows.sum(x) / divisor_of(s, windows, x.dtype());
}

Value gradient_of(const Site& s) {
  require(is_float(s.dtype()) && s.meta(0).dtype == s.dtype(), "its gradient is an integer or differs in dtype");
  require(s.meta(0).layout.sizes.size() == s.shape().size(), "its gradient differs in rank");
  return s.math(0);
}

template <class Kind>
Value average_pool_backward(const Site& s) {
  const Value gradient = gradient_of(s);
  const Value share = gradient / divisor_of(s, Kind::windows(s, s.shape(), gradient.sizes()), gradient.dtype());
  return Kind::covers(s, s.shape(), gradient.sizes()).sum(share);
}

Value positions_for(const Site& s, Value values) {
  const Value positions = s.tensor("indices");
  require(positions.dtype() == DType::Int64 && positions.rank() == values.rank(), "its indices do not fit");
  return broadcast(positions, values.sizes());
}

// Zeros, with the values written or added at the op's indices, which count row-major over the last `rank` dims.
Value scatter_into_planes(const Site& s, Value values, int rank, bool accumulates) {
  const int lead = values.rank() - rank;
  const Expr plane = product(std::span(s.shape()).subspan(lead));
  const NodeId check = s.builder().check_index(positions_for(s, values).id(), plane, false);
  std::vector<Expr> at = coordinates(values.sizes());
  Expr rest = Expr::loaded(2, plane);
  for (int dim = values.rank() - 1; dim > lead; --dim) {
    at[dim] = mod(rest, s.shape()[dim]);
    rest = floor_div(rest, s.shape()[dim]);
  }
  at[lead] = rest;
  return values.with(s.builder().scatter(full(values, 0, s.shape()).id(), values.id(), at, {&check, 1}, accumulates));
}

template <int rank>
Value scatter_to_maxima(const Site& s) {
  require(!s.on_gpu() || !s.tensors().aten().deterministic, "its result would depend on the order of threads");
  return scatter_into_planes(s, gradient_of(s), rank, true);
}

template <int rank>
Value max_pool_backward(const Site& s) {
  const Value gradient = gradient_of(s);
  const Windows covers = Sliding<rank>::covers(s, s.shape(), gradient.sizes());
  const std::size_t overlap = covers.unrolled().size();
  // The CPU searches quickly only with its vectors along the channels.
  const bool is_quick = s.on_gpu() || stride_order(s.result().layout.strides).back() < covers.first_dim();
  if (!is_quick || overlap == 0 || overlap > kMaxSearchedWindows) return scatter_to_maxima<rank>(s);

  Expr here = 0;
  for (int dim = covers.first_dim(); dim < gradient.rank(); ++dim) {
    here = here * s.shape()[dim] + coordinates(s.shape())[dim];
  }
  const Value positions = positions_for(s, gradient);
  return covers.sum_of([&](const Tap& tap) {
    const Value is_here = eq(tap.read(positions, s.index(-1)), s.index(here, s.shape()));
    return where(is_here, tap.read(gradient, full(gradient, 0, {})), 0);
  });
}

template <int rank>
Value max_unpool(const Site& s) {
  require(is_float(s.dtype()), "it unpools integers");
  require(!s.tensors().aten().deterministic, "its result would depend on the order of threads");
  return scatter_into_planes(s, s.tensor(0), rank, false);
}

}  // namespace

void add_pooling(Table& table) {
  table.add("max_pool2d_with_indices", max_pool<Sliding<2>>);
  table.add("max_pool3d_with_indices", max_pool<Sliding<3>>);
  table.add("adaptive_max_pool2d", max_pool<Adaptive<2>>);
  table.add("adaptive_max_pool3d", max_pool<Adaptive<3>>);
  table.add("fractional_max_pool2d", fractional_max_pool<2>);
  table.add("fractional_max_pool3d", fractional_max_pool<3>);
  table.add("avg_pool2d", average_pool<Sliding<2>>);
  table.add("avg_pool3d", average_pool<Sliding<3>>);
  table.add("_adaptive_avg_pool2d", average_pool<Adaptive<2>>);
  table.add("_adaptive_avg_pool3d", average_pool<Adaptive<3>>);
  table.add("max_unpool2d", max_unpool<2>);
  table.add("max_unpool3d", max_unpool<3>);

  table.add("max_pool2d_with_indices_backward", max_pool_backward<2>);
  table.add("max_pool3d_with_indices_backward", max_pool_backward<3>);
  table.add("adaptive_max_pool2d_backward fractional_max_pool2d_backward", scatter_to_maxima<2>);
  table.add("adaptive_max_pool3d_backward fractional_max_pool3d_backward", scatter_to_maxima<3>);
  table.add("avg_pool2d_backward", average_pool_backward<Sliding<2>>);
  table.add("avg_pool3d_backward", average_pool_backward<Sliding<3>>);
  table.add("_adaptive_avg_pool2d_backward", average_pool_backward<Adaptive<2>>);
  table.add("_adaptive_avg_pool3d_backward", average_pool_backward<Adaptive<3>>);
}

}  // namespace flyback
