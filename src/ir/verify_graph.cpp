#include <utility>

#include "ir/graph.h"
#include "ir/graph_syntax.h"
#include "ir/verify_rules.h"
#include "support/error.h"

namespace flyback {
namespace {

bool has_value(const Node& node) { return node.kind != NodeKind::Call && node.kind != NodeKind::Update; }
bool is_opaque(const Node& node) { return node.dtype == DType::Other || node.device == Device::Other; }

// Whether a matrix's dim `inner` is contiguous and the stride of `outer` spans it, going by the hints.
bool runs_along(const Layout& layout, std::size_t inner, std::size_t outer) {
  if (std::ranges::any_of(layout.sizes, [](const Expr& size) { return size.hint() == 0; })) return true;
  const std::int64_t length = layout.sizes[inner].hint();
  return (length == 1 || layout.strides[inner].hint() == 1) &&
         (layout.sizes[outer].hint() == 1 || layout.strides[outer].hint() >= length);
}

class GraphVerifier {
 public:
  explicit GraphVerifier(const Graph& graph)
      : graph_(graph), bound_(graph.nodes.size()), last_reader_(graph.nodes.size(), -1) {}

  void run() {
    place_ = "inputs";
    for (const Binding& input : graph_.inputs) check_binding(input, NodeKind::Input);
    place_ = nullptr;
    for (id_ = 0; std::cmp_less(id_, graph_.nodes.size()); ++id_) check_node(graph_[id_]);
    place_ = "outputs";
    for (const Operand& output : graph_.outputs) check_operand(output);
  }

 private:
  void require(bool holds, const char* fault) const {
    if (holds) [[likely]] {
      return;
    }
    if (place_ != nullptr) throw InternalError(concat("flyback bug: illegal graph ", place_, ": ", fault));
    const Node& node = graph_[id_];
    const std::string_view name =
        node.kind == NodeKind::Map ? info(node.op).name : kNodeKinds[static_cast<std::size_t>(node.kind)];
    std::string text = concat("flyback bug: illegal node %", id_, ": ", fault, " (", name, ' ', type_text(node));
    for (const NodeId id : node.operands) text += concat(", %", id, exists(id) ? ": " + type_text(graph_[id]) : "");
    throw InternalError(text + ')');
  }
  void require_no(const char* fault) const { require(fault == nullptr, fault); }

  static std::string type_text(const Node& node) {
    return concat(node.dtype, '[', join(node.sizes), "] ", node.device);
  }

  [[nodiscard]] bool exists(NodeId id) const { return id >= 0 && std::cmp_less(id, graph_.nodes.size()); }
  [[nodiscard]] const Node& operand(std::size_t position) const { return graph_[graph_[id_].operands[position]]; }

  void check_symbol(const Atom& atom) const {
    if (atom.kind != AtomKind::Symbol) return;
    require(atom.id >= 0 && atom.id < graph_.symbol_count, "a symbol is beyond the graph's count");
  }

  void check_size(const Expr& size) const {
    if (size.is_constant()) return;
    require(size.is_size(), "a size mentions a coordinate");
    size.for_each_atom([this](const Atom& atom) { check_symbol(atom); });
  }

  void check_extent(const Expr& size) const {
    check_size(size);
    require(is_extent(size), "a size is negative");
  }

  void check_strides(const Shape& sizes, const std::vector<Expr>& strides) const {
    require(strides.size() == sizes.size(), "there is not one stride for each dim");
    for (const Expr& stride : strides) check_size(stride);
  }

  void check_bound(NodeId id) const {
    const NodeKind kind = graph_[id].kind;
    require((kind != NodeKind::Input && kind != NodeKind::Result) || bound_[static_cast<std::size_t>(id)],
            "it uses an input or result that nothing binds");
  }

  void bind(NodeId id, NodeKind kind) {
    require(exists(id) && graph_[id].kind == kind,
            kind == NodeKind::Input ? "a binding does not name an input" : "a binding does not name a result");
    if (kind == NodeKind::Result) {
      require(id > id_ && !graph_[id].operands.empty() && graph_[id].operands[0] == id_,
              "a result does not follow from this call");
    }
    require(!bound_[static_cast<std::size_t>(id)], "a node is bound twice");
    bound_[static_cast<std::size_t>(id)] = true;
  }

