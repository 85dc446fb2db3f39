// Prints illegal graphs too, since those are the ones that people need to read.
#include <utility>

#include "ir/graph.h"
#include "ir/graph_syntax.h"
#include "ir/text_writer.h"
#include "plan/plan_text.h"
#include "support/text.h"

namespace flyback {
namespace {

struct SymbolFinder {
  SymbolDeclarations found;

  template <class Item>
  void operator()(const std::vector<Item>& items) {
    for (const Item& item : items) (*this)(item);
  }
  void operator()(std::monostate) {}
  void operator()(ObjectRef) {}
  void operator()(const Expr& e) { found.add(e); }
  void operator()(const Binding& binding) { found.add(binding.integer); }
  void operator()(const Operand& operand) { std::visit(*this, operand); }
  void operator()(const TensorRef& ref) { all(ref.layout.sizes, ref.layout.strides, ref.layout.offset); }
  void operator()(const HostCall& call) { all(call.operands, call.results); }
  void operator()(const MatMul& call) { all(call.out, call.a, call.b, call.bias.value_or(TensorRef{})); }
  void operator()(const Node& node) {
    all(node.sizes, node.strides, node.index);
    if (node.draw) found.add(*node.draw);
    if (node.call) std::visit(*this, *node.call);
  }

  template <class... Parts>
  void all(const Parts&... parts) {
    ((*this)(parts), ...);
  }
};

std::string node_list(const std::vector<NodeId>& ids) {
  return join(ids, ",", [](NodeId id) { return concat(" %", id); });
}

std::string type_text(const Node& node) {
  if (node.dtype == DType::Other && node.sizes.empty() && node.device == Device::Cpu) return "";
  return concat(": ", node.dtype, '[', join(node.sizes), ']',
                node.device == Device::Cpu ? "" : concat(' ', node.device));
}

std::string definition(const Node& node, const CallPrinter& calls) {
  const std::string_view name = kNodeKinds[static_cast<std::size_t>(node.kind)];
  const std::string operands = node_list(node.operands);
  const std::string index = join(node.index);
  switch (node.kind) {
    case NodeKind::Input:
    case NodeKind::Result:
    case NodeKind::Store:
      return concat(
          name, operands, node.in_place ? " in_place" : "",
          node.strides == contiguous_strides(node.sizes) ? "" : concat(" strides [", join(node.strides), ']'));
    case NodeKind::Constant: return concat(name, ' ', scalar_text(node.value, node.dtype));
    case NodeKind::Index: return concat(name, operands, operands.empty() ? " " : " at ", index);
    case NodeKind::Random: return concat(name, ' ', node.draw ? to_string(*node.draw) : "", " at ", index);
    case NodeKind::Map: return concat(node.op, operands);
    case NodeKind::View:
    case NodeKind::Scatter:
      return concat(name, operands, " at [", index, ']', node.accumulates ? " accumulates" : "",
                    node.reduction == Reduction::Sum ? "" : concat(' ', node.reduction));
    case NodeKind::Strided: return concat(name, operands, " at ", index);
    case NodeKind::Select: return concat(name, operands, " if ", index, " >= 0");
    case NodeKind::CheckIndex: return concat(name, operands, " below ", index, node.wraps ? " wraps" : "");
    case NodeKind::Reduce:
    case NodeKind::Scan: return concat(name, ' ', node.reduction, operands, " over [", join(node.dims), ']');
    case NodeKind::Call:
      if (!node.call) break;
      return concat(std::visit([&](const auto& call) { return calls.text(call); }, *node.call),
                    node.is_fresh ? " fresh" : "",
                    node.operands == nodes_read_by(*node.call) ? "" : " reads" + operands);
    case NodeKind::Undefined:
    case NodeKind::Cast:
    case NodeKind::Relax:
    case NodeKind::Update: break;
  }
  return concat(name, operands);
}

}  // namespace

std::string to_string(const Graph& graph) {
  SymbolFinder symbols;
  symbols.all(graph.nodes, graph.inputs, graph.outputs);
  std::string text = graph.symbol_count == symbols.found.count() ? "" : concat("symbols ", graph.symbol_count, '\n');
  text += symbols.found.text();

  const CallPrinter calls{'%', [&](NodeId id) -> std::optional<Layout> {
                            if (id < 0 || std::cmp_greater_equal(id, graph.nodes.size())) return std::nullopt;
                            return graph[id].layout();
                          }};
  text += concat("inputs ", calls.text(graph.inputs), '\n');
  for (NodeId id = 0; const Node& node : graph.nodes) {
    text += concat('%', id++, type_text(node), " = ", definition(node, calls),
                   node.origin == -1 ? "" : concat(" @", node.origin), '\n');
  }
  return concat(text, "outputs ", calls.text(graph.outputs), '\n');
}

}  // namespace flyback
