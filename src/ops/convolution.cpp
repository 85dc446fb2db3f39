// Forward 2-d convolution. Any form that is declined here goes to the library as PyTorch laid it out.
#include <algorithm>
#include <array>
#include <utility>

#include "ops/matmul.h"
#include "ops/table.h"

namespace flyback {
namespace {

constexpr std::array<int, 4> kChannelsLast{0, 2, 3, 1};

// On a GPU, float32 keeps eager's layout: in the other, cuDNN may take a less precise TF32 route than it does in eager.
bool prefers_channels_last(const Site& s) {
  return s.integer("groups") == 1 && !(s.on_gpu() && s.dtype() == DType::Float32);
}

// PyTorch tells the format from the strides, which say nothing when channels, height and width are all 1.
// Its float64 routes do not all keep the format.
bool keeps_channels_last(Value x) {
  return x.dtype() != DType::Float64 && proves_le(2, x.size(1) * x.size(2) * x.size(3));
}

std::vector<Expr> channels_last(const Shape& sizes) { return dense_strides(sizes, kChannelsLast); }

bool is_matrix_product(const Site& s, Value weight) {
  auto all_are = [&](const char* name, std::int64_t value) {
    return std::ranges::all_of(s.integers(name), [&](std::int64_t item) { return item == value; });
  };
  return weight.size(2) == 1 && weight.size(3) == 1 && all_are("stride", 1) && all_are("padding", 0);
}

Value as_matrix_product(const Site& s, Value x, Value weight, std::optional<Value> bias) {
  TensorRef pixels = s.tensors().place(x.id(), channels_last(x.sizes()));
  pixels.layout = {{x.size(0) * x.size(2) * x.size(3), x.size(1)}, {x.size(1), 1}, pixels.layout.offset};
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

Value convolution(const Site& s) {
  const Value x = s.tensor(0);
  const Value weight = s.tensor(1);
  require(x.rank() == 4 && weight.rank() == 4 && !s.flag("transposed"), "it is not a plain 2-d convolution");
  require(is_float(s.dtype()) && x.dtype() == s.dtype() && weight.dtype() == s.dtype(), "it is not of one float dtype");
  require(proves_le(1, x.size(1)), "it may have no channels");
  require_static_options(s);
  std::optional<Value> bias;
  if (s.has(2)) bias = s.tensor(2);
  require(!bias || bias->dtype() == s.dtype(), "it is not of one float dtype");

  const bool is_last = keeps_channels_last(x) && prefers_channels_last(s);
  if (is_last && is_matrix_product(s, weight)) return as_matrix_product(s, x, weight, bias);

  Tensors& tensors = s.tensors();
  GraphBuilder& builder = s.builder();
  HostCall call{builder.origin(), s.node().op, true, {}, {}};
  std::vector<NodeId> reads;
  auto pass = [&](TensorRef tensor) {
    reads.push_back(tensor.buffer);
    call.operands.emplace_back(std::move(tensor));
  };
  pass(is_last ? tensors.place(x.id(), channels_last(x.sizes())) : tensors.lend(s.value_of(0)));
  pass(is_last ? tensors.place(weight.id(), channels_last(weight.sizes())) : tensors.lend(s.value_of(1)));
  // On a GPU PyTorch adds the bias in a kernel of its own, whereas ours fuses with what follows.
  if (bias && !s.on_gpu()) {
    pass(tensors.lend(s.value_of(2)));
  } else if (std::holds_alternative<ValueRef>(s.argument(2).value)) {
    call.operands.emplace_back();
  }

  Buffer out = tensors.buffer_for(s.node().results[0]);
  if (is_last) out.layout.strides = channels_last(s.shape());
  call.results = {{Binding::Kind::Tensor, builder.next_id() + 1, {}}};
  const Value y = x.with(builder.result(builder.call(std::move(call), s.device(), std::move(reads)), out));
  return bias && s.on_gpu() ? widen(y) + along(widen(*bias), 1, 4) : y;
}

}  // namespace

void add_convolution(Table& table) { table.add("convolution", convolution); }

}  // namespace flyback
