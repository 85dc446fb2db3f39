#include "schedule/axes.h"

#include <algorithm>
#include <numeric>

#include "ir/kernel_builder.h"
#include "schedule/access_pattern.h"

namespace flyback {
namespace {

constexpr std::size_t kMostSplitAxes = 16;

struct Split {
  int axis = -1;
  Expr inner;
};

// In div(c * i + ..., d) or its remainder, i wants an inner part of d / c.
std::optional<Split> find_split(const Kernel& kernel) {
  std::optional<Split> split;
  const bool scans = kernel.has_scan();  // along one axis only
  const auto consider = [&](const Atom& atom) {
    if (split || atom.is_size || (atom.kind != AtomKind::FloorDiv && atom.kind != AtomKind::Mod)) return;
    if (!atom.right.is_size() || atom.right.range().low < 0) return;
    for (int axis = 0; axis < std::ssize(kernel.axes) && !split; ++axis) {
      if (scans && kernel.axes[axis].reduced) continue;
      const auto stride = stride_along(atom.left, axis);
      if (!stride || *stride == 0) continue;
      const auto inner = exact_div(atom.right, stride->hint() < 0 ? -*stride : *stride);
      const Expr& extent = kernel.axes[axis].extent;
      if (inner && *inner != 1 && *inner != extent && inner->range().low >= 0 && is_multiple(extent, *inner)) {
        split = {axis, *inner};
      }
    }
  };
  for_each_index(kernel, [&](const Expr& index) { index.for_each_atom(consider); });
  return split;
}

bool runs_through(const Kernel& kernel, int outer, int inner) {
  if (kernel.axes[outer].reduced != kernel.axes[inner].reduced) return false;
  bool through = true;
  for_each_index(kernel, [&](const Expr& index) {
    if (!through) return;
    const auto long_step = stride_along(index, outer);
    const auto short_step = stride_along(index, inner);
    through = long_step && short_step && *long_step == *short_step * kernel.axes[inner].extent;
  });
  return through;
}

std::int64_t typical_step(const Expr& index, int axis) {
  const auto at = [&](std::int64_t position) {
    return index.evaluate_with(
        [&](const Atom& leaf) { return leaf.kind == AtomKind::Axis && leaf.id == axis ? position : leaf.hint; });
  };
  return std::abs(at(1) - at(0));
}

}  // namespace

void split_divided_axes(Kernel& kernel) {
  while (kernel.axes.size() < kMostSplitAxes) {
    const auto split = find_split(kernel);
    if (!split) return;
    const auto [split_axis, inner] = *split;
    std::vector<Axis> axes;
    std::vector<Expr> at;
    const auto add_axis = [&](const Expr& extent, bool reduced) {
      axes.push_back({extent, reduced});
      return Expr::axis(static_cast<int>(axes.size()) - 1, extent);
    };
    for (const Axis& axis : kernel.axes) {
      if (std::ssize(at) == split_axis) {
        const Expr outer = add_axis(floor_div(axis.extent, inner), axis.reduced);
        at.push_back(outer * inner + add_axis(inner, axis.reduced));
      } else {
        at.push_back(add_axis(axis.extent, axis.reduced));
      }
    }
    kernel = reindex(kernel, std::move(axes), std::move(at));
  }
}

std::vector<int> axis_order(const Kernel& kernel) {
  const std::size_t count = kernel.axes.size();
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (count < 2) return order;

  // votes[a][b] is positive if a belongs outside b. An access that skips either has no say.
  constexpr double kWriteWeight = 1.1;  // a scattered write costs more than a scattered read
  std::vector votes(count, std::vector<double>(count));
  std::vector<std::int64_t> steps(count);
  for (const Access& access : accesses_of(kernel)) {
    const double weight = access.bytes * (access.is_write ? kWriteWeight : 1);
    for (std::size_t a = 0; a < count; ++a) steps[a] = typical_step(access.index, static_cast<int>(a));
    for (std::size_t a = 0; a < count; ++a) {
      for (std::size_t b = 0; b < count; ++b) {
        if (steps[a] != 0 && steps[b] != 0 && steps[a] != steps[b])
          votes[a][b] += steps[a] > steps[b] ? weight : -weight;
      }
    }
  }
  for (std::size_t next = 1; next < count; ++next) {
    std::size_t place = next;
    for (std::size_t earlier = next; earlier-- > 0;) {
      const double vote = votes[order[next]][order[earlier]];
      if (vote < 0) break;
      if (vote > 0) place = earlier;
    }
    const auto at = [&](std::size_t i) { return order.begin() + static_cast<std::ptrdiff_t>(i); };
    std::rotate(at(place), at(next), at(next + 1));
  }
  return order;
}

void arrange_axes(Kernel& kernel) {
  std::vector<int> order = axis_order(kernel);
  std::ranges::stable_partition(order, [&](int axis) { return !kernel.axes[axis].reduced; });

  // Of a run of axes that merge, only the innermost needs a coordinate: the indices carry it into the others.
  std::vector<Axis> axes;
  std::vector<int> merged_into(order.size(), -1);
  for (std::size_t i = 0; i < order.size(); ++i) {
    if (i > 0 && runs_through(kernel, order[i - 1], order[i])) {
      axes.back().extent *= kernel.axes[order[i]].extent;
      merged_into[order[i - 1]] = -1;
    } else {
      axes.push_back(kernel.axes[order[i]]);
    }
    merged_into[order[i]] = static_cast<int>(axes.size()) - 1;
  }
  if (axes.size() == order.size() && std::ranges::is_sorted(order)) return;
  std::vector<Expr> at;
  at.reserve(merged_into.size());
  for (const int axis : merged_into) at.push_back(axis < 0 ? 0 : Expr::axis(axis, axes[axis].extent));
  kernel = reindex(kernel, std::move(axes), std::move(at));
}

std::vector<Expr> unflatten(const Expr& position, std::span<const Axis> axes) {
  std::vector<Expr> at(axes.size());
  Expr stride = 1;
  for (std::size_t i = axes.size(); i-- > 0;) {
    at[i] = i == 0 ? floor_div(position, stride) : mod(floor_div(position, stride), axes[i].extent);
    stride *= axes[i].extent;
  }
  return at;
}

Kernel flatten_axes(const Kernel& kernel, int first, int count) {
  const auto joined = std::span(kernel.axes).subspan(first, count);
  std::vector<Axis> axes = kernel.axes;
  axes.erase(axes.begin() + first + 1, axes.begin() + first + count);
  for (const Axis& axis : joined.subspan(1)) axes[first].extent *= axis.extent;
  std::vector<Expr> at;
  for (int axis = 0; axis < std::ssize(axes); ++axis) {
    const Expr position = Expr::axis(axis, axes[axis].extent);
    const std::vector<Expr> parts = axis == first ? unflatten(position, joined) : std::vector{position};
    at.insert(at.end(), parts.begin(), parts.end());
  }
  return reindex(kernel, std::move(axes), std::move(at));
}

}  // namespace flyback
