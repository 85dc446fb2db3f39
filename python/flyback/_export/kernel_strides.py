"""A program's Triton kernels were given the strides of its first trace as numbers, so their tensors must keep them."""

from typing import Any

import torch
from torch.fx import Graph, Node

from flyback import _torch, _triton
from flyback._core import InputError


def has_user_kernels(graph: Graph) -> bool:
    return any(map(_is_launch, graph.nodes))


def keep_kernel_strides(graph: Graph) -> None:
    if not has_user_kernels(graph):
        return
    for node in graph.nodes:
        if node.target is torch.ops.aten.sym_stride.int:
            node.target = _stride_as_in(node.all_input_nodes[0].meta["val"])
        elif _is_launch(node):
            traced = torch.fx.map_arg(node.kwargs["kwargs"], lambda it: it.meta.get("val"))
            name = _triton.name_of(_torch.user_kernel_of(node))
            node.target = _restriding(node.target, name, traced, _torch.calls_user_kernel_in_place(node))


def _is_launch(node: Node) -> bool:
    return _torch.calls_user_kernel(node) or _torch.calls_user_kernel_in_place(node)


def _stride_as_in(traced: torch.Tensor) -> Any:
    """A stride that the program reads must be that of the tensor that the kernel gets."""

    def stride(tensor: torch.Tensor, dim: int) -> Any:
        if _strides(tensor) != _strides(traced):
            tensor = _empty_as(tensor, traced, "a tensor whose strides the model reads")
        return tensor.stride(dim)

    return stride


def _restriding(op: Any, kernel: str, traced: Any, is_in_place: bool) -> Any:
    def call_user_kernel(*, kwargs: dict[str, Any], **others: Any) -> Any:
        moved = {
            name: _empty_as(value, traced[name], f"the argument '{name}' of the Triton kernel {kernel}").copy_(value)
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


def _empty_as(tensor: torch.Tensor, model: torch.Tensor, role: str) -> torch.Tensor:
    order = sorted(range(model.dim()), key=lambda dim: -(_strides(model)[dim] or 0))
    moved = torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device)
    if _strides(moved) != _strides(model):
        raise InputError(f"{role} would have other strides in a bundle; export with contiguous examples")
    return moved
