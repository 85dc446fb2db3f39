#include <unordered_map>
#include <utility>

#include "ir/graph_syntax.h"
#include "ir/parse.h"
#include "ir/text_reader.h"

namespace flyback {
namespace {

class GraphParser {
 public:
  Graph parse(std::string_view text) {
    std::vector<LineReader> lines = LineReader::lines_of(text);
    for (LineReader line : lines) {
      if (!line.accept("%")) continue;
      const std::string_view name = line.word();
      if (!ids_.emplace(name, static_cast<NodeId>(ids_.size())).second) line.fail('%', name, " is defined twice");
    }

    // Calls and outputs may name nodes further down and need their layouts, so they are read last.
    std::vector<std::pair<NodeId, LineReader>> calls;
    std::optional<LineReader> inputs;
    std::optional<LineReader> outputs;
    std::optional<int> symbol_count;
    for (LineReader& line : lines) {
      if (line.next_is("inputs") || line.next_is("outputs")) {
        std::optional<LineReader>& slot = line.word() == "inputs" ? inputs : outputs;
        if (slot) line.fail("a graph has only one such line");
        slot = line;
        continue;
      }
      if (line.accept("symbols")) {
        symbol_count = line.small_integer();
      } else if (!line.accept_symbol(symbols_)) {
        Node node = head(line);
        const bool is_call = line.next_is("matmul") || line.next_is("call");
        if (is_call) {
          calls.emplace_back(static_cast<NodeId>(graph_.nodes.size()), line);
        } else {
          read_definition(line, node);
          read_origin(line, node);
        }
        graph_.nodes.push_back(std::move(node));
        if (is_call) continue;
      }
      line.expect_end();
    }
    for (auto& [id, line] : calls) read_call(line, graph_.nodes[static_cast<std::size_t>(id)]);

    graph_.inputs = inputs ? bindings(*inputs) : every_input();
    if (inputs) inputs->expect_end();
    if (outputs) {
      graph_.outputs = operands(*outputs);
      outputs->expect_end();
    }
    graph_.symbol_count = symbol_count.value_or(symbols_.empty() ? 0 : symbols_.rbegin()->first + 1);
    return std::move(graph_);
  }

 private:
  // "%name: type ="
  Node head(LineReader& line) const {
    node_id(line);
    Node node;
    if (line.accept(":")) {
      node.dtype = line.dtype();
      node.sizes = exprs(line, sizes_);
      node.device = line.accept_device().value_or(Device::Cpu);
    }
    line.expect("=");
    return node;
  }

  void read_definition(LineReader& line, Node& node) const {
    if (const auto op = line.accept_op()) {
      node.kind = NodeKind::Map;
      node.op = *op;
    } else {
      const auto kind = line.next_is("map") ? std::nullopt : line.accept_one_of(kNodeKinds);
      if (!kind) line.fail("unknown operation '", line.peek_word(), "'");
      node.kind = static_cast<NodeKind>(*kind);
    }
    if (node.kind == NodeKind::Reduce || node.kind == NodeKind::Scan) node.reduction = line.reduction();
    node.operands = node_ids(line);

    const Scope scope = [&](std::string_view name) { return leaf(node, name); };
    switch (node.kind) {
      case NodeKind::Input:
      case NodeKind::Result:
      case NodeKind::Store:
        node.in_place = node.kind == NodeKind::Result && line.accept("in_place");
        node.strides = line.accept("strides") ? exprs(line, sizes_) : contiguous_strides(node.sizes);
        break;
      case NodeKind::Constant: node.value = line.scalar(node.dtype); break;
      case NodeKind::Random:
        node.draw = std::make_shared<const Draw>(line.draw(sizes_));
        line.expect("at");
        node.index = {line.expr(scope)};
        break;
      case NodeKind::Index:
      case NodeKind::Strided:
        if (!node.operands.empty()) line.expect("at");
        node.index = {line.expr(scope)};
        break;
      case NodeKind::View:
      case NodeKind::Scatter:
        line.expect("at");
        node.index = exprs(line, scope);
        node.accumulates = node.kind == NodeKind::Scatter && line.accept("accumulates");
        if (node.accumulates) node.reduction = static_cast<Reduction>(line.accept_one_of(kReductions).value_or(0));
        break;
      case NodeKind::Select:
        line.expect("if");
        node.index = {line.condition(scope)};
        break;
      case NodeKind::CheckIndex:
        line.expect("below");
        node.index = {line.expr(sizes_)};
        node.wraps = line.accept("wraps");
        break;
      case NodeKind::Reduce:
      case NodeKind::Scan:
        line.expect("over");
        line.list("[", "]", [&] { node.dims.push_back(line.small_integer()); });
        break;
      default: break;
    }
  }

