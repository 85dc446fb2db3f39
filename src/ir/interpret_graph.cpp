// Nodes in memory are filled in order. Any other element is computed when it is first asked for, and remembered.
#include <algorithm>
#include <limits>
#include <unordered_map>
#include <utility>

#include "ir/interpret.h"
#include "ir/points.h"
#include "ir/scalar_math.h"
#include "support/error.h"

namespace flyback {
namespace {

std::vector<bool> needed_nodes(const Graph& graph) {
  std::vector<bool> needed(graph.nodes.size());
  const auto need = [&](NodeId id) { needed[static_cast<std::size_t>(id)] = true; };
  for (const Operand& output : graph.outputs) {
    if (const auto* tensor = std::get_if<TensorRef>(&output)) need(tensor->buffer);
    if (const auto* object = std::get_if<ObjectRef>(&output)) need(object->buffer);
  }
  for (std::size_t id = graph.nodes.size(); id-- > 0;) {
    const Node& node = graph.nodes[id];
    const auto* call = node.kind == NodeKind::Call ? std::get_if<HostCall>(node.call.get()) : nullptr;
    if (node.kind == NodeKind::Update || (call != nullptr && !call->is_library)) needed[id] = true;
    if (needed[id]) std::ranges::for_each(node.operands, need);
  }
  return needed;
}

Point add_points(Point a, const Point& b) {
  for (std::size_t dim = 0; dim < a.size(); ++dim) a[dim] += b[dim];
  return a;
}

class GraphInterpreter {
 public:
  GraphInterpreter(const Graph& graph, const HostCallback& host)
      : graph_(graph), host_(host), places_(graph.nodes.size()), elements_(graph.nodes.size()) {}

  GraphResult run(const std::vector<GraphValue>& inputs) {
    bind(graph_.inputs, inputs, "input");
    const std::vector<bool> needed = needed_nodes(graph_);
    std::map<NodeId, TensorValue> updates;
    for (NodeId id = 0; std::cmp_less(id, graph_.nodes.size()); ++id) {
      const Node& node = graph_[id];
      if (!needed[static_cast<std::size_t>(id)]) continue;
      if (node.kind == NodeKind::Store) fill(id, rounded_value(node.operands[0]));
      if (node.kind == NodeKind::Update) updates[node.operands[0]] = rounded_value(node.operands[1]);
      if (node.kind == NodeKind::Call) std::visit([&](const auto& call) { run_call(call); }, *node.call);
    }

    GraphResult result;
    for (int position = 0; const Binding& input : graph_.inputs) {
      if (const auto found = updates.find(input.buffer);
          input.kind == Binding::Kind::Tensor && found != updates.end()) {
        fill(input.buffer, found->second);
        result.updates[position] = std::move(found->second);
      }
      ++position;
    }
    result.outputs = read(graph_.outputs);
    return result;
  }

 private:
  // A layout with its symbols filled in.
  struct Places {
    Point sizes;
    Point strides;
    std::int64_t offset = 0;

    [[nodiscard]] std::int64_t address(const Point& at) const {
      std::int64_t sum = offset;
      for (std::size_t dim = 0; dim < at.size(); ++dim) sum += at[dim] * strides[dim];
      return sum;
    }
  };

  [[nodiscard]] std::int64_t symbol(const Atom& atom) const {
    const auto found = symbols_.find(atom.id);
    if (found == symbols_.end()) throw InputError(concat("nothing gives s", atom.id, " a value"));
    return found->second;
  }

  [[nodiscard]] std::int64_t size(const Expr& e) const {
    return e.evaluate_with([this](const Atom& atom) { return symbol(atom); });
  }

  // With no strides, the places are contiguous.
  [[nodiscard]] Places resolve(const Layout& layout) const {
    Places places{{}, {}, size(layout.offset)};
    for (const Expr& e : layout.sizes) places.sizes.push_back(size(e));
    for (const Expr& e : layout.strides.empty() ? contiguous_strides(layout.sizes) : layout.strides) {
      places.strides.push_back(size(e));
    }
    return places;
  }

