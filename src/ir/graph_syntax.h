// What the graph's printer, parser and verifier must agree on.
#pragma once

#include <algorithm>
#include <array>
#include <string_view>
#include <vector>

#include "ir/graph.h"

namespace flyback {

// A Map goes by its op's name, and a Call by "matmul" or "call".
inline constexpr std::array<std::string_view, 19> kNodeKinds{
    "input", "result",  "store",  "constant",    "undefined", "index", "random",  "map",  "cast",  "relax",
    "view",  "strided", "select", "check_index", "reduce",    "scan",  "scatter", "call", "update"};
static_assert(kNodeKinds.size() == static_cast<std::size_t>(NodeKind::Update) + 1);

// The distinct nodes that a call's arguments name, in order: its operands, unless the text says otherwise.
inline std::vector<NodeId> nodes_read_by(const Call& call) {
  std::vector<NodeId> nodes;
  const auto add = [&](NodeId id) {
    if (std::ranges::find(nodes, id) == nodes.end()) nodes.push_back(id);
  };
  if (const auto* product = std::get_if<MatMul>(&call)) {
    add(product->a.buffer);
    add(product->b.buffer);
    if (product->bias) add(product->bias->buffer);
    return nodes;
  }
  for (const Operand& operand : std::get<HostCall>(call).operands) {
    if (const auto* tensor = std::get_if<TensorRef>(&operand)) add(tensor->buffer);
    if (const auto* object = std::get_if<ObjectRef>(&operand)) add(object->buffer);
  }
  return nodes;
}

}  // namespace flyback
