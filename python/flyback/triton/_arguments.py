"""Matches a variant of a declaration with the kernel's parameters."""

import numbers
import struct
from collections.abc import Callable, Sequence
from typing import Any

from flyback import _triton
from flyback._core import DType, Expr, InputError, Parameter, ParameterKind
from flyback.triton._declaration import Declaration, Descriptor, Float, Tensor, Variant
from flyback.triton._expressions import Condition, Expression
from flyback.triton._translation import Translation, symbols_in

_FLOATS = (DType.Float16, DType.BFloat16, DType.Float32, DType.Float64)


def given_arguments(declaration: Declaration, variant: Variant, parameters: Sequence[str]) -> dict[str, Any]:
    """What the declaration and the variant give the kernel, by name."""
    return {**{name: it for name, it in variant.constants.items() if name in parameters}, **declaration.arguments}


def map_leaves(change: Callable[[Any, str], Any], value: Any, name: str) -> Any:
    """Applies `change` to each leaf of nested tuples, with a name such as "shape[0]"."""
    if not isinstance(value, tuple):
        return change(value, name)
    items = [map_leaves(change, item, f"{name}[{index}]") for index, item in enumerate(value)]
    return type(value)(*items) if hasattr(value, "_fields") else tuple(items)


def constant_or_itself(value: Any, variant: Variant) -> Any:
    """A bare symbol may stand for a constant of any type."""
    is_symbol = isinstance(value, Expression) and value.op == "symbol"
    return variant.constants.get(value.operands[0], value) if is_symbol else value


class _Passed:
    """A run-time argument, before the specialisation is known. A descriptor has a block."""

    def __init__(self, block: tuple[int, ...] | None = None, padding: str = "zero") -> None:
        self.block, self.padding = block, padding

    def described(self, parameter: Parameter) -> Parameter | _triton.Descriptor:
        return parameter if self.block is None else _triton.Descriptor(parameter, self.block, self.padding)