  const Places& places_of(NodeId id) {
    std::optional<Places>& places = places_[static_cast<std::size_t>(id)];
    if (!places) places = resolve(graph_[id].in_memory() ? graph_[id].layout() : Layout{graph_[id].sizes, {}, 0});
    return *places;
  }

  std::unordered_map<std::int64_t, Scalar>& elements_of(NodeId id) { return elements_[static_cast<std::size_t>(id)]; }

  // Null unless `e` is a bare symbol with no value yet.
  [[nodiscard]] const Atom* unset_symbol(const Expr& e) const {
    const Atom* atom = e.as_atom();
    return atom != nullptr && atom->kind == AtomKind::Symbol && !symbols_.contains(atom->id) ? atom : nullptr;
  }

  void define(const Expr& e, std::int64_t value) {
    const Atom* atom = unset_symbol(e);
    if (atom == nullptr) return;
    if (value < atom->range.low || value > atom->range.high) throw InputError(concat(e, " cannot be ", value));
    symbols_[atom->id] = value;
  }

  // A TensorValue has no strides, so a stride that is a free symbol becomes the least that keeps the elements apart.
  void define_strides(const Node& node) {
    std::int64_t span = 1;
    const std::vector<int> order = stride_order(node.strides);
    for (auto dim = order.rbegin(); dim != order.rend(); ++dim) {
      const Expr& stride = node.strides[static_cast<std::size_t>(*dim)];
      if (const Atom* atom = unset_symbol(stride)) define(stride, std::max(span, atom->range.low));
      span = std::max(span, size(stride) * size(node.sizes[static_cast<std::size_t>(*dim)]));
    }
  }

  void bind(const std::vector<Binding>& bindings, const std::vector<GraphValue>& values, const std::string& what) {
    if (values.size() != bindings.size()) {
      throw InputError(concat("expected ", bindings.size(), ' ', what, "s, not ", values.size()));
    }
    const auto require = [&](bool holds, std::size_t k) {
      if (holds) return;
      const Binding& binding = bindings[k];
      if (binding.kind == Binding::Kind::Integer) throw InputError(concat(what, ' ', k, " must be ", binding.integer));
      const Node& node = graph_[binding.buffer];
      throw InputError(concat(what, ' ', k, " must be a whole ", node.dtype, '[', join(node.sizes), ']'));
    };
    for (std::size_t k = 0; k < bindings.size(); ++k) {
      if (bindings[k].kind == Binding::Kind::Integer) {
        require(std::holds_alternative<std::int64_t>(values[k]), k);
        define(bindings[k].integer, std::get<std::int64_t>(values[k]));
      } else if (bindings[k].kind == Binding::Kind::Tensor) {
        const Node& node = graph_[bindings[k].buffer];
        const auto* tensor = std::get_if<TensorValue>(&values[k]);
        require(tensor != nullptr && tensor->dtype == node.dtype && tensor->sizes.size() == node.sizes.size() &&
                    std::cmp_equal(tensor->elements.size(), count_points(tensor->sizes)),
                k);
        for (std::size_t dim = 0; dim < node.sizes.size(); ++dim) define(node.sizes[dim], tensor->sizes[dim]);
      }
    }
    for (std::size_t k = 0; k < bindings.size(); ++k) {
      if (bindings[k].kind == Binding::Kind::Integer) {
        require(size(bindings[k].integer) == std::get<std::int64_t>(values[k]), k);
      } else if (bindings[k].kind == Binding::Kind::Tensor) {
        const auto& tensor = std::get<TensorValue>(values[k]);
        define_strides(graph_[bindings[k].buffer]);
        require(places_of(bindings[k].buffer).sizes == tensor.sizes, k);
        fill(bindings[k].buffer, tensor);
      }
    }
  }

  void fill(NodeId id, const TensorValue& tensor) {
    const Places& places = places_of(id);
    FLYBACK_ASSERT(places.sizes == tensor.sizes, '%', id, " differs in shape from its value");
    auto next = tensor.elements.begin();
    for_each_point(places.sizes, [&](const Point& at) {
      const Scalar& value = *next++;
      elements_of(id)[places.address(at)] = tensor.dtype == DType::Other ? value : convert(value, tensor.dtype);
    });
  }

