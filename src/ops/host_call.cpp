#include "ops/host_call.h"

#include <utility>

#include "ops/random.h"

namespace flyback {
namespace {

using Kind = AtenValue::Kind;

// A value in a call, and the node in memory that holds it.
struct Held {
  int value;
  NodeId memory;
};

std::vector<Held> pass_operands(Tensors& tensors, const AtenNode& node, HostCall& call) {
  std::vector<Held> held;
  auto pass = [&](const Argument& argument) {
    if (const auto* size = std::get_if<Expr>(&argument.value)) call.operands.emplace_back(*size);
    const auto* ref = std::get_if<ValueRef>(&argument.value);
    if (ref == nullptr) return;
    if (tensors[ref->value].kind == Kind::Tensor) {
      TensorRef tensor = call.is_library ? tensors.lend(ref->value) : tensors.expose(ref->value);
      held.push_back({ref->value, tensor.buffer});
      call.operands.emplace_back(std::move(tensor));
    } else {
      call.operands.push_back(tensors.output(ref->value));
      if (const auto* object = std::get_if<ObjectRef>(&call.operands.back()))
        held.push_back({ref->value, object->buffer});
    }
  };
  for (const NamedArgument& named : node.arguments) for_each_leaf(named.argument, pass);
  return held;
}

// A result that nothing uses is not checked against what PyTorch predicted for it.
Binding binding_for(const Tensors& tensors, int value, NodeId buffer) {
  const AtenValue& meta = tensors[value];
  if (meta.kind == Kind::Integer && !tensors.is_known(meta.integer)) return {Binding::Kind::Integer, -1, meta.integer};
  if (meta.kind == Kind::Object && tensors.is_used(value)) return {Binding::Kind::Object, buffer, {}};
  if (meta.kind == Kind::Tensor && (tensors.is_used(value) || !tensors.is_known(tensors.buffer_for(value).layout))) {
    return {Binding::Kind::Tensor, buffer, {}};
  }
  return {};
}

void define_result(Tensors& tensors, int value, NodeId call, std::vector<Held>& held) {
  const AtenValue& meta = tensors[value];
  std::vector<NodeId> aliases;
  for (const Held& other : held) {
    const AtenValue& other_meta = tensors[other.value];
    const bool shares = meta.storage >= 0 && meta.storage == other_meta.storage;
    if (shares && tensors.is_overwritten(other.value)) {
      throw NeedsEagerOrder{"the graph writes to an input and then has PyTorch make a view of it"};
    }
    // An object may hold any tensor.
    if (shares || meta.kind == Kind::Object || other_meta.kind == Kind::Object) aliases.push_back(other.memory);
  }
  const NodeId result = tensors.builder().result(call, tensors.buffer_for(value), aliases);
  tensors.define_host_result(value, result, !aliases.empty());
  held.push_back({value, result});
}

}  // namespace

bool is_library_op(std::string_view op) {
  return op == "aten.convolution.default" || op == "aten.convolution_backward.default" ||
         (op.starts_with("aten._scaled_dot_product_") && op.find("attention") != std::string_view::npos);
}

void add_host_call(Tensors& tensors, int position, bool is_library) {
  GraphBuilder& builder = tensors.builder();
  const AtenNode& node = tensors.aten().nodes[static_cast<std::size_t>(position)];
  HostCall call{position, node.op, is_library, {}, {}};
  std::vector<Held> held = pass_operands(tensors, node, call);

  Device device = Device::Cpu;
  std::vector<NodeId> reads;
  for (const Held& operand : held) {
    reads.push_back(operand.memory);
    if (tensors[operand.value].device == Device::Cuda) device = Device::Cuda;
  }
  std::vector<int> bound;
  for (int value : node.results) {
    call.results.push_back(binding_for(tensors, value, builder.next_id() + 1 + static_cast<int>(bound.size())));
    if (call.results.back().buffer >= 0) bound.push_back(value);
    if (tensors[value].device == Device::Cuda) device = Device::Cuda;
    tensors.learn_symbols(value);
  }
  const NodeId id = builder.call(std::move(call), device, std::move(reads), is_random_op(node.op));
  for (int value : bound) define_result(tensors, value, id, held);
  tensors.random().note_host_call(node, is_library);
}

}  // namespace flyback
