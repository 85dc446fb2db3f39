"""Mends the ops whose results PyTorch traces with other dtypes or ranks than eager gives them.

A plan holds a host call's results to the traced types, and the kernels that follow are built for those.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from flyback import _torch


def traced_types_repaired() -> contextlib.AbstractContextManager[None]:
    aten = torch.ops.aten
    return _torch.fake_results_corrected(
        {
            aten._unique2.default: _with_integer_indices,
            aten.unique_dim.default: _with_integer_indices,
            aten.unique_consecutive.default: _unique_consecutive,
            aten.bincount.default: _bincount,
        }
    )


def _with_integer_indices(traced: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
    values, *indices = traced(*args, **kwargs)
    return values, *(tensor.new_empty(tensor.shape, dtype=torch.int64) for tensor in indices)


def _unique_consecutive(
    traced: Callable[..., Any],
    x: torch.Tensor,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> tuple[torch.Tensor, ...]:
    dim = None if dim is None else dim % max(x.dim(), 1)
    return _with_integer_indices(traced, x, return_inverse, return_counts, dim)


def _bincount(
    traced: Callable[..., Any], x: torch.Tensor, weights: torch.Tensor | None = None, minlength: int = 0
) -> torch.Tensor:
    counts: torch.Tensor = traced(x, weights, minlength)
    if weights is None or x.numel() == 0:
        return counts.new_empty(counts.shape, dtype=torch.int64)
    return counts.new_empty(counts.shape, dtype=torch.float32 if weights.dtype == torch.float32 else torch.float64)