  void read_call(LineReader& line, Node& node) const {
    node.kind = NodeKind::Call;
    if (line.word() == "matmul") {
      MatMul call;
      call.a = tensor(line);
      line.expect(",");
      call.b = tensor(line);
      if (line.accept("bias")) call.bias = tensor(line);
      line.expect("->");
      call.out = tensor(line);
      call.allow_tf32 = line.accept("tf32");
      node.call = std::make_shared<const Call>(std::move(call));
    } else {
      HostCall call;
      call.op = line.quoted_string();
      call.operands = operands(line);
      line.expect("->");
      call.results = bindings(line);
      if (line.accept("callee")) call.callee = line.small_integer();
      call.is_library = line.accept("library");
      node.call = std::make_shared<const Call>(std::move(call));
    }
    node.is_fresh = line.accept("fresh");
    node.operands = line.accept("reads") ? node_ids(line) : nodes_read_by(*node.call);
    read_origin(line, node);
    line.expect_end();
  }

  static void read_origin(LineReader& line, Node& node) {
    if (line.accept("@")) node.origin = line.small_integer();
  }

  // Null unless the node has that operand, and it has been read.
  [[nodiscard]] const Node* operand(const Node& node, int position) const {
    if (std::cmp_greater_equal(position, node.operands.size())) return nullptr;
    const NodeId id = node.operands[static_cast<std::size_t>(position)];
    return std::cmp_less(id, graph_.nodes.size()) ? &graph_[id] : nullptr;
  }

  [[nodiscard]] std::optional<Expr> leaf(const Node& node, std::string_view name) const {
    if (const auto id = number_in(name, 'i')) {
      const Node* space = node.kind == NodeKind::Scatter ? operand(node, 1) : &node;
      if (space == nullptr || std::cmp_greater_equal(*id, space->sizes.size())) return std::nullopt;
      return Expr::axis(*id, space->sizes[static_cast<std::size_t>(*id)]);
    }
    if (const auto id = number_in(name, 'v')) {
      const Node* check = operand(node, *id);
      if (check == nullptr || check->kind != NodeKind::CheckIndex) return std::nullopt;
      return Expr::loaded(*id, check->index[0]);
    }
    return find_symbol(symbols_, name);
  }

  static std::vector<Expr> exprs(LineReader& line, const Scope& scope) {
    std::vector<Expr> items;
    line.list("[", "]", [&] { items.push_back(line.expr(scope)); });
    return items;
  }

  NodeId node_id(LineReader& line) const {
    line.expect("%");
    const std::string_view name = line.word();
    const auto found = ids_.find(name);
    if (found == ids_.end()) line.fail('%', name, " is not defined");
    return found->second;
  }

  std::vector<NodeId> node_ids(LineReader& line) const {
    std::vector<NodeId> ids;
    if (!line.next_is("%")) return ids;
    do {
      ids.push_back(node_id(line));
    } while (line.accept(","));
    return ids;
  }

  TensorRef tensor(LineReader& line) const {
    const NodeId id = node_id(line);
    if (!line.next_is("[")) return {id, graph_[id].layout()};
    Layout layout;
    layout.sizes = exprs(line, sizes_);
    line.expect(":");
    layout.strides = exprs(line, sizes_);
    if (line.accept("+")) layout.offset = line.expr(sizes_);
    return {id, std::move(layout)};
  }

  std::vector<Operand> operands(LineReader& line) const {
    std::vector<Operand> items;
    line.list("(", ")", [&] {
      if (line.accept("none")) {
        items.emplace_back();
      } else if (line.accept("object")) {
        items.emplace_back(ObjectRef{node_id(line)});
      } else if (line.next_is("%")) {
        items.emplace_back(tensor(line));
      } else {
        items.emplace_back(line.expr(sizes_));
      }
    });
    return items;
  }

  std::vector<Binding> bindings(LineReader& line) const {
    std::vector<Binding> items;
    line.list("(", ")", [&] {
      if (line.accept("_")) {
        items.emplace_back();
      } else if (line.accept("object")) {
        items.push_back({Binding::Kind::Object, node_id(line), 0});
      } else if (line.next_is("%")) {
        items.push_back({Binding::Kind::Tensor, node_id(line), 0});
      } else {
        items.push_back({Binding::Kind::Integer, -1, line.expr(sizes_)});
      }
    });
    return items;
  }

  [[nodiscard]] std::vector<Binding> every_input() const {
    std::vector<Binding> items;
    for (NodeId id = 0; std::cmp_less(id, graph_.nodes.size()); ++id) {
      if (graph_[id].kind == NodeKind::Input) items.push_back({Binding::Kind::Tensor, id, 0});
    }
    return items;
  }

  Graph graph_;
  Symbols symbols_;
  std::unordered_map<std::string_view, NodeId> ids_;
  Scope sizes_ = [this](std::string_view name) { return find_symbol(symbols_, name); };
};

}  // namespace

Graph parse_graph(std::string_view text) { return GraphParser().parse(text); }

}  // namespace flyback
