"""Names and orders for parameters that are the same in every process."""

import enum
import re
from collections.abc import Iterable, Set
from typing import Any

import torch

_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
# A runner would split a test's name at these, or could not be given them on a command line.
_SEPARATORS = re.compile(r"[\s.:/\[\]\x00-\x1f]")


def is_op(value: Any) -> bool:
    """Whether this is an `OpInfo`, ours or PyTorch's."""
    return all(hasattr(type(value), name) for name in ("formatted_name", "sample_inputs", "supported_dtypes"))


def has_address(text: str) -> bool:
    return _ADDRESS.search(text) is not None


def join(*parts: str) -> str:
    return _SEPARATORS.sub("_", "_".join(part for part in parts if part))


def dtype_name(dtype: Any) -> str:
    """Of a dtype, or of a tuple of them."""
    return join(*map(dtype_name, dtype)) if isinstance(dtype, tuple | list) else str(dtype).removeprefix("torch.")


def value_name(parameter: str, index: int, value: Any) -> str:
    if isinstance(value, torch.dtype | torch.device):
        return dtype_name(value)
    if is_op(value):
        return value.formatted_name
    if isinstance(value, enum.Enum):
        return f"{parameter}_{value.name}"
    if isinstance(value, int | float | str | None) and not has_address(str(value)):
        return f"{parameter}_{value}"
    return f"{parameter}{index}"


def in_stable_order(values: Iterable[Any]) -> list[Any]:
    """A set's own order follows hashes and addresses, which change from one process to the next."""
    if not isinstance(values, set | frozenset):
        return list(values)
    ordered = sorted(values, key=_sort_key)
    if len({_sort_key(value) for value in ordered}) < len(ordered):
        raise ValueError("the members of this set have no order that holds in every process; pass a list")
    return ordered


def _sort_key(value: Any) -> str:
    if isinstance(value, Set):
        return repr(sorted(map(_sort_key, value)))
    if isinstance(value, tuple):
        return repr([_sort_key(item) for item in value])
    return value.formatted_name if is_op(value) else _ADDRESS.sub("", repr(value))