  void check_binding(const Binding& binding, NodeKind kind) {
    if (binding.kind == Binding::Kind::Integer) check_size(binding.integer);
    if (binding.kind == Binding::Kind::Tensor || binding.kind == Binding::Kind::Object) bind(binding.buffer, kind);
  }

  void check_read(NodeId id) const {
    require(exists(id) && graph_[id].in_memory(), "a reference does not name a node in memory");
    require(place_ != nullptr || last_reader_[static_cast<std::size_t>(id)] == id_,
            "the call reads a node that is not among its operands");
    check_bound(id);
  }

  void check_layout(const TensorRef& ref) const {
    for (const Expr& size : ref.layout.sizes) check_extent(size);
    check_size(ref.layout.offset);
    const Node& buffer = graph_[ref.buffer];
    if (is_opaque(buffer)) {
      require(same_shape(ref.layout.sizes, buffer.sizes) && same_shape(ref.layout.strides, buffer.strides) &&
                  ref.layout.offset == 0,
              "a tensor of another type or device is not used whole");
    } else {
      check_strides(ref.layout.sizes, ref.layout.strides);
    }
  }

  void check_operand(const Operand& value) const {
    if (const auto* integer = std::get_if<Expr>(&value)) check_size(*integer);
    if (const auto* object = std::get_if<ObjectRef>(&value)) check_read(object->buffer);
    if (const auto* tensor = std::get_if<TensorRef>(&value)) {
      check_read(tensor->buffer);
      check_layout(*tensor);
    }
  }

  void check_matmul(const MatMul& call) {
    bind(call.out.buffer, NodeKind::Result);
    const Node& result = graph_[call.out.buffer];
    require(is_float(result.dtype) && !is_opaque(result), "a matrix product takes floats on the CPU or GPU");
    for (const TensorRef* ref : {&call.out, &call.a, &call.b, call.bias ? &*call.bias : nullptr}) {
      if (ref == nullptr) continue;
      if (ref != &call.out) check_read(ref->buffer);
      require(graph_[ref->buffer].dtype == result.dtype, "the matrices differ in type");
      require(graph_[ref->buffer].device == result.device, "the matrices differ in device");
      check_layout(*ref);
    }

    const Shape& out = call.out.layout.sizes;
    const Shape& a = call.a.layout.sizes;
    const Shape& b = call.b.layout.sizes;
    const std::size_t rank = out.size();
    require((rank == 2 || rank == 3) && a.size() == rank && b.size() == rank, "the matrices' ranks are not all 2 or 3");
    const std::size_t row = rank - 2;
    const std::size_t column = rank - 1;
    require(same_size(a[row], out[row]) && same_size(b[column], out[column]) && same_size(a[column], b[row]) &&
                (rank == 2 || (same_size(a[0], out[0]) && same_size(b[0], out[0]))),
            "the matrices' sizes do not match");
    require(a[column] != 0, "the contracted size is 0");
    for (const Layout* layout : {&call.a.layout, &call.b.layout}) {
      require(runs_along(*layout, column, row) || runs_along(*layout, row, column),
              "a matrix is neither row-major nor column-major");
    }
    require(runs_along(call.out.layout, column, row), "the product's rows are not contiguous");
    if (!call.bias) return;
    const Layout& bias = call.bias->layout;
    require(rank == 2, "a batched product has a bias");
    require(bias.sizes.size() == 1 && same_size(bias.sizes[0], out[column]) &&
                (bias.sizes[0].hint() <= 1 || bias.strides[0].hint() == 1),
            "the bias is not a contiguous vector with an element for each column");
  }

