"""Compares tensors, numbers and nested containers of them."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from flyback.testing._names import dtype_name

_MOST_ITEMS_REPORTED = 10


def assert_close(
    actual: Any,
    expected: Any,
    *,
    rtol: float | None = None,
    atol: float | None = None,
    equal_nan: bool = False,
    check_device: bool = True,
    check_dtype: bool = True,
    check_layout: bool = True,
    check_stride: bool = False,
    msg: str | Callable[[str], str] | None = None,
) -> None:
    """Assert that ``|actual - expected| <= atol + rtol * |expected|`` everywhere.

    The arguments, and the default tolerances of each dtype, are those of `torch.testing.assert_close`. Sequences,
    mappings and dataclasses are compared item by item, and what is neither a tensor nor a number must be equal. Two
    float8 tensors of one dtype must have the same bits, whatever the tolerances.

    A failure gives the path of each item that differs, how many of its elements do, and the size and index of the
    worst; for float8, of the first. `msg` replaces that text, or is a function that rewrites it.
    """
    __tracebackhide__ = True
    if (rtol is None) != (atol is None):
        raise ValueError("assert_close takes both rtol and atol, or neither")
    options = {
        "rtol": rtol,
        "atol": atol,
        "equal_nan": equal_nan,
        "check_device": check_device,
        "check_dtype": check_dtype,
        "check_layout": check_layout,
        "check_stride": check_stride,
    }
    found = [f"At item {path}: {text}" if path else text for path, text in _mismatches(actual, expected, "", options)]
    if not found:
        return
    if len(found) > _MOST_ITEMS_REPORTED:
        found[_MOST_ITEMS_REPORTED:] = [f"{len(found) - _MOST_ITEMS_REPORTED} more items differ."]
    text = "\n\n".join(found)
    raise AssertionError(text if msg is None else msg(text) if callable(msg) else msg)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def _is_numeric(value: Any) -> bool:
    return isinstance(value, numbers.Number) or hasattr(value, "__array__")


def _is_float8(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and dtype_name(value.dtype).startswith("float8")


def _field_names(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if field.compare]
    return sorted(vars(value)) if isinstance(value, SimpleNamespace) else []


def _mismatches(actual: Any, expected: Any, path: str, options: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        missing, extra = [key for key in expected if key not in actual], [key for key in actual if key not in expected]
        if missing or extra:
            yield path, f"The keys differ: {missing} are missing and {extra} are not expected."
            return
        for key in expected:
            yield from _mismatches(actual[key], expected[key], f"{path}[{key!r}]", options)
    elif _is_sequence(actual) and _is_sequence(expected):
        if len(actual) != len(expected):
            yield path, f"The lengths differ: {len(actual)}, but {len(expected)} is expected."
            return
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            yield from _mismatches(pair[0], pair[1], f"{path}[{index}]", options)
    elif type(actual) is type(expected) and (names := _field_names(expected)) and names == _field_names(actual):
        for name in names:
            yield from _mismatches(getattr(actual, name), getattr(expected, name), f"{path}.{name}", options)
    elif text := _leaf_mismatch(actual, expected, options):
        yield path, text


def _leaf_mismatch(actual: Any, expected: Any, options: dict[str, Any]) -> str | None:
    other_types = f"The types differ: {type(actual).__name__}, but {type(expected).__name__} is expected."
    if not (_is_numeric(actual) and _is_numeric(expected)):
        if any(_is_numeric(value) or _is_sequence(value) or isinstance(value, Mapping) for value in (actual, expected)):
            return other_types
        return None if actual == expected else f"The values differ: {actual!r}, but {expected!r} is expected."
    if _is_float8(actual) and _is_float8(expected) and actual.dtype == expected.dtype:
        return _bit_mismatch(actual, expected, options)
    if not options["check_dtype"]:  # PyTorch promotes float8 to nothing.
        actual, expected = (value.float() if _is_float8(value) else value for value in (actual, expected))
    try:
        torch.testing.assert_close(actual, expected, **options)
    except AssertionError as error:
        return str(error)
    except TypeError:
        if type(actual) is type(expected):
            raise
        return other_types
    return None


def _bit_mismatch(actual: torch.Tensor, expected: torch.Tensor, options: dict[str, Any]) -> str | None:
    ours, theirs = actual.detach().view(torch.uint8), expected.detach().view(torch.uint8)
    # No two bytes are further apart than this, so PyTorch compares only shapes, devices and strides.
    if text := _leaf_mismatch(ours, theirs, {**options, "rtol": 0, "atol": 255}):
        return text
    if ours.is_meta or theirs.is_meta:
        return None
    differs = ours != theirs.to(ours.device)
    count = int(differs.count_nonzero())
    if count == 0:
        return None
    first = differs.flatten().to(torch.uint8).argmax()
    index = tuple(int(coordinate) for coordinate in torch.unravel_index(first, differs.shape)) if differs.dim() else ()
    got, wanted = (f"{bits[index].view(actual.dtype).item()} (0x{int(bits[index]):02x})" for bits in (ours, theirs))
    return (
        f"Tensors of {dtype_name(actual.dtype)} are not equal bit for bit!\n\n"
        f"Mismatched elements: {count} / {differs.numel()} ({count / differs.numel():.1%})\n"
        f"First mismatch at index {index}: {got}, but {wanted} is expected"
    )
