// Ops that move elements by their coordinates alone: joining, padding, flipping and writing slices.
#include <algorithm>
#include <span>

#include "ops/table.h"

namespace flyback {
namespace {

// Each piece of a chain of Selects costs every element a test.
constexpr std::size_t kMaxSelectedPieces = 8;

Value join_by_select(std::span<const Value> pieces, int dim, Shape sizes) {
  sizes[dim] = 0;
  for (const Value& piece : pieces) sizes[dim] += piece.size(dim);
  std::vector<Expr> at = coordinates(sizes);
  const Expr position = at[dim];
  Expr end = sizes[dim];
  Value joined = full(pieces.front(), 0, sizes);
  for (auto piece = pieces.rbegin(); piece != pieces.rend(); ++piece) {
    const Expr start = end - piece->size(dim);
    at[dim] = piece->size(dim) == 1 ? 0 : position - start;
    joined = view_or(*piece, at, least_margin({position - start, end - 1 - position}), joined);
    end = start;
  }
  return joined;
}

Value concatenate(const Site& s, Values pieces, int dim) {
  std::erase_if(pieces, [](const Value& piece) { return is_empty(piece.sizes()); });
  require(!pieces.empty(), "all of its pieces are empty");
  for (Value& piece : pieces) {
    require(piece.sizes().size() == s.shape().size(), "its pieces differ in rank");
    piece = promote(piece, s.dtype());
  }
  if (pieces.size() <= kMaxSelectedPieces) return join_by_select(pieces, dim, s.shape());

  NodeId joined = s.builder().undefined(s.dtype(), s.device(), s.shape());
  Expr start = 0;
  for (std::size_t first = 0; first < pieces.size(); first += kMaxSelectedPieces) {
    const std::size_t count = std::min(kMaxSelectedPieces, pieces.size() - first);
    const Value group = join_by_select(std::span(pieces).subspan(first, count), dim, s.shape());
    std::vector<Expr> at = coordinates(group.sizes());
    at[dim] += start;
    joined = s.builder().scatter(joined, group.id(), at);
    start += group.size(dim);
  }
  return {s.builder(), joined};
}

int result_rank(const Site& s) { return static_cast<int>(s.shape().size()); }

Value unsqueeze(Value x, int dim) {
  Shape sizes = x.sizes();
  require(dim <= x.rank(), "an operand has too few dims");
  sizes.insert(sizes.begin() + dim, 1);
  return reshape(x, sizes);
}

Value stack(const Site& s) {
  const int dim = s.dim(1, result_rank(s));
  Values pieces = s.tensor_list(0);
  for (Value& piece : pieces) piece = unsqueeze(piece, dim);
  return concatenate(s, pieces, dim);
}

Value flip(const Site& s) {
  const Value x = s.tensor(0);
  if (s.sizes(1).empty()) return x;
  std::vector<Expr> at = coordinates(x.sizes());
  for (int dim : s.dims(1, x.rank())) at[dim] = x.size(dim) - 1 - at[dim];
  return view(x, x.sizes(), at);
}

Value roll(const Site& s) {
  const Shape shifts = s.sizes(1);
  std::vector<std::int64_t> dims = s.integers(2);
  const Value x = dims.empty() ? along(s.tensor(0), 0, 1) : s.tensor(0);
  if (dims.empty()) dims = {0};
  require(shifts.size() == dims.size() && x.rank() > 0, "its shifts do not match its dims");
  std::vector<Expr> at = coordinates(x.sizes());
  for (std::size_t k = 0; k < dims.size(); ++k) {
    const int dim = wrap_dim(dims[k], x.rank());
    at[dim] = mod(at[dim] - shifts[k], x.size(dim));
  }
  return reshape(view(x, x.sizes(), at), s.shape());
}

Value repeat(const Site& s) {
  const Value x = s.tensor(0);
  std::vector<Expr> at = coordinates(s.shape());
  at.erase(at.begin(), at.end() - x.rank());
  for (int dim = 0; dim < x.rank(); ++dim) at[dim] = mod(at[dim], x.size(dim));
  return view(x, s.shape(), at);
}

// Moves blocks of channels into the last two dims, or back.
template <bool unshuffles>
Value shuffle_pixels(const Site& s) {
  const Value x = s.tensor(0);
  const std::int64_t factor = s.integer(1);
  const Shape& coarse = unshuffles ? s.shape() : x.sizes();
  const Shape& fine = unshuffles ? x.sizes() : s.shape();
  const int lead = x.rank() - 3;
  const Expr planes = product(std::span(fine).first(lead + 1));
  const Expr& height = coarse[lead + 1];
  const Expr& width = coarse[lead + 2];
  return reshape(unshuffles ? permute(reshape(x, {planes, height, factor, width, factor}), {0, 2, 4, 1, 3})
                            : permute(reshape(x, {planes, factor, factor, height, width}), {0, 3, 1, 4, 2}),
                 s.shape());
}

// The operand's coordinates at each place of a padded result. They run outside it in the padding.
std::vector<Expr> unpadded_coordinates(const Site& s) {
  const Shape padding = s.sizes(1);
  std::vector<Expr> at = coordinates(s.shape());
  for (std::size_t k = 0; 2 * k < padding.size(); ++k) at.at(at.size() - 1 - k) += -padding[2 * k];
  return at;
}

Value constant_pad(const Site& s) {
  const Value x = s.tensor(0);
  const std::vector<Expr> at = unpadded_coordinates(s);
  std::vector<Expr> margins = at;
  for (int dim = 0; dim < x.rank(); ++dim) margins.push_back(x.size(dim) - 1 - at[dim]);
  return view_or(x, at, least_margin(margins), broadcast(s.checked(2, s.dtype()), s.shape()));
}

template <bool reflects>
Value edge_pad(const Site& s) {
  const Value x = s.tensor(0);
  std::vector<Expr> at = unpadded_coordinates(s);
  for (int dim = x.rank() - static_cast<int>(s.sizes(1).size() / 2); dim < x.rank(); ++dim) {
    const Expr last = x.size(dim) - 1;
    const Expr from_first = max(at[dim], reflects ? -at[dim] : 0);
    at[dim] = min(from_first, reflects ? 2 * last - from_first : last);
  }
  return view(x, s.shape(), at);
}

template <bool keeps_lower>
Value triangle(const Site& s) {
  const Value x = s.tensor(0);
  require(x.rank() >= 2, "its operand is not a matrix");
  const std::vector<Expr> at = coordinates(x.sizes());
  const Expr above = at[x.rank() - 1] - at[x.rank() - 2] - s.size(1);
  return select(keeps_lower ? -above : above, x, s.zeros());
}

// The last dim of the operand becomes a diagonal, among zeros.
Value embed_diagonal(const Site& s) {
  const Value x = s.tensor(0);
  const std::int64_t offset = s.integer("offset");
  const int row = s.dim("dim1", result_rank(s));
  const int column = s.dim("dim2", result_rank(s));
  const std::vector<Expr> axes = coordinates(s.shape());
  std::vector<Expr> at;
  for (int dim = 0; dim < result_rank(s); ++dim) {
    if (dim != row && dim != column) at.push_back(axes[dim]);
  }
  at.push_back(axes[offset < 0 ? column : row]);
  const Expr above = axes[column] - axes[row] - offset;
  return view_or(x, at, least_margin({above, -above}), s.zeros());
}

Value write_slice(Value base, Value source, int dim, const Expr& start, const Expr& step) {
  if (is_empty(source.sizes())) return base;
  require(source.rank() == base.rank(), "its source differs in rank");
  source = cast(source, base.dtype());
  // A Scatter into an input can be done in place.
  if (base.node().kind == NodeKind::Input) {
    std::vector<Expr> at = coordinates(source.sizes());
    at[dim] = start + at[dim] * step;
    return base.with(base.builder().scatter(base.id(), source.id(), at));
  }
  std::vector<Expr> at = coordinates(base.sizes());
  const Expr distance = at[dim] - start;
  at[dim] = source.size(dim) == 1 ? 0 : floor_div(distance, step);
  const Expr inside = least_margin({distance, (source.size(dim) - 1) * step - distance, -mod(distance, step)});
  return view_or(source, at, inside, base);
}

Value into_slice(const Site& s, Value base, Value source) {
  const int dim = s.dim("dim", base.rank());
  const Expr start = s.has("start") ? max(wrap_position(s.size("start"), base.size(dim)), 0) : 0;
  return write_slice(base, source, dim, start, s.size("step"));
}

Value into_layer(const Site& s, Value base, Value source) {
  const int dim = s.dim("dim", base.rank());
  return write_slice(base, unsqueeze(source, dim), dim, wrap_position(s.size("index"), base.size(dim)), 1);
}

}  // namespace

void add_rearrangements(Table& table) {
  table.add("cat", [](const Site& s) { return concatenate(s, s.tensor_list(0), s.dim(1, result_rank(s))); });
  table.add("stack", stack);
  table.add("flip", flip);
  table.add("roll", roll);
  table.add("repeat", repeat);
  table.add("pixel_shuffle", shuffle_pixels<false>);
  table.add("pixel_unshuffle", shuffle_pixels<true>);
  table.add("constant_pad_nd", constant_pad);
  table.add("reflection_pad1d reflection_pad2d reflection_pad3d", edge_pad<true>);
  table.add("replication_pad1d replication_pad2d replication_pad3d", edge_pad<false>);
  table.add("tril", triangle<true>);
  table.add("triu", triangle<false>);
  table.add("diag_embed diagonal_backward", embed_diagonal);
  table.add("slice_scatter", [](const Site& s) { return into_slice(s, s.tensor(0), s.tensor(1)); });
  table.add("slice_backward", [](const Site& s) { return into_slice(s, s.zeros(), s.tensor(0)); });
  table.add("select_scatter", [](const Site& s) { return into_layer(s, s.tensor(0), s.tensor(1)); });
  table.add("select_backward", [](const Site& s) { return into_layer(s, s.zeros(), s.tensor(0)); });
}

}  // namespace flyback
