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

enum class Write : std::uint8_t { Overwrite, Fill /* every value is the same */, Accumulate };

Value scatter(const Site& s, Value base, const Places& places, Value values, Write write) {
  require(values.dtype() == base.dtype(), "its source differs in dtype");
  if (is_empty(places.sizes)) return base;
  if (s.on_gpu() && s.tensors().aten().deterministic) {
    const bool may_repeat =
        std::ranges::any_of(places.indexed, [](const auto& i) { return product(i.index.sizes()) != 1; });
    const bool depends_on_order = write == Write::Overwrite || (write == Write::Accumulate && is_float(base.dtype()));
    require(!may_repeat || !depends_on_order, "its result would depend on the order of threads");
  }
  const Checked checked = check(places, base, 2);
  const DType dtype = base.dtype();
  const bool accumulates = write == Write::Accumulate;
  const DType wide = !accumulates ? dtype : dtype == DType::Bool ? DType::Int64 : compute_type(dtype);
  const Value result =
      base.with(s.builder().scatter(promote(base, wide).id(), broadcast(promote(values, wide), places.sizes).id(),
                                    checked.at, checked.checks, accumulates));
  return is_float(dtype) ? narrow(result, dtype) : cast(result, dtype);
}

Value with_a_dim(Value x) { return x.rank() == 0 ? reshape(x, {1}) : x; }

// The dims of `index` take the place of one dim of `x`.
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

// For the ops whose arguments start (self, dim, index) and take whole slices.
Places slices(const Site& s, Value x) { return replacing(x, s.dim(1, x.rank()), with_a_dim(s.tensor(2))); }

// For those that take an element for each index.
Places elements(const Site& s, Value x) {
  const Value index = with_a_dim(s.tensor(2));
  require(index.rank() == x.rank(), "its index differs in rank");
  return {index.sizes(), coordinates(index.sizes()), {{s.dim(1, x.rank()), index}}, false};
}

