"""Names a program's inputs and outputs, and describes their nesting as plain data. `_load.py` reads the result."""

import dataclasses
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flyback._core import InputError


@dataclasses.dataclass(frozen=True)
class Signature:
    inputs: list[str]
    outputs: list[str]
    json: str


def is_passed(traced: Any) -> bool:
    """Whether a leaf is known only at run time, and so is one of a plan's inputs or outputs."""
    return isinstance(traced, (torch.Tensor, torch.SymInt))


def argument_names(program: torch.export.ExportedProgram) -> tuple[list[str], int]:
    """Of forward's arguments as they were given, and how many were given by position."""
    args, kwargs = _children(program.call_spec.in_spec)
    recorded = getattr(program.module_call_graph[0].signature, "forward_arg_names", None) or []
    names = [recorded[k] if k < len(recorded) else f"input{k}" for k in range(args.num_children)]
    return [*names, *kwargs.context], args.num_children


def signature_of(
    program: torch.export.ExportedProgram, inputs: Sequence[Any], outputs: Sequence[Any], parameters: Sequence[str]
) -> Signature:
    """`inputs` and `outputs` are the traced leaves. `parameters` are those that `forward` takes by position."""
    names, positional = argument_names(program)
    specs = [child for group in _children(program.call_spec.in_spec) for child in _children(group)]
    of_inputs, of_outputs = _Describer(inputs), _Describer(outputs)
    trees = {name: of_inputs.tree(spec, name) for name, spec in zip(names, specs, strict=True)}
    # A keyword argument may come by position too, as far as the first parameter that was left out.
    in_order = [*names[:positional], *itertools.takewhile(trees.__contains__, parameters[positional:])]
    arguments = [[name, trees[name]] for name in dict.fromkeys([*in_order, *names])]
    result = of_outputs.tree(program.call_spec.out_spec, "")
    described = {"arguments": arguments, "positional": positional, "in_order": len(in_order), "result": result}
    return Signature(of_inputs.names, of_outputs.names, json.dumps(described))


class _Describer:
    def __init__(self, leaves: Sequence[Any]) -> None:
        self.names: list[str] = []
        self._leaves: Iterator[Any] = iter(leaves)

    def tree(self, spec: Any, name: str) -> dict[str, Any]:
        """`name` is empty for a whole result."""
        if spec.is_leaf():
            return self._leaf(next(self._leaves), name or "output0")
        children = _children(spec)
        keys = _keys(spec)
        if keys is None:
            prefix = f"{name}." if name else "output"
            items = [self.tree(child, f"{prefix}{k}") for k, child in enumerate(children)]
            return {"list" if spec.type is list else "tuple": items}
        prefix = f"{name}." if name else ""
        return {"dict": [[key, self.tree(child, f"{prefix}{key}")] for key, child in zip(keys, children, strict=True)]}

    def _leaf(self, traced: Any, name: str) -> dict[str, Any]:
        if isinstance(traced, (bool, int, float, str, type(None))):
            return {"constant": traced}
        if not is_passed(traced):
            raise InputError(f"{name} is a {type(traced).__name__}; a bundle passes tensors, integers and constants")
        if name in self.names:
            raise InputError(f"two of the model's inputs, or two of its outputs, would both be named {name!r}")
        self.names.append(name)
        return {"tensor" if isinstance(traced, torch.Tensor) else "integer": len(self.names) - 1}


def _children(spec: Any) -> list[Any]:
    return [spec.child(k) for k in range(spec.num_children)]


def _keys(spec: Any) -> list[Any] | None:
    """The names of a node's children, where its type gives them any."""
    context = spec.context
    if isinstance(context, type) and hasattr(context, "_fields"):
        context = list(context._fields)
    elif isinstance(context, list) and len(context) == 2 and isinstance(context[0], list):
        context = context[0]  # a dataclass's fields, and then those that are None
    is_keyed = isinstance(context, list) and len(context) == spec.num_children and spec.type not in (list, tuple)
    return context if is_keyed and all(isinstance(key, (str, int)) for key in context) else None
