// Resizing images, one dim at a time, and its gradients.
//
// Eager finds a source pixel with floats, in ways that differ by device and even by layout. Their rounding decides
// which pixel is read and whether an infinity meets a weight of 0, so each way is followed step by step.
#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>

#include "ops/indexing.h"
#include "ops/interpolation.h"
#include "ops/table.h"

namespace flyback {
namespace {

enum class Mode : std::uint8_t { Nearest, NearestExact, Linear, Cubic };

constexpr int kFirstDim = 2;                     // after the batch and the channels
constexpr std::int64_t kExactInFloat = 1 << 22;  // float32 holds every quarter below this
constexpr std::int64_t kSmallImageSides = 128;   // up to this height plus width, the CPU resizes pixel by pixel
constexpr std::int64_t kMinChannelsByPixel = 4;  // as it does a channels-last image with so many channels
constexpr std::int64_t kMaxUnrolledRepeats = 4;

// One resized dim. `from` and `to` are the forward op's sizes, for a gradient too.
struct Resize {
  int dim;
  Expr from;
  Expr to;
  double factor;  // as the user gave it, or 0
};

std::vector<Resize> resizes_of(const Site& s, const Shape& input, const Shape& output) {
  require(input.size() == output.size(), "its operand differs in rank");
  const int rank = static_cast<int>(input.size());
  const int factors = static_cast<int>(s.node().arguments.size()) - rank;  // they end the arguments
  std::vector<Resize> resizes;
  for (int dim = rank - 1; dim >= kFirstDim; --dim) {
    require(input[dim] != 0, "it resizes an empty dim");
    resizes.push_back({dim, input[dim], output[dim], std::max(s.number_or(factors + dim, 0), 0.0)});
  }
  return resizes;
}

// Negative unless the two are equal.
Expr equality(const Expr& a, const Expr& b) { return least_margin({a - b, b - a}); }

Expr keeps_every_size(const std::vector<Resize>& resizes) {
  std::vector<Expr> margins;
  for (const Resize& r : resizes) margins.push_back(equality(r.from, r.to));
  return least_margin(margins);
}

// The operand itself where `margin` is not negative, which implies that it has the result's shape.
Value copy_or(Value x, const Expr& margin, Value otherwise) {
  return view_or(x, coordinates(otherwise.sizes()), margin, otherwise);
}

Value real(const Site& s, const Expr& value, DType dtype) { return cast(s.index(value), dtype); }

// 0, 1, 2, ...
Value steps(const Site& s, const Expr& count, DType dtype = DType::Int64) {
  return cast(s.index(coordinates({count})[0], {count}), dtype);
}

// Input pixels for each output pixel.
Value scale_of(const Site& s, const Resize& r, DType dtype) {
  if (s.flag("align_corners")) {
    return where(s.index(r.to) > 1, real(s, r.from - 1, dtype) / real(s, max(r.to - 1, 1), dtype), 0);
  }
  return r.factor > 0 ? s.constant(1 / r.factor, dtype) : real(s, r.from, dtype) / real(s, r.to, dtype);
}

// Where each output pixel lies in the input.
Value source_of(const Site& s, const Resize& r, DType dtype) {
  const Value step = steps(s, r.to, dtype);
  return s.flag("align_corners") ? scale_of(s, r, dtype) * step : fma(scale_of(s, r, dtype), step + 0.5, -0.5);
}

// The CPU floors in float32, whatever the type.
Value pixel_at(const Site& s, const Resize& r, Value place) {
  return minimum(cast(floor(s.on_gpu() ? place : cast(place, DType::Float32)), DType::Int64), s.index(r.from - 1));
}

Value read_along(Value x, int dim, Value pixels) {
  Shape sizes = x.sizes();
  sizes[dim] = pixels.size(0);
  return gather(x, {sizes, coordinates(sizes), {{dim, along(pixels, dim, x.rank())}}, false});
}

Value add_along(Value base, int dim, Value pixels, Value values) {
  GraphBuilder& builder = base.builder();
  const Value spread = broadcast(along(pixels, dim, base.rank()), values.sizes());
  const NodeId check = builder.check_index(spread.id(), base.size(dim), false);
  std::vector<Expr> at = coordinates(values.sizes());
  at[dim] = Expr::loaded(2, base.size(dim));
  return base.with(builder.scatter(base.id(), values.id(), at, {&check, 1}, true));
}

Value zeros_before(const Resize& r, Value gradient) {
  Shape sizes = gradient.sizes();
  sizes[r.dim] = r.from;
  return full(gradient, 0, sizes);
}

// A scatter's result lies as its base does, and is best laid out as the last one will be.
Value in_result_order(const Site& s, Value base) {
  const Dims order = stride_order(s.result().layout.strides);
  return base.with(s.builder().fresh_store(base.id(), dense_strides(base.sizes(), order)));
}

// How often each pixel is repeated, if that is a power of 2. Then nothing rounds, and all of eager's ways agree.
std::optional<std::int64_t> exact_repeats(const Resize& r) {
  const std::optional<Expr> ratio = exact_div(r.to, r.from);
  if (!ratio || !ratio->is_constant() || !proves_le(r.to, kExactInFloat)) return std::nullopt;
  const std::int64_t repeats = ratio->constant();
  const bool agrees = r.factor == 0 || r.factor == static_cast<double>(repeats);
  return agrees && std::has_single_bit(static_cast<std::uint64_t>(repeats)) ? std::optional(repeats) : std::nullopt;
}

// As kernels find it that go pixel by pixel.
Value nearest_by_pixel(const Site& s, const Resize& r, Mode mode) {
  const Value step = steps(s, r.to, DType::Float32);
  const Value pixel = pixel_at(s, r, (mode == Mode::Nearest ? step : step + 0.5) * scale_of(s, r, DType::Float32));
  const Value same = steps(s, r.to);
  if (s.on_gpu()) return s.shape().size() == 4 ? select(equality(r.from, r.to), same, pixel) : pixel;
  if (mode == Mode::NearestExact) return pixel;
  const Value halved = s.index(floor_div(coordinates({r.to})[0], 2), {r.to});
  return select(equality(r.from, r.to), same, select(equality(2 * r.from, r.to), halved, pixel));
}

// As the CPU's other kernel does, which makes a table for each dim.
Value nearest_by_table(const Site& s, const Resize& r, Mode mode) {
  const DType dtype = s.dtype() == DType::Float64 ? DType::Float64 : DType::Float32;
  if (mode == Mode::Nearest) return pixel_at(s, r, scale_of(s, r, dtype) * steps(s, r.to, dtype));
  return pixel_at(s, r, maximum(source_of(s, r, dtype), 0) + 0.5);
}

// Negative where eager uses tables.
Expr goes_by_pixel(const Site& s) {
  if (s.on_gpu()) return 0;
  const Layout& input = s.meta(0).layout;
  const int rank = static_cast<int>(input.sizes.size());
  Dims order = dim_range(0, rank);
  std::rotate(order.begin() + 1, order.begin() + kFirstDim, order.end());
  const bool channels_last =
      rank > 3 && same_places(input, {input.sizes, dense_strides(input.sizes, order), input.offset});
  const Expr by_layout = channels_last ? input.sizes[1] - kMinChannelsByPixel : -1;
  return rank == 4 ? max(by_layout, kSmallImageSides - s.shape()[2] - s.shape()[3]) : by_layout;
}

template <Mode mode>
Value nearest(const Site& s) {
  Value x = s.tensor(0);
  require(is_float(x.dtype()) || x.dtype() == DType::UInt8, "it resizes integers other than uint8");
  for (const Resize& r : resizes_of(s, x.sizes(), s.shape())) {
    if (const std::optional<std::int64_t> repeats = exact_repeats(r)) {
      Shape sizes = x.sizes();
      sizes[r.dim] = r.to;
      std::vector<Expr> at = coordinates(sizes);
      at[r.dim] = floor_div(at[r.dim], *repeats);
      x = view(x, sizes, at);
    } else {
      x = read_along(x, r.dim, select(goes_by_pixel(s), nearest_by_pixel(s, r, mode), nearest_by_table(s, r, mode)));
    }
  }
  return x;
}

Value sum_repeats(Value gradient, const Resize& r, std::int64_t repeats) {
  const Value zeros = zeros_before(r, gradient);
  if (repeats > kMaxUnrolledRepeats) {
    Shape split = zeros.sizes();
    split.insert(split.begin() + r.dim + 1, repeats);
    return reshape(sum(reshape(gradient, split), {r.dim + 1}), zeros.sizes());
  }
  Value total = zeros;
  for (std::int64_t k = 0; k < repeats; ++k) {
    total = total + total.with(total.builder().slice(gradient.id(), r.dim, k, r.from, repeats));
  }
  return total;
}

// A GPU sums a run of output pixels for each input pixel. It finds the run's ends by the inverse scale, so they need
// not agree with the forward op.
Value sum_runs(const Site& s, Value gradient, const Resize& r, Mode mode) {
  constexpr DType kReal = DType::Float32;
  require(r.factor < kExactInFloat, "its scale is too large");
  const Value scale = r.factor > 0 ? s.constant(r.factor, kReal) : real(s, r.to, kReal) / real(s, r.from, kReal);
  auto start_of = [&](Value pixel) {
    const Value step = cast(pixel, kReal);
    const Value place = mode == Mode::Nearest ? step * scale : fma(step, scale, -0.5);
    return reshape(minimum(cast(apply(Op::Ceil, {place}), DType::Int64), s.index(r.to)), {r.from, 1});
  };
  const Expr typical = r.factor > 0 ? static_cast<std::int64_t>(std::ceil(r.factor)) : ceil_div(r.to, r.from);
  const Expr longest = typical + 1 + floor_div(r.to, kExactInFloat);  // with room for rounding
  const Value pixels = start_of(steps(s, r.from)) + steps(s, longest);
  const Value is_in_run = pixels < start_of(steps(s, r.from) + 1);

  const Shape sizes = zeros_before(r, gradient).sizes();
  Places places{sizes, coordinates(sizes), {}, false};
  places.sizes.push_back(longest);
  Shape spread(places.sizes.size() - r.dim, 1);
  spread.front() = r.from;
  spread.back() = longest;
  places.indexed = {{r.dim, reshape(minimum(pixels, s.index(r.to - 1)), spread)}};
  return reshape(sum(where(reshape(is_in_run, spread), gather(gradient, places), 0), {gradient.rank()}), sizes);
}

template <Mode mode>
Value nearest_backward(const Site& s) {
  require(is_float(s.dtype()), "its gradient is an integer");
  const std::vector<Resize> resizes = resizes_of(s, s.shape(), s.meta(0).layout.sizes);
  Value gradient = s.math(0);
  for (const Resize& r : resizes) {
    if (const std::optional<std::int64_t> repeats = exact_repeats(r)) {
      gradient = sum_repeats(gradient, r, *repeats);
    } else if (s.on_gpu()) {
      gradient = sum_runs(s, gradient, r, mode);
    } else {
      gradient =
          add_along(in_result_order(s, zeros_before(r, gradient)), r.dim, nearest_by_pixel(s, r, mode), gradient);
    }
  }
  return s.on_gpu() && resizes.size() == 2 ? copy_or(s.math(0), keeps_every_size(resizes), gradient) : gradient;
}

// For each tap, a vector of the pixels that it reads and one of their weights.
struct Blend {
  Values pixels;
  Values weights;
};

Blend blend_of(const Site& s, const Resize& r, Mode mode) {
  const DType dtype = math_type(s.dtype());
  const Value place = mode == Mode::Linear ? maximum(source_of(s, r, dtype), 0) : source_of(s, r, dtype);
  const Value first = pixel_at(s, r, place);
  const Value fraction = minimum(maximum(place - cast(first, dtype), 0), 1);
  auto next = [&](double distance) { return minimum(maximum(first + distance, 0), s.index(r.from - 1)); };
  if (mode == Mode::Cubic) return {{next(-1), next(0), next(1), next(2)}, cubic_weights(fraction)};

  // Along a dim that keeps its size, the CPU reads each pixel twice.
  const Expr keeps = s.on_gpu() ? -1 : equality(r.from, r.to);
  const Value same = steps(s, r.to);
  return {{select(keeps, same, first), select(keeps, same, next(1))},
          linear_weights(select(keeps, full(fraction, 0, {r.to}), fraction))};
}

template <Mode mode>
Value interpolate(const Site& s) {
  require(is_float(s.dtype()), "it interpolates integers");
  const std::vector<Resize> resizes = resizes_of(s, s.meta(0).layout.sizes, s.shape());
  Value x = s.math(0);
  for (const Resize& r : resizes) {
    const auto [pixels, weights] = blend_of(s, r, mode);
    Value total = along(weights[0], r.dim, x.rank()) * read_along(x, r.dim, pixels[0]);
    for (std::size_t k = 1; k < pixels.size(); ++k) {
      total = fma(along(weights[k], r.dim, x.rank()), read_along(x, r.dim, pixels[k]), total);
    }
    x = total;
  }
  return s.on_gpu() ? copy_or(s.math(0), keeps_every_size(resizes), x) : x;
}

template <Mode mode>
Value interpolate_backward(const Site& s) {
  require(is_float(s.dtype()), "its gradient is an integer");
  require(!s.on_gpu() || !s.tensors().aten().deterministic, "its result would depend on the order of threads");
  const std::vector<Resize> resizes = resizes_of(s, s.shape(), s.meta(0).layout.sizes);
  Value gradient = s.math(0);
  for (const Resize& r : resizes) {
    const auto [pixels, weights] = blend_of(s, r, mode);
    Value total = in_result_order(s, zeros_before(r, gradient));
    for (std::size_t k = 0; k < pixels.size(); ++k) {
      total = add_along(total, r.dim, pixels[k], along(weights[k], r.dim, gradient.rank()) * gradient);
    }
    gradient = total;
  }
  return s.on_gpu() || mode == Mode::Cubic ? copy_or(s.math(0), keeps_every_size(resizes), gradient) : gradient;
}

}  // namespace

void add_upsampling(Table& table) {
  table.add("upsample_nearest1d upsample_nearest2d upsample_nearest3d", nearest<Mode::Nearest>);
  table.add("_upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d",
            nearest<Mode::NearestExact>);
  table.add("upsample_linear1d upsample_bilinear2d upsample_trilinear3d", interpolate<Mode::Linear>);
  table.add("upsample_bicubic2d", interpolate<Mode::Cubic>);

  table.add("upsample_nearest1d_backward upsample_nearest2d_backward upsample_nearest3d_backward",
            nearest_backward<Mode::Nearest>);
  table.add("_upsample_nearest_exact1d_backward _upsample_nearest_exact2d_backward _upsample_nearest_exact3d_backward",
            nearest_backward<Mode::NearestExact>);
  table.add("upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward",
            interpolate_backward<Mode::Linear>);
  table.add("upsample_bicubic2d_backward", interpolate_backward<Mode::Cubic>);
}

}  // namespace flyback
