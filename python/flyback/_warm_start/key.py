"""The key of one of Dynamo's graphs: all that its tracing can depend on. What is not understood has no key."""

import functools
import hashlib
import os
import struct
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

import torch
from torch.fx import GraphModule, Node

import flyback
from flyback import _core, _torch
from flyback._importer import graph_settings
from flyback._options import Options

_PACKAGE = Path(__file__).parents[1]
_OWN_CODE = (f"{Path(torch.__file__).parent}{os.sep}", f"{_PACKAGE}{os.sep}")

# Modules whose functions, when traced, depend on nothing but their arguments and the state that the key holds.
_PLAIN_MODULES = frozenset(
    {"_operator", "builtins", "math", "torch", "torch._tensor", "torch.functional", "torch.nn.functional"}
    | {"torch.amp.autocast_mode", "torch.autograd.grad_mode", "torch.nn.attention"}
    | {f"torch._C._{name}" for name in ("fft", "linalg", "nn", "special")}
)
_PLAIN_FUNCTIONS = frozenset({"torch._C._set_grad_enabled", "torch._C._log_api_usage_once"})
# Dynamo has traced the user's code in these into graphs, which are keyed in turn.
_PLAIN_HIGHER_ORDER_OPS = frozenset({"autograd_function_apply", "tag_activation_checkpoint"})
_SELF_DESCRIBING = frozenset(
    {type(None), type(...), bool, int, str, range, torch.dtype, torch.device, torch.layout, torch.memory_format}
)
# The metadata of a node that steers tracing or partitioning.
_STEERING = ("ac_graph_id", "custom", "partitioner_tag", "recompute", "tensor_dict")


class UncacheableError(Exception):
    """Its text is the reason."""


def _own_identity() -> str:
    digest = hashlib.sha256()
    for path in [*sorted(_PACKAGE.rglob("*.py")), Path(_core.__file__)]:
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


_IDENTITY = _own_identity()  # now, since the files may be replaced while this process runs


def key_of(gm: GraphModule, inputs: Sequence[Any], options: Options) -> str:
    if reason := _torch.what_else_steers_tracing():
        raise UncacheableError(reason)
    held = _torch.held_tensors(gm)
    lines = [*_describe_graph(gm, {id(tensor): position for position, tensor in enumerate(held)})]
    traced = [node.meta.get("example_value") for node in gm.graph.find_nodes(op="placeholder")]
    inputs = [*held, *inputs]
    lines += [*_describe_inputs(inputs, [*held, *traced]), *_torch.describe_shape_env()]
    gpus = sorted({value.device.index for value in inputs if isinstance(value, torch.Tensor) and value.is_cuda})
    variables = [item for item in os.environ.items() if item[0].startswith(("TORCH_", "PYTORCH_", "TENSORIFY_"))]
    software = flyback.__version__, _IDENTITY, str(torch.__version__), torch.version.git_version, sys.version
    lines.append(repr([software, options, graph_settings(), _torch.tracing_settings(gpus), sorted(variables)]))
    return "graph " + hashlib.sha256("\n".join(lines).encode(errors="backslashreplace")).hexdigest()


def _describe_graph(gm: GraphModule, held: dict[int, int]) -> Iterator[str]:
    """`held` gives the position of each held tensor, by its id."""
    if gm.meta.get("_checkpoint_context_fn"):
        raise UncacheableError("a checkpoint has a context_fn")
    numbers: dict[Node, str] = {}
    for node in gm.graph.nodes:
        numbers[node] = f"%{len(numbers)}"
        steering = {name: node.meta[name] for name in _STEERING if node.meta.get(name)}
        yield f"{node.op} {_describe_target(node, held)} {_describe((node.args, node.kwargs, steering), numbers)}"


def _describe_target(node: Node, held: dict[int, int]) -> str:
    if node.op == "call_function":
        return _describe_function(node.target)
    if node.op == "call_method":
        method = getattr(torch.Tensor, str(node.target), None)
        if not (isinstance(method, (MethodDescriptorType, WrapperDescriptorType)) or _is_own_code(method)):
            raise UncacheableError(f"the method {node.target} is not PyTorch's own")
        return f"{node.target} {getattr(method, '__qualname__', '')}"
    if node.op in ("placeholder", "output"):
        return ""
    value = _torch.attribute_of(node)
    if node.op == "get_attr" and id(value) in held:
        return f"{node.target} {held[id(value)]}"
    if node.op == "get_attr" and isinstance(value, GraphModule):
        return repr(list(_describe_graph(value, held)))
    raise UncacheableError(f"the graph holds a {type(value).__name__}")


