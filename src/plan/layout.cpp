#include "plan/layout.h"

#include <algorithm>
#include <numeric>

#include "support/text.h"

namespace flyback {

bool is_empty(const Shape& sizes) { return std::ranges::find(sizes, Expr(0)) != sizes.end(); }

std::vector<Expr> coordinates(const Shape& sizes) {
  std::vector<Expr> at;
  at.reserve(sizes.size());
  for (const Expr& size : sizes) at.push_back(Expr::axis(static_cast<int>(at.size()), size));
  return at;
}

Expr address(const Layout& layout, std::span<const Expr> at) {
  Expr sum = layout.offset;
  for (std::size_t d = 0; d < at.size(); ++d) sum += at[d] * layout.strides[d];
  return recombine(sum);
}

std::vector<Expr> dense_strides(const Shape& sizes, std::span<const int> order) {
  std::vector<Expr> strides(sizes.size());
  Expr stride = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    strides[*dim] = stride;
    if (sizes[*dim] != 0) stride *= sizes[*dim];
  }
  return strides;
}

std::vector<Expr> contiguous_strides(const Shape& sizes) {
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  return dense_strides(sizes, order);
}

std::vector<int> stride_order(std::span<const Expr> strides) {
  std::vector<int> order(strides.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int a, int b) { return strides[a].hint() > strides[b].hint(); });
  return order;
}

bool same_places(const Layout& a, const Layout& b) {
  if (a.sizes != b.sizes || a.offset != b.offset) return false;
  for (std::size_t d = 0; d < a.sizes.size(); ++d) {
    if (a.sizes[d] != 1 && a.strides[d] != b.strides[d]) return false;
  }
  return true;
}

bool is_dense(const Layout& layout) {
  return same_places(layout, {layout.sizes, dense_strides(layout.sizes, stride_order(layout.strides)), layout.offset});
}

Expr span_of(const Layout& layout) {
  Expr span = layout.offset + 1;
  for (std::size_t d = 0; d < layout.sizes.size(); ++d) span += (layout.sizes[d] - 1) * layout.strides[d];
  return span;
}

std::string to_string(const Layout& layout) {
  return concat("[", join(layout.sizes), "]:[", join(layout.strides), "]",
                layout.offset == 0 ? "" : concat("+", layout.offset));
}

}  // namespace flyback