// NumPy's rule: the indices broadcast together, and their dims stay in place if they are adjacent or else go first.
Places advanced(const Site& s, Value x) {
  Places places;
  places.wraps = true;
  Shape common;
  const Argument::List& indices = s.list(1);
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

template <Places (*places)(const Site&, Value)>
Value read(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  return reshape(gather(x, places(s, x)), s.shape());
}

// x[:, mask] = scalar
std::optional<Value> masked_put(const Site& s, Value x, Value values) {
  const Argument::List& indices = s.list(1);
  auto is_none = [](const Argument& index) { return std::holds_alternative<std::monostate>(index.value); };
  const auto given = std::ranges::find_if_not(indices, is_none);
  if (given == indices.end() || !std::all_of(given + 1, indices.end(), is_none)) return std::nullopt;
  const Value mask = s.tensor_of(*given);
  if (mask.dtype() != DType::Bool || product(values.sizes()) != 1) return std::nullopt;
  const auto lead = given - indices.begin();
  require(
      lead + mask.rank() <= x.rank() && std::equal(mask.sizes().begin(), mask.sizes().end(), x.sizes().begin() + lead),
      "its mask differs in shape");
  Shape padded = mask.sizes();
  padded.resize(x.sizes().size() - lead, 1);
  const Value scalar = reshape(values, {});
  return where(reshape(mask, padded), s.flag("accumulate") ? x + scalar : scalar, x);
}

Value index_put(const Site& s) {
  const Value x = s.tensor(0);
  Value values = s.tensor(2);
  if (std::optional<Value> filled = masked_put(s, x, values)) return *filled;
  const Places places = advanced(s, x);
  while (values.sizes().size() > places.sizes.size() && values.size(0) == 1) {
    values = reshape(values, {values.sizes().begin() + 1, values.sizes().end()});
  }
  const Write plain = product(values.sizes()) == 1 ? Write::Fill : Write::Overwrite;
  return scatter(s, x, places, values, s.flag("accumulate") ? Write::Accumulate : plain);
}

Value write_elements(const Site& s, bool accumulates) {
  const Value x = with_a_dim(s.tensor(0));
  const Places places = elements(s, x);
  Value values = s.is_tensor(3) ? with_a_dim(s.tensor(3)) : s.checked(3, x.dtype());
  if (s.is_tensor(3)) {
    // The source may be larger than the index.
    require(values.rank() == x.rank(), "its source differs in rank");
    values = view(values, places.sizes, coordinates(places.sizes));
  }
  const Write plain = s.is_tensor(3) ? Write::Overwrite : Write::Fill;
  return reshape(scatter(s, x, places, values, accumulates ? Write::Accumulate : plain), s.shape());
}

Value index_copy(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  return reshape(scatter(s, x, slices(s, x), s.tensor(3), Write::Overwrite), s.shape());
}

Value index_add(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  const Value values = s.equals("alpha", 1) ? s.tensor(3) : narrow(s.math(3) * s.math("alpha"), s.dtype());
  return reshape(scatter(s, x, slices(s, x), values, Write::Accumulate), s.shape());
}

Value index_fill(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  Places places = slices(s, x);
  places.wraps = true;
  return reshape(scatter(s, x, places, s.checked(3, x.dtype()), Write::Fill), s.shape());
}

Value embedding_backward(const Site& s) {
  require(!s.flag("scale_grad_by_freq"), "it scales by frequency");
  const Value base = s.zeros();
  const Places places = replacing(base, 0, s.tensor(1));
  Value gradient = s.tensor(0);
  if (!s.equals("padding_idx", -1)) {
    const Value index = places.indexed[0].index;
    gradient = where(eq(index, s.operand("padding_idx", index.dtype())), 0, gradient);
  }
  return scatter(s, base, places, gradient, Write::Accumulate);
}

// Marks where each run ends, and counts the marks. Counts that are negative or have the wrong sum fail the index check.
Value repeated_positions(const Site& s) {
  const Value counts = cast(s.tensor(0), DType::Int64);
  require(counts.rank() == 1 && proves_le(1, counts.size(0)), "its counts may be empty");
  const Expr& total = s.shape()[0];
  auto running_sum = [&](Value x) { return x.with(s.builder().scan(Reduction::Sum, x.id(), 0)); };
  const Value ends = running_sum(counts);
  const Value is_wrong = (counts < 0) | ne(view(ends, {}, {counts.size(0) - 1}), s.index(total));
  const Places places{counts.sizes(), {0}, {{0, where(is_wrong, -1, ends)}}, false};
  const Value marks = scatter(s, full(counts, 0, {total + 1}), places, full(counts, 1, {}), Write::Accumulate);
  return cast(running_sum(view(marks, {total}, coordinates({total}))), s.dtype());
}

}  // namespace

Value gather(Value x, const Places& places) {
  if (is_empty(places.sizes)) return full(x, 0, places.sizes);
  const Checked checked = check(places, x, 1);
  return x.with(x.builder().view(x.id(), places.sizes, checked.at, checked.checks));
}

void add_indexing(Table& table) {
  table.add("embedding", [](const Site& s) { return gather(s.tensor(0), replacing(s.tensor(0), 0, s.tensor(1))); });
  table.add("index_select", read<slices>);
  table.add("gather", read<elements>);
  table.add("index.Tensor _unsafe_index.Tensor", read<advanced>);
  table.add("index_put _unsafe_index_put", index_put);
  table.add("scatter.src scatter.value", [](const Site& s) { return write_elements(s, false); });
  table.add("scatter_add", [](const Site& s) { return write_elements(s, true); });
  table.add("index_copy", index_copy);
  table.add("index_add", index_add);
  table.add("index_fill.int_Scalar index_fill.int_Tensor", index_fill);
  table.add("repeat_interleave.Tensor", repeated_positions);
  table.add("embedding_dense_backward", embedding_backward);
}

}  // namespace flyback
