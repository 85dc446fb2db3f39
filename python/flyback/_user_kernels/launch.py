"""Describes a node that calls a Triton kernel, in the terms of src/triton/user_kernel.h."""

import functools
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from flyback import _torch, _triton
from flyback._core import DType, Error, Expr, Parameter, ParameterKind, TritonBinary, ValueRef
from flyback._user_kernels.tuning import Tuning
from flyback._values import leaves

_REALS = (DType.Float16, DType.BFloat16, DType.Float32, DType.Float64)
# A kernel may have a parameter of such a name, which is then an option as well.
_OPTIONS = ("num_warps", "num_stages", "num_ctas", "maxnreg")

# By kernel, then by all else that a build depends on. A failure is kept as its message.
_built: weakref.WeakKeyDictionary[Any, dict[Any, TritonBinary | str]] = weakref.WeakKeyDictionary()


class _ObstacleError(Exception):
    """Only PyTorch can run the kernel. The message goes on from the kernel's name."""


class Tensor(NamedTuple):
    value: ValueRef
    storage: int
    result: ValueRef | None


@dataclass(frozen=True)
class Argument:
    name: str
    kind: ParameterKind
    value: Expr
    tensor: int = -1
    dtype: DType = DType.Other
    may_equal_1: bool = True
    may_be_aligned: bool = True
    sizes: Sequence[Expr] = ()
    block: tuple[int, ...] = ()


class Config(NamedTuple):
    kernel: Any
    values: dict[str, Any]  # by parameter: an Argument, a constant, or a tuple of those
    options: dict[str, Any]
    grid: list[Expr]
    description: str = ""

    @property
    def arguments(self) -> list[Argument]:
        return [leaf for leaf in leaves(self.values) if isinstance(leaf, Argument)]

    def build(self, parameters: Sequence[Parameter], capability: int) -> TritonBinary | str:
        """The kernel, or why Triton cannot build it."""
        told = [(it.kind, it.dtype, it.multiple_of_16, it.equal_to_1, it.fits_32_bits) for it in parameters]
        key = (_identity(tuple(self.values.values())), repr(self.options), tuple(told), capability)
        built = {} if _triton.changed_global(self.kernel) else _built.setdefault(self.kernel, {})
        if key not in built:
            remaining = iter(parameters)
            arguments = {name: _with_parameters(value, remaining) for name, value in self.values.items()}
            try:
                built[key] = _triton.build(self.kernel, arguments, self.options, capability)
            except Error as error:
                built[key] = str(error)
        return built[key]


