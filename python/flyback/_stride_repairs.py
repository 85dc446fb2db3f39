"""Mends the places where PyTorch 2.11 traces other strides than eager gives. A plan holds results to traced strides."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flyback import _torch


def scatter_repairs() -> dict[Any, Any]:
    """Decompositions for scatters into a broadcast tensor, whose results are traced as broadcast too."""
    aten = torch.ops.aten
    scatters = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
    return {op: functools.partial(_scatter_into_a_copy, op) for op in scatters}


def _scatter_into_a_copy(op: _torch.OpOverload, base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if not _is_broadcast(base):
        return NotImplemented
    copy = base.clone()
    return op(copy, *args, **kwargs) if not _is_broadcast(copy) else NotImplemented


def _is_broadcast(tensor: torch.Tensor) -> bool:
    return any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def repair_interpolation(gm: GraphModule) -> None:
    """Keep a channels-last volume so. PyTorch decomposes the op too early for a decomposition of ours to apply."""
    nodes = gm.graph.find_nodes(op="call_function", target=F.interpolate)
    for node in nodes:
        node.target = _interpolate_keeping_layout
    if nodes:
        gm.recompile()


def _interpolate_keeping_layout(input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    result = F.interpolate(input, *args, **kwargs)
    if input.dim() == 5 and _torch.suggest_memory_format(input) == torch.channels_last_3d:
        return result.contiguous(memory_format=torch.channels_last_3d)
    return result
