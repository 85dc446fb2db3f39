#include "bindings/graph_builder.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "bindings/user_kernel.h"
#include "ops/aten.h"
#include "support/error.h"

namespace flyback {
namespace {

namespace nb = nanobind;
using namespace nb::literals;

Expr expr_of(nb::handle value) {
  return nb::isinstance<Expr>(value) ? nb::cast<const Expr&>(value) : Expr(nb::cast<std::int64_t>(value));
}

std::vector<Expr> exprs_of(nb::handle values) {
  std::vector<Expr> exprs;
  for (nb::handle value : values) exprs.push_back(expr_of(value));
  return exprs;
}

Argument argument_of(nb::handle value);

Argument list_of(nb::handle values) {
  Argument::List list;
  for (nb::handle value : values) list.push_back(argument_of(value));
  return {std::move(list)};
}

Argument argument_of(nb::handle value) {
  if (nb::isinstance<ValueRef>(value)) return {nb::cast<ValueRef>(value)};
  if (value.is_none()) return {};
  if (nb::isinstance<nb::bool_>(value)) return {nb::cast<bool>(value)};
  if (std::int64_t integer = 0; nb::isinstance<nb::int_>(value) && nb::try_cast(value, integer)) return {integer};
  if (nb::isinstance<nb::float_>(value)) return {nb::cast<double>(value)};
  if (nb::isinstance<nb::list>(value) || nb::isinstance<nb::tuple>(value)) return list_of(value);
  if (nb::isinstance<nb::dict>(value)) return list_of(nb::borrow<nb::dict>(value).values());
  if (nb::isinstance<Expr>(value)) return {nb::cast<Expr>(value)};
  if (std::string text; nb::isinstance<nb::str>(value) && nb::try_cast(value, text)) return {std::move(text)};
  if (DType dtype{}; nb::try_cast(value, dtype, /*convert=*/false)) return {dtype};
  return {OpaqueArgument{}};
}

ValueRef add_value(AtenGraph& graph, AtenValue::Kind kind) {
  graph.values.emplace_back().kind = kind;
  return {static_cast<int>(graph.values.size()) - 1};
}

ValueRef add_tensor(AtenGraph& graph, DType dtype, Device device, nb::handle sizes, nb::handle strides,
                    nb::handle offset, int storage) {
  const ValueRef added = add_value(graph, AtenValue::Kind::Tensor);
  AtenValue& value = graph.values.back();
  value.dtype = dtype;
  value.device = device;
  value.layout = {exprs_of(sizes), exprs_of(strides), expr_of(offset)};
  value.storage = storage;
  return added;
}

ValueRef add_integer(AtenGraph& graph, nb::handle integer) {
  const ValueRef added = add_value(graph, AtenValue::Kind::Integer);
  graph.values.back().integer = expr_of(integer);
  return added;
}

Expr add_symbol(AtenGraph& graph, std::optional<std::int64_t> low, std::optional<std::int64_t> high,
                std::int64_t hint) {
  const Interval unbounded;
  return Expr::symbol(graph.symbol_count++, {low.value_or(unbounded.low), high.value_or(unbounded.high)}, hint);
}

void add_node(AtenGraph& graph, std::string op, std::vector<std::string> names, const nb::list& arguments,
              const std::vector<ValueRef>& results, bool mutates) {
  FLYBACK_ASSERT(names.size() == arguments.size(), "each argument of ", op, " needs a name");
  AtenNode& node = graph.nodes.emplace_back();
  node.op = std::move(op);
  node.mutates = mutates;
  for (std::size_t i = 0; i < names.size(); ++i) {
    node.arguments.push_back({std::move(names[i]), argument_of(arguments[i])});
  }
  for (const ValueRef result : results) node.results.push_back(result.value);
}

void bind_enums(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("Bool", DType::Bool)
      .value("UInt8", DType::UInt8)
      .value("Int8", DType::Int8)
      .value("Int16", DType::Int16)
      .value("Int32", DType::Int32)
      .value("Int64", DType::Int64)
      .value("Float16", DType::Float16)
      .value("BFloat16", DType::BFloat16)
      .value("Float32", DType::Float32)
      .value("Float64", DType::Float64)
      .value("UInt16", DType::UInt16)
      .value("UInt32", DType::UInt32)
      .value("UInt64", DType::UInt64)
      .value("Float8E4M3", DType::Float8E4M3)
      .value("Float8E5M2", DType::Float8E5M2)
      .value("Other", DType::Other);
  nb::enum_<Device>(module, "Device")
      .value("Cpu", Device::Cpu)
      .value("Cuda", Device::Cuda)
      .value("Other", Device::Other);
}

// For pickle: (constant, [(coefficient, [atom, ...]), ...]), where an atom is a tuple that starts with its kind.
nb::tuple state_of(const Expr& size) {
  FLYBACK_ASSERT(size.is_size(), "only a size can be pickled");
  nb::list terms;
  for (const Term& term : size.terms()) {
    nb::list atoms;
    for (const AtomPtr& atom : term.factors) {
      const int kind = static_cast<int>(atom->kind);
      atoms.append(atom->is_leaf() ? nb::make_tuple(kind, atom->id, atom->range.low, atom->range.high, atom->hint)
                                   : nb::make_tuple(kind, Expr(atom->left), Expr(atom->right)));
    }
    terms.append(nb::make_tuple(term.coefficient, atoms));
  }
  return nb::make_tuple(size.constant(), terms);
}

Expr atom_from_state(nb::handle state) {
  const auto integer = [&](int position) { return nb::cast<std::int64_t>(state[position]); };
  const auto operand = [&](int position) { return expr_of(nb::object(state[position])); };
  switch (static_cast<AtomKind>(integer(0))) {
    case AtomKind::Symbol: return Expr::symbol(static_cast<int>(integer(1)), {integer(2), integer(3)}, integer(4));
    case AtomKind::FloorDiv: return floor_div(operand(1), operand(2));
    case AtomKind::Mod: return mod(operand(1), operand(2));
    case AtomKind::Min: return min(operand(1), operand(2));
    case AtomKind::Max: return max(operand(1), operand(2));
    default: throw InputError("this is no pickled size");
  }
}

Expr size_from_state(const nb::tuple& state) {
  Expr sum = nb::cast<std::int64_t>(state[0]);
  for (nb::handle term : nb::object(state[1])) {
    Expr value = nb::cast<std::int64_t>(term[0]);
    for (nb::handle atom : nb::object(term[1])) value *= atom_from_state(atom);
    sum += value;
  }
  return sum;
}

std::optional<int> symbol_id(const Expr& size) {
  const Atom* atom = size.as_atom();
  return atom != nullptr && atom->kind == AtomKind::Symbol ? std::optional(atom->id) : std::nullopt;
}

// `values` maps a symbol's id to its value. One that it leaves out is at its hint.
std::int64_t evaluate(const Expr& size, const nb::dict& values) {
  return size.evaluate_with([&](const Atom& leaf) {
    const nb::int_ id(leaf.id);
    return values.contains(id) ? nb::cast<std::int64_t>(values[id]) : leaf.hint;
  });
}

void bind_expr(nb::module_& module) {
  nb::class_<Expr>(module, "Expr")
      .def(nb::init<std::int64_t>())
      .def_prop_ro("constant",
                   [](const Expr& e) { return e.is_constant() ? std::optional(e.constant()) : std::nullopt; })
      .def_prop_ro("low", [](const Expr& e) { return e.range().low; })
      .def_prop_ro("hint", &Expr::hint)
      .def_prop_ro("symbol", symbol_id)
      .def("evaluate", evaluate)
      .def("__add__", [](const Expr& a, const Expr& b) { return a + b; })
      .def("__sub__", [](const Expr& a, const Expr& b) { return a - b; })
      .def("__mul__", [](const Expr& a, const Expr& b) { return a * b; })
      .def("__floordiv__", [](const Expr& a, const Expr& b) { return floor_div(a, b); })
      .def("__mod__", [](const Expr& a, const Expr& b) { return mod(a, b); })
      .def("ceil_div", [](const Expr& a, const Expr& b) { return ceil_div(a, b); })
      .def("min", [](const Expr& a, const Expr& b) { return min(a, b); })
      .def("max", [](const Expr& a, const Expr& b) { return max(a, b); })
      .def("__getstate__", state_of)
      .def("__setstate__", [](Expr& e, const nb::tuple& state) { new (&e) Expr(size_from_state(state)); })
      .def("__repr__", [](const Expr& e) { return to_string(e); });
}

}  // namespace

void bind_graph_builder(nb::module_& module) {
  bind_enums(module);
  bind_expr(module);
  nb::class_<ValueRef>(module, "ValueRef")
      .def_ro("value", &ValueRef::value)
      .def("__getstate__", [](ValueRef ref) { return nb::make_tuple(ref.value); })
      .def("__setstate__", [](ValueRef& ref, const nb::tuple& state) { new (&ref) ValueRef{nb::cast<int>(state[0])}; });
  nb::class_<AtenGraph>(module, "AtenGraph")
      .def(nb::init<>())
      .def_ro("symbol_count", &AtenGraph::symbol_count)
      .def_rw("allow_tf32", &AtenGraph::allow_tf32)
      .def_rw("float8_saturates", &AtenGraph::float8_saturates)
      .def_rw("allow_tf32_convolution", &AtenGraph::allow_tf32_convolution)
      .def_rw("may_call_cudnn", &AtenGraph::may_call_cudnn)
      .def_rw("is_backward", &AtenGraph::is_backward)
      .def_rw("versioned_inputs", &AtenGraph::versioned_inputs)
      .def_rw("deterministic", &AtenGraph::deterministic)
      .def_rw("default_dtype", &AtenGraph::default_dtype)
      .def("add_symbol", add_symbol, "low"_a.none(), "high"_a.none(), "hint"_a)
      .def("add_tensor", add_tensor)
      .def("add_integer", add_integer)
      .def("add_object", [](AtenGraph& graph) { return add_value(graph, AtenValue::Kind::Object); })
      .def("add_none", [](AtenGraph& graph) { return add_value(graph, AtenValue::Kind::None); })
      .def("add_input", [](AtenGraph& graph, ValueRef input) { graph.inputs.push_back(input.value); })
      .def("add_node", add_node)
      .def("mark_user_kernel",
           [](AtenGraph& graph, std::size_t node, nb::handle launch) {
             graph.nodes.at(node).user_kernel = std::make_shared<const UserKernel>(user_kernel_of(launch));
           })
      .def("add_function",
           [](AtenGraph& graph, std::size_t node, const AtenGraph& function) {
             graph.nodes.at(node).functions.push_back(std::make_shared<const AtenGraph>(function));
           })
      .def("donate", [](AtenGraph& graph, std::size_t input) { graph.donated_inputs.push_back(input); })
      .def("mark_view_of_input",
           [](AtenGraph& graph, std::size_t output, std::size_t input) { graph.views_of_inputs[output] = input; })
      .def(
          "add_output", [](AtenGraph& graph, nb::handle output) { graph.outputs.push_back(argument_of(output)); },
          "output"_a.none());
}

}  // namespace flyback
