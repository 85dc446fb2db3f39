"""Mends the places where PyTorch 2.11 traces other strides than eager gives. A plan holds results to traced strides."""

import functools
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flyback import _torch


def stride_repairs() -> dict[Any, Any]:
    """Decompositions that apply only where the traced strides would be wrong."""
    aten = torch.ops.aten
    scatters = (aten.slice_scatter.default, aten.select_scatter.default, aten.diagonal_scatter.default)
    repairs = {op: functools.partial(_scatter_into_a_copy, op) for op in scatters}
    for op in (aten.channel_shuffle.default, aten.max_unpool2d.default):
        repairs[op] = functools.partial(_keep_channels_last, op)
    for op in (aten.index_fill.int_Scalar, aten.index_fill.int_Tensor):
        repairs[op] = functools.partial(_fill_a_clone, op)
    return repairs


def _fill_a_clone(op: _torch.OpOverload, x: torch.Tensor, *args: Any) -> Any:
    """Eager keeps the order of the dims in memory, and the result is traced as contiguous."""
    if _torch.is_known_contiguous(x):
        return NotImplemented
    return torch.ops.aten.copy.default(torch.empty_like(x), op(x.contiguous(), *args))


def _keep_channels_last(op: _torch.OpOverload, x: torch.Tensor, *args: Any) -> Any:
    """The CPU's kernel keeps that layout, and the result is traced as contiguous."""
    layout = _torch.suggest_memory_format(x)
    if not x.is_cpu or layout == torch.contiguous_format or _torch.is_known_contiguous(x):
        return NotImplemented
    return op(x.contiguous(), *args).contiguous(memory_format=layout)


def _scatter_into_a_copy(op: _torch.OpOverload, base: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """A scatter into a broadcast tensor is traced as broadcast too."""
    if not _is_broadcast(base):
        return NotImplemented
    copy = base.clone()
    return op(copy, *args, **kwargs) if not _is_broadcast(copy) else NotImplemented


def _is_broadcast(tensor: torch.Tensor) -> bool:
    return any(
        statically_known_true(stride == 0) and not statically_known_true(size <= 1)
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
