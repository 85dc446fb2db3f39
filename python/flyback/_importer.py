"""Translates an FX graph of ATen ops into an AtenGraph."""

import ctypes
import functools
import itertools
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import GraphModule, Node

from flyback import _torch
from flyback._core import AtenGraph, Expr, InputError, Slot, ValueRef
from flyback._flex_attention import drop_empty_block_masks, functions_of
from flyback._partition import DONATED
from flyback._schemas import DTYPES, schema_of
from flyback._sizes import Sizes, UnknownSizeError
from flyback._user_kernels.launch import Launch
from flyback._user_kernels.tuning import tuning_of
from flyback._values import OPAQUE, Values, leaves, with_leaves

_SCALARS = (int, float, bool, torch.SymInt, torch.SymFloat, torch.SymBool)
_LAYOUT_QUERIES = frozenset(
    {"aten.sym_size.int", "aten.sym_stride.int", "aten.sym_numel.default", "aten.sym_storage_offset.default"}
)


class Call(NamedTuple):
    """One of the graph's nodes, as PyTorch would run it. It holds no traced value."""

    op: str
    function: Callable[..., Any]
    args: list[Any]
    kwargs: dict[str, Any]
    stack_trace: str | None

    def template(self) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
        """The call with a numbered Slot for each argument that is known only at run time."""
        arguments = (tuple(self.args), self.kwargs)
        numbers = itertools.count()
        slotted = (Slot(next(numbers)) if isinstance(leaf, (ValueRef, Expr)) else leaf for leaf in leaves(arguments))
        args, kwargs = with_leaves(arguments, slotted)
        return self.function, args, kwargs


@dataclass(frozen=True)
class Imported:
    graph: AtenGraph
    calls: list[Call]  # one for each of the graph's nodes
    constants: list[Any]  # the inputs that follow the caller's
    cuda_device: int


