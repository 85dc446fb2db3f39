"""Describes traced values (fake tensors, symbolic integers, anything else) to an AtenGraph."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from flyback import _torch
from flyback._core import AtenGraph, Device, DType, Expr, ValueRef
from flyback._schemas import DTYPES
from flyback._sizes import Sizes

# In place of a traced value: something to pass along without looking into it.
OPAQUE = object()


def leaves(tree: Any) -> Iterator[Any]:
    """Depth first through lists, tuples and dict values, as the runtime flattens a host call's result."""
    if isinstance(tree, (list, tuple, dict)):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree


def with_leaves(tree: Any, replacements: Iterator[Any]) -> Any:
    if isinstance(tree, dict):
        return {key: with_leaves(item, replacements) for key, item in tree.items()}
    if isinstance(tree, (list, tuple)):
        items = [with_leaves(item, replacements) for item in tree]
        return items if isinstance(tree, list) else tuple(items)
    return next(replacements)


class Values:
    def __init__(self, graph: AtenGraph, sizes: Sizes) -> None:
        self.cuda_device = -1
        self._graph = graph
        self._sizes = sizes
        self._storages: dict[ValueRef, tuple[int, int]] = {}  # the traced storage's key, and the graph's number for it
        self._storage_numbers = itertools.count()

    def add(
        self, traced: Sequence[Any], operands: Sequence[Any] = (), is_view: bool = False
    ) -> tuple[list[ValueRef], list[int | Expr | ValueRef | None]]:
        """Add values that arrive together. Returns them, and what stands for each when it is an argument.

        A tensor shares memory only with its group and with `operands`. Traced storages alone would mislead: passes
        merge and repeat nodes without tracing them again.
        """
        layouts = [(value.size(), value.stride()) if _is_strided(value) else None for value in traced]
        integers = [value for value in traced if isinstance(value, torch.SymInt)]
        extents = [n for layout in layouts if layout for n in itertools.chain(*layout) if not isinstance(n, int)]
        if integers or extents:
            self._sizes.bind(integers, extents)

        sources = [self._storages[item] for item in operands if type(item) is ValueRef and item in self._storages]
        shared = dict(sources)
        refs: list[ValueRef] = []
        arguments: list[int | Expr | ValueRef | None] = []
        for value, layout in zip(traced, layouts, strict=True):
            if layout:
                key = _torch.storage_key(value)
                if key not in shared:
                    shared[key] = sources[0][1] if is_view and sources else next(self._storage_numbers)
                sizes, strides = ([self._sizes.translate(n) for n in part] for part in layout) if extents else layout
                refs.append(self._add_tensor(value, sizes, strides, shared[key]))
                self._storages[refs[-1]] = (key, shared[key])
                arguments.append(refs[-1])
            elif type(value) in (int, torch.SymInt):
                integer = self._sizes.translate(value)
                refs.append(self._graph.add_integer(integer))
                arguments.append(integer)
            elif value is None:
                refs.append(self._graph.add_none())
                arguments.append(None)
            else:
                refs.append(self._graph.add_object())
                arguments.append(refs[-1])
        return refs, arguments

    def _add_tensor(self, tensor: torch.Tensor, sizes: Sequence[Any], strides: Sequence[Any], storage: int) -> ValueRef:
        dtype = DTYPES.get(tensor.dtype, DType.Other) if _torch.memory_holds_values(tensor) else DType.Other
        offset = self._sizes.translate_offset(tensor.storage_offset())
        return self._graph.add_tensor(dtype, self._device_of(tensor), sizes, strides, offset, storage)

    def _device_of(self, tensor: torch.Tensor) -> Device:
        device = _torch.device_of(tensor)
        if device.type == "cpu":
            return Device.Cpu
        if device.type != "cuda" or torch.version.hip:
            return Device.Other
        if self.cuda_device < 0:
            self.cuda_device = device.index
        return Device.Cuda if device.index == self.cuda_device else Device.Other


def _is_strided(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout is torch.strided and not value.is_nested
