#include "schedule/stages.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "schedule/axes.h"
#include "schedule/inliner.h"
#include "schedule/placement.h"

namespace flyback {
namespace {

using Source = ProgramBuffer::Source;

// The dense layout that a kernel's reads fill most nearly in sequence. Its axes are the dims of `space` above 1.
std::vector<Expr> strides_after_reads(const Kernel& kernel, const Shape& space, const Shape& sizes) {
  std::vector<int> order;
  std::vector<int> dim_of_axis;
  for (int dim = 0; dim < std::ssize(space); ++dim) (space[dim] == 1 ? order : dim_of_axis).push_back(dim);
  for (const int axis : axis_order(kernel)) order.push_back(dim_of_axis[axis]);
  return dense_strides(sizes, order);
}

class Stager {
 public:
  explicit Stager(const Graph& graph)
      : graph_(graph), placement_(place_values(graph)), homes_(graph.nodes.size()), wishes_(graph.nodes.size(), -1) {}

  Program run() && {
    program_.symbol_count = graph_.symbol_count;
    for (NodeId id = static_cast<NodeId>(graph_.nodes.size()); id-- > 0;) note_wish(id);
    for (NodeId id = 0; id < std::ssize(graph_.nodes); ++id) {
      if (placement_[id] == Placement::Staged) stage(id);
    }
    add_updates();
    for (Binding input : graph_.inputs) {
      if (input.buffer >= 0) input.buffer = buffer_of(input.buffer);
      program_.inputs.push_back(std::move(input));
    }
    for (Operand output : graph_.outputs) {
      for_each_buffer(output, [&](int& buffer, bool) { escape(buffer = buffer_of(buffer)); });
      program_.outputs.push_back(std::move(output));
    }
    return std::move(program_);
  }

 private:
  // A value that a Store or Update takes is best computed straight into that layout. The first Store wins.
  void note_wish(NodeId id) {
    const Node& node = graph_[id];
    if (node.in_place) overwritten_.insert(node.operands[1]);
    if (placement_[id] == Placement::Dead) return;
    if (node.kind == NodeKind::Store) wishes_[node.operands[0]] = id;
    if (node.kind == NodeKind::Update && wishes_[node.operands[1]] < 0 && is_dense(graph_[node.operands[0]].layout())) {
      wishes_[node.operands[1]] = node.operands[0];
    }
  }

  [[nodiscard]] int buffer_of(NodeId id) const { return homes_[id].value().buffer; }
  void escape(int buffer) { program_.buffers[buffer].escapes = true; }

  TensorRef add_buffer(const Node& node, std::vector<Expr> strides, Source source = Source::Allocated) {
    ProgramBuffer& buffer = program_.buffers.emplace_back();
    buffer.dtype = node.dtype;
    buffer.device = node.device;
    buffer.layout = {node.sizes, std::move(strides), 0};
    buffer.source = source;
    return {static_cast<int>(program_.buffers.size()) - 1, buffer.layout};
  }

  // Gives a computed value its buffer: that of the Store that waits for it, if one does.
  TensorRef add_home(NodeId id, const std::function<std::vector<Expr>()>& own_strides) {
    const NodeId wish = wishes_[id];
    const TensorRef home = add_buffer(graph_[id], wish >= 0 ? graph_[wish].strides : own_strides());
    if (wish >= 0 && graph_[wish].kind == NodeKind::Store && !overwritten_.contains(wish)) homes_[wish] = home;
    return home;
  }

  void add_task(Inliner& inliner, int origin, std::optional<Copy> copy = std::nullopt) {
    std::vector<int> origins = inliner.origins();
    origins.push_back(origin);
    sort_distinct(origins);
    std::erase(origins, -1);
    Kernel kernel = std::move(inliner.builder()).finish();
    split_divided_axes(kernel);
    program_.tasks.push_back({std::move(kernel), std::move(origins), copy, {}});
  }

  // Writes all of a value to `to`, as one kernel.
  void fill(const TensorRef& to, NodeId id, int origin) {
    const Node& node = graph_[id];
    if (is_empty(node.sizes)) return;
    Inliner inliner(graph_, homes_, program_.buffers[to.buffer].device, node.sizes);
    inliner.builder().write({to.buffer, node.dtype, address(to.layout, inliner.point()), inliner.value(id)});
    const auto& from = homes_[id];
    const bool copies =
        from && same_places(from->layout, to.layout) && node.device == program_.buffers[to.buffer].device;
    add_task(inliner, origin, copies ? Copy{from->buffer, to.buffer} : as_reshaping_copy(inliner.builder().kernel()));
  }

