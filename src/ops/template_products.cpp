#include "ops/template_products.h"

#include <string_view>
#include <utility>

#include "ops/matmul.h"
#include "ops/table.h"
#include "ops/tma_operands.h"

namespace flyback {
namespace {

constexpr std::string_view kTemplateOp = "flyback.template_product";
constexpr const char* kOtherScales = "it is scaled neither by tensor nor by row";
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
  const auto is_matrices = [](const Shape& x) { return x.size() == 2 || (x.size() == 3 && proves_le(1, x[0])); };
  require(is_matrices(a) && is_matrices(b) && proves_le(1, a.back()), "it may have nothing to multiply");
  require(a.back() == b[b.size() - 2] && (a.size() == 2 || b.size() == 2 || a[0] == b[0]),
          "its operands' sizes may not agree");
  require(is_multiple(b.back(), 16 / bytes_of(s.meta(1).dtype)), "the rows of its result are not aligned");
  require(!s.has("scale_result"), "it scales its result");
  Product product;
  product.a = operand(s, 0);
  product.b = operand(s, 1);
  return product;
}

// Of the whole result, which is contiguous.
Layout result_of(const Product& product) {
  const Shape& a = product.a.layout.sizes;
  Shape sizes{a[a.size() - 2], product.b.layout.sizes.back()};
  if (product.groups() == Groups::OfDepth) sizes.insert(sizes.begin(), product.group_ends->layout.sizes[0]);
  if (product.groups() == Groups::None && a.size() == 3) sizes.insert(sizes.begin(), a[0]);
  return {sizes, contiguous_strides(sizes), 0};
}

// What the offsets of groups may be.
struct Cuts {
  Expr last;
  int start_multiple = 1;
  int end_multiple = 1;
};

// TMA and the epilogue's vectors reach only whole runs of 16 bytes.
Cuts cuts_of(const Site& s, const Product& product) {
  const Layout& a = product.a.layout;
  const Layout& b = product.b.layout;
  if (b.sizes.size() == 3) return {a.sizes[0]};
  if (a.sizes.size() == 3) return {b.sizes[1], 16 / bytes_of(s.dtype())};
  const bool runs_along_depth = a.strides[1] == 1 || b.strides[0] == 1;
  return {a.sizes[1], 1, runs_along_depth ? 16 / bytes_of(s.meta(0).dtype) : 1};
}

// An offset that falls, or that the cuts forbid, is reported as an index out of range.
TensorRef checked_group_ends(const Site& s, const Cuts& cuts) {
  const Value offsets = s.tensor("offs");
  const Shape& sizes = offsets.sizes();
  const Value ends = cast(offsets, DType::Int64);
  const Expr before = coordinates(sizes)[0] - 1;
  const Value starts = view_or(ends, {before}, before, full(ends, 0, sizes));
  Value is_sound = starts <= ends;
  if (cuts.end_multiple > 1) is_sound = is_sound & eq(ends & (cuts.end_multiple - 1), 0);
  if (cuts.start_multiple > 1) {
    const Value is_last = s.index(before + 2 - sizes[0], sizes) >= 0;
    is_sound = is_sound & (is_last | eq(ends & (cuts.start_multiple - 1), 0));
  }
  const NodeId checked = s.builder().check_index(where(is_sound, ends, -1).id(), cuts.last + 1, false);
  return contiguous(s, cast(ends.with(checked), DType::Int32));
}

void read_groups(const Site& s, Product& product) {
  const Shape& a = product.a.layout.sizes;
  const Shape& b = product.b.layout.sizes;
  require(!s.has("bias"), "it has a bias");
  require(s.has("offs") == (a.size() == 2 || b.size() == 2), "its offsets do not suit its operands");
  if (!s.has("offs")) return;
  const AtenValue& offsets = s.meta("offs");
  const Shape& count = offsets.layout.sizes;
  require(offsets.dtype == DType::Int32 && count.size() == 1 && proves_le(1, count[0]) &&
              (a.size() == 2 || a[0] == count[0]) && (b.size() == 2 || b[0] == count[0]),
          "it has not one int32 offset for each group");
  const Cuts cuts = cuts_of(s, product);
  require(s.meta(0).dtype != DType::Float16 || cuts.start_multiple * cuts.end_multiple == 1,
          "in float16 PyTorch takes offsets that are not aligned");
  require(cuts.end_multiple == 1 || s.tensors().templates() == Templates::Always,
          "groups along an operand's memory take the template only under templates=\"always\"");
  product.group_ends = checked_group_ends(s, cuts);
}

// The ops of the second version take a list of scales for each operand, with a recipe that says what they are for.
enum class Recipe : std::uint8_t { ByTensor, ByRow, ByShape };

Recipe recipe_of(const Site& s) {
  if (!s.has("recipe_a")) return Recipe::ByShape;
  const auto is_plain = [&](const char* swizzle) {
    return s.list(swizzle).empty() || s.integers(swizzle) == std::vector<std::int64_t>{0};
  };
  const std::vector<std::int64_t> recipes = s.integers("recipe_a");
  require(recipes.size() == 1 && (recipes[0] == 0 || recipes[0] == 1) && s.integers("recipe_b") == recipes &&
              s.list("scale_a").size() == 1 && s.list("scale_b").size() == 1 && is_plain("swizzle_a") &&
              is_plain("swizzle_b"),
          kOtherScales);
  require(s.list("contraction_dim").empty(), "it names the dims that it contracts");
  return static_cast<Recipe>(recipes[0]);
}

// The shapes are those that scales for rows and columns must have.
void read_scales(const Site& s, Product& product, const Shape& of_rows, const Shape& of_columns, bool may_be_single) {
  const DType a = s.meta(0).dtype;
  const DType b = s.meta(1).dtype;
  require(is_float8(a) && is_float8(b) && (a == DType::Float8E4M3 || b == DType::Float8E4M3),
          "the tensor cores have no product of these types");
  require(product.a.layout.strides.back() == 1 && product.b.layout.strides.back() != 1,
          "its operands do not run along the contracted dim");
  const Recipe recipe = recipe_of(s);
  const auto scale = [&](const char* name) -> const Argument& {
    return recipe == Recipe::ByShape ? s.argument(name) : s.list(name)[0];
  };
  const Value left = s.tensor_of(scale("scale_a"));
  const Value right = s.tensor_of(scale("scale_b"));
  const auto fits = [&](const char* name, const Shape& sizes) {
    const Layout& layout = s.tensors()[std::get<ValueRef>(scale(name).value).value].layout;
    return layout.sizes == sizes && same_places(layout, {sizes, contiguous_strides(sizes), layout.offset});
  };
  const bool are_single = may_be_single && recipe != Recipe::ByRow && flyback::product(left.sizes()) == 1 &&
                          flyback::product(right.sizes()) == 1;
  const bool are_of_rows = recipe != Recipe::ByTensor && fits("scale_a", of_rows) && fits("scale_b", of_columns) &&
                           s.dtype() == DType::BFloat16 && b == DType::Float8E4M3;
  const auto is_plain = [&](Value x) { return x.dtype() == DType::Float32 && x.node().device == Device::Cuda; };
  require(is_plain(left) && is_plain(right) && (are_single || are_of_rows), kOtherScales);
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
  const Buffer out{s.dtype(), s.device(), result_of(product)};
  return {builder, builder.result(builder.call(std::move(call), s.device(), std::move(reads)), out)};
}

Value scaled_product(const Site& s) {
  Product product = read_operands(s);
  require(product.a.layout.sizes.size() == 2 && product.b.layout.sizes.size() == 2, "its operands are not matrices");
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
  // A lone matrix has one scale for each row or column, unless each group of its depth has its own.
  const auto scales_for = [&](const Shape& sizes, const Expr& side) {
    if (sizes.size() == 3) return Shape{sizes[0], side};
    return Shape{product.groups() == Groups::OfDepth ? s.shape()[0] * side : side};
  };
  const Shape& a = product.a.layout.sizes;
  const Shape& b = product.b.layout.sizes;
  read_scales(s, product, scales_for(a, a[a.size() - 2]), scales_for(b, b.back()), false);
  return call_template(s, product);
}

}  // namespace

std::optional<Product> as_template_product(const HostCall& call) {
  if (call.op != kTemplateOp) return std::nullopt;
  const auto tensor = [&](Position position) {
    const auto* found = std::get_if<TensorRef>(&call.operands[position]);
    return found != nullptr ? std::optional(*found) : std::nullopt;
  };
  Product product{{{}, *tensor(kA), *tensor(kB), tensor(kBias)},
                  tensor(kScalesA),
                  tensor(kScalesB),
                  std::get<Expr>(call.operands[kSumsInFloat32]) == 1,
                  tensor(kGroupEnds)};
  product.out = {call.results[0].buffer, result_of(product)};
  return product;
}

void add_template_products(Table& table) {
  table.add("_scaled_mm _scaled_mm_v2", scaled_product);
  table.add("_grouped_mm", grouped_product);
  table.add("_scaled_grouped_mm _scaled_grouped_mm_v2", scaled_grouped_product);
}

}  // namespace flyback
