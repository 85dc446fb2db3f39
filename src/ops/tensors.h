// What each ATen value has become, which values share memory, and where they lie once something needs them there.
//
// A root is the first value on its storage; every other value on it is a view of that root. Inputs and the results of
// host calls are always roots, since each has a buffer of its own.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "ir/builder.h"
#include "ops/aten.h"
#include "ops/templates.h"

namespace flyback {

// Thrown where mutation cannot be expressed as Updates. The whole graph then runs as host calls, in order.
struct NeedsEagerOrder : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Calls `visit` on each argument that is not a list, depth first.
template <class Visit>
void for_each_leaf(const Argument& argument, const Visit& visit) {
  if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) for_each_leaf(item, visit);
  } else {
    visit(argument);
  }
}

// The values that a node reads, in order.
std::vector<int> operands_of(const AtenNode& node);

bool has_repeated_elements(const Layout& layout);

class RandomStream;

class Tensors {
 public:
  Tensors(const AtenGraph& aten, GraphBuilder& builder, RandomStream& random, Templates templates);

  [[nodiscard]] const AtenGraph& aten() const { return aten_; }
  [[nodiscard]] GraphBuilder& builder() const { return builder_; }
  [[nodiscard]] RandomStream& random() const { return random_; }
  [[nodiscard]] Templates templates() const { return templates_; }  // Never, if the target has none
  [[nodiscard]] const AtenValue& operator[](int value) const {
    return aten_.values.at(static_cast<std::size_t>(value));
  }
  [[nodiscard]] Buffer buffer_for(int value) const;
  [[nodiscard]] bool is_used(int value) const { return states_[value].is_used; }

  // Symbols get their values from inputs and from the results of host calls.
  [[nodiscard]] bool is_known(const Expr& size) const;
  [[nodiscard]] bool is_known(const Layout& layout) const;
  void learn_symbols(int value);

  Binding define_input(int value);
  void define_host_result(int value, NodeId result, bool is_alias);
  void define(int value, NodeId node, int root);

  // The root of the first operand on the storage of `result`, or else `result` itself.
  [[nodiscard]] int root_for(int result, const std::vector<int>& operands) const;
  [[nodiscard]] int root_of(int value) const { return states_[value].root; }
  [[nodiscard]] Layout layout_within(int value, int root) const;

  // Whether the root's memory comes from outside, so that its offset in its storage may differ from call to call.
  [[nodiscard]] bool is_borrowed(int root) const { return states_[root].is_input || states_[root].is_alias; }
  [[nodiscard]] bool is_overwritten(int value) const { return states_[root_of(value)].version > 0; }

  // Whether a node in memory may be assumed to start at a multiple of 16 bytes.
  [[nodiscard]] bool starts_aligned(NodeId memory) const;

  // The value's present contents.
  NodeId read(int value);

  // Whether a root's contents are a node in memory with PyTorch's layout.
  bool lies_in_memory(int root);
  // `value`, a view of `root`, read by its strides from the root in memory.
  NodeId read_strided(int value, int root);

  // In memory with these strides, in a buffer that other values may share.
  TensorRef place(NodeId node, const std::vector<Expr>& strides);
  // With PyTorch's strides, in a buffer that other values may share.
  TensorRef lend(int value);
  // With PyTorch's strides, in a buffer that only its root's views share.
  TensorRef expose(int value);
  Operand output(int value);
  // `value` as a view of `input`, whose new value its root is; nothing if it is one already, or cannot be one.
  [[nodiscard]] std::optional<TensorRef> as_view_of(int value, int input) const;

  // For aten.copy_: `target` is an input or a view of one.
  void overwrite(int target, NodeId contents);
  void add_updates();

 private:
  struct State {
    NodeId node = -1;
    int root = -1;
    int version = 0;  // of a root: how often it was overwritten; of a view: the root's version that `node` shows
    bool is_used = false;

    // Of roots only.
    NodeId home = -1;  // the buffer that is this root's alone
    bool is_input = false;
    bool is_alias = false;  // a host call's result that shares an operand's storage
    int written_by = -1;
  };

  void adopt(int value, NodeId memory);
  NodeId own_store(int root);
  [[nodiscard]] TensorRef within(int value, NodeId memory) const;
  void require_sole_owner(int root) const;

  const AtenGraph& aten_;
  GraphBuilder& builder_;
  RandomStream& random_;
  Templates templates_;
  std::vector<State> states_;
  std::vector<bool> known_symbols_;
  std::unordered_set<NodeId> homes_;
  std::unordered_map<int, std::vector<int>> inputs_by_storage_;
  std::unordered_set<int> overwritten_storages_;
};

}  // namespace flyback
