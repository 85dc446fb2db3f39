"""Keeps the upsampling ops whole while flyback traces.

PyTorch's Python dispatcher takes them apart above autograd, before any backend has a say, into ops whose results
differ from eager's. Its kernels for them are wrapped once, and act as before for other backends and in other threads.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from flyback import _torch

_NAMES = (
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
    "upsample_bicubic2d",
)
_GRADIENTS_THAT_KEEP_LAYOUT = ("upsample_bilinear2d", "upsample_trilinear3d")

_is_tracing = ContextVar("is_tracing", default=False)


def upsampling_kept_whole() -> contextlib.AbstractContextManager[None]:
    _wrap_kernels()
    return _torch.switched(_is_tracing, True)


@functools.cache
def _wrap_kernels() -> None:
    for name in _NAMES:
        ops = getattr(torch.ops.aten, name)
        _torch.divert_decomposition(ops.vec, _is_tracing.get, functools.partial(_by_size_or_scale, ops.default))
        native = functools.partial(_torch.call_autograd_kernel, ops.default)
        _torch.divert_decomposition(ops.default, _is_tracing.get, functools.partial(_whole, native))
        backward = getattr(torch.ops.aten, f"{name}_backward").default
        _torch.add_missing_meta(backward, functools.partial(_empty_gradient, name in _GRADIENTS_THAT_KEEP_LAYOUT))


def _by_size_or_scale(op: _torch.OpOverload, x: torch.Tensor, size: Sequence[int] | None, *args: Any) -> Any:
    *align_corners, scales = args
    size = _torch.upsample_compute_output_size(x.shape, size, scales)
    return _whole(op, x, size, *align_corners, *(scales or ()))


def _whole(op: Callable[..., Any], x: torch.Tensor, size: Sequence[int], *args: Any) -> Any:
    if not guard_or_false(x.numel() != 0):  # PyTorch's shape function fails on a batch that is or may be empty
        return NotImplemented
    for extent in size:
        _torch.check(extent > 0, lambda: f"Output sizes should be greater than 0, but got {size}")
    result = op(x, size, *args)
    if result is NotImplemented or not x.is_cuda:
        return result
    # Eager keeps an image channels-last, but a GPU's is traced as contiguous if it has few channels.
    layout = _torch.suggest_memory_format(x)
    return result if layout == torch.contiguous_format else result.contiguous(memory_format=layout)


def _empty_gradient(
    keeps_layout: bool, gradient: torch.Tensor, output_size: Sequence[int], input_size: Sequence[int], *args: Any
) -> torch.Tensor:
    layout = _torch.suggest_memory_format(gradient) if keeps_layout else torch.contiguous_format
    return torch.empty(input_size, dtype=gradient.dtype, device=gradient.device, memory_format=layout)
