"""What a user declares of a kernel, as immutable values. Export checks them, since it can name the kernel."""

import functools
import operator
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from types import MappingProxyType
from typing import Any

from flyback._core import InputError
from flyback.triton._expressions import Condition, Expression, Integer, condition_of, expression_of


class _Value:
    """Compared as printed, because == on the expressions inside makes a condition."""

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and repr(other) == repr(self)

    def __hash__(self) -> int:
        return hash(repr(self))

    def _settle(self, **fields: object) -> None:
        vars(self).update(fields)


def _items(value: Any) -> tuple[Any, ...]:
    """One item stands for a list of one."""
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _frozen(value: object, what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise InputError(f"{what} must be a dict by name, not {value!r}")
    return MappingProxyType(dict(value))


def _dtype_name(dtype: object) -> str | None:
    return None if dtype is None else str(dtype).removeprefix("torch.")


@dataclass(frozen=True, eq=False)
class Tensor(_Value):
    """A tensor that the caller passes or gets back.

    With no `strides` it is contiguous, and a stride of None may be anything. With no `dtype` it has the variant's.
    `written` marks an input that the kernel writes to.
    """

    name: str
    sizes: Sequence[Expression | int]
    strides: Sequence[Expression | int | None] | None = None
    _: KW_ONLY
    dtype: Any = None
    written: bool = False

    def __post_init__(self) -> None:
        sizes = tuple(map(expression_of, _items(self.sizes)))
        strides: tuple[Expression | None, ...]
        if self.strides is None:
            inner = [sizes[dim + 1 :] or (expression_of(1),) for dim in range(len(sizes))]
            strides = tuple(functools.reduce(operator.mul, factors) for factors in inner)
        else:
            strides = tuple(None if it is None else expression_of(it) for it in _items(self.strides))
        if len(strides) != len(sizes):
            raise InputError(f"the tensor {self.name!r} has {len(sizes)} sizes, but {len(strides)} strides")
        self._settle(sizes=sizes, strides=strides, dtype=_dtype_name(self.dtype))

    def size(self, dim: int) -> Expression:
        return expression_of(self.sizes[self._dim(dim)])

    def stride(self, dim: int) -> Expression:
        """In elements."""
        return Expression("stride", (self, self._dim(dim)))

    def _dim(self, dim: int) -> int:
        if not -len(self.sizes) <= dim < len(self.sizes):
            raise InputError(f"the tensor {self.name!r} has {len(self.sizes)} dims, and so no dim {dim}")
        return dim % len(self.sizes)


def layout_of(tensor: Tensor) -> tuple[tuple[Expression, ...], tuple[Expression, ...]]:
    """Its sizes and strides. A free stride is a symbol, named "a.stride(0)"."""
    strides = (
        Expression("symbol", (repr(tensor.stride(dim)),)) if stride is None else expression_of(stride)
        for dim, stride in enumerate(tensor.strides or ())
    )
    return tuple(map(expression_of, tensor.sizes)), tuple(strides)


@dataclass(frozen=True, eq=False)
class Float(_Value):
    """A float that the caller passes. The kernel gets a float32, unless it annotates another type."""

    name: str


@dataclass(frozen=True, eq=False)
class Descriptor(_Value):
    """A TMA descriptor of a whole tensor, made on the host. Reads beyond the tensor give `padding`: "zero" or "nan"."""

    tensor: Tensor
    block: Sequence[Expression | int]
    padding: str = "zero"

    def __post_init__(self) -> None:
        self._settle(block=tuple(map(expression_of, _items(self.block))))


@dataclass(frozen=True, eq=False)
class Variant(_Value):
    """One build of the kernel.

    `dtype` is that of each tensor that names none, or a dict by tensor. `constants` give values to the kernel's
    arguments and the declaration's symbols. `warps`, `stages` and `options` go to Triton.

    It takes a call if `when` holds, and all that it assumes: that each pointer is aligned to 16 bytes unless it is
    `unaligned`, that each integer fits in 32 bits unless it is `wide`, and what `multiples_of_16` and `equal_to_1`
    say. These four list arguments by the kernel's names.
    """

    dtype: Any = None
    constants: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    warps: int | None = None
    stages: int | None = None
    when: Sequence[Condition | bool] = ()
    multiples_of_16: Sequence[str] = ()
    equal_to_1: Sequence[str] = ()
    wide: Sequence[str] = ()
    unaligned: Sequence[str] = ()
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if isinstance(self.dtype, Mapping):
            self._settle(dtype=MappingProxyType({name: _dtype_name(it) for name, it in self.dtype.items()}))
        else:
            self._settle(dtype=_dtype_name(self.dtype))
        self._settle(
            constants=_frozen(self.constants, "a variant's constants"),
            when=tuple(map(condition_of, _items(self.when))),
            multiples_of_16=_items(self.multiples_of_16),
            equal_to_1=_items(self.equal_to_1),
            wide=_items(self.wide),
            unaligned=_items(self.unaligned),
            options=_frozen(self.options, "a variant's options"),
        )

    def __str__(self) -> str:
        dtypes = dict.fromkeys(self.dtype.values() if isinstance(self.dtype, Mapping) else [self.dtype])
        parts = ["/".join(filter(None, dtypes)), *(f"{name}={value}" for name, value in self.constants.items())]
        return ", ".join(filter(None, parts)) or "default"


@dataclass(frozen=True, eq=False, kw_only=True)
class Declaration(_Value):
    """How a kernel is called.

    The caller passes `inputs`, in order, and gets `outputs` back or passes them too. `arguments` are the kernel's, by
    its own names, apart from its defaults and a variant's constants. `grid` counts programs. `when` is what the kernel
    needs to be right. The first of `variants` that takes a call runs it.
    """

    inputs: Sequence[Tensor | Integer | Float]
    outputs: Sequence[Tensor] = ()
    arguments: Mapping[str, Any]
    grid: Sequence[Expression | int]
    when: Sequence[Condition | bool] = ()
    variants: Sequence[Variant]

    def __post_init__(self) -> None:
        self._settle(
            inputs=_items(self.inputs),
            outputs=_items(self.outputs),
            arguments=_frozen(self.arguments, "a declaration's arguments"),
            grid=tuple(map(expression_of, _items(self.grid))),
            when=tuple(map(condition_of, _items(self.when))),
            variants=_items(self.variants),
        )


def dtype_name_of(tensor: Tensor, variant: Variant) -> str | None:
    name: str | None = variant.dtype.get(tensor.name) if isinstance(variant.dtype, Mapping) else variant.dtype
    return tensor.dtype or name


def options_of(variant: Variant) -> dict[str, Any]:
    """Triton's options."""
    options = dict(variant.options)
    for name, value in [("warps", variant.warps), ("stages", variant.stages)]:
        if value is not None:
            if f"num_{name}" in options:
                raise InputError(f"the variant gives both {name} and the option num_{name}")
            options[f"num_{name}"] = value
    return options
