// Convolution and its gradients. Under PyTorch, any form that is declined here goes to the library as it was traced.
#include <algorithm>
#include <utility>

#include "ops/matmul.h"
#include "ops/table.h"

namespace flyback {
namespace {

constexpr std::int64_t kAlignment = 8;  // half-precision elements in 16 bytes

// On a GPU, float32 keeps eager's layout: in the other, cuDNN may take a less precise TF32 route than it does in eager.
bool prefers_channels_last(const Site& s) {
  return s.integer("groups") == 1 && !(s.on_gpu() && s.meta(0).dtype == DType::Float32);
}

// PyTorch tells the format from the strides, which say nothing when channels, height and width are all 1.
// Its float64 routes do not all keep the format.
bool keeps_channels_last(Value x) {
  return x.dtype() != DType::Float64 && proves_le(2, x.size(1) * x.size(2) * x.size(3));
}

std::vector<Expr> channels_last(const Shape& sizes) {
  Dims order = dim_range(0, static_cast<int>(sizes.size()));
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return dense_strides(sizes, order);
}

TensorRef place_channels_last(const Site& s, Value x) { return s.tensors().place(x.id(), channels_last(x.sizes())); }

// [pixels, channels]
TensorRef as_pixels(const Site& s, Value image) {
  TensorRef pixels = place_channels_last(s, image);
  const Expr count = image.size(0) * count_over(image, dim_range(2, image.rank()));
  pixels.layout = {{count, image.size(1)}, {image.size(1), 1}, pixels.layout.offset};
  return pixels;
}

bool is_matrix_product(const Site& s, Value weight) {
  auto all_are = [&](const char* name, std::int64_t value) {
    return std::ranges::all_of(s.integers(name), [&](std::int64_t item) { return item == value; });
  };
  return count_over(weight, dim_range(2, weight.rank())) == 1 && all_are("stride", 1) && all_are("padding", 0) &&
         s.integer("groups") == 1 && !s.flag("transposed");
}

Value as_matrix_product(const Site& s, Value x, Value weight, std::optional<Value> bias) {
  const TensorRef pixels = as_pixels(s, x);
  const TensorRef filters = matrix_in_memory(permute(reshape(weight, {weight.size(0), weight.size(1)}), {1, 0}));
  const Value product = call_matmul(s, pixels, filters, bias);
  return x.with(s.builder().strided(product.id(), {s.shape(), channels_last(s.shape()), 0}));
}

// The call replaces the node's dynamic arguments one for one, so they must be just its tensors.
void require_static_options(const Site& s) {
  for (const NamedArgument& named : s.node().arguments) {
    for_each_leaf(named.argument, [](const Argument& leaf) {
      require(!std::holds_alternative<Expr>(leaf.value), "one of its options is symbolic");
    });
  }
}

Value call_library(const Site& s, std::vector<Operand> operands, const Buffer& out, Routine routine = {}) {
  GraphBuilder& builder = s.builder();
  std::vector<NodeId> reads;
  for (const Operand& operand : operands) {
    if (const auto* tensor = std::get_if<TensorRef>(&operand)) reads.push_back(tensor->buffer);
  }
  const Binding result{Binding::Kind::Tensor, builder.next_id() + 1, {}};
  HostCall call{builder.origin(), s.node().op, true, std::move(operands), {result}, std::move(routine)};
  return {builder, builder.result(builder.call(std::move(call), s.device(), std::move(reads)), out)};
}

// On a GPU the library would add the bias in a kernel of its own, whereas ours fuses with what follows.
Value with_bias_on_gpu(const Site& s, Value y, std::optional<Value> bias) {
  return bias && s.on_gpu() ? widen(y) + along(widen(*bias), 1, y.rank()) : y;
}

Value through_pytorch(const Site& s, Value x, Value weight, std::optional<Value> bias) {
  require(x.rank() == 4 && !s.flag("transposed"), "it is not a plain 2-d convolution");
  const bool is_last = keeps_channels_last(x) && prefers_channels_last(s);
  if (is_last && is_matrix_product(s, weight)) return as_matrix_product(s, x, weight, bias);

  Tensors& tensors = s.tensors();
  std::vector<Operand> operands{is_last ? place_channels_last(s, x) : tensors.lend(s.value_of(0)),
                                is_last ? place_channels_last(s, weight) : tensors.lend(s.value_of(1))};
  if (bias && !s.on_gpu()) {
    operands.emplace_back(tensors.lend(s.value_of(2)));
  } else if (std::holds_alternative<ValueRef>(s.argument(2).value)) {
    operands.emplace_back();
  }
  Buffer out = tensors.buffer_for(s.node().results[0]);
  if (is_last) out.layout.strides = channels_last(s.shape());
  return with_bias_on_gpu(s, call_library(s, std::move(operands), out), bias);
}

// A line is an image of height 1.
Shape as_image(Shape sizes) {
  if (sizes.size() == 3) sizes.insert(sizes.begin() + 2, 1);
  return sizes;
}

Convolution routine_for(const Site& s, int dims) {
  const auto option = [&](const char* name, std::int64_t for_height) {
    std::vector<std::int64_t> values = s.integers(name);
    values.resize(static_cast<std::size_t>(dims), values.empty() ? for_height : values.front());
    if (dims == 1) values.insert(values.begin(), for_height);
    return values;
  };
  return {option("stride", 1),
          option("padding", 0),
          option("dilation", 1),
          option("output_padding", 0),
          s.integer("groups"),
          s.flag("transposed"),
          s.tensors().aten().allow_tf32_convolution};
}

Value by_routine(const Site& s, Value x, Value weight, std::optional<Value> bias) {
  require(x.rank() >= 3 && x.rank() <= 5, "it is not a convolution in 1, 2 or 3 dims");
  require(std::ranges::all_of(x.sizes(), [](const Expr& size) { return proves_le(1, size); }), "it may be empty");
  const DType dtype = library_type(s, s.dtype());
  require(bytes_of(dtype) >= bytes_of(s.dtype()), "oneDNN has no float64 convolution");
  x = cast(x, dtype);
  weight = cast(weight, dtype);
  if (bias) bias = cast(*bias, dtype);
  if (is_matrix_product(s, weight)) return cast(as_matrix_product(s, x, weight, bias), s.dtype());

  std::vector<Operand> operands{place_channels_last(s, reshape(x, as_image(x.sizes()))),
                                place_channels_last(s, reshape(weight, as_image(weight.sizes())))};
  if (bias && !s.on_gpu()) operands.emplace_back(s.tensors().place(bias->id(), {1}));
  const Shape sizes = as_image(s.shape());
  const Buffer out{dtype, s.device(), {sizes, channels_last(sizes), 0}};
  const Value y = call_library(s, std::move(operands), out, routine_for(s, x.rank() - 2));
  return with_bias_on_gpu(s, cast(reshape(y, s.shape()), s.dtype()), bias);
}

bool lies_channels_last(const Layout& layout) {
  return same_places(layout, {layout.sizes, channels_last(layout.sizes), layout.offset});
}

bool is_plain_on_gpu(const Site& s, Value x) {
  return s.on_gpu() && x.rank() == 4 && !s.flag("transposed") &&
         std::ranges::all_of(x.sizes(), [](const Expr& size) { return proves_le(1, size); });
}

// Whether a call into PyTorch, which costs the host 20 to 40 us, would take longer than the convolution.
bool is_small(const Site& s, Value weight) {
  constexpr double kMostProducts = 1LL << 32;  // multiply-adds
  return static_cast<double>(product(s.shape()).hint()) *
             static_cast<double>(count_over(weight, dim_range(1, weight.rank())).hint()) <=
         kMostProducts;
}

bool suits_routine(const Site& s, Value x, Value weight) {
  if (!s.tensors().aten().may_call_cudnn || !is_plain_on_gpu(s, x) || !is_small(s, weight)) return false;
  return is_half(s.dtype()) || (s.dtype() == DType::Float32 && lies_channels_last(s.result().layout));
}

// Whether to copy the image's patches into the rows of a matrix, which the filters then multiply as they lie.
bool suits_patches(const Site& s, Value x, Value weight) {
  constexpr std::int64_t kMostCopiedElements = 3 << 20;
  if (!is_plain_on_gpu(s, x) || !is_half(s.dtype()) || s.integer("groups") != 1 || is_matrix_product(s, weight) ||
      !product(weight.sizes()).is_constant() || !is_multiple(weight.size(0), kAlignment)) {
    return false;
  }
  const std::int64_t pixels = (s.shape()[0] * s.shape()[2] * s.shape()[3]).hint();
  const std::int64_t copied = pixels * count_over(weight, {1, 2, 3}).constant();
  // cuDNN has no quick engine for the few channels of a picture.
  if (weight.size(1).constant() < kAlignment) return copied <= std::max(kMostCopiedElements, product(x.sizes()).hint());
  // It would need a copy of the filters, which are the larger.
  return is_multiple(weight.size(1), kAlignment) && pixels <= weight.size(0).constant() &&
         copied <= kMostCopiedElements && !lies_channels_last(s.meta(1).layout);
}

Value as_product_of_patches(const Site& s, Value x, Value weight, std::optional<Value> bias) {
  const auto option = [&](const char* name, std::size_t dim) {
    const std::vector<std::int64_t> values = s.integers(name);
    require(values.size() == 1 || values.size() == 2, "one of its options has the wrong length");
    return values[dim % values.size()];
  };
  // Zeros after each row of a filter, and of a patch, align the matrices' rows.
  const std::int64_t taps = weight.size(3).constant();
  std::int64_t padded_taps = taps;
  while (!is_multiple(count_over(weight, {1, 2}) * padded_taps, kAlignment)) ++padded_taps;
  const Shape patch{weight.size(1), weight.size(2), padded_taps};

  const Shape& out = s.shape();
  const Shape sizes{out[0], out[2], out[3], patch[0], patch[1], patch[2]};
  const std::vector<Expr> axes = coordinates(sizes);
  std::vector<Expr> at{axes[0], axes[3]};
  std::vector<Expr> margins{taps - 1 - axes[5]};
  for (std::size_t dim = 0; dim < 2; ++dim) {
    const std::int64_t padding = option("padding", dim);
    at.push_back(axes[1 + dim] * option("stride", dim) + axes[4 + dim] * option("dilation", dim) - padding);
    if (padding != 0) margins.insert(margins.end(), {at.back(), x.sizes()[2 + dim] - 1 - at.back()});
  }
  const Value patches = view_or(x, at, least_margin(margins), full(x, 0, sizes));

  const Shape filter_sizes{out[1], patch[0], patch[1], patch[2]};
  const std::vector<Expr> in_filters = coordinates(filter_sizes);
  const Value filters = view_or(weight, in_filters, taps - 1 - in_filters[3], full(weight, 0, filter_sizes));

  const auto as_rows = [&](Value tensor, const Expr& rows) {
    TensorRef matrix = s.tensors().place(tensor.id(), contiguous_strides(tensor.sizes()));
    matrix.layout = {{rows, product(patch)}, {product(patch), 1}, matrix.layout.offset};
    return matrix;
  };
  const TensorRef columns = transposed(as_rows(filters, out[1]));
  const Value result = call_matmul(s, as_rows(patches, out[0] * out[2] * out[3]), columns, bias);
  return x.with(s.builder().strided(result.id(), {out, channels_last(out), 0}));
}

Value convolution(const Site& s) {
  const Value x = s.tensor(0);
  const Value weight = s.tensor(1);
  std::optional<Value> bias;
  if (s.has(2)) bias = s.tensor(2);
  require(x.rank() == weight.rank() && x.rank() > 2, "its input has no batch");
  require(is_float(s.dtype()) && x.dtype() == s.dtype() && weight.dtype() == s.dtype() &&
              (!bias || bias->dtype() == s.dtype()),
          "it is not of one float dtype");
  require(proves_le(1, x.size(1)), "it may have no channels");
  require_static_options(s);
  if (s.tensors().aten().standalone) return by_routine(s, x, weight, bias);
  if (suits_patches(s, x, weight)) return as_product_of_patches(s, x, weight, bias);
  return (suits_routine(s, x, weight) ? by_routine : through_pytorch)(s, x, weight, bias);
}

bool is_wanted(const Site& s, std::size_t result) { return s.result(result).kind == AtenValue::Kind::Tensor; }

Values gradients_as_products(const Site& s, Value gradient, Value x, Value weight) {
  const TensorRef rows = as_pixels(s, gradient);
  const TensorRef filters = matrix_in_memory(reshape(weight, {weight.size(0), weight.size(1)}));
  const Value by_pixel = call_matmul(s, rows, filters, std::nullopt);
  Values results{x.with(s.builder().strided(by_pixel.id(), {x.sizes(), channels_last(x.sizes()), 0})), {}, {}};
  if (is_wanted(s, 1))
    results[1] = reshape(call_matmul(s, transposed(rows), as_pixels(s, x), std::nullopt), s.shape(1));
  if (is_wanted(s, 2)) results[2] = reshape(sum(widen(gradient), {0, 2, 3}), s.shape(2));
  return results;
}

// Channels-last, as the forward pass left its tensors.
Values convolution_backward(const Site& s) {
  const Value gradient = s.tensor(0);
  const Value x = s.tensor(1);
  const Value weight = s.tensor(2);
  require(!s.tensors().aten().standalone && x.rank() == 4 && weight.rank() == 4 && !s.flag("transposed"),
          "it is not a plain 2-d convolution");
  require(is_float(x.dtype()) && gradient.dtype() == x.dtype() && weight.dtype() == x.dtype(),
          "it is not of one float dtype");
  require(keeps_channels_last(x) && prefers_channels_last(s), "it keeps its layout");
  require(proves_le(1, product(x.sizes())) && proves_le(1, product(gradient.sizes())), "it may be empty");
  require_static_options(s);
  if (is_matrix_product(s, weight) && is_wanted(s, 0)) return gradients_as_products(s, gradient, x, weight);

  GraphBuilder& builder = s.builder();
  HostCall call{builder.origin(), s.node().op, true, {}, {}};
  std::vector<NodeId> reads;
  for (const Value operand : {gradient, x, weight}) {
    const TensorRef tensor = place_channels_last(s, operand);
    reads.push_back(tensor.buffer);
    call.operands.emplace_back(tensor);
  }
  const std::vector<int>& results = s.node().results;
  NodeId next = builder.next_id();
  for (std::size_t k = 0; k < results.size(); ++k)
    call.results.push_back(is_wanted(s, k) ? Binding{Binding::Kind::Tensor, ++next, {}} : Binding{});
  const NodeId id = builder.call(std::move(call), s.device(), std::move(reads));
  Values values(results.size());
  for (std::size_t k = 0; k < results.size(); ++k) {
    if (!is_wanted(s, k)) continue;
    Buffer out = s.tensors().buffer_for(results[k]);
    if (out.layout.sizes.size() == 4) out.layout.strides = channels_last(out.layout.sizes);
    values[k] = {builder, builder.result(id, out)};
  }
  return values;
}

}  // namespace

void add_convolution(Table& table) {
  table.add("convolution", convolution);
  table.add("convolution_backward", convolution_backward);
}

}  // namespace flyback