class Call:
    """`declared` is the whole variant for C++, and `arguments` is what Triton builds it with."""

    def __init__(self, formals: Sequence[_triton.Formal], declaration: Declaration, variant: Variant) -> None:
        _check_names(formals, declaration, variant)
        self._variant = variant
        self._translation = Translation(declaration, variant)
        self.declared = self._translation.declared
        self._integers: list[str] = []
        self._pointers: list[str] = []
        given = given_arguments(declaration, variant, [formal.name for formal in formals])
        values = {formal.name: self._add(formal, given.get(formal.name, formal.default)) for formal in formals}
        self._check_lists()

        parameters = iter(self.declared.specialisation())

        def described(value: Any, _: str) -> Any:
            return value.described(next(parameters)) if isinstance(value, _Passed) else value

        self.arguments = {name: map_leaves(described, value, name) for name, value in values.items()}

    def _add(self, formal: _triton.Formal, value: Any) -> Any:
        def add_leaf(leaf: Any, name: str) -> Any:
            if hasattr(leaf, "data_ptr") or isinstance(leaf, list):
                cure = "a tuple" if isinstance(leaf, list) else "a flyback.triton.Tensor"
                raise InputError(f"argument {name!r} is a {type(leaf).__name__}, where a declaration takes {cure}")
            return self._constexpr(leaf, name) if formal.is_constexpr else self._add_leaf(formal, leaf, name)

        return map_leaves(
            add_leaf, map_leaves(lambda it, _: constant_or_itself(it, self._variant), value, ""), formal.name
        )

    def _constexpr(self, value: Any, name: str) -> Any:
        if not isinstance(value, (Expression, Condition, Tensor, Float, Descriptor)):
            return value
        if isinstance(value, Expression) and (constant := self._translation.integer(value).constant) is not None:
            return constant
        if isinstance(value, Condition) and (margin := self._translation.margin(value).constant) is not None:
            return margin >= 0
        shown = value if isinstance(value, (Expression, Condition)) else f"a {type(value).__name__}"
        raise InputError(f"{name!r} must be a constant, but is given {shown}, which is known only at run time")

    def _add_leaf(self, formal: _triton.Formal, value: Any, name: str) -> Any:
        annotation = formal.annotation
        if isinstance(value, (Tensor, Descriptor)):
            if annotation is not None:
                raise InputError(f"argument {name!r} is annotated as {_name(annotation)}, but is given a tensor")
            if isinstance(value, Descriptor):
                return self._add_descriptor(value, name)
            self._pointers.append(name)
            may_align = _may_align(formal) and not _lists(self._variant.unaligned, name)
            place = self._translation.place_of(value)
            self.declared.add_argument(name, ParameterKind.Pointer, tensor=place, may_align=may_align)
        elif isinstance(value, (Expression, Condition, numbers.Integral)) and annotation not in _FLOATS:
            self._add_integer(formal, value, name)
        elif isinstance(value, (Expression, Condition, Float, numbers.Real)):
            if annotation is not None and annotation not in _FLOATS:
                raise InputError(f"argument {name!r} is annotated as {_name(annotation)}, but is given a float")
            self.declared.add_argument(name, ParameterKind.Real, value=self._bits(value, name), annotation=annotation)
        elif annotation is not None and value is not None:
            raise InputError(f"argument {name!r} is annotated as {_name(annotation)}, but is given {value!r}")
        else:
            return value
        return _Passed()

    def _bits(self, value: Any, name: str) -> Expr:
        if isinstance(value, Float):
            return self._translation.real(value)
        if isinstance(value, (Expression, Condition)):
            try:
                value = self._constexpr(value, name)
            except InputError:
                raise InputError(f"argument {name!r} is annotated as a float, but is given {value}") from None
        return Expr(*struct.unpack("q", struct.pack("d", value)))

    def _add_integer(self, formal: _triton.Formal, value: Any, name: str) -> None:
        variant = self._variant
        annotation = formal.annotation or (DType.Bool if isinstance(value, (bool, Condition)) else None)
        multiple_of_16, equal_to_1 = _lists(variant.multiples_of_16, name), _lists(variant.equal_to_1, name)
        is_wide = _lists(variant.wide, name)
        if (multiple_of_16 and not _may_align(formal)) or (equal_to_1 and not formal.specialises):
            raise InputError(f"the variant specialises {name!r}, which the kernel's do_not_specialize forbids")
        if is_wide and annotation is not None and annotation not in (DType.Int64, DType.UInt64):
            raise InputError(f"the variant makes {name!r} wide, but the kernel takes it as {_name(annotation)}")
        if isinstance(value, Condition):
            integer = self._translation.margin(value).min(Expr(0)).max(Expr(-1)) + Expr(1)
        else:
            integer = self._translation.integer(value)
        self._integers.append(name)
        self.declared.add_argument(
            name,
            ParameterKind.Size,
            value=integer,
            annotation=annotation,
            may_align=_may_align(formal),
            may_fold=formal.specialises and not is_wide,
            may_narrow=not is_wide,
            multiple_of_16=multiple_of_16,
            equal_to_1=equal_to_1,
        )

    def _add_descriptor(self, descriptor: Descriptor, name: str) -> _Passed:
        tensor = descriptor.tensor
        if not isinstance(tensor, Tensor):
            raise InputError(f"the descriptor {name!r} must describe a flyback.triton.Tensor, not {tensor!r}")
        block = tuple(self._constexpr(side, f"the block of {name}") for side in descriptor.block)
        if len(block) != len(tensor.sizes) or any(side < 1 or side.bit_count() != 1 for side in block):
            raise InputError(
                f"the block of the descriptor {name!r} needs a power of 2 for each of the {len(tensor.sizes)} dims of "
                f"{tensor.name!r}, but is {list(block)}"
            )
        if descriptor.padding not in ("zero", "nan"):
            raise InputError(f"the padding of the descriptor {name!r} is 'zero' or 'nan', not {descriptor.padding!r}")
        self.declared.add_argument(name, ParameterKind.Map, tensor=self._translation.place_of(tensor))
        return _Passed(block, descriptor.padding)

    def _check_lists(self) -> None:
        for field, kind, known in [
            ("multiples_of_16", "integer", self._integers),
            ("equal_to_1", "integer", self._integers),
            ("wide", "integer", self._integers),
            ("unaligned", "pointer", self._pointers),
        ]:
            for listed in getattr(self._variant, field):
                if not (isinstance(listed, str) and any(_lists([listed], name) for name in known)):
                    raise InputError(
                        f"{field} lists {listed!r}, but takes the name of one of the kernel's run-time {kind} "
                        f"arguments: {', '.join(map(repr, known)) or 'it has none'}"
                    )


def _check_names(formals: Sequence[_triton.Formal], declaration: Declaration, variant: Variant) -> None:
    parameters = [formal.name for formal in formals]
    for name, value in declaration.arguments.items():
        if name not in parameters:
            raise InputError(f"the kernel has no argument {name!r}; it takes {', '.join(parameters)}")
        if name in variant.constants and not (isinstance(value, Expression) and repr(value) == name):
            raise InputError(f"argument {name!r} is given twice: in `arguments`, and as a constant of the variant")
    parts = (declaration.inputs, declaration.outputs, declaration.grid, declaration.when, variant.when)
    used = {*parameters, *symbols_in((*parts, *declaration.arguments.values()))}
    for name, value in variant.constants.items():
        if name not in used:
            raise InputError(f"the constant {name!r} is neither an argument of the kernel nor a symbol in use")
        if isinstance(value, (Expression, Condition, Tensor, Float, Descriptor)):
            raise InputError(f"the constant {name!r} must be a plain value; put {value} in `arguments`")
    given = given_arguments(declaration, variant, parameters)
    if missing := [formal.name for formal in formals if formal.name not in given and not formal.has_default]:
        raise InputError(f"neither `arguments` nor the variant's constants give {', '.join(map(repr, missing))}")


def _lists(names: Sequence[str], leaf: str) -> bool:
    """The name of a tuple stands for all that is in it."""
    return any(isinstance(name, str) and (leaf == name or leaf.startswith(f"{name}[")) for name in names)


def _may_align(formal: _triton.Formal) -> bool:
    return formal.specialises and formal.specialises_on_alignment


def _name(dtype: DType) -> str:
    return dtype.name.lower()
