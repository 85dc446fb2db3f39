"""What the importer needs to know of each op, worked out once."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from flyback import _torch
from flyback._core import DType

DTYPES = {
    torch.bool: DType.Bool,
    torch.uint8: DType.UInt8,
    torch.int8: DType.Int8,
    torch.int16: DType.Int16,
    torch.int32: DType.Int32,
    torch.int64: DType.Int64,
    torch.float16: DType.Float16,
    torch.bfloat16: DType.BFloat16,
    torch.float32: DType.Float32,
    torch.float64: DType.Float64,
    torch.float8_e4m3fn: DType.Float8E4M3,
    torch.float8_e5m2: DType.Float8E5M2,
}

# A schema gives the default of an enum as its number.
_ENUMS: dict[str, dict[int, Any]] = {
    "ScalarType": {
        **dict(enumerate([torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64])),
        5: torch.float16,
        6: torch.float32,
        7: torch.float64,
        11: torch.bool,
        15: torch.bfloat16,
    },
    "Layout": {0: torch.strided},
    "MemoryFormat": dict(
        enumerate([torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d])
    ),
}


@dataclass(frozen=True)
class Schema:
    op: str
    function: Callable[..., Any]
    names: tuple[str, ...]
    defaults: tuple[Any, ...]
    dtype_positions: tuple[int, ...]
    mutates: bool
    is_view: bool

    def all_arguments(self, args: list[Any], kwargs: dict[str, Any]) -> list[Any]:
        """In order, with defaults filled in and dtypes translated."""
        arguments = [*args, *self.defaults[len(args) :]]
        for name, value in kwargs.items():
            arguments[self.names.index(name)] = value
        for position in self.dtype_positions:
            if arguments[position] is not None:
                arguments[position] = DTYPES.get(arguments[position], DType.Other)
        return arguments


@functools.lru_cache(maxsize=4096)
def schema_of(op: _torch.OpOverload) -> Schema:
    schema = _torch.schema_of(op)
    types = [_type_name(argument) for argument in schema.arguments]
    return Schema(
        op=str(op),
        function=_torch.c_function_of(op),
        names=tuple(argument.name for argument in schema.arguments),
        defaults=tuple(
            _ENUMS[kind].get(argument.default_value, argument.default_value)  # type: ignore[arg-type]
            if kind in _ENUMS
            else argument.default_value
            for argument, kind in zip(schema.arguments, types, strict=True)
        ),
        dtype_positions=tuple(position for position, kind in enumerate(types) if kind == "ScalarType"),
        mutates=schema.is_mutable,
        is_view=op.is_view and op.namespace == "aten",
    )


def _type_name(argument: Any) -> str:
    return str(argument.real_type).removeprefix("Optional[").removesuffix("]")