def graph_settings() -> dict[str, Any]:
    """PyTorch's settings that the compiler obeys, as attributes of an AtenGraph."""
    return {
        "allow_tf32": torch.backends.cuda.matmul.fp32_precision == "tf32",
        "allow_tf32_convolution": _torch.convolutions_may_use_tf32(),
        "may_call_cudnn": _may_call_cudnn(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "float8_saturates": _float8_saturates(),
        "default_dtype": DTYPES[torch.get_default_dtype()],
    }


def import_graph(gm: GraphModule, example_inputs: Sequence[Any]) -> Imported:
    return Importer().run(gm, example_inputs)


class Importer:
    def __init__(
        self, ranges: Mapping[Any, tuple[int | None, int | None]] | None = None, graph: AtenGraph | None = None
    ) -> None:
        """`ranges` replace those that sizes were traced with."""
        self._graph = graph or AtenGraph()
        self._sizes = Sizes(self._graph, ranges or {})
        self._values = Values(self._graph, self._sizes)
        self._calls: list[Call] = []
        self._constants: list[Any] = []
        self._imported: dict[Node, Any] = {}  # scalar arithmetic is absent until something uses it

    def run(self, gm: GraphModule, example_inputs: Sequence[Any]) -> Imported:
        for name, value in graph_settings().items():
            setattr(self._graph, name, value)
        drop_empty_block_masks(gm)
        placeholders = gm.graph.find_nodes(op="placeholder")
        self._graph.is_backward = any(node.name.startswith("tangents_") for node in placeholders)
        self._add_placeholders(placeholders, example_inputs)
        for node in gm.graph.nodes:
            if node.op == "call_function":
                self._visit_call(node)
            elif node.op == "get_attr":
                self._add_attribute(node)
            elif node.op == "output":
                self._add_outputs(node)
            elif node.op != "placeholder":
                raise InputError(f"flyback compiles graphs of ATen ops, but {node.name!r} is a {node.op} node")
        return Imported(self._graph, self._calls, self._constants, self._values.cuda_device)

    def _add_placeholders(self, nodes: Sequence[Node], example_inputs: Sequence[Any]) -> None:
        if len(nodes) != len(example_inputs):
            raise InputError(f"the graph has {len(nodes)} inputs, but {len(example_inputs)} examples were given")
        traced = [node.meta.get("val", example) for node, example in zip(nodes, example_inputs, strict=True)]
        refs, arguments = self._values.add(
            [OPAQUE if value is None or _torch.is_token(n) else value for n, value in zip(nodes, traced, strict=True)]
        )
        for ref in refs:
            self._graph.add_input(ref)
        for position, node in enumerate(nodes):
            if node.meta.get(DONATED):
                self._graph.donate(position)
        self._imported.update(zip(nodes, arguments, strict=True))

    def _add_attribute(self, node: Node) -> None:
        value = _torch.attribute_of(node)
        if isinstance(value, torch.Tensor):
            value = self._add_constant(_torch.real_constant(node.name, value), node.meta.get("val", value))
        self._imported[node] = value

    def _add_constant(self, value: Any, traced: Any) -> ValueRef:
        (ref,), _ = self._values.add([traced])
        self._graph.add_input(ref)
        self._constants.append(value)
        return ref

    def _add_outputs(self, node: Node) -> None:
        outputs = self._argument(node.args[0])
        for output in outputs if isinstance(outputs, (list, tuple)) else [outputs]:
            if any(isinstance(leaf, (ValueRef, Expr)) and leaf is not output for leaf in leaves(output)):
                raise InputError("flyback needs a graph whose outputs are a flat list")
            is_plain = output is None or isinstance(output, (ValueRef, Expr))
            self._graph.add_output(output if is_plain else self._add_constant(output, OPAQUE))
        for position, base in node.meta.get(_torch.VIEWS_OF_INPUTS, {}).items():
            self._graph.mark_view_of_input(position, base)
        self._graph.versioned_inputs = node.meta.get(_torch.VERSIONED_INPUTS, [])

    def _visit_call(self, node: Node) -> None:
        if node.target is operator.getitem:
            container, key = self._argument(node.args)
            if isinstance(container, (list, tuple, dict)) and isinstance(key, (int, str, slice)):
                self._imported[node] = container[key]  # type: ignore[index]
                return
        if "val" not in node.meta and node.users:
            node.meta["val"] = _torch.infer_value(node)
        if _torch.calls_user_kernel(node):
            self._imported[node] = self._add_user_kernel(node)
        elif not _is_scalar_arithmetic(node):
            self._imported[node] = self._add_call(node)
            for function in functions_of(node):
                self._add_function(function)

    def _add_function(self, function: GraphModule) -> None:
        imported = import_graph(function, [None] * len(function.graph.find_nodes(op="placeholder")))
        self._graph.add_function(len(self._calls) - 1, imported.graph)

    def _add_user_kernel(self, node: Node) -> Any:
        results = self._add_call(node)
        call, tuning = self._calls[-1], tuning_of(node)
        launch = Launch(node, call.kwargs, results or {}, tuning)
        self._graph.mark_user_kernel(len(self._calls) - 1, launch)
        if launch.needs_tuning:
            self._calls[-1] = call._replace(function=tuning.run)
        return results

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Node):
            if value not in self._imported:
                self._imported[value] = self._scalar(value)
            return self._imported[value]
        if isinstance(value, list):
            return [self._argument(item) for item in value]
        if isinstance(value, tuple):
            return tuple(self._argument(item) for item in value)
        if isinstance(value, dict):
            return {key: self._argument(item) for key, item in value.items()}
        return self._sizes.translate(value) if isinstance(value, torch.SymInt) else value

    def _scalar(self, node: Node) -> Any:
        """A constant or an expression where that is possible, else the result of running the node on the host."""
        traced = node.meta["val"]
        if isinstance(traced, (int, float)):
            return traced
        if isinstance(traced, torch.SymInt):
            try:
                return self._sizes.translate(traced)
            except UnknownSizeError:
                pass
        return self._add_call(node)

    def _add_call(self, node: Node, args: list[Any] | None = None) -> Any:
        """`args`, if given, stand for the node's own."""
        target: Any = node.target
        args = [self._argument(value) for value in node.args] if args is None else args
        if isinstance(target, _torch.OpOverload):
            schema = schema_of(target)
            op, function, mutates, is_view = schema.op, schema.function, schema.mutates, schema.is_view
            # In the schema's order, since that is how the runtime numbers the operands.
            kwargs = {name: self._argument(node.kwargs[name]) for name in sorted(node.kwargs, key=schema.names.index)}
            names, arguments = schema.names, schema.all_arguments(args, kwargs)
        else:
            op, function, is_view = _name_of(target), target, False
            mutates = op == "higher_order.triton_kernel_wrapper_mutation"
            kwargs = self._argument(node.kwargs)
            arguments = [*args, *kwargs.values()]
            names = ("",) * len(arguments)

        traced = node.meta.get("val")
        flat = [] if traced is None else list(leaves(traced))
        if _torch.takes_token(node) and flat:
            flat[0] = OPAQUE
        symbols_before = self._graph.symbol_count
        results, result_arguments = self._values.add(flat, list(leaves(arguments)), is_view)
        call = Call(op, function, args, kwargs, node.meta.get("stack_trace"))
        self._calls.append(call)
        if isinstance(traced, torch.SymInt) and self._graph.symbol_count == symbols_before:
            found = self._graph.add_symbol(None, None, hint=0)
            self._graph.add_node(op, names, arguments, [self._graph.add_integer(found)], mutates)
            self._add_equality_check(call, found, expected=result_arguments[0])
        else:
            self._graph.add_node(op, names, arguments, results, mutates)
        return None if traced is None else with_leaves(traced, iter(result_arguments))

    def _add_equality_check(self, source: Call, found: Expr, expected: Any) -> None:
        """After `torch._check(n == 4)` tracing puts 4 for n everywhere, even in the assertion that was to prove it."""
        arguments = [source.op, found, expected]
        self._add_own_node(Call("flyback.check_equal", _check_equal, arguments, {}, source.stack_trace), [])

    def _add_own_node(self, call: Call, results: list[ValueRef]) -> None:
        self._graph.add_node(call.op, ("",) * len(call.args), call.args, results, False)
        self._calls.append(call)


