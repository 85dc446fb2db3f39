// Ops that only change how a tensor is indexed. Their sizes are PyTorch's.
#include <algorithm>
#include <utility>

#include "ops/table.h"

namespace flyback {
namespace {

Value same(const Site& s) { return s.tensor(0); }

Value reshaped(const Site& s) { return reshape(s.tensor(0), s.shape()); }

Value expanded(const Site& s) { return broadcast(s.tensor(0), s.shape()); }

Value swapped(Value x, std::int64_t a, std::int64_t b) {
  if (x.rank() < 2) return x;
  Dims order = dim_range(0, x.rank());
  std::swap(order[wrap_dim(a, x.rank())], order[wrap_dim(b, x.rank())]);
  return permute(x, order);
}

Value permuted(const Site& s) {
  const Value x = s.tensor(0);
  Dims order;
  for (std::int64_t dim : s.integers(1)) order.push_back(wrap_dim(dim, x.rank()));
  return permute(x, order);
}

Value piece(Value x, int dim, const Expr& start, const Expr& length, const Expr& step = 1) {
  return x.with(x.builder().slice(x.id(), dim, start, length, step));
}

Value layer(Value x, int dim, const Expr& position) {
  Shape sizes = x.sizes();
  sizes.erase(sizes.begin() + dim);
  std::vector<Expr> at = coordinates(sizes);
  at.insert(at.begin() + dim, position);
  return view(x, sizes, at);
}

// A start past the end needs no clamping: the result is empty.
Value sliced(const Site& s) {
  const Value x = s.tensor(0);
  const int dim = s.dim(1, x.rank());
  const Expr start = s.has(2) ? max(wrap_position(s.size(2), x.size(dim)), 0) : 0;
  return piece(x, dim, start, s.shape()[dim], s.has("step") ? s.size("step") : 1);
}

Value selected(const Site& s) {
  const Value x = s.tensor(0);
  const int dim = s.dim(1, x.rank());
  return layer(x, dim, wrap_position(s.size(2), x.size(dim)));
}

Values split(const Site& s) {
  const Value x = s.tensor(0);
  const int dim = s.dim("dim", x.rank());
  Values pieces;
  Expr start = 0;
  for (std::size_t k = 0; k < s.node().results.size(); ++k) {
    pieces.push_back(piece(x, dim, start, s.shape(k)[dim]));
    start += s.shape(k)[dim];
  }
  return pieces;
}

Values unbind(const Site& s) {
  const Value x = s.tensor(0);
  Values layers;
  for (int k = 0; k < std::ssize(s.node().results); ++k) layers.push_back(layer(x, s.dim(1, x.rank()), k));
  return layers;
}

Value diagonal(const Site& s) {
  const Value x = s.tensor(0);
  const std::int64_t offset = s.integer(1);
  const int row = s.dim(2, x.rank());
  const int column = s.dim(3, x.rank());
  const std::vector<Expr> axes = coordinates(s.shape());
  std::vector<Expr> at;
  for (int dim = 0, next = 0; dim < x.rank(); ++dim) {
    const bool is_on_diagonal = dim == row || dim == column;
    at.push_back(is_on_diagonal ? axes.back() + max(dim == row ? -offset : offset, 0) : axes[next++]);
  }
  return view(x, s.shape(), at);
}

Value unfold(const Site& s) {
  const Value x = s.tensor(0);
  require(x.rank() > 0, "it unfolds a 0-d tensor");
  std::vector<Expr> at = coordinates(s.shape());
  const int dim = s.dim(1, x.rank());
  at[dim] = at[dim] * s.size(3) + at.back();
  at.pop_back();
  return view(x, s.shape(), at);
}

}  // namespace

void add_views(Table& table) {
  table.add_view(
      "alias alias_copy detach detach_copy lift_fresh lift_fresh_copy clone contiguous prims.view_of.default", same);
  table.add_view(
      "view view_copy _unsafe_view reshape _reshape_alias flatten.using_ints unflatten.int unsqueeze unsqueeze_copy "
      "squeeze squeeze.dim squeeze.dims squeeze_copy squeeze_copy.dim squeeze_copy.dims view_as",
      reshaped);
  table.add_view("expand expand_copy expand_as", expanded);
  table.add_view("t t_copy", [](const Site& s) { return swapped(s.tensor(0), 0, 1); });
  table.add_view("transpose.int transpose_copy.int",
                 [](const Site& s) { return swapped(s.tensor(0), s.integer(1), s.integer(2)); });
  table.add_view("permute permute_copy", permuted);
  table.add_view("slice.Tensor slice_copy.Tensor narrow narrow_copy", sliced);
  table.add_view("select.int select_copy.int", selected);
  table.add_view(
      "split.Tensor split.sizes split_copy.Tensor split_with_sizes split_with_sizes_copy unsafe_split.Tensor "
      "unsafe_split_with_sizes chunk",
      split);
  table.add_view("unbind.int unbind_copy.int", unbind);
  table.add_view("diagonal diagonal_copy", diagonal);
  table.add_view("unfold unfold_copy", unfold);
  table.add_view("as_strided", [](const Site&) -> Value { decline("it can only be read from memory"); });
}

}  // namespace flyback
