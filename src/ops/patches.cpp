// Ops that regroup an image's channels: unfolding its patches into them, folding those back, and shuffling.
#include "ops/table.h"
#include "ops/windows.h"

namespace flyback {
namespace {

// The image's shape with the number of patches along each of its last two dims.
Shape patch_grid(Shape image, const std::vector<Slide>& slides) {
  for (std::size_t dim = image.size() - slides.size(); const Slide& slide : slides) {
    image[dim] = floor_div(image[dim] + 2 * slide.padding - slide.reach(), slide.stride) + 1;
    ++dim;
  }
  return image;
}

Value columns_of_image(const Site& s) {
  const Value x = s.tensor(0);
  require(!is_integer(x.dtype()), "it unfolds integers");
  const std::vector<Slide> slides = slides_of(s, 2);
  const Value patches =
      sliding_windows(x.sizes(), patch_grid(x.sizes(), slides), slides).whole().read(x, full(x, 0, {}));
  Dims order = dim_range(0, x.rank() - 2);
  order.insert(order.end(), {x.rank(), x.rank() + 1, x.rank() - 2, x.rank() - 1});
  return reshape(permute(patches, order), s.shape());
}

Value image_of_columns(const Site& s) {
  require(!is_integer(s.dtype()), "it folds integers");
  const std::vector<Slide> slides = slides_of(s, 2);
  const Shape grid = patch_grid(s.shape(), slides);
  Shape split = grid;
  split.insert(split.end() - 2, {slides[0].taps, slides[1].taps});
  const Value patches = reshape(s.math(0), split);
  const std::vector<Expr> axes = coordinates(s.shape());
  return covering_windows(grid, s.shape(), slides).sum_of([&](Tap tap) {
    std::vector<Expr> margins{tap.margin};
    std::vector<Expr> places;
    for (std::size_t dim = grid.size() - 2; const Slide& slide : slides) {
      const Expr distance = axes[dim] + slide.padding - tap.at[dim] * slide.stride;
      margins.push_back(-mod(distance, slide.dilation));
      places.push_back(floor_div(distance, slide.dilation));
      ++dim;
    }
    tap.at.insert(tap.at.end() - 2, places.begin(), places.end());
    tap.margin = least_margin(margins);
    return tap.read(patches, full(patches, 0, {}));
  });
}

Value shuffle_channels(const Site& s) {
  const Value x = s.tensor(0);
  const Expr groups = s.size("groups");
  require(x.rank() > 2 && proves_le(1, groups), "it has too few dims or groups");
  std::vector<Expr> at = coordinates(x.sizes());
  at[1] = mod(at[1], groups) * floor_div(x.size(1), groups) + floor_div(at[1], groups);
  return view(x, x.sizes(), at);
}

}  // namespace

void add_patches(Table& table) {
  table.add("im2col", columns_of_image);
  table.add("col2im", image_of_columns);
  table.add("channel_shuffle", shuffle_channels);
}

}  // namespace flyback