@functools.cache
def _float8_saturates() -> bool:
    with _torch.outside_tracing():
        return bool(torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isfinite())


def _may_call_cudnn() -> bool:
    """Whether PyTorch has loaded cuDNN 9, and would run the first engine that it suggests for a convolution."""
    cudnn = torch.backends.cudnn
    if not cudnn.enabled or cudnn.benchmark or cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return False
    try:
        ctypes.CDLL("libcudnn.so.9", os.RTLD_NOLOAD)
    except OSError:
        return False
    return True


def _check_equal(op: str, found: int, expected: int) -> None:
    if found != expected:
        raise InputError(f"Runtime assertion failed: {op} gave {found}, but the program requires {expected}")


def _is_scalar_arithmetic(node: Node) -> bool:
    """Whether the node only computes a number, from other numbers or from a tensor's layout."""
    if not isinstance(node.meta.get("val"), _SCALARS):
        return False
    if isinstance(node.target, _torch.OpOverload):
        return schema_of(node.target).op in _LAYOUT_QUERIES
    return not isinstance(node.target, _torch.HigherOrderOperator)


def _name_of(function: Any) -> str:
    if isinstance(function, _torch.HigherOrderOperator):
        return f"higher_order.{function.name()}"
    module = getattr(function, "__module__", None) or "python"
    return f"{module.lstrip('_')}.{getattr(function, '__name__', type(function).__name__)}"