  // A user's kernel is often given a tensor in another shape, with every element where it was.
  [[nodiscard]] std::optional<Copy> as_reshaping_copy(const Kernel& kernel) const {
    if (kernel.body.size() != 1 || kernel.body[0].kind != InstrKind::Load) return std::nullopt;
    const Instr& load = kernel.body[0];
    const Write& write = kernel.writes[0];
    if (!worked_in_.contains(load.buffer) && !worked_in_.contains(write.buffer)) return std::nullopt;
    const Buffer& from = program_.buffers[load.buffer];
    const Buffer& to = program_.buffers[write.buffer];
    const bool are_alike = from.dtype == to.dtype && from.device == to.device && is_dense(from.layout) &&
                           is_dense(to.layout) && product(from.layout.sizes) == product(to.layout.sizes);
    if (!are_alike || recombine(load.index) != recombine(write.index)) return std::nullopt;
    return Copy{load.buffer, write.buffer};
  }

  void stage_store(NodeId id) {
    if (homes_[id]) return;
    const Node& node = graph_[id];
    const TensorRef home = add_buffer(node, node.strides);
    homes_[id] = home;
    if (overwritten_.contains(id)) worked_in_.insert(home.buffer);
    if (graph_[node.operands[0]].kind != NodeKind::Undefined) fill(home, node.operands[0], node.origin);
  }

  void stage(NodeId id) {
    const Node& node = graph_[id];
    switch (node.kind) {
      case NodeKind::Input: homes_[id] = add_buffer(node, node.strides, Source::Input); break;
      case NodeKind::Result: break;
      case NodeKind::Call: stage_call(node); break;
      case NodeKind::Update: updates_.push_back(id); break;
      case NodeKind::Scatter: stage_scatter(id); break;
      case NodeKind::Store: stage_store(id); break;
      default: stage_value(id);
    }
  }

  void stage_value(NodeId id) {
    const Node& node = graph_[id];
    const bool loops = node.kind == NodeKind::Reduce || node.kind == NodeKind::Scan;
    const Shape& space = loops ? graph_[node.operands[0]].sizes : node.sizes;
    if (is_empty(node.sizes)) {
      homes_[id] = add_home(id, [&] { return contiguous_strides(node.sizes); });
      return;
    }
    Inliner inliner(graph_, homes_, node.device, space, loops ? node.dims : std::span<const int>());
    const int value = loops ? accumulate(node, inliner) : inliner.value(id);
    const TensorRef home =
        add_home(id, [&] { return strides_after_reads(inliner.builder().kernel(), space, node.sizes); });
    std::vector<Expr> at = inliner.point();
    if (node.kind == NodeKind::Reduce) {
      for (const int dim : node.dims) at[dim] = 0;
    }
    inliner.builder().write({home.buffer, node.dtype, address(home.layout, at), value});
    add_task(inliner, node.origin);
    homes_[id] = home;
  }

  int accumulate(const Node& node, Inliner& inliner) const {
    KernelBuilder& builder = inliner.builder();
    const Node& operand = graph_[node.operands[0]];
    const int value = inliner.value(node.operands[0]);
    if (!builder.kernel().has_reduced_axes()) {
      if (gives_position(node.reduction)) return builder.constant(std::int64_t{0}, DType::Int64);
      // A sum starts from +0, so that of a lone -0 is +0.
      if (node.reduction != Reduction::Sum || !is_float(node.dtype) || node.kind == NodeKind::Scan) return value;
      return builder.apply(Op::Add, {value, builder.constant(0.0, compute_type(node.dtype))});
    }
    if (node.kind == NodeKind::Scan) {
      Instr scan;
      scan.kind = InstrKind::Scan;
      scan.type = compute_type(node.dtype);
      scan.reduction = node.reduction;
      scan.operands = {value};
      return builder.add(std::move(scan));
    }
    if (!gives_position(node.reduction)) return builder.reduce(node.reduction, value);
    Expr position;
    for (const int dim : node.dims) position = position * operand.sizes[dim] + inliner.point()[dim];
    return builder.reduce(node.reduction, is_half(operand.dtype) ? builder.round(value, operand.dtype) : value,
                          position);
  }