  void check_call(const Node& node) {
    require(node.call != nullptr, "the call is missing");
    for (const NodeId id : node.operands) {
      require(graph_[id].in_memory(), "an operand is not in memory");
      last_reader_[static_cast<std::size_t>(id)] = id_;
    }
    if (const auto* product = std::get_if<MatMul>(node.call.get())) return check_matmul(*product);
    const auto& call = std::get<HostCall>(*node.call);
    for (const Operand& value : call.operands) check_operand(value);
    for (const Binding& result : call.results) check_binding(result, NodeKind::Result);
  }

  void check_arity(const Node& node, std::size_t count) const {
    require(node.operands.size() == count, "the number of operands is wrong");
  }

  // The node has `values` ordinary operands, and then CheckIndexes for its `count` expressions over `space`.
  void check_index(const Node& node, std::size_t values, std::size_t count, const Shape& space) const {
    require(node.index.size() == count, "the index has the wrong number of expressions");
    const auto check_loaded = [&](const Node& check) {
      require(check.kind == NodeKind::CheckIndex, "an index operand is not a check_index");
      require(same_shape(check.sizes, space), "an index operand has the wrong shape");
    };
    for (std::size_t k = values; k < node.operands.size(); ++k) check_loaded(operand(k));
    const std::function<void(const Atom&)> check_atom = [&](const Atom& atom) {
      const auto id = static_cast<std::size_t>(atom.id);
      check_symbol(atom);
      if (atom.kind == AtomKind::Axis) {
        require(id < space.size(), "an axis is beyond the rank");
        require(same_size(atom.left, space[id]), "an axis has the wrong extent");
      } else if (atom.kind == AtomKind::Loaded) {
        require(id < node.operands.size(), "a loaded index names no operand");
        check_loaded(operand(id));
        require(same_size(atom.left, operand(id).index[0]), "a loaded index has the wrong extent");
      }
    };
    for (const Expr& e : node.index) e.for_each_atom(check_atom);
  }

  void check_has_operands(const Node& node, std::size_t count) const {
    require(node.operands.size() >= count, "the number of operands is wrong");
  }
  void check_shape(const Node& a, const Node& b) const {
    require(same_shape(a.sizes, b.sizes), "an operand has the wrong shape");
  }
  void check_dtype(const Node& a, const Node& b) const { require(a.dtype == b.dtype, "an operand has the wrong type"); }
  void check_alike(const Node& a, const Node& b) const {
    check_dtype(a, b);
    check_shape(a, b);
  }
  void check_usable(const Node& value, Device device) const {
    require(!is_opaque(value), "only host calls handle other types and devices");
    require(value.device == device || (device == Device::Cuda && value.sizes.empty()),
            "an operand is on another device");
  }

  void check_reduction(const Node& node) {
    check_arity(node, 1);
    const bool scans = node.kind == NodeKind::Scan;
    require_no(reduction_type_fault(node.reduction, scans, node.dtype, operand(0).dtype));
    require(!scans || node.dims.size() == 1, "a scan has one dim");
    Shape sizes = operand(0).sizes;
    for (int previous = -1; const int dim : node.dims) {
      require(dim > previous && std::cmp_less(dim, sizes.size()), "the dims are not ascending and within the rank");
      if (!scans) sizes[static_cast<std::size_t>(dim)] = 1;
      previous = dim;
    }
    require(same_shape(sizes, node.sizes), "the result has the wrong shape");
  }

  void check_node(const Node& node) {
    for (std::size_t k = 0; k < node.operands.size(); ++k) {
      require(node.operands[k] >= 0 && node.operands[k] < id_, "an operand does not come before its user");
      require(has_value(operand(k)) || (node.kind == NodeKind::Result && k == 0), "an operand has no value");
      check_bound(node.operands[k]);
    }
    for (const Expr& size : node.sizes) check_extent(size);
    if (node.in_memory() && !(is_opaque(node) && node.strides.empty())) check_strides(node.sizes, node.strides);
    if (has_value(node) && node.kind != NodeKind::Input && node.kind != NodeKind::Result) {
      check_usable(node, node.device);
      for (const NodeId id : node.operands) check_usable(graph_[id], node.device);
    }
    check_kind(node);
  }

