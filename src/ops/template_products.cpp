#include "ops/template_products.h"

#include <string_view>
#include <utility>

#include "ops/matmul.h"
#include "ops/table.h"
#include "ops/tma_operands.h"

namespace flyback {
namespace {

constexpr std::string_view kTemplateOp = "flyback.template_product";
// Positions in its call.
enum Position : std::uint8_t { kA, kB, kBias, kScalesA, kScalesB, kGroupEnds, kSumsInFloat32 };

// The dim that a traced matrix's memory runs along, where PyTorch's own kernels would take it.
int inner_dim(const Site& s, int position) {
  const AtenValue& meta = s.meta(position);
  const Layout& layout = meta.layout;
  const int last = static_cast<int>(layout.sizes.size()) - 1;
  const int elements = 16 / bytes_of(meta.dtype);
  for (const auto& [inner, outer] : {std::pair(last, last - 1), std::pair(last - 1, last)}) {
    if (layout.strides[inner] == 1 && is_multiple(layout.sizes[inner], elements) &&
        is_multiple(layout.strides[outer], elements) && proves_le(layout.sizes[inner], layout.strides[outer])) {
      return inner;
    }
  }
  decline("an operand's rows are not aligned to 16 bytes");
}

TensorRef operand(const Site& s, int position) {
  const Value x = s.tensor(position);
  return place_for_tma(s, x, x.builder().placement(x.id()), inner_dim(s, position));
}

TensorRef contiguous(const Site& s, Value x) { return s.tensors().place(x.id(), contiguous_strides(x.sizes())); }

// The operands, once the op is known to be one that PyTorch would take too.
Product read_operands(const Site& s) {
  require(s.on_gpu() && s.tensors().templates() != Templates::Never, "only Hopper's template has this product");
  require(is_half(s.dtype()), "its result is not of a half-precision type");
  const Shape& a = s.meta(0).layout.sizes;
  const Shape& b = s.meta(1).layout.sizes;
  require(a.size() >= 2 && a.size() <= b.size() && b.size() <= 3, "its groups do not divide the rows of its result");
  require(a.back() == b[b.size() - 2] && (a.size() == 2 || a[0] == b[0]), "its operands' sizes may not agree");
  require(proves_le(1, a.back()) && (b.size() == 2 || proves_le(1, b[0])), "it may have nothing to multiply");
  require(is_multiple(b.back(), 16 / bytes_of(s.meta(1).dtype)), "the rows of its result are not aligned");
  require(!s.has("scale_result"), "it scales its result");
  Product product;
  product.a = operand(s, 0);
  product.b = operand(s, 1);
  return product;
}

// An offset that falls, or passes the last row, is reported as an index out of range.
TensorRef checked_group_ends(const Site& s) {
  const Value offsets = s.tensor("offs");
  const Shape& sizes = offsets.sizes();
  require(offsets.dtype() == DType::Int32 && sizes == Shape{s.meta(1).layout.sizes[0]},
          "it has not one int32 offset for each group");
  const Value ends = cast(offsets, DType::Int64);
  const Expr before = coordinates(sizes)[0] - 1;
  const Value starts = view_or(ends, {before}, before, full(ends, 0, sizes));
  const NodeId checked = s.builder().check_index(where(starts <= ends, ends, -1).id(), s.shape()[0] + 1, false);
  return contiguous(s, cast(ends.with(checked), DType::Int32));
}

void read_groups(const Site& s, Product& product) {
  require(!s.has("bias") && product.b.layout.sizes.size() == 3, "it has a bias, or no groups");
  require(s.has("offs") == (product.a.layout.sizes.size() == 2), "its offsets do not suit its operands");
  if (s.has("offs")) product.group_ends = checked_group_ends(s);
}

// The shapes are those that scales for rows and columns must have.
void read_scales(const Site& s, Product& product, const Shape& of_rows, const Shape& of_columns, bool may_be_single) {
  const DType a = s.meta(0).dtype;
  const DType b = s.meta(1).dtype;
  require(is_float8(a) && is_float8(b) && (a == DType::Float8E4M3 || b == DType::Float8E4M3),
          "the tensor cores have no product of these types");
  require(product.a.layout.strides.back() == 1 && product.b.layout.strides.back() != 1,
          "its operands do not run along the contracted dim");
  const auto fits = [&](const char* name, const Shape& sizes) {
    return s.meta(name).layout.sizes == sizes &&
           same_places(s.meta(name).layout, {sizes, contiguous_strides(sizes), s.meta(name).layout.offset});
  };
  const Value left = s.tensor("scale_a");
  const Value right = s.tensor("scale_b");
  const bool are_single = may_be_single && flyback::product(left.sizes()) == 1 && flyback::product(right.sizes()) == 1;
  const bool are_of_rows =
      fits("scale_a", of_rows) && fits("scale_b", of_columns) && s.dtype() == DType::BFloat16 && b == DType::Float8E4M3;
  const auto is_plain = [&](Value x) { return x.dtype() == DType::Float32 && x.node().device == Device::Cuda; };
  require(is_plain(left) && is_plain(right) && (are_single || are_of_rows),
          "it is scaled neither by tensor nor by row");
  product.scales_a = contiguous(s, are_single ? reshape(left, {}) : left);
  product.scales_b = contiguous(s, are_single ? reshape(right, {}) : right);
  product.sums_in_float32 = !s.flag("use_fast_accum");
}

Value call_template(const Site& s, const Product& product) {
  GraphBuilder& builder = s.builder();
  HostCall call{builder.origin(), std::string(kTemplateOp), true, {}, {}};
  std::vector<NodeId> reads;
  for (const std::optional<TensorRef>& tensor : {std::optional(product.a), std::optional(product.b), product.bias,
                                                 product.scales_a, product.scales_b, product.group_ends}) {
    call.operands.push_back(tensor ? Operand(*tensor) : Operand());
    if (tensor) reads.push_back(tensor->buffer);
  }
  call.operands.emplace_back(Expr(product.sums_in_float32 ? 1 : 0));
  call.results = {{Binding::Kind::Tensor, builder.next_id() + 1, {}}};
  Shape sizes = product.a.layout.sizes;
  sizes.back() = product.b.layout.sizes.back();
  const Buffer out{s.dtype(), s.device(), {sizes, contiguous_strides(sizes), 0}};
  return {builder, builder.result(builder.call(std::move(call), s.device(), std::move(reads)), out)};
}

Value scaled_product(const Site& s) {
  Product product = read_operands(s);
  require(product.b.layout.sizes.size() == 2, "its operands are not matrices");
  read_scales(s, product, {s.shape()[0], 1}, {1, s.shape()[1]}, true);
  if (s.has("bias")) {
    const Value bias = s.tensor("bias");
    require(bias.dtype() == s.dtype() && bias.sizes() == Shape{s.shape()[1]}, "its bias is not a row of its result");
    product.bias = contiguous(s, bias);
  }
  return call_template(s, product);
}

Value grouped_product(const Site& s) {
  require(s.meta(0).dtype == s.dtype() && s.meta(1).dtype == s.dtype(), "it is not of one dtype");
  Product product = read_operands(s);
  read_groups(s, product);
  return product.group_ends ? call_template(s, product) : matrix_product(s, s.tensor(0), s.tensor(1));
}

Value scaled_grouped_product(const Site& s) {
  require(s.meta(0).dtype == DType::Float8E4M3, "the tensor cores have no product of these types");
  Product product = read_operands(s);
  read_groups(s, product);
  const Shape& a = product.a.layout.sizes;
  const Shape& b = product.b.layout.sizes;
  read_scales(s, product, {a.begin(), a.end() - 1}, {b[0], b[2]}, false);
  return call_template(s, product);
}

}  // namespace

std::optional<Product> as_template_product(const HostCall& call) {
  if (call.op != kTemplateOp) return std::nullopt;
  const auto tensor = [&](Position position) {
    const auto* found = std::get_if<TensorRef>(&call.operands[position]);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  };
  Shape sizes = tensor(kA)->layout.sizes;
  sizes.back() = tensor(kB)->layout.sizes.back();
  const TensorRef out{call.results[0].buffer, {sizes, contiguous_strides(sizes), 0}};
  return Product{{out, *tensor(kA), *tensor(kB), tensor(kBias)},
                 tensor(kScalesA),
                 tensor(kScalesB),
                 std::get<Expr>(call.operands[kSumsInFloat32]) == 1,
                 tensor(kGroupEnds)};
}

void add_template_products(Table& table) {
  table.add("_scaled_mm", scaled_product);
  table.add("_grouped_mm", grouped_product);
  table.add("_scaled_grouped_mm", scaled_grouped_product);
}

}  // namespace flyback
