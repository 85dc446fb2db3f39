#include "ops/matmul.h"

#include <algorithm>
#include <utility>

#include "ops/table.h"

namespace flyback {
namespace {

// A view this many times smaller than its root is stored alone.
constexpr std::int64_t kSmallViewRatio = 4;

constexpr std::int64_t kAlignment = 8;  // half-precision elements in 16 bytes

// The same places with strides that a MatMul accepts, if there are any. The stride of a dim of size 1 is free.
std::optional<Layout> as_matrix(Layout layout) {
  const std::size_t columns = layout.sizes.size() - 1;
  const std::size_t rows = columns - 1;
  for (const auto& [inner, outer] : {std::pair(columns, rows), std::pair(rows, columns)}) {
    if (layout.sizes[inner] != 1 && layout.strides[inner] != 1) continue;
    if (layout.sizes[outer] != 1 && !proves_le(layout.sizes[inner], layout.strides[outer])) continue;
    layout.strides[inner] = 1;
    if (layout.sizes[outer] == 1) layout.strides[outer] = layout.sizes[inner];
    return layout;
  }
  return std::nullopt;
}

std::optional<TensorRef> matrix_in_place(Value x) {
  const std::optional<TensorRef> found = x.builder().placement(x.id());
  if (!found) return std::nullopt;
  std::optional<Layout> layout = as_matrix(found->layout);
  if (!layout) return std::nullopt;
  return TensorRef{found->buffer, std::move(*layout)};
}

TensorRef stored_matrix(Value x, bool column_major) {
  Dims order = dim_range(0, x.rank());
  if (column_major) std::swap(order[x.rank() - 1], order[x.rank() - 2]);
  const NodeId store = x.builder().store(x.id(), dense_strides(x.sizes(), order));
  return {store, x.builder()[store].layout()};
}

TensorRef matrix_argument(const Site& s, int position) {
  const Value x = s.tensor(position);
  if (std::optional<TensorRef> found = matrix_in_place(x)) return *found;

  Tensors& tensors = s.tensors();
  const int value = s.value_of(position);
  const Layout& layout = tensors[value].layout;
  const Shape& whole = tensors[tensors.root_of(value)].layout.sizes;
  if (as_matrix(layout) && product(whole).hint() <= kSmallViewRatio * product(layout.sizes).hint()) {
    const TensorRef lent = tensors.lend(value);
    return {lent.buffer, *as_matrix(lent.layout)};
  }
  const std::int64_t row_stride = layout.strides[x.rank() - 2].hint();
  return stored_matrix(x, row_stride != 0 && row_stride < layout.strides.back().hint());
}

bool is_row_vector(Value bias, const Expr& columns) {
  return bias.rank() > 0 && bias.sizes().back() == columns && product(bias.sizes()) == columns;
}

void require_one_dtype(const Site& s, Value a, Value b) {
  require(a.dtype() == s.dtype() && b.dtype() == s.dtype(), "it is not of one dtype");
  require(is_float(s.dtype()) || (is_integer(s.dtype()) && !s.on_gpu()), "eager has no product of this dtype");
}

// For the types that no library multiplies.
Value multiply_by_reduction(Value a, Value b) {
  Shape left = a.sizes();
  Shape right = b.sizes();
  left.emplace_back(1);
  right.insert(right.end() - 2, 1);
  Shape sizes = a.sizes();
  sizes.back() = right.back();
  return reshape(sum(reshape(a, left) * reshape(b, right), {a.rank() - 1}), sizes);
}

// One row reads each element of `b` once, so a reduction is as quick as the library, and fuses with its neighbours.
Value multiply_row(Value a, Value b, std::optional<Value> bias) {
  const TensorRef row = matrix_in_memory(a);  // or it would be computed again for every column
  const Value result = multiply_by_reduction(widen(a.with(a.builder().strided(row.buffer, row.layout))), widen(b));
  return bias ? result + widen(*bias) : result;
}

// Whether the result's long rows are all that keeps cuBLASLt from its fast kernels, as with an odd vocabulary. With
// more rows than this the runtime staggers them, which needs no copy. Hopper's template stores such rows itself.
bool needs_aligned_pieces(const Site& s, const Layout& a, const Layout& b) {
  constexpr std::int64_t kMostRows = 383;
  constexpr std::int64_t kFewestWeights = 1 << 22;
  const auto is_aligned = [](const Layout& matrix, int along) {
    return matrix.strides[along] == 1 && is_multiple(matrix.sizes[along], kAlignment) &&
           is_multiple(matrix.strides[1 - along], kAlignment);
  };
  const Expr& columns = b.sizes.back();
  return s.on_gpu() && s.tensors().templates() == Templates::Never && is_half(s.dtype()) && a.sizes.size() == 2 &&
         a.sizes[0].hint() <= kMostRows && columns.is_constant() && columns.constant() % kAlignment != 0 &&
         columns.constant() >= 512 * kAlignment && product(b.sizes).hint() >= kFewestWeights && is_aligned(a, 1) &&
         is_aligned(b, 0);
}

// Each piece is copied into place before the next is made, which bounds the memory. The last overlaps the one before.
Value multiply_in_pieces(const Site& s, const TensorRef& a, const TensorRef& b, std::optional<Value> bias) {
  constexpr std::int64_t kPieceElements = 1 << 21;
  const std::int64_t columns = b.layout.sizes[1].constant();
  const std::int64_t pieces = std::clamp<std::int64_t>(product(s.shape()).hint() / kPieceElements + 1, 2, 4);
  const std::int64_t width = (columns / (pieces * kAlignment) + 1) * kAlignment;
  GraphBuilder& builder = s.builder();
  NodeId whole = builder.undefined(s.dtype(), s.device(), s.shape());
  for (std::int64_t k = 0; k < pieces; ++k) {
    const std::int64_t start = std::min(k * width, columns - width);
    TensorRef part = b;
    part.layout.sizes[1] = width;
    part.layout.offset += part.layout.strides[1] * start;
    Value piece = call_matmul(s, a, part, std::nullopt);
    if (bias) {
      const Value addend = bias->with(builder.slice(along(*bias, 0, 1).id(), 0, start, width));
      piece = narrow(widen(piece) + widen(addend), s.dtype());
    }
    std::vector<Expr> at = coordinates(piece.sizes());
    at[1] += start;
    whole = builder.scatter(whole, piece.id(), std::move(at));
  }
  return {builder, whole};
}

// The very value that it is the transpose of, if there is one.
Value transposed_back(Value x) {
  if (x.node().kind == NodeKind::View) {
    const Value source = x.with(x.node().operands[0]);
    if (source.rank() == 2 && permute(source, {1, 0}).id() == x.id()) return source;
  }
  return permute(x, {1, 0});
}

// With zeros after its rows and columns, and still running the way that it did.
TensorRef padded_matrix(Value x, bool is_column_major, const Expr& rows, const Expr& columns) {
  // In this form, a product of the matrix and one of its transpose share the copy.
  Value lying = is_column_major ? transposed_back(x) : x;
  if (const std::optional<TensorRef> found = x.builder().placement(lying.id()))
    lying = x.with(x.builder().strided(found->buffer, found->layout));
  const Shape sizes = is_column_major ? Shape{columns, rows} : Shape{rows, columns};
  if (sizes == lying.sizes()) return matrix_in_memory(x);
  const std::vector<Expr> at = coordinates(sizes);
  std::vector<Expr> margins;
  for (const int dim : {0, 1}) {
    if (sizes[dim] != lying.size(dim)) margins.push_back(lying.size(dim) - 1 - at[dim]);
  }
  TensorRef padded = stored_matrix(view_or(lying, at, least_margin(margins), full(lying, 0, sizes)), false);
  return is_column_major ? transposed(std::move(padded)) : padded;
}

// The gradient of an odd vocabulary's logits is an operand with odd rows, which would get the library's slowest
// kernels. Nothing if no size needs padding, or the product is too small to pay for it.
std::optional<Value> multiply_padded(const Site& s, int first) {
  constexpr double kFewestMultiplies = 1U << 31;
  constexpr std::int64_t kShortestSide = 96;
  const Value a = s.tensor(first);
  const Value b = s.tensor(first + 1);
  if (!s.tensors().aten().is_backward || !s.on_gpu() || !is_half(s.dtype()) || a.rank() != 2) return std::nullopt;
  const Shape sides{a.size(0), a.size(1), b.size(1)};
  double multiplies = 1;
  for (const Expr& side : sides) multiplies *= side.hint() < kShortestSide ? 0 : static_cast<double>(side.hint());
  const bool a_is_across = s.meta(first).layout.strides[1] != 1;
  const bool b_is_across = s.meta(first + 1).layout.strides[1] != 1;
  Shape wide = sides;
  for (const int runs_along : {a_is_across ? 0 : 1, b_is_across ? 1 : 2}) {
    if (sides[runs_along].is_constant()) wide[runs_along] = ceil_div(sides[runs_along], kAlignment) * kAlignment;
  }
  if (multiplies < kFewestMultiplies || wide == sides) return std::nullopt;
  const TensorRef left = padded_matrix(a, a_is_across, wide[0], wide[1]);
  const Value whole = call_matmul(s, left, padded_matrix(b, b_is_across, wide[1], wide[2]), std::nullopt);
  return view(whole, s.shape(), coordinates(s.shape()));
}

// The product of the arguments at `first` and the next position.
Value multiply(const Site& s, int first, std::optional<Value> bias = std::nullopt) {
  const Value a = s.tensor(first);
  const Value b = s.tensor(first + 1);
  require_one_dtype(s, a, b);
  if (!is_float(s.dtype())) return bias ? multiply_by_reduction(a, b) + *bias : multiply_by_reduction(a, b);
  const Expr& depth = a.sizes().back();
  if (depth == 0 || depth == 1) {
    // The library adds to +0, so it never gives -0.
    const Value result = depth == 0 ? widen(s.zeros()) : widen(a) * widen(b) + 0.0;
    return bias ? result + widen(*bias) : result;
  }
  require(proves_le(1, depth), "its contracted size may be 0");
  if (library_type(s, s.dtype()) != s.dtype()) return matrix_product(s, a, b, bias);
  if (s.on_gpu() && a.rank() == 2 && a.size(0) == 1) return multiply_row(a, b, bias);
  if (const std::optional<Value> padded = bias ? std::nullopt : multiply_padded(s, first)) return *padded;
  const TensorRef left = matrix_argument(s, first);
  const TensorRef right = matrix_argument(s, first + 1);
  return (needs_aligned_pieces(s, left.layout, right.layout) ? multiply_in_pieces : call_matmul)(s, left, right, bias);
}

// beta * self + alpha * product, where a beta of 0 ignores self.
Value add_scaled(const Site& s, Value product) {
  require(!s.equals("alpha", 0), "its alpha is 0");
  const Value scaled = s.equals("alpha", 1) ? widen(product) : widen(product) * s.math("alpha");
  if (s.equals("beta", 0)) return scaled;
  require(s.is_number("beta"), "its beta is symbolic");
  return scaled + (s.equals("beta", 1) ? s.math(0) : s.math(0) * s.math("beta"));
}

Value addmm(const Site& s) {
  const Value bias = s.tensor(0);
  require(bias.dtype() == s.dtype(), "it is not of one dtype");
  if (s.equals("alpha", 1) && s.equals("beta", 1) && is_row_vector(bias, s.shape().back())) return multiply(s, 1, bias);
  return add_scaled(s, multiply(s, 1));
}

// A product with a vector reads each element once, so a reduction serves as well as the library.
Value times_vector(const Site& s, int first) {
  const Value a = s.tensor(first);
  require_one_dtype(s, a, s.tensor(first + 1));
  return reshape(sum(s.math(first) * s.math(first + 1), {a.rank() - 1}), s.shape());
}

Value add_outer_product(const Site& s) {
  require(s.dtype() != DType::Bool, "it multiplies bools");
  return add_scaled(s, along(s.math(1), 0, 2) * s.math(2));
}

}  // namespace

TensorRef matrix_in_memory(Value x) {
  if (std::optional<TensorRef> found = matrix_in_place(x)) return *found;
  return stored_matrix(x, false);
}

TensorRef transposed(TensorRef matrix) {
  std::ranges::reverse(matrix.layout.sizes);
  std::ranges::reverse(matrix.layout.strides);
  return matrix;
}

DType library_type(const Site& site, DType dtype) {
  return site.tensors().aten().standalone && !site.on_gpu() ? DType::Float32 : dtype;
}

Value matrix_product(const Site& site, Value a, Value b, std::optional<Value> bias) {
  const DType dtype = a.dtype();
  const DType inner = library_type(site, dtype);
  if (bytes_of(inner) < bytes_of(dtype))
    return bias ? multiply_by_reduction(a, b) + *bias : multiply_by_reduction(a, b);
  if (bias) bias = cast(*bias, inner);
  const TensorRef left = matrix_in_memory(cast(a, inner));
  return cast(call_matmul(site, left, matrix_in_memory(cast(b, inner)), bias), dtype);
}

Value call_matmul(const Site& site, const TensorRef& a, const TensorRef& b, std::optional<Value> bias) {
  GraphBuilder& builder = site.builder();
  MatMul call{{}, a, b, std::nullopt, site.tensors().aten().allow_tf32};
  Shape sizes = a.layout.sizes;
  sizes.back() = b.layout.sizes.back();
  // One size may have two forms.
  const std::size_t rank = sizes.size();
  call.b.layout.sizes[rank - 2] = a.layout.sizes.back();
  if (rank == 3) call.b.layout.sizes[0] = sizes[0];

  std::vector<NodeId> reads{a.buffer, b.buffer};
  if (bias) {
    call.bias = site.tensors().place(broadcast(along(*bias, 0, 1), {sizes.back()}).id(), {1});
    reads.push_back(call.bias->buffer);
  }
  const Buffer out{builder[a.buffer].dtype, site.device(), {sizes, contiguous_strides(sizes), 0}};
  call.out = {builder.next_id() + 1, out.layout};
  return {builder, builder.result(builder.call(std::move(call), site.device(), std::move(reads)), out)};
}

void add_matmul(Table& table) {
  table.add("mm bmm", [](const Site& s) { return multiply(s, 0); });
  table.add("addmm", addmm);
  table.add("baddbmm", [](const Site& s) { return add_scaled(s, multiply(s, 1)); });
  table.add("mv dot vdot", [](const Site& s) { return times_vector(s, 0); });
  table.add("addr", add_outer_product);
  table.add("addmv", [](const Site& s) { return add_scaled(s, times_vector(s, 1)); });
}

}  // namespace flyback