  void stage_scatter(NodeId id) {
    const Node& node = graph_[id];
    const NodeId base = node.operands[0];
    const TensorRef home = add_home(id, [&] {
      return homes_[base] && is_dense(homes_[base]->layout) ? homes_[base]->layout.strides
                                                            : contiguous_strides(node.sizes);
    });
    if (graph_[base].kind != NodeKind::Undefined) fill(home, base, node.origin);
    const Shape& space = graph_[node.operands[1]].sizes;
    if (!is_empty(space)) {
      Inliner inliner(graph_, homes_, node.device, space);
      const int value = inliner.value(node.operands[1]);
      inliner.builder().write({home.buffer, node.dtype, address(home.layout, inliner.index(node)), value,
                               node.accumulates, node.reduction});
      add_task(inliner, node.origin);
    }
    homes_[id] = home;
  }

  void stage_call(const Node& node) {
    Task task{{}, {node.origin}, std::nullopt, {}};
    std::visit([&](const auto& call) { task.work = call; }, *node.call);
    const auto* host = std::get_if<HostCall>(&task.work);
    Source source = host == nullptr ? Source::Allocated : Source::FreshResult;
    if (is_fallback(task) && !node.is_fresh) source = Source::SharedResult;
    for_each_buffer(task, [&](int& buffer, bool is_result) {
      if (is_result) add_result(buffer, source);
      buffer = buffer_of(buffer);
      if (!is_result && is_fallback(task)) escape(buffer);
    });
    if (host != nullptr && is_collective(host->op)) note_collective(task);
    program_.tasks.push_back(std::move(task));
  }

  // A collective goes on reading its operands until the wait for its result.
  void note_collective(Task& task) {
    const BufferUse use = buffers_used(program_, task);
    if (!is_wait(std::get<HostCall>(task.work).op)) {
      for (const int result : use.writes) in_flight_[result] = use.reads;
      return;
    }
    for (const int result : use.reads) std::ranges::copy(in_flight_[result], std::back_inserter(task.holds));
  }

  void add_result(NodeId id, Source source) {
    const Node& result = graph_[id];
    if (result.in_place) {
      homes_[id] = homes_[result.operands[1]];
      return;
    }
    homes_[id] = add_buffer(result, result.strides, source);
    std::vector<int> aliases;
    for (const NodeId alias : std::span(result.operands).subspan(1)) {
      if (!homes_[alias]) continue;
      aliases.push_back(buffer_of(alias));
      escape(aliases.back());
      // Of the buffers further back in a chain of aliases, only an input can be written again.
      for (const int further : program_.buffers[buffer_of(alias)].may_alias) {
        if (program_.buffers[further].source == Source::Input) aliases.push_back(further);
      }
    }
    sort_distinct(aliases);
    program_.buffers.back().may_alias = std::move(aliases);
  }

  // All new values are in buffers of their own before the first input is overwritten, since one may read another.
  // Fusion then takes away the copies that turn out not to be needed.
  void add_updates() {
    std::vector<TensorRef> sources;
    for (const NodeId update : updates_) {
      const NodeId value = graph_[update].operands[1];
      const auto& home = homes_[value];
      const ProgramBuffer* buffer = home ? &program_.buffers[home->buffer] : nullptr;
      if (buffer != nullptr && buffer->source != Source::Input && buffer->may_alias.empty()) {
        sources.push_back(*home);
        continue;
      }
      const Node& input = graph_[graph_[update].operands[0]];
      sources.push_back(add_buffer(input, dense_strides(input.sizes, stride_order(input.strides))));
      fill(sources.back(), value, graph_[update].origin);
    }
    for (std::size_t i = 0; i < updates_.size(); ++i) {
      const Node& update = graph_[updates_[i]];
      const std::optional<TensorRef> home = std::exchange(homes_[update.operands[1]], sources[i]);
      fill({buffer_of(update.operands[0]), graph_[update.operands[0]].layout()}, update.operands[1], update.origin);
      homes_[update.operands[1]] = home;
    }
  }

  const Graph& graph_;
  std::vector<Placement> placement_;
  std::vector<std::optional<TensorRef>> homes_;
  std::vector<NodeId> wishes_;
  std::vector<NodeId> updates_;
  std::unordered_set<NodeId> overwritten_;               // the Stores that a call changes in place
  std::unordered_set<int> worked_in_;                    // their buffers
  std::unordered_map<int, std::vector<int>> in_flight_;  // by a collective's result: its operands
  Program program_;
};

}  // namespace

Program make_stages(const Graph& graph) { return Stager(graph).run(); }

}  // namespace flyback
