"""Works out which sizes an exported program serves."""

import ast
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import GraphModule, Node

from flyback import _torch
from flyback._core import InputError
from flyback._export.signature import argument_names

Range = tuple[int | None, int | None]

aten = torch.ops.aten

# Their libraries take no empty operand.
_NEVER_EMPTY = {aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default, aten.convolution.default}

_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Pow: operator.pow,
    ast.FloorDiv: _torch.FloorDiv,
    ast.Mod: _torch.PythonMod,
}
_COMPARISONS = {
    ast.Eq: sympy.Eq,
    ast.NotEq: sympy.Ne,
    ast.Lt: sympy.Lt,
    ast.LtE: sympy.Le,
    ast.Gt: sympy.Gt,
    ast.GtE: sympy.Ge,
}
_FUNCTIONS = {"min": sympy.Min, "max": sympy.Max, "sym_min": sympy.Min, "sym_max": sympy.Max}


def symbolic_sizes(values: Any) -> Iterator[torch.SymInt]:
    for value in _torch.pytree.tree_leaves(values):
        yield from (size for size in getattr(value, "shape", [value]) if isinstance(size, torch.SymInt))


def ranges_of(program: torch.export.ExportedProgram, gm: GraphModule, inputs: Sequence[Any]) -> dict[sympy.Expr, Range]:
    """Of the inputs' symbolic sizes. PyTorch traces as if each were at least 2, and then lets it be 1 too.

    It assumes no such thing of an integer argument, which keeps its range, and may be 0 if no tensor is then empty.
    """
    sizes = {_torch.current_expression(size): size for size in symbolic_sizes(inputs)}
    symbols = {symbol for expression in sizes for symbol in expression.free_symbols}
    if not symbols:
        return {}
    shape_env = _torch.shape_env_of(next(iter(sizes.values())))
    need_two = _symbols_that_cannot_be(1, symbols, gm, shape_env)
    extents = symbolic_sizes([value for value in inputs if isinstance(value, torch.Tensor)])
    integers = symbols - {symbol for size in extents for symbol in _torch.current_expression(size).free_symbols}
    need_one = _symbols_that_cannot_be(0, integers, gm, shape_env) if integers else set()
    ranges = {}
    for symbol in symbols:
        low, high = _torch.symbol_range(shape_env, symbol)
        declared = program.range_constraints.get(symbol)
        if declared is not None:
            low = 0 if symbol in integers else low  # a loaded program takes an integer for a size
            low = max(low or 0, int(declared.lower)) if declared.lower.is_Integer else low
            high = min(high or 2**62, int(declared.upper)) if declared.upper.is_Integer else high
        least = 2 if symbol in need_two else 0 if symbol in integers - need_one else 1
        is_exact = low is not None and (low > 2 or symbol in integers)
        ranges[symbol] = (None if low is None else max(low, least) if is_exact else least, high)
    for derived in sizes.keys() - symbols:  # as 2 * n + 1
        (symbol, *others) = derived.free_symbols or [None]
        if symbol is not None and not others and derived.diff(symbol).is_Integer and derived.diff(symbol) > 0:
            low, high = (None if end is None else int(derived.subs(symbol, end)) for end in ranges[symbol])
            ranges[derived] = (max(low or 0, 0), high)
    return ranges


def _symbols_that_cannot_be(value: int, among: set[sympy.Symbol], gm: GraphModule, shape_env: Any) -> set[sympy.Symbol]:
    """Those at which some op would not give its traced shape, as `x[:2]` would not."""
    found: set[sympy.Symbol] = set()
    seen = set()
    for module in gm.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if not isinstance(node.target, _torch.OpOverload) or torch.Tag.pointwise in node.target.tags:
                continue
            traced = torch.fx.map_arg((node.args, node.kwargs), lambda operand: operand.meta.get("val"))
            key = (node.target, str(_torch.pytree.tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), traced)))
            if key not in seen:
                seen.add(key)
                symbols = {s for size in symbolic_sizes(traced) for s in _torch.current_expression(size).free_symbols}
                if all(_torch.traced_value(shape_env, symbol) is not None for symbol in symbols):
                    for symbol in (symbols & among) - found:
                        # An op may need several sizes to be equal, as attention does those of its keys and values.
                        hint = _torch.traced_value(shape_env, symbol)
                        alike = {other for other in symbols if _torch.traced_value(shape_env, other) == hint}
                        if not any(_holds_at(value, some, node, traced, shape_env) for some in ({symbol}, alike)):
                            found.add(symbol)
    return found


