// An ATen graph as PyTorch hands it over, with the sizes, strides and aliasing that PyTorch has worked out.
#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <variant>
#include <vector>

#include "plan/plan.h"

namespace flyback {

struct AtenValue {
  enum class Kind : std::uint8_t { None, Tensor, Integer, Object };
  Kind kind = Kind::None;

  DType dtype = DType::Other;
  Device device = Device::Other;
  Layout layout;     // the offset counts from the start of the storage
  int storage = -1;  // equal for tensors that share memory

  Expr integer;
};

struct ValueRef {
  int value = -1;
};

// A constant that only the host understands: a device, a memory format, a sub-graph, a complex number.
struct OpaqueArgument {};

// A symbolic integer is an Expr; tensors and run-time objects are ValueRefs. These two are the dynamic arguments, and a
// host call's operands are a node's dynamic arguments in order, depth first.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, std::int64_t, double, std::string, DType, Expr, ValueRef, List, OpaqueArgument>
      value;
};

struct NamedArgument {
  std::string name;  // from the schema; empty for an op that has none
  Argument argument;
};

struct AtenGraph;
struct UserKernel;

struct AtenNode {
  std::string op;                                      // "aten.add.Tensor", "prims.fma.default", "higher_order.cond"
  std::vector<NamedArgument> arguments;                // in the schema's order, with its defaults filled in
  std::vector<int> results;                            // values, flattened
  bool mutates = false;                                // the schema writes to an argument
  std::shared_ptr<const UserKernel> user_kernel = {};  // if the node calls one
  std::vector<std::shared_ptr<const AtenGraph>> functions = {};  // flex_attention's score_mod and mask_mod
};

// A host call's callee is its node's position. Integer arithmetic and getitem have no nodes: they are already folded
// into Exprs and ValueRefs.
struct AtenGraph {
  int symbol_count = 0;
  std::vector<AtenValue> values;
  std::vector<int> inputs;  // values: the placeholders, then the graph's tensor constants
  std::vector<AtenNode> nodes;
  std::vector<Argument> outputs;  // None, integers, Exprs and ValueRefs
  // By position, the outputs that eager gives as views of an input, and that input. Where the graph changes the input,
  // they are traced as views of its new value. PyTorch takes only their layout, offset included, and makes them anew.
  std::map<std::size_t, std::size_t> views_of_inputs;
  // By position, the inputs that it changes, of which autograd must be told.
  std::vector<std::size_t> versioned_inputs;

  // For a bundle, where no PyTorch will be there to run an op.
  bool standalone = false;
  // PyTorch runs each user's kernel that needs tuning, and so times its configs on real inputs.
  bool tunes_user_kernels = false;
  // Its inputs are saved activations, whose memory goes back as it finishes with each.
  bool is_backward = false;
  // By position, the inputs that nothing else is expected to hold, and so may be written over.
  std::vector<std::size_t> donated_inputs;

  // PyTorch's settings when the graph was traced.
  bool allow_tf32 = false;
  bool allow_tf32_convolution = false;
  bool may_call_cudnn = false;  // cuDNN 9 is there, and PyTorch would take the first engine that it suggests
  bool deterministic = false;
  bool float8_saturates = false;  // otherwise what is too large for e4m3 becomes NaN
  DType default_dtype = DType::Float32;
  std::string random_obstacle;  // if set, why kernels may not draw from its generator
};

}  // namespace flyback
