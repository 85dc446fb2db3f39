// The ops that write into a copy of a tensor, at places that indices, a mask or strides give.
#include <algorithm>
#include <optional>

#include "ops/indexing.h"
#include "ops/scans.h"
#include "ops/table.h"

namespace flyback {
namespace {

bool wants_fixed_order(const Site& s) { return s.on_gpu() && s.tensors().aten().deterministic; }

// A scatter that keeps to deterministic mode.
Value write(const Site& s, Value base, const Places& places, Value values, std::optional<Reduction> reduction) {
  if (wants_fixed_order(s) && !is_empty(places.sizes)) {
    const bool may_repeat =
        std::ranges::any_of(places.indexed, [](const auto& i) { return product(i.index.sizes()) != 1; });
    const bool rounds = is_float(base.dtype()) && (reduction == Reduction::Sum || reduction == Reduction::Prod);
    const bool depends_on_order = reduction ? rounds : product(values.sizes()) != 1;
    require(!may_repeat || !depends_on_order, "its result would depend on the order of threads");
  }
  return scatter(base, places, values, reduction);
}

std::optional<Reduction> sum_if(bool accumulates) { return accumulates ? std::optional(Reduction::Sum) : std::nullopt; }

// How often each element of a tensor is named, added to `start`.
Value count_writes(Value start, const Places& places) {
  return scatter(start, places, full(start, 1, {}), Reduction::Sum);
}

Value floor_divide(Value a, Value b) {
  const Value rest = apply(Op::Rem, {a, b});
  return a / b - cast(ne(rest, 0) & ((rest < 0) ^ (b < 0)), a.dtype());
}

Reduction reduction_named(std::string_view name) {
  if (name == "sum" || name == "mean") return Reduction::Sum;
  if (name == "prod") return Reduction::Prod;
  if (name == "amin") return Reduction::Min;
  require(name == "amax", "its reduction is not known");
  return Reduction::Max;
}

// For scatter_reduce and index_reduce.
Value reduce_into(const Site& s, Value x, const Places& places, Value values) {
  const Reduction reduction = reduction_named(s.text("reduce"));
  const bool includes_self = s.flag("include_self");
  const DType dtype = x.dtype();
  require(dtype != DType::Bool || !s.on_gpu(), "PyTorch has no GPU kernel for it in bool");
  if (!includes_self) x = scatter(x, places, s.constant(identity(reduction, dtype), dtype));
  const Value total = write(s, x, places, values, reduction);
  if (s.text("reduce") != "mean") return reshape(total, s.shape());

  require(dtype != DType::Bool, "it averages bools");
  const Value start = s.constant(std::int64_t{includes_self ? 1 : 0}, DType::Int64, x.sizes());
  // Eager counts in the tensor's own type, so a short integer wraps.
  const Value count = cast(count_writes(start, places), math_type(dtype));
  const Value divisor = where(eq(count, 0), 1, count);
  return reshape(is_float(dtype) ? widen(total) / divisor : floor_divide(total, divisor), s.shape());
}

// Tracing leaves the shapes of these ops' sources unchecked, so two symbols that should agree may not.
Value slice_source(const Site& s, const Places& places) {
  require(s.tensor(2).rank() <= 1, "its index is not a vector");
  const Value source = with_a_dim(s.tensor(3));
  require(source.sizes() == places.sizes, "its source may differ in shape");
  return source;
}

// The same holds for values that broadcast.
Value fitting(Value values, const Shape& sizes) {
  auto fits = [](const Expr& from, const Expr& to) { return from == 1 || from == to; };
  require(values.sizes().size() <= sizes.size() &&
              std::equal(values.sizes().rbegin(), values.sizes().rend(), sizes.rbegin(), fits),
          "its values may not broadcast");
  return values;
}

// The source may be larger than the index.
Value element_source(const Site& s, Value x, const Places& places) {
  if (!s.is_tensor(3)) return s.checked(3, x.dtype());
  const Value source = with_a_dim(s.tensor(3));
  if (is_empty(places.sizes)) return source;
  require(source.rank() == x.rank(), "its source differs in rank");
  return view(source, places.sizes, coordinates(places.sizes));
}

Value write_elements(const Site& s, std::optional<Reduction> reduction) {
  const Value x = with_a_dim(s.tensor(0));
  const Places places = elements(s, x);
  return reshape(write(s, x, places, element_source(s, x, places), reduction), s.shape());
}

Value add_or_multiply_elements(const Site& s) {
  const bool adds = s.text("reduce") == "add";
  require(adds || s.text("reduce") == "multiply", "its reduction is not known");
  require(adds || !s.on_gpu() || is_float(s.dtype()), "PyTorch has no GPU kernel for it in integers");
  require(adds || !wants_fixed_order(s), "PyTorch has no deterministic kernel for it");
  return write_elements(s, adds ? Reduction::Sum : Reduction::Prod);
}

Value scatter_reduce(const Site& s) {
  require(s.text("reduce") != "prod" || !wants_fixed_order(s), "PyTorch has no deterministic kernel for it");
  const Value x = with_a_dim(s.tensor(0));
  const Places places = elements(s, x);
  return reduce_into(s, x, places, element_source(s, x, places));
}

Value index_reduce(const Site& s) {
  require(s.text("reduce") != "sum", "its reduction is not known");
  require(s.dtype() != DType::Bool, "it reduces bools");
  require(!wants_fixed_order(s), "PyTorch has no deterministic kernel for it");
  const Value x = with_a_dim(s.tensor(0));
  const Places places = slices(s, x);
  return reduce_into(s, x, places, slice_source(s, places));
}

Value index_copy(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  const Places places = slices(s, x);
  return reshape(write(s, x, places, slice_source(s, places), std::nullopt), s.shape());
}

Value index_add(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  const Places places = slices(s, x);
  const Value source = slice_source(s, places);
  require(source.dtype() == x.dtype(), "its source differs in dtype");
  const Value values = s.equals("alpha", 1) ? source : narrow(s.math(3) * s.math("alpha"), s.dtype());
  return reshape(write(s, x, places, values, Reduction::Sum), s.shape());
}

Value index_fill(const Site& s) {
  const Value x = with_a_dim(s.tensor(0));
  Places places = slices(s, x);
  places.wraps = true;
  return reshape(scatter(x, places, s.checked(3, x.dtype())), s.shape());
}

Value put(const Site& s) {
  const bool accumulates = s.flag("accumulate");
  require(!s.tensors().aten().deterministic || (accumulates && !s.on_gpu()),
          "PyTorch has no deterministic kernel for it");
  const Value index = s.tensor(1);
  require(product(s.tensor(2).sizes()) == product(index.sizes()), "its source may differ in size");
  const Value source = reshape(s.tensor(2), index.sizes());
  return reshape(scatter(flatten(s.tensor(0)), flat_places(index), source, sum_if(accumulates)), s.shape());
}

// For each element of a mask, in row-major order, how many are set up to and including it.
Value running_count(Value mask) { return scan(Reduction::Sum, cast(flatten(mask), DType::Int64), 0); }

// A source with too few elements fails the index check.
Value masked_scatter(const Site& s) {
  const Value x = s.tensor(0);
  require(s.tensor(1).dtype() == DType::Bool, "its mask is not bool");
  const Value mask = broadcast(s.tensor(1), s.shape());
  const Value source = flatten(s.tensor(2));
  require(proves_le(1, source.size(0)), "its source may be empty");
  const Value index = where(mask, reshape(running_count(mask), s.shape()) - 1, 0);
  return where(mask, gather(source, flat_places(index)), x);
}

// The elements that the mask leaves out all go to one spare place at the end.
Value masked_scatter_backward(const Site& s) {
  const Value gradient = s.tensor(0);
  require(s.tensor(1).dtype() == DType::Bool, "its mask is not bool");
  const Value mask = flatten(broadcast(s.tensor(1), gradient.sizes()));
  const Expr count = product(s.shape());
  const Value index = where(mask, running_count(mask) - 1, s.index(count));
  const Value packed = scatter(full(gradient, 0, {count + 1}), flat_places(index), flatten(gradient));
  return reshape(view(packed, {count}, coordinates({count})), s.shape());
}

Value without_leading_ones(Value values, std::size_t rank) {
  while (values.sizes().size() > rank && values.size(0) == 1) {
    values = reshape(values, {values.sizes().begin() + 1, values.sizes().end()});
  }
  return values;
}

// x[:, mask] = values, where the mask starts at the dim `lead`. In the values, one dim stands for all of the mask's.
Value put_by_mask(const Site& s, Value x, Value mask, int lead) {
  require(
      lead + mask.rank() <= x.rank() && std::equal(mask.sizes().begin(), mask.sizes().end(), x.sizes().begin() + lead),
      "its mask differs in shape");
  Shape sizes(x.sizes().size() - mask.rank() + 1, 1);
  Value values = without_leading_ones(s.tensor(2), sizes.size());
  require(values.sizes().size() <= sizes.size(), "its values have too many dims");
  std::ranges::copy_backward(values.sizes(), sizes.end());
  values = reshape(values, sizes);

  const Expr given = sizes[lead];
  if (given == 1) {
    sizes.insert(sizes.erase(sizes.begin() + lead), mask.sizes().size(), 1);
    values = reshape(values, sizes);
  } else {
    require(proves_le(2, given) && !is_empty(mask.sizes()), "it may have one value or none for its mask");
    // The wrong number of values fails the index check.
    const Value counts = running_count(mask);
    const Value is_wrong = ne(view(counts, {}, {counts.size(0) - 1}), s.index(given));
    const Value index = where(is_wrong, -1, maximum(counts - 1, 0));
    values = gather(values, replacing(values, lead, reshape(index, mask.sizes())));
  }
  values = broadcast(fitting(values, x.sizes()), x.sizes());
  Shape padded = mask.sizes();
  padded.resize(x.sizes().size() - lead, 1);
  return where(reshape(mask, padded), s.flag("accumulate") ? x + values : values, x);
}

Value index_put(const Site& s) {
  const Value x = s.tensor(0);
  const Argument::List& indices = s.list(1);
  auto is_none = [](const Argument& index) { return std::holds_alternative<std::monostate>(index.value); };
  const auto given = std::ranges::find_if_not(indices, is_none);
  if (given != indices.end() && std::all_of(given + 1, indices.end(), is_none)) {
    const Value index = s.tensor_of(*given);
    if (index.dtype() == DType::Bool) return put_by_mask(s, x, index, static_cast<int>(given - indices.begin()));
  }
  const Places places = advanced(s, x, 1);
  const Value values = fitting(without_leading_ones(s.tensor(2), places.sizes.size()), places.sizes);
  return write(s, x, places, values, sum_if(s.flag("accumulate")));
}

Value masked_index_add(const Site& s) {
  const Value x = s.tensor(0);
  const Places places = clamped(advanced(s, x, "indices"), x);
  const Value values = where(s.tensor("mask"), s.tensor("values"), 0);
  return write(s, x, places, without_leading_ones(values, places.sizes.size()), Reduction::Sum);
}

Value embedding_backward(const Site& s) {
  const Value base = s.zeros();
  const Places places = replacing(base, 0, s.tensor(1));
  const Value index = places.indexed[0].index;
  Value gradient = s.tensor(0);
  if (s.flag("scale_grad_by_freq")) {
    const Places rows{index.sizes(), {0}, {{0, index}}, false};
    const Value counts = count_writes(s.constant(std::int64_t{0}, DType::Int64, {base.size(0)}), rows);
    gradient = narrow(widen(gradient) / cast(gather(counts, rows), math_type(s.dtype())), s.dtype());
  }
  if (!s.equals("padding_idx", -1)) gradient = where(eq(index, s.operand("padding_idx", index.dtype())), 0, gradient);
  return write(s, base, places, gradient, Reduction::Sum);
}

// Marks where each run ends, and counts the marks. Counts that are negative or have the wrong sum fail the index check.
Value repeated_positions(const Site& s) {
  const Value counts = cast(s.tensor(0), DType::Int64);
  require(counts.rank() == 1 && proves_le(1, counts.size(0)), "its counts may be empty");
  const Expr& total = s.shape()[0];
  const Value ends = scan(Reduction::Sum, counts, 0);
  const Value is_wrong = (counts < 0) | ne(view(ends, {}, {counts.size(0) - 1}), s.index(total));
  const Places places{counts.sizes(), {0}, {{0, where(is_wrong, -1, ends)}}, false};
  const Value marks = count_writes(full(counts, 0, {total + 1}), places);
  return cast(scan(Reduction::Sum, view(marks, {total}, coordinates({total})), 0), s.dtype());
}

Value diagonal_scatter(const Site& s) {
  const Value x = s.tensor(0);
  const Value source = cast(s.tensor(1), x.dtype());
  const int rows = s.dim("dim1", x.rank());
  const int columns = s.dim("dim2", x.rank());
  require(rows != columns && source.rank() == x.rank() - 1, "its source is not shaped as a diagonal");
  const Expr offset = s.size("offset");
  const std::vector<Expr> axes = coordinates(source.sizes());
  std::vector<Expr> at;
  for (int dim = 0, kept = 0; dim < x.rank(); ++dim) {
    const bool is_diagonal = dim == rows || dim == columns;
    at.push_back(is_diagonal ? axes.back() + max(dim == rows ? -offset : offset, 0) : axes[kept++]);
  }
  return scatter(x, {source.sizes(), at, {}, false}, source);
}

bool names_each_place_once(const Layout& layout) {
  const std::vector<int> order = stride_order(layout.strides);
  Expr span = 1;
  for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
    if (layout.sizes[*dim] != 1 && !proves_le(span, layout.strides[*dim])) return false;
    span += (layout.sizes[*dim] - 1) * layout.strides[*dim];
  }
  return true;
}

Value as_strided_scatter(const Site& s) {
  const Value x = s.tensor(0);
  const Layout& whole = s.meta(0).layout;
  Layout part{s.sizes("size"), s.sizes("stride"), 0};
  if (is_empty(part.sizes)) return x;
  if (s.has("storage_offset")) {
    require(!s.tensors().is_borrowed(s.tensors().root_of(s.value_of(0))), "it names an offset in an input's storage");
    part.offset = s.size("storage_offset") - whole.offset;
  }
  require(part.sizes.size() == part.strides.size() && names_each_place_once(part),
          "the elements it writes may overlap");
  require(is_dense(whole) && proves_le(0, part.offset) &&
              proves_le(part.offset + span_of({part.sizes, part.strides, 0}), product(whole.sizes)),
          "it may reach outside its operand");
  const Places places{part.sizes, {address(part, coordinates(part.sizes))}, {}, false};
  const Value memory = scatter(flatten(permute(x, stride_order(whole.strides))), places, cast(s.tensor(1), x.dtype()));
  return view(memory, x.sizes(), {address({x.sizes(), whole.strides, 0}, coordinates(x.sizes()))});
}

}  // namespace

void add_scatters(Table& table) {
  table.add("scatter.src scatter.value", [](const Site& s) { return write_elements(s, std::nullopt); });
  table.add("scatter_add", [](const Site& s) { return write_elements(s, Reduction::Sum); });
  table.add("scatter.reduce scatter.value_reduce", add_or_multiply_elements);
  table.add("scatter_reduce.two", scatter_reduce);
  table.add("index_reduce", index_reduce);
  table.add("index_copy", index_copy);
  table.add("index_add", index_add);
  table.add("index_fill.int_Scalar index_fill.int_Tensor", index_fill);
  table.add("index_put _unsafe_index_put", index_put);
  table.add("_unsafe_masked_index_put_accumulate", masked_index_add);
  table.add("put", put);
  table.add("masked_scatter", masked_scatter);
  table.add("masked_scatter_backward", masked_scatter_backward);
  table.add("diagonal_scatter", diagonal_scatter);
  table.add("as_strided_scatter", as_strided_scatter);
  table.add("repeat_interleave.Tensor", repeated_positions);
  table.add("embedding_dense_backward", embedding_backward);
}

}  // namespace flyback
