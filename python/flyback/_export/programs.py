"""Gets a module's program from torch.export, which takes a tensor that it meets twice for one input."""

import contextlib
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch.export.graph_signature import InputKind

from flyback import _torch
from flyback._core import InputError
from flyback._user_kernels.tracing import NeedsDynamoError, direct_calls_traced


def program_of(
    model: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> torch.export.ExportedProgram:
    seen = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    leaves, spec = _torch.pytree.tree_flatten((args, kwargs))
    repeats = []
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, torch.Tensor) and id(leaf) in seen:
            repeats.append(position)
        seen.add(id(leaf))
    if repeats:
        if isinstance(dynamic_shapes, torch.export.ShapesCollection):  # which knows tensors by their identity
            dynamic_shapes = dynamic_shapes.dynamic_shapes(model, args, kwargs)
        for position in repeats:
            leaves[position] = leaves[position].detach().clone()
        args, kwargs = _torch.pytree.tree_unflatten(leaves, spec)
    with torch.no_grad():
        with contextlib.suppress(NeedsDynamoError), direct_calls_traced():
            return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
        return torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes, strict=True)


def parameters_of(model: torch.nn.Module) -> list[str]:
    """Those that `forward` takes by position."""
    parameters = inspect.signature(model.forward).parameters.values()
    return [it.name for it in parameters if it.kind in (it.POSITIONAL_ONLY, it.POSITIONAL_OR_KEYWORD)]


def refuse_merged_inputs(program: torch.export.ExportedProgram) -> None:
    """Such a program reads one of the inputs in place of both."""
    examples = iter(_torch.pytree.tree_leaves(program.example_inputs))
    values = {**program.constants, **program.state_dict}
    nodes = program.graph.find_nodes(op="placeholder")
    groups = defaultdict(list)
    for spec, node in zip(program.graph_signature.input_specs, nodes, strict=True):
        is_input = spec.kind is InputKind.USER_INPUT
        for tensor in (node.meta.get("val"), next(examples, None) if is_input else values.get(str(spec.target))):
            if isinstance(tensor, torch.Tensor):
                groups[id(tensor)].append((spec.target or node.name, is_input, bool(node.users)))
    for group in groups.values():
        names, are_inputs, are_used = zip(*group, strict=True)
        if any(are_inputs) and any(are_used) and not all(are_used):
            raise InputError(
                f"{' and '.join(names)} were one tensor when the program was exported, so it reads one in place of "
                "the other; export it with a separate tensor for each"
            )
