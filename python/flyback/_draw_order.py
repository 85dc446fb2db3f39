"""Keeps the order in which `bernoulli_` draws, and with it alpha dropout and dropout in place.

Eager fills the tensor in the order of its memory. Tracing replaces the op by one that fills it row by row, so it is
given a view whose rows lie in that order.
"""

import contextlib
import functools
from contextvars import ContextVar
from typing import Any

import torch

from flyback import _torch

_is_tracing = ContextVar("is_tracing", default=False)


def draws_in_eager_order() -> contextlib.AbstractContextManager[None]:
    _wrap_kernel()
    return _torch.switched(_is_tracing, True)


@functools.cache
def _wrap_kernel() -> None:
    _torch.divert_call(torch.ops.aten.bernoulli_.float, _is_tracing.get, _through_view)


def _through_view(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if _torch.is_known_contiguous(x) or (x.is_cpu and not _cpu_follows_memory()):
        return NotImplemented
    view = x.permute(x.dim_order())
    with _torch.switched(_is_tracing, False):
        view.bernoulli_(*args, **kwargs)
    return x


@functools.cache
def _cpu_follows_memory() -> bool:
    """Builds of PyTorch that draw with MKL go row by row."""
    with _torch.outside_tracing():
        rows, columns = torch.empty(8, 8, device="cpu"), torch.empty(8, 8, device="cpu")
        for tensor in rows, columns.t():
            tensor.bernoulli_(0.5, generator=torch.Generator().manual_seed(1))
        return torch.equal(rows, columns)
