"""Imports a graph for a bundle, where control flow and assertions are the runtime's work and not PyTorch's."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import GraphModule, Node

from flyback import _torch
from flyback._core import Expr, InputError
from flyback._export.size_limits import Range, symbolic_sizes
from flyback._importer import Call, Importer
from flyback._sizes import UnknownSizeError

aten = torch.ops.aten


class BundleImporter(Importer):
    """`add_graph` adds a sub-graph to the bundle and gives its number. `guards` are checked before all else."""

    def __init__(
        self,
        add_graph: Callable[[GraphModule], int],
        ranges: Mapping[sympy.Expr, Range],
        guards: Sequence[sympy.Basic] = (),
        input_names: Sequence[str] = (),
    ) -> None:
        super().__init__(ranges)
        self._add_graph, self._guards, self._input_names = add_graph, guards, input_names
        self._described: dict[sympy.Expr, str] = {}

    def _add_placeholders(self, nodes: Sequence[Node], example_inputs: Sequence[Any]) -> None:
        super()._add_placeholders(nodes, example_inputs)
        for name, traced in zip(self._input_names, example_inputs, strict=False):
            for dim, size in enumerate(getattr(traced, "shape", [traced])):
                if isinstance(size, torch.SymInt):
                    text = f"{name}.shape[{dim}]" if isinstance(traced, torch.Tensor) else name
                    self._described.setdefault(_torch.current_expression(size), text)
        for size in symbolic_sizes(example_inputs[: len(self._input_names)]):
            self._require_whole_steps(size)
        for guard in self._guards:
            self._require(guard, "the model was exported on the condition", None)

    def _require_whole_steps(self, size: torch.SymInt) -> None:
        """A size such as 2 * n, whose n no input shows."""
        expression = _torch.current_expression(size)
        rest, term = expression.as_coeff_Add()
        step, symbol = term.as_coeff_Mul()
        if symbol.is_Symbol and step > 1 and symbol not in self._described:
            value = _as_expr(self._sizes.translate(size))
            message = f"expected {self._described[expression]} to be {rest} plus a multiple of {step}, but got {{}}"
            self._add_requirement(Expr(0) - (value - Expr(int(rest))) % Expr(int(step)), message, [value], None)

    def _visit_call(self, node: Node) -> None:
        trace = node.meta.get("stack_trace")
        args: Any = node.args
        if node.target is aten._assert_scalar.default:
            self._require(self._condition(args[0]), f"{args[1]}: expected", trace)
        elif node.target in (aten._assert_async.default, aten._assert_async.msg):
            value = self._graph.add_symbol(None, None, hint=1)
            self._read_integer(args[0], value, trace)
            message = args[1] if len(args) > 1 else "an assertion in the model failed"
            self._add_requirement(value.max(Expr(0) - value) - Expr(1), message, [], trace)
        elif node.target is aten._local_scalar_dense.default and isinstance(node.meta.get("val"), torch.SymBool):
            (symbol,) = _torch.current_expression(node.meta["val"]).free_symbols
            self._read_integer(args[0], self._sizes.bind_flag(symbol), trace)
        elif node.target is torch.ops.higher_order.cond:
            graphs = [self._add_graph(_torch.attribute_of(branch)) for branch in args[1:3]]
            self._imported[node] = self._add_call(node, [self._predicate(args[0]), *graphs, self._operands(args[3])])
        elif node.target is torch.ops.higher_order.while_loop:
            graphs = [self._add_graph(_torch.attribute_of(part)) for part in args[:2]]
            self._imported[node] = self._add_call(node, [*graphs, self._operands([*args[2], *args[3]])])
        else:
            super()._visit_call(node)

    def _operands(self, values: Sequence[Any]) -> list[Any]:
        """A sub-plan takes even a constant integer as an input."""
        return [Expr(int(value)) if isinstance(value, int) else value for value in self._argument(list(values))]

    def _scalar(self, node: Node) -> Any:
        return self._predicate(node) if isinstance(node.meta["val"], torch.SymBool) else super()._scalar(node)

    def _condition(self, value: Any) -> sympy.Basic:
        traced = value.meta["val"] if isinstance(value, Node) else value
        return _torch.current_expression(traced) if isinstance(traced, torch.SymBool) else sympy.sympify(bool(traced))

    def _predicate(self, value: Any) -> Any:
        if isinstance(value, Node) and isinstance(value.meta["val"], torch.Tensor):
            return self._argument(value)
        return (self._margin(self._condition(value)) + Expr(1)).max(Expr(0)).min(Expr(1))

    def _margin(self, condition: sympy.Basic) -> Expr:
        try:
            return self._sizes.margin(condition)
        except UnknownSizeError:
            raise InputError(f"a bundle cannot evaluate the condition {condition}") from None

    def _read_integer(self, tensor: Node, value: Expr, trace: str | None) -> None:
        op = aten._local_scalar_dense.default
        self._add_own_node(Call(str(op), op, [self._argument(tensor)], {}, trace), [self._graph.add_integer(value)])

    def _require(self, condition: sympy.Basic, lead: str, trace: str | None) -> None:
        symbols = sorted(condition.free_symbols, key=str)
        names = {symbol: sympy.Symbol(self._described.get(symbol, str(symbol))) for symbol in symbols}
        found = ", ".join(f"{names[symbol]} is {{}}" for symbol in symbols)
        margin = self._margin(condition)
        values = [self._sizes.convert(symbol) for symbol in symbols]
        self._add_requirement(margin, f"{lead} {condition.xreplace(names)}, but {found}", values, trace)

    def _add_equality_check(self, source: Call, found: Expr, expected: Any) -> None:
        wanted = _as_expr(expected)
        message = f"{source.op} gave {{}}, but the program requires {{}}"
        self._add_requirement((found - wanted).min(wanted - found), message, [found, wanted], source.stack_trace)

    def _add_requirement(self, margin: Expr, message: str, values: list[Expr], trace: str | None) -> None:
        if margin.low < 0:
            self._add_own_node(Call("flyback.require", _not_run_by_pytorch, [margin, message, values], {}, trace), [])


def _as_expr(value: int | Expr) -> Expr:
    return Expr(value) if isinstance(value, int) else value


def _not_run_by_pytorch(*args: Any) -> None:
    raise NotImplementedError("only a bundle's runtime checks a requirement")