  Scalar load(NodeId id, std::int64_t address) {
    const auto found = elements_of(id).find(address);
    const bool in_bounds = found != elements_of(id).end();
    FLYBACK_ASSERT(in_bounds, '%', id, " has no element at address ", address);
    return found->second;
  }

  TensorValue read(const TensorRef& ref) {
    const Places places = resolve(ref.layout);
    TensorValue tensor{graph_[ref.buffer].dtype, places.sizes, {}};
    for_each_point(places.sizes,
                   [&](const Point& at) { tensor.elements.push_back(load(ref.buffer, places.address(at))); });
    return tensor;
  }

  std::vector<GraphValue> read(const std::vector<Operand>& operands) {
    std::vector<GraphValue> values;
    for (const Operand& operand : operands) {
      GraphValue& value = values.emplace_back();
      if (const auto* tensor = std::get_if<TensorRef>(&operand)) value = read(*tensor);
      if (const auto* integer = std::get_if<Expr>(&operand)) value = size(*integer);
    }
    return values;
  }

  void run_call(const HostCall& call) {
    if (!host_) throw InputError(concat("the graph calls ", call.op, ", and there is no host to run it"));
    bind(call.results, host_(call, read(call.operands)), call.op + " result");
  }

  void run_call(const MatMul& call) {
    const Places out = resolve(call.out.layout);
    const Places a = resolve(call.a.layout);
    const Places b = resolve(call.b.layout);
    const std::vector<Scalar> bias = call.bias ? read(*call.bias).elements : std::vector<Scalar>();
    const std::size_t column = out.sizes.size() - 1;
    for_each_point(out.sizes, [&](const Point& at) {
      double sum = call.bias ? std::get<double>(bias.at(static_cast<std::size_t>(at[column]))) : 0;
      Point in_a = at;
      Point in_b = at;
      for (std::int64_t k = 0; k < a.sizes[column]; ++k) {
        in_a[column] = in_b[column - 1] = k;
        sum += std::get<double>(load(call.a.buffer, a.address(in_a))) *
               std::get<double>(load(call.b.buffer, b.address(in_b)));
      }
      elements_of(call.out.buffer)[out.address(at)] = convert(sum, graph_[call.out.buffer].dtype);
    });
  }

  Scalar rounded(NodeId id, const Point& at) { return convert(element(id, at), graph_[id].dtype); }

  TensorValue rounded_value(NodeId id) {
    TensorValue tensor{graph_[id].dtype, places_of(id).sizes, {}};
    for_each_point(tensor.sizes, [&](const Point& at) { tensor.elements.push_back(rounded(id, at)); });
    return tensor;
  }

  std::int64_t checked_address(NodeId id, const Point& at) {
    const Places& places = places_of(id);
    const bool in_bounds =
        std::ranges::equal(at, places.sizes, [](std::int64_t k, std::int64_t size) { return k >= 0 && k < size; });
    FLYBACK_ASSERT(in_bounds, '%', id, " of sizes [", join(places.sizes), "] has no element [", join(at), ']');
    return places.address(at);
  }

  Scalar element(NodeId id, const Point& at) {
    const std::int64_t address = checked_address(id, at);
    if (!graph_[id].in_memory() && !elements_of(id).contains(address)) {
      const Scalar value = compute(id, at);
      elements_of(id)[address] = value;
    }
    return load(id, address);
  }

  // The node's index at a point. Its CheckIndexes, from operand `first_check` on, run even if it does not mention them.
  Point index_at(const Node& node, const Point& at, std::size_t first_check) {
    for (std::size_t k = first_check; k < node.operands.size(); ++k) element(node.operands[k], at);
    Point index;
    for (const Expr& e : node.index) {
      index.push_back(e.evaluate_with([&](const Atom& atom) {
        const auto id = static_cast<std::size_t>(atom.id);
        if (atom.kind == AtomKind::Loaded) return std::get<std::int64_t>(element(node.operands[id], at));
        return atom.kind == AtomKind::Axis ? at[id] : symbol(atom);
      }));
    }
    return index;
  }

