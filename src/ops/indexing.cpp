#include "ops/indexing.h"

#include <algorithm>

#include "ops/table.h"

namespace flyback {
namespace {

struct Checked {
  std::vector<Expr> at;
  std::vector<NodeId> checks;
};

// `first` is the operand position that the first check will have.
Checked check(const Places& places, Value x, int first) {
  require(!is_empty(x.sizes()), "it indexes an empty tensor");
  Checked checked{places.at, {}};
  for (const auto& [dim, index] : places.indexed) {
    require(index.dtype() == DType::Int64 || index.dtype() == DType::Int32, "an index is a mask or not an integer");
    const Value spread = broadcast(cast(index, DType::Int64), places.sizes);
    checked.at[dim] = Expr::loaded(first++, x.size(dim));
    checked.checks.push_back(x.builder().check_index(spread.id(), x.size(dim), places.wraps));
  }
  return checked;
}

template <Places (*places)(const Site&, Value)>
Value read(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  return reshape(gather(x, places(s, x)), s.shape());
}

Value take(const Site& s) {
  const Value x = flatten(s.tensor(0));
  return gather(x, flat_places(s.tensor(1)));
}

Value masked_index(const Site& s) {
  const Value x = s.tensor(0);
  const Value fill = s.checked("fill", x.dtype());
  if (is_empty(x.sizes())) return broadcast(fill, s.shape());
  return where(s.tensor("mask"), gather(x, clamped(advanced(s, x, "indices"), x)), fill);
}

}  // namespace

Value flatten(Value x) { return reshape(x, {product(x.sizes())}); }

Value with_a_dim(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

Places replacing(Value x, int dim, Value index) {
  Places places;
  places.sizes = x.sizes();
  places.sizes.insert(places.sizes.erase(places.sizes.begin() + dim), index.sizes().begin(), index.sizes().end());
  places.at = coordinates(places.sizes);
  places.at.insert(places.at.erase(places.at.begin() + dim, places.at.begin() + dim + index.rank()), 0);
  Shape padded = index.sizes();
  padded.resize(padded.size() + x.rank() - 1 - dim, 1);
  places.indexed = {{dim, reshape(index, padded)}};
  return places;
}

Places slices(const Site& s, Value x) { return replacing(x, s.dim(1, x.rank()), with_a_dim(s.tensor(2))); }

Places elements(const Site& s, Value x) {
  const Value index = with_a_dim(s.tensor(2));
  require(index.rank() == x.rank() || is_empty(index.sizes()), "its index differs in rank");
  return {index.sizes(), coordinates(index.sizes()), {{s.dim(1, x.rank()), index}}, false};
}

Places advanced(const Site& s, Value x, Key key) {
  Places places;
  places.wraps = true;
  Shape common;
  const Argument::List& indices = s.list(key);
  require(std::ssize(indices) <= x.rank(), "it has too many indices");
  for (int dim = 0; dim < std::ssize(indices); ++dim) {
    if (std::holds_alternative<std::monostate>(indices[dim].value)) continue;
    const Value index = s.tensor_of(indices[dim]);
    require(index.dtype() != DType::Bool && index.dtype() != DType::UInt8, "it indexes by a mask");
    places.indexed.push_back({dim, index});
    common = common_shape(common, index.sizes());
  }
  require(!places.indexed.empty(), "it has no index");
  const int first = places.indexed.front().dim;
  const int lead = places.indexed.back().dim - first + 1 == std::ssize(places.indexed) ? first : 0;

  Dims kept = dim_range(0, x.rank());
  for (const auto& indexed : places.indexed) std::erase(kept, indexed.dim);
  for (int dim : kept) places.sizes.push_back(x.size(dim));
  places.sizes.insert(places.sizes.begin() + lead, common.begin(), common.end());
  const std::vector<Expr> axes = coordinates(places.sizes);
  places.at.resize(x.sizes().size());
  for (int k = 0; k < std::ssize(kept); ++k) places.at[kept[k]] = axes[k < lead ? k : k + std::ssize(common)];
  for (auto& indexed : places.indexed) {
    Shape padded = indexed.index.sizes();
    padded.resize(padded.size() + kept.size() - lead, 1);
    indexed.index = reshape(indexed.index, padded);
  }
  return places;
}

Places flat_places(Value index) {
  require(index.dtype() == DType::Int64, "its index is not int64");
  return {index.sizes(), {0}, {{0, index}}, true};
}

Places clamped(Places places, Value x) {
  for (auto& [dim, index] : places.indexed) {
    require(index.dtype() == DType::Int64 || index.dtype() == DType::Int32, "an index is not an integer");
    index = cast(index, DType::Int64);
    index = minimum(maximum(index, number(index, -x.size(dim))), number(index, x.size(dim) - 1));
  }
  return places;
}

Value gather(Value x, const Places& places) {
  if (is_empty(places.sizes)) return full(x, 0, places.sizes);
  const Checked checked = check(places, x, 1);
  return x.with(x.builder().view(x.id(), places.sizes, checked.at, checked.checks));
}

Value scatter(Value base, const Places& places, Value values, std::optional<Reduction> reduction) {
  require(values.dtype() == base.dtype(), "its source differs in dtype");
  if (is_empty(places.sizes)) return base;
  const Checked checked = check(places, base, 2);
  const DType dtype = base.dtype();
  DType wide = reduction ? compute_type(dtype) : dtype;
  if (reduction && dtype == DType::Bool) {
    wide = DType::Int32;
    if (reduction == Reduction::Sum) reduction = Reduction::Max;
  }
  const Value result = base.with(
      base.builder().scatter(promote(base, wide).id(), broadcast(promote(values, wide), places.sizes).id(), checked.at,
                             checked.checks, reduction.has_value(), reduction.value_or(Reduction::Sum)));
  return is_float(dtype) ? narrow(result, dtype) : cast(result, dtype);
}

void add_indexing(Table& table) {
  table.add("embedding", [](const Site& s) { return gather(s.tensor(0), replacing(s.tensor(0), 0, s.tensor(1))); });
  table.add("index_select", read<slices>);
  table.add("gather", read<elements>);
  table.add("index.Tensor _unsafe_index.Tensor",
            [](const Site& s) { return gather(s.tensor(0), advanced(s, s.tensor(0), 1)); });
  table.add("take", take);
  table.add("_unsafe_masked_index", masked_index);
}

}  // namespace flyback
