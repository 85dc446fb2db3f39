"""Decides how a model's parameters, buffers and constants lie in a bundle."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.fx import Node

from flyback import _torch
from flyback._core import BundleWriter, InputError
from flyback._schemas import DTYPES


@dataclass
class Weight:
    name: str
    value: torch.Tensor  # with the layout that it has in the bundle, whose storage is all of this tensor's
    is_shared: bool = False  # it overlaps another
    is_state: bool = False

    def fake(self) -> torch.Tensor:
        """For use under a fake mode."""
        value = self.value
        elements = value.untyped_storage().nbytes() // value.element_size()
        if elements == value.numel():
            return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        memory = torch.empty(elements, dtype=value.dtype, device=value.device)
        return memory.as_strided(value.shape, value.stride(), value.storage_offset())


def arrange_weights(
    named: Mapping[Node, tuple[str, torch.Tensor]], keep_layouts: bool
) -> tuple[list[Weight], dict[Node, int]]:
    """The distinct weights, and which of them each placeholder is. Unless `keep_layouts`, a slice is copied out."""
    weights: list[Weight] = []
    numbers: dict[tuple[object, ...], int] = {}
    number_of = {}
    for node, (name, tensor) in named.items():
        value = checked(name, tensor)
        key = (_torch.storage_key(value), value.storage_offset(), value.shape, value.stride(), value.dtype)
        number_of[node] = numbers.setdefault(key, len(weights))
        if number_of[node] == len(weights):
            weights.append(Weight(name, value))

    sharers = defaultdict(list)
    for weight in weights:
        sharers[_torch.storage_key(weight.value)].append(weight)
    for group in sharers.values():
        for weight in group:
            weight.is_shared = _overlap(group, weight)
    for weight in () if keep_layouts else weights:
        if not weight.is_shared and weight.value.untyped_storage().nbytes() != weight.value.nbytes:
            weight.value = weight.value.clone()
    return weights, number_of


def store_filters_channels_last(weight: Weight, placeholder: Node) -> None:
    """As a bundle's convolutions take them, if nothing else reads the weight."""

    def is_filter_of(user: Node) -> bool:
        return user.target is torch.ops.aten.convolution.default and user.args[0] is not placeholder

    if weight.value.dim() > 2 and not weight.is_shared and all(map(is_filter_of, placeholder.users)):
        weight.value = weight.value.movedim(1, -1).contiguous().movedim(-1, 1)
        with _torch.fake_mode_of(placeholder.meta["val"]):
            placeholder.meta["val"] = weight.fake()


def checked(name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_meta or _torch.is_fake(tensor):
        raise InputError(f"the weight {name!r} has no values: it is a meta or fake tensor")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        raise InputError(f"the weight {name!r} is sparse or of a subclass, which a bundle cannot hold")
    if tensor.dtype not in DTYPES:
        raise InputError(f"the weight {name!r} is of {tensor.dtype}, which a bundle cannot hold")
    return tensor.detach().resolve_neg()


def _overlap(sharers: list[Weight], weight: Weight) -> bool:
    """Whether the bytes that it spans meet those of another on its storage."""

    def span(value: torch.Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        return range(value.data_ptr(), value.data_ptr() + (last + 1) * value.element_size() * bool(value.numel()))

    own, others = span(weight.value), [span(other.value) for other in sharers if other is not weight]
    return any(max(own.start, other.start) < min(own.stop, other.stop) for other in others)


class Storages:
    """Adds weights to a bundle, each storage once, and keeps their memory alive until it is written."""

    def __init__(self, writer: BundleWriter) -> None:
        self._writer = writer
        self._added: dict[int, tuple[int, Weight, torch.UntypedStorage]] = {}

    def add(self, weight: Weight) -> int:
        value, key = weight.value, _torch.storage_key(weight.value)
        if key not in self._added:
            memory = value.untyped_storage().cpu()
            self._added[key] = (
                self._writer.add_storage(memory.data_ptr(), memory.nbytes(), weight.is_state),
                weight,
                memory,
            )
        storage, first, _ = self._added[key]
        if first is not weight and (first.is_state or weight.is_state):
            raise InputError(f"{first.name!r} and {weight.name!r} overlap in part, and the model writes to one of them")
        layout = (list(value.shape), list(value.stride()), storage, int(value.storage_offset()))
        return self._writer.add_weight(weight.name, DTYPES[value.dtype], *layout)