  Scalar compute(NodeId id, const Point& at) {
    const Node& node = graph_[id];
    switch (node.kind) {
      case NodeKind::Constant: return node.value;
      case NodeKind::Undefined:
        return is_float(node.dtype) ? Scalar(std::numeric_limits<double>::quiet_NaN()) : Scalar(std::int64_t{0});
      case NodeKind::Index: return index_at(node, at, 0)[0];
      case NodeKind::Random:
        return evaluate_draw(*node.draw, node.dtype, index_at(node, at, 0)[0], [&](const Expr& e) { return size(e); });
      case NodeKind::Map: return map(node, at);
      case NodeKind::Cast: return convert(rounded(node.operands[0], at), node.dtype);
      case NodeKind::Relax: return element(node.operands[0], at);
      case NodeKind::View: return element(node.operands[0], index_at(node, at, 1));
      case NodeKind::Strided: return load(node.operands[0], index_at(node, at, 1)[0]);
      case NodeKind::Select: return element(node.operands[index_at(node, at, 2)[0] >= 0 ? 0 : 1], at);
      case NodeKind::CheckIndex:
        return checked_index(std::get<std::int64_t>(element(node.operands[0], at)), size(node.index[0]), node.wraps);
      case NodeKind::Reduce:
      case NodeKind::Scan: return reduce(id, at);
      case NodeKind::Scatter: scatter(id); return load(id, checked_address(id, at));
      default: throw InternalError(concat("flyback bug: %", id, " has no value to compute"));
    }
  }

  Scalar map(const Node& node, const Point& at) {
    std::vector<Scalar> operands;
    for (const NodeId id : node.operands) {
      operands.push_back(info(node.op).is_discontinuous ? rounded(id, at) : element(id, at));
    }
    if ((node.op == Op::Div || node.op == Op::Rem) && node.device == Device::Cpu) check_divisor(operands[1]);
    return evaluate_op(node.op, graph_[node.operands.back()].dtype, operands);
  }

  // A Scan fills in the whole line through `at`.
  Scalar reduce(NodeId id, const Point& at) {
    const Node& node = graph_[id];
    const NodeId source = node.operands[0];
    Point start = at;
    Point box(at.size(), 1);
    for (const int dim : node.dims) {
      start[static_cast<std::size_t>(dim)] = 0;
      box[static_cast<std::size_t>(dim)] = places_of(source).sizes[static_cast<std::size_t>(dim)];
    }
    ScalarReducer reducer(node.reduction, graph_[source].dtype);
    std::int64_t position = 0;
    for_each_point(box, [&](const Point& step) {
      const Point point = add_points(start, step);
      reducer.add(gives_position(node.reduction) ? rounded(source, point) : element(source, point), position++);
      if (node.kind == NodeKind::Scan) elements_of(id)[checked_address(id, point)] = reducer.result();
    });
    return node.kind == NodeKind::Scan ? load(id, checked_address(id, at)) : reducer.result();
  }

  void scatter(NodeId id) {
    const Node& node = graph_[id];
    auto& elements = elements_of(id);
    for_each_point(places_of(id).sizes,
                   [&](const Point& at) { elements[checked_address(id, at)] = element(node.operands[0], at); });
    for_each_point(places_of(node.operands[1]).sizes, [&](const Point& at) {
      const Scalar value = element(node.operands[1], at);
      Scalar& target = elements[checked_address(id, index_at(node, at, 2))];
      target = node.accumulates ? evaluate_op(op_of(node.reduction), node.dtype, std::array{target, value}) : value;
    });
  }

  const Graph& graph_;
  const HostCallback& host_;
  std::unordered_map<int, std::int64_t> symbols_;
  std::vector<std::optional<Places>> places_;
  std::vector<std::unordered_map<std::int64_t, Scalar>> elements_;  // by node, then by address
};

}  // namespace

GraphResult interpret(const Graph& graph, const std::vector<GraphValue>& inputs, const HostCallback& host) {
  verify(graph);
  return GraphInterpreter(graph, host).run(inputs);
}

}  // namespace flyback
