// Graph IR: whole tensors, a few kinds of node, symbolic sizes. It is purely functional until the Updates at its end.
//
// In a node's `index`, the axes i0, i1, ... are the node's own coordinates, and the Loaded atom vK is the value of its
// K-th operand, a CheckIndex of the node's shape, at those coordinates.
//
// A half-precision value may carry float32's precision from node to node. It is rounded for certain only by a Cast, in
// memory, and on its way into a discontinuous op or an Arg reduction.
#pragma once

#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "ir/draw.h"
#include "ir/op.h"
#include "plan/plan.h"

namespace flyback {

using NodeId = int;

enum class NodeKind : std::uint8_t {
  // In memory, with `strides`. A TensorRef, ObjectRef or Binding in a graph names such a node as its buffer.
  Input,
  Result,  // operands: the Call, then any nodes in memory whose storage it may share
  Store,   // operand 0, in a buffer of its own

  Constant,   // `value` everywhere
  Undefined,  // any values: the base of Scatters that write all of it
  Index,      // the i64 value of index[0]
  Random,     // what `draw` gives at the position index[0]; only on a GPU
  Map,        // `op` on operands of the node's shape
  Cast,       // operand 0 as `dtype`; a half-precision operand and result are both rounded
  Relax,      // operand 0 between a half-precision type and float32, in either direction, with no need to round
  View,       // operand 0 at the coordinates `index`, which are in range wherever the value is used
  Strided,    // the element at address index[0] of operand 0, which is in memory
  Select,  // operand 0 where index[0] >= 0, else operand 1; only operand 0 may be a View that is out of range elsewhere
  CheckIndex,  // i64 operand 0, plus the extent index[0] if it is negative and `wraps`; an error if out of range
  Reduce,      // `reduction` over `dims`, which stay with size 1; a position counts row-major over those dims
  Scan,        // the running `reduction` along dims[0]

  // Operand 0, with each element of operand 1 written at the coordinates `index`, or if `accumulates` combined by
  // `reduction` with what is there. Here the axes range over operand 1, and so do the CheckIndex operands that follow
  // it. Only 32- and 64-bit types accumulate, and only by Sum, Prod, Min or Max.
  Scatter,

  Call,    // runs `call`; its operands are the nodes in memory that it reads; it has no value itself
  Update,  // writes operand 1 into operand 0, an Input of its shape and dtype, after all else; it has no value either
};

using Call = std::variant<MatMul, HostCall>;

struct Node {
  NodeKind kind = NodeKind::Constant;
  DType dtype = DType::Other;
  Device device = Device::Cpu;  // an operand is on its user's device, except that a GPU may use a 0-d CPU value
  Shape sizes;
  std::vector<NodeId> operands;

  std::vector<Expr> index;
  std::vector<Expr> strides;
  std::vector<int> dims;  // ascending
  Scalar value;
  Op op = Op::Neg;
  Reduction reduction = Reduction::Sum;
  bool wraps = false;
  bool accumulates = false;
  bool in_place = false;  // of a Result: it is operand 1, a Store that only its Call uses, as the call leaves it
  bool is_fresh = false;  // of a Call: though it is a fallback, it keeps no hold on its results
  std::shared_ptr<const Call> call;
  std::shared_ptr<const Draw> draw;

  int origin = -1;  // the ATen node that this came from

  [[nodiscard]] bool in_memory() const { return kind <= NodeKind::Store; }
  [[nodiscard]] Layout layout() const { return {sizes, strides, 0}; }
};

// Operands come before their users. Host calls run in the order of their nodes, and always run unless they are library
// calls; any other node that no output, Update or host call needs is dropped.
struct Graph {
  int symbol_count = 0;
  std::vector<Node> nodes;
  std::vector<Binding> inputs;
  std::vector<Operand> outputs;

  const Node& operator[](NodeId id) const { return nodes[static_cast<std::size_t>(id)]; }
};

std::string to_string(const Graph& graph);

// Throws an InternalError that names the first illegal node.
void verify(const Graph& graph);

}  // namespace flyback