def _is_own_code(function: Any) -> bool:
    """By its file, since a replacement made with functools.wraps has the name of the original."""
    return isinstance(function, FunctionType) and function.__code__.co_filename.startswith(_OWN_CODE)


@functools.lru_cache(maxsize=4096)
def _describe_function(function: Any) -> str:
    if isinstance(function, _torch.HigherOrderOperator):
        name = function.name()
        is_plain = name in _PLAIN_HIGHER_ORDER_OPS
    elif isinstance(function, (_torch.OpOverload, _torch.OpOverloadPacket)):
        name = str(function)
        is_plain = name.startswith(("aten.", "prims."))
    else:
        module = getattr(function, "__module__", None) or ""
        short_name = getattr(function, "__name__", type(function).__name__)
        name = f"{module}.{short_name}"
        is_plain = (module in _PLAIN_MODULES or module.startswith("flyback._") or name in _PLAIN_FUNCTIONS) and (
            isinstance(function, (BuiltinFunctionType, type))
            or (_is_own_code(function) and getattr(sys.modules[module], short_name, None) is function)
        )
        name += " " + getattr(function, "__qualname__", "")
    if not is_plain:
        raise UncacheableError(f"{name.split()[0]} may run code that the key cannot see")
    return name


def _describe(value: Any, numbers: dict[Node, str]) -> str:
    kind = type(value)
    if kind is Node:
        return numbers[value]
    if kind in _SELF_DESCRIBING or kind is torch.nn.attention.SDPBackend:
        return repr(value)
    if kind in (float, complex):  # by their bits, which tell one NaN from another
        return f"{kind.__name__}:{struct.pack('dd', value.real, value.imag).hex()}"
    if isinstance(value, (list, tuple)):
        return f"{kind.__name__}({','.join([_describe(item, numbers) for item in value])})"
    if isinstance(value, dict):
        return "dict" + _describe(list(value.items()), numbers) if value else "{}"
    if kind is slice:
        return "slice" + _describe((value.start, value.stop, value.step), numbers)
    if isinstance(value, (BuiltinFunctionType, FunctionType, type)):
        return _describe_function(value)
    raise UncacheableError(f"the graph holds a {kind.__name__}")


def _describe_inputs(inputs: Sequence[Any], as_traced: Sequence[Any]) -> Iterator[str]:
    firsts: dict[tuple[str, int], int] = {}  # numbers objects and storages in order, which shows what is shared

    def number(kind: str, address: int) -> int:
        return firsts.setdefault((kind, address), len(firsts))

    def describe(tensor: torch.Tensor) -> list[Any]:
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            raise UncacheableError(f"an input is a {type(tensor).__name__}")
        if tensor.layout is not torch.strided or tensor.is_nested or not (tensor.is_cpu or tensor.is_cuda):
            raise UncacheableError("an input is no plain tensor on the CPU or a GPU")
        base = _torch.base_of(tensor)
        return [
            (type(tensor).__name__, tensor.dtype, tensor.device, _torch.dispatch_keys_of(tensor)),
            (tensor.size(), tensor.stride(), tensor.storage_offset(), tensor.data_ptr() % 16),
            (tensor.requires_grad, tensor.is_leaf, tensor.is_leaf and (tensor.grad is None, tensor.grad_dtype)),
            (number("object", id(tensor)), number("storage", _torch.storage_key(tensor))),
            tensor.untyped_storage().nbytes(),
            None if base is None else describe(base),
        ]

    for value, traced in zip(inputs, as_traced, strict=True):
        if isinstance(value, torch.Tensor) and isinstance(traced, torch.Tensor):
            real = describe(value)
            yield repr([real, _torch.describe_sizes([*traced.size(), *traced.stride(), traced.storage_offset()])])
        elif isinstance(value, torch.SymInt) or type(value) is int:
            yield repr(_torch.describe_sizes([value]))
        else:
            raise UncacheableError(f"an input is a {type(value).__name__}")
