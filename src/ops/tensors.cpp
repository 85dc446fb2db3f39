#include "ops/tensors.h"

#include <algorithm>
#include <utility>

#include "ops/random.h"
#include "support/error.h"

namespace flyback {
namespace {

bool ends_before(const Layout& a, const Layout& b) {
  return proves_le(a.offset + span_of({a.sizes, a.strides, 0}), b.offset);
}

bool fills(const Layout& view, const Layout& root) { return view.sizes == root.sizes && same_places(view, root); }

}  // namespace

std::vector<int> operands_of(const AtenNode& node) {
  std::vector<int> values;
  for (const NamedArgument& named : node.arguments) {
    for_each_leaf(named.argument, [&](const Argument& leaf) {
      if (const auto* ref = std::get_if<ValueRef>(&leaf.value)) values.push_back(ref->value);
    });
  }
  return values;
}

bool has_repeated_elements(const Layout& layout) {
  if (is_empty(layout.sizes)) return false;
  // Each dim must step past all that the finer ones reach, which the windows of an unfold do not.
  const std::vector<int> order = stride_order(layout.strides);
  Expr reach = 1;
  for (auto d = order.rbegin(); d != order.rend(); ++d) {
    const Expr& size = layout.sizes[*d];
    const Expr& stride = layout.strides[*d];
    if (size == 1) continue;
    if (stride == 0 || (size.hint() > 1 && stride.hint() < reach.hint())) return true;
    reach += stride * (size - 1);
  }
  return false;
}

Tensors::Tensors(const AtenGraph& aten, GraphBuilder& builder, RandomStream& random, Templates templates)
    : aten_(aten),
      builder_(builder),
      random_(random),
      templates_(templates),
      states_(aten.values.size()),
      known_symbols_(aten.symbol_count) {
  for (const AtenNode& node : aten.nodes) {
    for (int value : operands_of(node)) states_.at(value).is_used = true;
  }
  for (const Argument& output : aten.outputs) {
    if (const auto* ref = std::get_if<ValueRef>(&output.value)) states_.at(ref->value).is_used = true;
  }
}

Buffer Tensors::buffer_for(int value) const {
  const AtenValue& meta = (*this)[value];
  if (meta.kind != AtenValue::Kind::Tensor) return {};
  return {meta.dtype, meta.device, {meta.layout.sizes, meta.layout.strides, 0}};
}

bool Tensors::is_known(const Expr& size) const {
  if (size.is_constant()) return true;
  bool known = true;
  size.for_each_atom([&](const Atom& atom) { known &= atom.kind != AtomKind::Symbol || known_symbols_.at(atom.id); });
  return known;
}

bool Tensors::is_known(const Layout& layout) const {
  auto known = [&](const Expr& size) { return is_known(size); };
  return std::ranges::all_of(layout.sizes, known) && std::ranges::all_of(layout.strides, known) && known(layout.offset);
}

void Tensors::learn_symbols(int value) {
  auto learn = [&](const Expr& size) {
    const Atom* atom = size.as_atom();
    if (atom != nullptr && atom->kind == AtomKind::Symbol) known_symbols_.at(atom->id) = true;
  };
  const AtenValue& meta = (*this)[value];
  learn(meta.integer);
  std::ranges::for_each(meta.layout.sizes, learn);
  std::ranges::for_each(meta.layout.strides, learn);
}

void Tensors::adopt(int value, NodeId memory) {
  State& state = states_[value];
  state.node = state.home = memory;
  state.root = value;
  homes_.insert(memory);
}

bool Tensors::starts_aligned(NodeId memory) const {
  const Node& node = builder_[memory];
  // The runtime cannot move a result that may share an operand's memory.
  if (node.kind != NodeKind::Input) return node.kind == NodeKind::Store || node.in_place || node.operands.size() == 1;
  const auto holds_it = [&](int value) { return states_[value].home == memory; };
  const auto position = static_cast<std::size_t>(std::ranges::find_if(aten_.inputs, holds_it) - aten_.inputs.begin());
  const std::vector<bool>& aligned = random_.facts().aligned_inputs;
  return position < aligned.size() && aligned[position];
}

Binding Tensors::define_input(int value) {
  learn_symbols(value);
  const AtenValue& meta = (*this)[value];
  if (meta.kind == AtenValue::Kind::None) return {};
  if (meta.kind == AtenValue::Kind::Integer) return {Binding::Kind::Integer, -1, meta.integer};
  adopt(value, builder_.input(buffer_for(value)));
  states_[value].is_input = true;
  if (meta.kind == AtenValue::Kind::Object) return {Binding::Kind::Object, states_[value].home, {}};
  if (meta.storage >= 0) inputs_by_storage_[meta.storage].push_back(value);
  return {Binding::Kind::Tensor, states_[value].home, {}};
}

void Tensors::define_host_result(int value, NodeId result, bool is_alias) {
  adopt(value, result);
  states_[value].is_alias = is_alias;
}

void Tensors::define(int value, NodeId node, int root) {
  states_[value].node = node;
  states_[value].root = root;
  states_[value].version = states_[root].version;
}

int Tensors::root_for(int result, const std::vector<int>& operands) const {
  const int storage = (*this)[result].storage;
  for (int operand : operands) {
    if (storage >= 0 && (*this)[operand].storage == storage) return root_of(operand);
  }
  return result;
}

Layout Tensors::layout_within(int value, int root) const {
  Layout layout = (*this)[value].layout;
  layout.offset = layout.offset - (*this)[root].layout.offset;
  return layout;
}

NodeId Tensors::read(int value) {
  State& state = states_[value];
  FLYBACK_ASSERT(state.node >= 0, "value ", value, " is read before it is defined");
  const AtenValue& meta = (*this)[value];
  if (states_[state.root].is_alias && overwritten_storages_.contains(meta.storage)) {
    throw NeedsEagerOrder{"the graph writes to an input and then reads a view of it that PyTorch made"};
  }
  if (meta.kind != AtenValue::Kind::Tensor) return state.node;
  if (is_empty(meta.layout.sizes) && meta.dtype != DType::Other && !is_float8(meta.dtype) &&
      meta.device != Device::Other) {
    return builder_.constant(std::int64_t{0}, meta.dtype, meta.device, meta.layout.sizes);
  }
  if (state.version != states_[state.root].version) define(value, read_strided(value, state.root), state.root);
  return state.node;
}

bool Tensors::lies_in_memory(int root) {
  const Node& node = builder_[read(root)];
  return node.in_memory() && fills(node.layout(), buffer_for(root).layout);
}

NodeId Tensors::read_strided(int value, int root) {
  Layout layout = layout_within(value, root);
  if (fills(layout, buffer_for(root).layout)) return read(root);
  const TensorRef whole = place(read(root), (*this)[root].layout.strides);
  layout.offset += whole.layout.offset;
  return builder_.strided(whole.buffer, layout);
}

TensorRef Tensors::place(NodeId node, const std::vector<Expr>& strides) {
  Layout layout{builder_[node].sizes, strides, 0};
  if (const std::optional<TensorRef> found = builder_.placement(node)) {
    Layout moved{layout.sizes, strides, found->layout.offset};
    if (same_places(found->layout, moved)) return {found->buffer, std::move(moved)};
  }
  return {builder_.store(node, strides), std::move(layout)};
}

TensorRef Tensors::within(int value, NodeId memory) const { return {memory, layout_within(value, root_of(value))}; }

TensorRef Tensors::lend(int value) {
  const int root = root_of(value);
  const NodeId contents = read(root);
  if (states_[root].home >= 0 && !is_overwritten(root)) return within(value, states_[root].home);
  const TensorRef whole = place(contents, (*this)[root].layout.strides);
  // A copy that only shifts a tensor may be what aligns it for a library.
  if (whole.layout.offset != 0) return within(value, builder_.store(contents, whole.layout.strides));
  return within(value, whole.buffer);
}

NodeId Tensors::own_store(int root) {
  const NodeId contents = read(root);
  if (lies_in_memory(root) && homes_.insert(contents).second) return contents;
  const std::vector<Expr>& strides = (*this)[root].layout.strides;
  const NodeId shared = builder_.store(contents, strides);
  if (homes_.insert(shared).second) return shared;
  const NodeId fresh = builder_.fresh_store(contents, strides);
  homes_.insert(fresh);
  return fresh;
}

TensorRef Tensors::expose(int value) {
  const int root = root_of(value);
  if (is_overwritten(root)) return within(value, own_store(root));
  if (states_[root].is_alias) read(root);  // only to learn whether it has gone stale
  if (states_[root].home < 0) states_[root].home = own_store(root);
  return within(value, states_[root].home);
}

Operand Tensors::output(int value) {
  const AtenValue& meta = (*this)[value];
  switch (meta.kind) {
    case AtenValue::Kind::None: return {};
    case AtenValue::Kind::Integer: return meta.integer;
    case AtenValue::Kind::Object: return ObjectRef{states_[value].home};
    case AtenValue::Kind::Tensor: break;
  }
  FLYBACK_ASSERT(root_of(value) >= 0, "output value ", value, " is never defined");
  const NodeId home = states_[root_of(value)].home;
  return home >= 0 ? within(value, home) : expose(value);
}

std::optional<TensorRef> Tensors::as_view_of(int value, int input) const {
  const AtenValue& view = (*this)[value];
  const AtenValue& base = (*this)[input];
  if (view.kind != AtenValue::Kind::Tensor || base.kind != AtenValue::Kind::Tensor || is_borrowed(root_of(value)) ||
      view.dtype != base.dtype || view.device != base.device || base.dtype == DType::Other || is_float8(base.dtype) ||
      base.device == Device::Other) {
    return std::nullopt;
  }
  TensorRef ref = within(value, states_[input].home);
  if (!is_known(ref.layout)) return std::nullopt;
  return ref;
}

void Tensors::require_sole_owner(int root) const {
  const AtenValue& meta = (*this)[root];
  const auto sharers = inputs_by_storage_.find(meta.storage);
  if (sharers == inputs_by_storage_.end()) return;
  for (int other : sharers->second) {
    const AtenValue& sharer = (*this)[other];
    if (other == root || is_empty(sharer.layout.sizes)) continue;
    if (sharer.dtype != meta.dtype ||
        !(ends_before(meta.layout, sharer.layout) || ends_before(sharer.layout, meta.layout))) {
      throw NeedsEagerOrder{"the graph writes to an input that may overlap another"};
    }
  }
}

void Tensors::overwrite(int target, NodeId contents) {
  const int root = root_of(target);
  State& state = states_[root];
  if (!state.is_input) throw NeedsEagerOrder{"the graph writes to a tensor that is not an input"};
  const Layout whole = buffer_for(root).layout;
  const Layout part = layout_within(target, root);
  if (is_empty(part.sizes)) return;
  if (has_repeated_elements(whole) || has_repeated_elements(part)) {
    throw NeedsEagerOrder{"the graph writes to an input whose elements overlap"};
  }
  require_sole_owner(root);

  if (!fills(part, whole)) {
    if (!is_dense(whole)) throw NeedsEagerOrder{"the graph writes to a view of an input that has gaps"};
    const Expr place = address(part, coordinates(part.sizes));
    std::vector<Expr> at(whole.sizes.size());
    for (std::size_t d = 0; d < at.size(); ++d) {
      if (whole.sizes[d] != 1) at[d] = mod(floor_div(place, whole.strides[d]), whole.sizes[d]);
    }
    contents = builder_.scatter(state.node, contents, std::move(at));
  }
  state.node = contents;
  ++state.version;
  state.written_by = builder_.origin();
  overwritten_storages_.insert((*this)[root].storage);
}

void Tensors::add_updates() {
  for (const State& state : states_) {
    if (state.written_by < 0 || state.node == state.home) continue;
    builder_.set_origin(state.written_by);
    builder_.update(state.home, state.node);
  }
}

}  // namespace flyback