class Launch:
    def __init__(self, node: Node, imported: Mapping[str, Any], results: Mapping[str, Any], tuning: Tuning) -> None:
        """`imported` and `results` stand for the node's keyword arguments and its results in the graph."""
        self._kernel = _triton.jit_function(tuning.kernel)
        self._tuning = tuning
        self._descriptors = imported["tma_descriptor_metadata"]
        self._traced: Any = torch.fx.map_arg(node.kwargs["kwargs"], lambda it: it.meta.get("val"))
        self._tensor_numbers: dict[str, int] = {}
        self._configs: list[Config] = []
        self.name = _triton.name_of(self._kernel)
        self.source = _triton.source_of(self._kernel)
        self.tensors: list[Tensor] = []
        self.obstacle = ""

        given = imported["kwargs"]
        storages = _torch.eager_storages(node)
        for name, value in given.items():
            if name in storages:
                self._tensor_numbers[name] = len(self.tensors)
                self.tensors.append(Tensor(value, storages[name], results.get(name)))
        try:
            if _triton.has_hooks(tuning.kernel):
                raise _ObstacleError("has a pre_hook or a pre-run hook, which is Python")
            given = {**_torch.constants_of_user_kernel(node), **given}
            for settings, grid in zip(tuning.settings, imported["grid"], strict=True):
                self._configs.append(self._config({**given, **settings}, grid))
        except _ObstacleError as obstacle:
            self.obstacle = f"the Triton kernel {self.name} {obstacle}"
        self.needs_tuning = not self.obstacle and tuning.is_open
        del self._traced

    def configs(self) -> list[Config]:
        return [self._configs[index]._replace(description=text) for index, text in self._tuning.ranking()]

    def _config(self, given: Mapping[str, Any], grid: Sequence[Any]) -> Config:
        values = {}
        for formal in _triton.formals(self._kernel):
            if formal.name not in given and not formal.has_default:
                raise _ObstacleError(f"is given nothing for '{formal.name}'")
            value = given.get(formal.name, formal.default)
            if formal.is_constexpr and not all(map(_is_constant, leaves(value))):
                raise _ObstacleError(f"has a tl.constexpr, '{formal.name}', that is known only at run time")
            values[formal.name] = value if formal.is_constexpr else self._argument(formal, value)
        options = {name: value for name, value in given.items() if name not in values or name in _OPTIONS}
        if not all(map(_is_constant, leaves(options))):
            raise _ObstacleError("has an option that is known only at run time")
        return Config(self._kernel, values, options, _integers(grid, "grid"))

    def _argument(self, formal: _triton.Formal, value: Any) -> Any:
        name, annotation = formal.name, formal.annotation
        if isinstance(value, tuple):
            return _tuple_like(value, [self._argument(formal, item) for item in value])
        made = functools.partial(Argument, name, may_be_aligned=formal.specialises_on_alignment)
        if name in self._descriptors:
            return self._descriptor(name)
        if name in self._tensor_numbers:
            return made(ParameterKind.Pointer, Expr(0), self._tensor_numbers[name])
        if isinstance(value, float) or (isinstance(value, int) and annotation in _REALS):
            (bits,) = struct.unpack("q", struct.pack("d", value))
            return made(ParameterKind.Real, Expr(bits), dtype=annotation if annotation in _REALS else DType.Float32)
        if not isinstance(value, (int, Expr)):
            if isinstance(self._traced.get(name), torch.SymFloat):
                raise _ObstacleError(
                    f"takes the float '{name}', which is known only at run time: if it comes from a size, make that "
                    "dim static, or pass the size and compute the float in the kernel"
                )
            if not _is_constant(value):
                raise _ObstacleError(f"takes '{name}', which is no tensor or integer and is known only at run time")
            return value
        if annotation in _REALS:
            raise _ObstacleError(f"takes a dynamic size as the float '{name}'")
        (integer,) = _integers([value], f"argument '{name}'")
        is_bool = isinstance(value, bool) or isinstance(self._traced.get(name), (bool, torch.SymBool))
        if annotation is DType.Bool or is_bool:
            dtype = DType.Bool if annotation is None else annotation
            return made(ParameterKind.Size, integer, dtype=dtype, may_equal_1=False, may_be_aligned=False)
        if annotation is not None:
            return made(ParameterKind.Size, integer, dtype=annotation, may_equal_1=False)
        return made(ParameterKind.Size, integer, may_equal_1=formal.specialises)

    def _descriptor(self, name: str) -> Argument:
        api, details = self._descriptors[name]
        if api == "stable":
            sizes, (block, *kind) = [], details
            if kind and list(kind) != ["triton.tools.tensor_descriptor", "TensorDescriptor"]:
                raise _ObstacleError(f"takes '{name}', a descriptor of the class {'.'.join(kind)}")
        else:
            sizes, block, element_bytes = details
            if element_bytes != self._traced[name].element_size():
                raise _ObstacleError(f"takes the descriptor '{name}', whose elements are not its tensor's")
        if not all(isinstance(side, int) for side in block):
            raise _ObstacleError(f"takes the descriptor '{name}', whose block is known only at run time")
        sizes = _integers(sizes, f"descriptor '{name}'")
        return Argument(name, ParameterKind.Map, Expr(0), self._tensor_numbers[name], sizes=sizes, block=tuple(block))


def _is_constant(value: Any) -> bool:
    return not isinstance(value, (Expr, ValueRef, torch.Tensor, torch.SymInt, torch.SymFloat, torch.SymBool))


def _integers(values: Sequence[Any], role: str) -> list[Expr]:
    if not all(isinstance(it, Expr) or (isinstance(it, int) and -(2**63) <= it < 2**63) for it in values):
        raise _ObstacleError(f"needs signed 64-bit integers for its {role}")
    return [it if isinstance(it, Expr) else Expr(int(it)) for it in values]


def _tuple_like(model: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    return type(model)(*items) if hasattr(model, "_fields") else tuple(items)


def _with_parameters(value: Any, parameters: Iterator[Parameter]) -> Any:
    if isinstance(value, tuple):
        return _tuple_like(value, [_with_parameters(item, parameters) for item in value])
    if not isinstance(value, Argument):
        return value
    parameter = next(parameters)
    return _triton.Descriptor(parameter, value.block) if value.kind == ParameterKind.Map else parameter


def _identity(value: Any) -> Any:
    """Equal for values that build the same kernel. Python alone would take 1, 1.0 and True for one."""
    if isinstance(value, Argument):
        return Argument, value.block
    if isinstance(value, (tuple, list)):
        return type(value), *map(_identity, value)
    return type(value), value if callable(value) else repr(value)
