"""A program's Triton kernels were given the strides of its first trace as numbers, so their tensors must keep them."""

from typing import Any

import torch
from torch.fx import Graph

from flyback import _torch, _triton
from flyback._core import InputError


def keep_kernel_strides(graph: Graph) -> None:
    for node in graph.nodes:
        if _torch.calls_user_kernel(node) or _torch.calls_user_kernel_in_place(node):
            traced = torch.fx.map_arg(node.kwargs["kwargs"], lambda it: it.meta.get("val"))
            name = _triton.name_of(_torch.user_kernel_of(node))
            node.target = _restriding(node.target, name, traced, _torch.calls_user_kernel_in_place(node))


def _restriding(op: Any, kernel: str, traced: Any, is_in_place: bool) -> Any:
    def call_user_kernel(*, kwargs: dict[str, Any], **others: Any) -> Any:
        moved = {
            name: _laid_out_as(value, traced[name], f"'{name}' of the Triton kernel {kernel}")
            for name, value in kwargs.items()
            if isinstance(value, torch.Tensor) and _strides(value) != _strides(traced[name])
        }
        results = op(kwargs={**kwargs, **moved}, **others)
        for name in _torch.written_by_user_kernel(kwargs, others) if moved and is_in_place else ():
            if name in moved:
                kwargs[name].copy_(moved[name])
        return results

    return call_user_kernel


def _strides(tensor: torch.Tensor) -> list[Any]:
    """As they were for the example inputs, where they matter."""
    sizes, strides = (map(_torch.as_traced, part) for part in (tensor.shape, tensor.stride()))
    return [None if size == 1 else stride for size, stride in zip(sizes, strides, strict=True)]


def _laid_out_as(tensor: torch.Tensor, model: torch.Tensor, role: str) -> torch.Tensor:
    order = sorted(range(model.dim()), key=lambda dim: -(_strides(model)[dim] or 0))
    moved = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    if _strides(moved) != _strides(model):
        raise InputError(f"the argument {role} would have other strides in a bundle; export with contiguous examples")
    return moved.copy_(tensor)
