"""The numerical contract, and what else of a result must be as eager's: its type, strides and aliasing."""

import copy
import dataclasses
import math
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch

from flyback._torch import pytree


class Mismatch(AssertionError):
    """`aspect` is "values", "strides", "aliasing" or "plan"."""

    def __init__(self, aspect: str, message: str) -> None:
        super().__init__(message)
        self.aspect = aspect


def tensors(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def opened(tree: Any, _within: tuple[int, ...] = ()) -> Any:
    """With arrays as tensors, and objects as dicts of their tensors and numbers, so that the checks can see them."""

    def open_leaf(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor) or callable(leaf) or id(leaf) in _within:
            return leaf
        if getattr(getattr(leaf, "dtype", None), "kind", None) in tuple("biufc"):
            return torch.as_tensor(leaf.copy())
        if isinstance(leaf, complex):
            return torch.tensor(leaf, dtype=torch.complex128)
        names = [field.name for field in dataclasses.fields(leaf)] if dataclasses.is_dataclass(leaf) else []
        if not isinstance(leaf, ModuleType):
            names += getattr(leaf, "__dict__", ())
        members = {name: opened(getattr(leaf, name, None), (*_within, id(leaf))) for name in sorted(set(names))}
        kept = {name: value for name, value in members.items() if isinstance(value, int | float) or tensors(value)}
        return {"__class__": type(leaf).__name__, **kept} if kept else leaf

    return pytree.tree_map(open_leaf, tree)


def copied(tree: Any) -> Any:
    """A deep copy whose tensors keep their strides, offsets and sharing of memory."""
    copies: dict[int, Any] = {}
    originals = tensors(tree)
    detached = [tensor.detach() for tensor in originals]  # deepcopy knows them by address, so they must stay alive
    for tensor, data in zip(originals, detached, strict=True):
        if tensor.layout is not torch.strided:
            copies[id(tensor)] = data.clone().requires_grad_(tensor.requires_grad)
        elif not tensor.is_leaf:
            copies[id(tensor)] = copy.deepcopy(data, copies).requires_grad_()
    return copy.deepcopy(tree, copies)


def in_float64(tree: Any) -> Any:
    """A copy with its float tensors and float dtypes widened. Tensors keep their strides and sharing of memory.

    A reference that computed something else would make eager's error, and so the allowance, as large as the result.
    """
    storages: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def wide(dtype: torch.dtype) -> torch.dtype:
        return torch.complex128 if dtype.is_complex else torch.float64 if dtype.is_floating_point else dtype

    def widen_tensor(tensor: torch.Tensor) -> torch.Tensor:
        is_plain = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg() or tensor.is_quantized)
        if not (is_plain and _is_strided(tensor) and not tensor.is_nested and tensor.numel()):
            return tensor.to(wide(tensor.dtype), copy=True)
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), tensor.dtype)
        if key not in storages:
            whole = tensor.as_strided((storage.nbytes() // tensor.element_size(),), (1,), 0)
            storages[key] = whole.to(wide(tensor.dtype), copy=True)
        shared = storages[key]
        return shared.new_empty(0).set_(
            shared.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
        )

    def widen(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return widen_tensor(leaf.detach()).requires_grad_(leaf.requires_grad)
        return wide(leaf) if isinstance(leaf, torch.dtype) else copy.deepcopy(leaf)

    return pytree.tree_map(widen, tree)


def _rms(tensor: torch.Tensor) -> float:
    largest = tensor.abs().max().item() if tensor.numel() else 0.0
    return largest * (tensor / largest).square().mean().sqrt().item() if largest else 0.0


def _refuse_any(wrong: torch.Tensor, got: torch.Tensor, eager: torch.Tensor, what: str) -> None:
    if wrong.any():
        place = tuple(wrong.nonzero()[0].tolist())
        raise Mismatch(
            "values",
            f"{what}: {wrong.sum().item()} of {wrong.numel()} elements differ; "
            f"at {place} it is {got[place].item()}, and eager's is {eager[place].item()}",
        )


def _differ(got: torch.Tensor, eager: torch.Tensor) -> torch.Tensor:
    return (got != eager) & ~(got.isnan() & eager.isnan())


def assert_accurate(got: torch.Tensor, eager: torch.Tensor, precise: torch.Tensor | None, what: str = "value") -> None:
    """Against float64, the RMS error is at most twice eager's plus 4 units in the last place of the RMS size.

    With no float64 result, eager's is the reference, and may itself be 4 units off.
    """
    units = 4 if precise is not None else 4 + (2 * 4 + 4)
    precise = eager if precise is None else precise
    finite = eager.isfinite() & got.isfinite()
    _refuse_any(~finite & _differ(got, eager), got, eager, what)
    info = torch.finfo(eager.dtype)
    precise = torch.where(precise.isfinite(), precise.double(), eager.double())
    got, eager, precise = got[finite].double(), eager[finite].double(), precise[finite]
    last_place = info.eps * 2.0 ** math.floor(math.log2(max(_rms(precise), info.tiny)))
    error, allowed = _rms(got - precise), 2 * _rms(eager - precise) + units * last_place
    if not error <= allowed:
        raise Mismatch("values", f"{what}: the RMS error is {error:.3g}, but {allowed:.3g} is allowed")


def assert_identical(got: torch.Tensor, eager: torch.Tensor, what: str = "value") -> None:
    wrong = _differ(got, eager)
    if eager.is_floating_point():
        wrong |= (got.signbit() != eager.signbit()) & ~eager.isnan()
    _refuse_any(wrong, got, eager, what)


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Dense and real, with float8 as its bits."""
    tensor = tensor.detach()
    tensor = (tensor if tensor.layout is torch.strided else tensor.to_dense()).resolve_conj().resolve_neg()
    if tensor.is_floating_point() and tensor.element_size() == 1:
        return tensor.view(torch.uint8)
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def _named_leaves(tree: Any, what: str) -> Iterator[tuple[str, Any]]:
    leaves = pytree.tree_leaves(tree)
    return ((what if len(leaves) == 1 else f"{what} {index}", leaf) for index, leaf in enumerate(leaves))


def assert_same_types(got: Any, eager: Any, what: str) -> None:
    """Of two trees: their structure, and each tensor's dtype, shape, device and need of a gradient."""
    ours, theirs = pytree.tree_structure(got), pytree.tree_structure(eager)
    if ours != theirs:
        raise Mismatch("values", f"{what}: the structure is {ours}, and eager's is {theirs}")
    for (name, leaf), expected in zip(_named_leaves(got, what), pytree.tree_leaves(eager), strict=True):
        fields = ("dtype", "shape", "device", "layout", "requires_grad") if isinstance(expected, torch.Tensor) else ()
        for field in ("__class__", *fields):
            found, wanted = getattr(leaf, field), getattr(expected, field)
            if found != wanted:
                raise Mismatch("values", f"{name}: the {field.strip('_')} is {found}, and eager's is {wanted}")


def assert_same_values(got: Any, eager: Any, precise: Any, what: str, *, exact: bool = False) -> None:
    """Of trees with the same types. `precise` is from a float64 run, if there was one."""
    eager_leaves, precise_leaves = pytree.tree_leaves(eager), pytree.tree_leaves(precise)
    if len(precise_leaves) != len(eager_leaves):
        precise_leaves = [None] * len(eager_leaves)
    for (name, ours), theirs, best in zip(_named_leaves(got, what), eager_leaves, precise_leaves, strict=True):
        if isinstance(theirs, torch.Tensor):
            if not theirs.is_meta:
                _assert_same_elements(ours, theirs, best, name, exact)
        elif isinstance(theirs, (int, str, type(None))):
            if ours != theirs:
                raise Mismatch("values", f"{name}: it is {ours!r}, and eager's is {theirs!r}")
        elif isinstance(theirs, float):
            found, wanted, reference = (torch.tensor(x, dtype=torch.float64) for x in (ours, theirs, best or 0.0))
            _assert_same_elements(found, wanted, None if best is None else reference, name, exact)


def _assert_same_elements(got: torch.Tensor, eager: torch.Tensor, precise: Any, name: str, exact: bool) -> None:
    has_precise = isinstance(precise, torch.Tensor) and precise.shape == eager.shape
    got, eager, precise = _as_plain(got), _as_plain(eager), _as_plain(precise) if has_precise else None
    if exact or not eager.is_floating_point():
        assert_identical(got, eager, name)
    elif not torch.equal(got, eager):
        assert_accurate(got, eager, precise, name)


def _is_strided(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta


def significant_strides(tensor: torch.Tensor) -> list[int | None]:
    return [
        step if size > 1 and tensor.numel() else None for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def assert_same_strides(got: Any, eager: Any, what: str) -> None:
    for (name, ours), theirs in zip(_named_leaves(got, what), pytree.tree_leaves(eager), strict=True):
        is_strided = isinstance(theirs, torch.Tensor) and _is_strided(theirs)
        if is_strided and significant_strides(ours) != significant_strides(theirs):
            raise Mismatch("strides", f"{name}: the strides are {ours.stride()}, and eager's are {theirs.stride()}")


def aliasing(tree: Any) -> list[tuple[int, int]]:
    """For each tensor, the first that shares its storage and the distance between the two in bytes."""
    first: dict[int, tuple[int, int]] = {}
    found = []
    for index, tensor in enumerate(tensors(tree)):
        if not (_is_strided(tensor) and tensor.numel()):
            found.append((index, 0))
            continue
        owner, address = first.setdefault(tensor.untyped_storage().data_ptr(), (index, tensor.data_ptr()))
        found.append((owner, tensor.data_ptr() - address))
    return found


def assert_same_aliasing(got: Any, eager: Any) -> None:
    for index, (ours, theirs) in enumerate(zip(aliasing(got), aliasing(eager), strict=True)):
        if ours != theirs:
            found, wanted = (
                "has its own memory" if owner == index else f"lies {distance} bytes after tensor {owner}"
                for owner, distance in (ours, theirs)
            )
            raise Mismatch("aliasing", f"aliasing: of the inputs and outputs, tensor {index} {found}; eager's {wanted}")


def assert_no_stray_writes(args: Any, eager_args: Any) -> None:
    """Overwrites `args` with eager's values, after which their whole storages must agree."""
    pairs = [
        (a.detach(), b.detach()) for a, b in zip(tensors(args), tensors(eager_args), strict=True) if _is_strided(b)
    ]

    def same_bytes(pair: tuple[torch.Tensor, torch.Tensor]) -> bool:
        ours, theirs = (t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in pair)
        return torch.equal(ours, theirs)

    for ours, theirs in pairs:
        if not same_bytes((ours, theirs)):
            once = tuple(slice(1 if step == 0 else None) for step in ours.stride())
            ours[once] = theirs[once]
    if not all(map(same_bytes, pairs)):
        raise Mismatch("aliasing", "memory around an input was written")