  void check_kind(const Node& node) {
    switch (node.kind) {
      case NodeKind::Input:
      case NodeKind::Undefined: return check_arity(node, 0);
      case NodeKind::Result:
        require(!node.operands.empty() && operand(0).kind == NodeKind::Call, "operand 0 is not a call");
        for (std::size_t k = 1; k < node.operands.size(); ++k) {
          require(operand(k).in_memory(), "an operand is not in memory");
        }
        if (!node.in_place) return;
        check_arity(node, 2);
        require(operand(1).kind == NodeKind::Store && operand(1).strides == node.strides,
                "it is not in place of a store with its strides");
        return check_alike(node, operand(1));
      case NodeKind::Store: check_arity(node, 1); return check_alike(node, operand(0));
      case NodeKind::Constant:
        check_arity(node, 0);
        return require(is_representable(node.value, node.dtype), "the value is not one of its type");
      case NodeKind::Index:
        require(node.dtype == DType::Int64, "the result has the wrong type");
        return check_index(node, 0, 1, node.sizes);
      case NodeKind::Random:
        check_arity(node, 0);
        require(node.device == Device::Cuda, "only a GPU draws");
        require_no(draw_fault(node.draw.get(), node.dtype));
        for (const DrawSize& size : kDrawSizes) check_size(*node.draw.*size.member);
        return check_index(node, 0, 1, node.sizes);
      case NodeKind::Map:
        check_arity(node, static_cast<std::size_t>(info(node.op).arity));
        for (const NodeId id : node.operands) check_shape(node, graph_[id]);
        return require_no(
            op_type_fault(node.op, node.dtype, [&](int k) { return operand(static_cast<std::size_t>(k)).dtype; }));
      case NodeKind::Cast: check_arity(node, 1); return check_shape(node, operand(0));
      case NodeKind::Relax:
        check_arity(node, 1);
        require((is_half(node.dtype) && operand(0).dtype == DType::Float32) ||
                    (is_half(operand(0).dtype) && node.dtype == DType::Float32),
                "it does not go between half precision and f32");
        return check_shape(node, operand(0));
      case NodeKind::View:
        check_has_operands(node, 1);
        check_dtype(node, operand(0));
        return check_index(node, 1, operand(0).sizes.size(), node.sizes);
      case NodeKind::Strided:
        check_has_operands(node, 1);
        require(operand(0).in_memory(), "an operand is not in memory");
        check_dtype(node, operand(0));
        return check_index(node, 1, 1, node.sizes);
      case NodeKind::Select:
        check_has_operands(node, 2);
        check_alike(node, operand(0));
        check_alike(node, operand(1));
        return check_index(node, 2, 1, node.sizes);
      case NodeKind::CheckIndex:
        check_arity(node, 1);
        require(node.dtype == DType::Int64, "the result has the wrong type");
        check_alike(node, operand(0));
        require(node.index.size() == 1, "the index has the wrong number of expressions");
        return check_extent(node.index[0]);
      case NodeKind::Reduce:
      case NodeKind::Scan: return check_reduction(node);
      case NodeKind::Scatter:
        check_has_operands(node, 2);
        check_alike(node, operand(0));
        check_dtype(node, operand(1));
        if (node.accumulates) require_no(accumulation_fault(node.reduction, node.dtype));
        return check_index(node, 2, node.sizes.size(), operand(1).sizes);
      case NodeKind::Call: return check_call(node);
      case NodeKind::Update:
        check_arity(node, 2);
        require(operand(0).kind == NodeKind::Input, "operand 0 is not an input");
        for (const NodeId id : node.operands) check_usable(graph_[id], operand(0).device);
        return check_alike(operand(0), operand(1));
    }
  }

  const Graph& graph_;
  std::vector<bool> bound_;
  std::vector<NodeId> last_reader_;  // the latest Call that has the node as an operand
  NodeId id_ = 0;
  const char* place_ = nullptr;  // what is being checked, if it is not node id_
};

}  // namespace

void verify(const Graph& graph) { GraphVerifier(graph).run(); }

}  // namespace flyback