def _holds_at(number: int, symbols: set[sympy.Symbol], node: Node, traced: Any, shape_env: Any) -> bool:
    @functools.cache
    def value_of(expression: sympy.Expr) -> int | None:
        return _torch.traced_value(shape_env, expression.xreplace(dict.fromkeys(symbols, sympy.Integer(number))))

    def concrete(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return torch.empty([concrete(size) for size in value.shape], dtype=value.dtype, device="meta")
        if isinstance(value, torch.device):
            return torch.device("meta")
        return value_of(_torch.current_expression(value)) if isinstance(value, torch.SymInt) else value

    def shapes(values: Any) -> list[Any]:
        tensors = [value for value in _torch.pytree.tree_leaves(values) if isinstance(value, torch.Tensor)]
        return [[concrete(size) for size in tensor.shape] for tensor in tensors]

    assert callable(node.target)
    try:
        expected = shapes(node.meta.get("val"))
        if not expected or any(None in shape for shape in expected):
            return True
        if (number == 0 or node.target in _NEVER_EMPTY) and any(0 in shape for shape in [*shapes(traced), *expected]):
            return False
        args, kwargs = _torch.pytree.tree_map(concrete, traced)
        return shapes(node.target(*args, **kwargs))[:1] == expected[:1]  # the others differ from device to device
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
        return False


def recorded_guards(program: torch.export.ExportedProgram, inputs: Sequence[Any]) -> list[sympy.Basic]:
    """What torch.export assumed of the sizes beyond their ranges. It keeps that as Python text."""

    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.SymInt):
            return _torch.current_expression(value)
        if not isinstance(value, torch.Tensor):
            return value
        return [stand_in(size) for size in value.shape]

    # How the examples lay in memory is of no account, since a bundle's inputs are traced again as contiguous.
    codes = [
        code for code in _torch.guards_code(program) if not re.search(r"\._base\b|\.(stride|storage_offset)\(", code)
    ]
    if not codes:
        return []
    leaves = [stand_in(value) for value in inputs]
    sources = {f"L['flat_args'][{k}]": leaf for k, leaf in enumerate(leaves)}
    names, _ = argument_names(program)
    args, kwargs = _torch.pytree.tree_unflatten(range(len(leaves)), program.call_spec.in_spec)
    for tree in (dict(zip(names, [*args, *kwargs.values()], strict=True)), {"args": args, "kwargs": kwargs}):
        for path, k in _torch.pytree.tree_leaves_with_path(tree):
            sources[f"L{_torch.pytree.keystr(path)}"] = leaves[k] if isinstance(k, int) else k
    guards = []
    for code in codes:
        try:
            guards.append(sympy.sympify(_evaluate(ast.parse(code, mode="eval").body, sources)))
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"a bundle cannot check the program's guard `{code}`") from None
    return guards


def _evaluate(tree: ast.expr, sources: dict[str, Any]) -> Any:
    """Raises a KeyError for anything but integer arithmetic and comparisons on the inputs' sizes."""
    of = functools.partial(_evaluate, sources=sources)
    match tree:
        case _ if ast.unparse(tree) in sources:
            return sources[ast.unparse(tree)]
        case ast.Constant(value=int(value)):
            return value
        case ast.Subscript(value=sizes, slice=index):
            return of(sizes)[of(index)]
        case ast.Call(func=ast.Attribute(value=tensor, attr="size"), args=[]):
            return of(tensor)
        case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name), args=arguments):
            return _FUNCTIONS[name](*map(of, arguments))
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            return -of(operand)
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return sympy.Not(of(operand))
        case ast.BinOp(left=left, op=op, right=right):
            return _ARITHMETIC[type(op)](sympy.sympify(of(left)), sympy.sympify(of(right)))
        case ast.BoolOp(op=op, values=values):
            return (sympy.And if isinstance(op, ast.And) else sympy.Or)(*map(of, values))
        case ast.Compare(left=left, ops=ops, comparators=comparators):
            terms = [of(term) for term in (left, *comparators)]
            return sympy.And(*(_COMPARISONS[type(op)](*terms[k : k + 2]) for k, op in enumerate(ops)))
    raise KeyError(ast.unparse(tree))
