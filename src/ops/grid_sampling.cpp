// Sampling an image or a volume at the points of a grid, and making such a grid.
#include <algorithm>
#include <span>

#include "ops/indexing.h"
#include "ops/interpolation.h"
#include "ops/table.h"

namespace flyback {
namespace {

// In the order of PyTorch's own numbers for them.
enum class Mode : std::uint8_t { Linear, Nearest, Cubic };
enum class Padding : std::uint8_t { Zeros, Border, Reflection };

constexpr int kFirstDim = 2;  // after the batch and the channels

// One pixel along one dim, for each point of the grid.
struct Neighbour {
  Value pixel;  // 0 where it is not inside
  Value is_inside;
  Value weight;
};

class Sampler {
 public:
  explicit Sampler(const Site& s)
      : s_(s),
        image_(s.math(0)),
        mode_(static_cast<Mode>(s.integer("interpolation_mode"))),
        padding_(static_cast<Padding>(s.integer("padding_mode"))),
        aligns_corners_(s.flag("align_corners")),
        is_cpu_volume_(!s.on_gpu() && image_.rank() == 5) {
    require(is_float(s.dtype()) && s.meta(1).dtype == s.dtype(), "it samples integers or its grid differs in dtype");
    require(mode_ <= (image_.rank() == 4 ? Mode::Cubic : Mode::Nearest) && padding_ <= Padding::Reflection,
            "its mode is not known");
    require(!is_half(s.dtype()) || mode_ != Mode::Nearest, "it finds its pixels in half precision");
  }

  Value run() {
    const Value grid = s_.math(1);
    Shape points = s_.shape();
    points[1] = 1;
    for (int dim = kFirstDim; dim < image_.rank(); ++dim) {
      std::vector<Expr> at = coordinates(points);
      at.erase(at.begin() + 1);
      at.emplace_back(image_.rank() - 1 - dim);
      neighbours_.push_back(neighbours_of(view(grid, points, at), number(grid, image_.size(dim))));
    }
    return blend({s_.shape(), coordinates(s_.shape()), {}, false}, s_.constant(std::int64_t{1}, DType::Bool));
  }

 private:
  // From [-1, 1] to pixels. Of eager's kernels, only the CPU's for volumes has no fused multiply-add.
  [[nodiscard]] Value in_pixels(Value point, Value size) const {
    if (aligns_corners_) return (point + 1) * ((size - 1) * 0.5);
    return (is_cpu_volume_ ? (point + 1) * size - 1 : fma(point + 1, size, -1)) * 0.5;
  }

  [[nodiscard]] Value reflected(Value place, Value size) const {
    const double edge = aligns_corners_ ? 0 : -0.5;
    const Value period = 2 * (aligns_corners_ ? size - 1 : size);
    const Value phase = apply(Op::Rem, {abs(place - edge), period});
    return where(period > 0, minimum(phase, period - phase) + edge, 0);
  }

  [[nodiscard]] Value padded(Value place, Value size) const {
    if (padding_ == Padding::Zeros) return place;
    if (padding_ == Padding::Reflection) place = reflected(place, size);
    return where(eq(place, place), minimum(maximum(place, 0), size - 1), is_cpu_volume_ ? size - 1 : full(size, 0, {}));
  }

  [[nodiscard]] std::vector<Neighbour> neighbours_of(Value point, Value size) const {
    auto neighbour = [&](Value pixel, Value weight) {
      const Value is_inside = (pixel >= 0) & (pixel < size);
      return Neighbour{cast(where(is_inside, pixel, 0), DType::Int64), is_inside, weight};
    };
    const Value place = mode_ == Mode::Cubic ? in_pixels(point, size) : padded(in_pixels(point, size), size);
    if (mode_ == Mode::Nearest) return {neighbour(apply(Op::Rint, {place}), 1)};
    const Value first = floor(place);
    std::vector<Neighbour> neighbours;
    if (mode_ == Mode::Cubic) {
      for (double distance = -1; const Value& weight : cubic_weights(place - first)) {
        neighbours.push_back(neighbour(padded(first + distance++, size), weight));
      }
      return neighbours;
    }
    // At a point that is not finite the weights are NaN. The CPU's kernel for images applies them, and the others skip.
    const bool skips = s_.on_gpu() || is_cpu_volume_;
    const Value fraction = place - first;
    const Values weights = linear_weights(skips ? where(eq(fraction, fraction), fraction, 0) : fraction);
    return {neighbour(first, weights[0]), neighbour(first + 1, weights[1])};
  }

  // Over the dims for which `places` has no index yet.
  [[nodiscard]] Value blend(const Places& places, Value is_inside) const {
    const std::size_t known = places.indexed.size();
    if (known == neighbours_.size()) return where(is_inside, gather(image_, places), 0);
    Value total = 0;
    for (const Neighbour& neighbour : neighbours_[known]) {
      Places further = places;
      further.indexed.push_back({kFirstDim + static_cast<int>(known), neighbour.pixel});
      const Value part = blend(further, is_inside & neighbour.is_inside);
      total = mode_ == Mode::Nearest ? part : fma(part, neighbour.weight, total);
    }
    return total;
  }

  const Site& s_;
  Value image_;
  Mode mode_;
  Padding padding_;
  bool aligns_corners_;
  bool is_cpu_volume_;
  std::vector<std::vector<Neighbour>> neighbours_;  // for each sampled dim
};

Value affine_grid(const Site& s) {
  const Value matrices = s.math(0);
  const int rank = static_cast<int>(s.shape().size()) - kFirstDim;
  require(is_float(matrices.dtype()) && matrices.sizes() == Shape{s.shape()[0], rank, rank + 1},
          "its matrices are integers or differ in shape");
  const std::vector<Expr> axes = coordinates(s.shape());
  auto column = [&](int k) { return view(matrices, s.shape(), {axes.front(), axes.back(), k}); };
  Value point = column(rank);
  for (int dim = 1; dim <= rank; ++dim) {
    const Expr& size = s.shape()[dim];
    const Value offset = cast(s.index(2 * coordinates({size})[0] + 1 - size, {size}), matrices.dtype());
    const Value place = offset / number(offset, s.flag("align_corners") ? max(size - 1, 1) : size);
    point = fma(along(place, dim, point.rank()), column(rank - dim), point);
  }
  return point;
}

}  // namespace

void add_grid_sampling(Table& table) {
  table.add("grid_sampler_2d grid_sampler_3d", [](const Site& s) { return Sampler(s).run(); });
  table.add("affine_grid_generator", affine_grid);
}

}  // namespace flyback
