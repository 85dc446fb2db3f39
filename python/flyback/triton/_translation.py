"""Translates one variant of a declaration, apart from the kernel's arguments, for the C++ that makes its plans."""

import numbers
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from flyback._core import DeclaredVariant, DType, Expr, InputError
from flyback.triton._declaration import Declaration, Descriptor, Float, Tensor, Variant, dtype_name_of, layout_of
from flyback.triton._expressions import Condition, Expression, Integer, condition_of, expression_of

DTYPES = {
    **{dtype.name.lower(): dtype for dtype in DType if dtype is not DType.Other and "Float8" not in dtype.name},
    "float8_e4m3fn": DType.Float8E4M3,
    "float8_e5m2": DType.Float8E5M2,
}

_OPERATORS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
    "cdiv": Expr.ceil_div,
    "min": Expr.min,
    "max": Expr.max,
}


def check_declaration(declaration: Declaration) -> None:
    """Raise for what is wrong with every variant."""
    if not isinstance(declaration, Declaration):
        raise InputError(f"expected a flyback.triton.Declaration, but got {declaration!r}")
    for what, items, types in [
        ("an input", declaration.inputs, (Tensor, Integer, Float)),
        ("an output", declaration.outputs, (Tensor,)),
        ("a variant", declaration.variants, (Variant,)),
    ]:
        for item in items:
            if not isinstance(item, types):
                raise InputError(f"{what} must be a {' or '.join(it.__name__ for it in types)}, not {item!r}")
    operands = [*declaration.inputs, *declaration.outputs]
    names = [operand.name for operand in operands]
    for name in names:
        if not (isinstance(name, str) and name.isidentifier()):
            raise InputError(f"the name of an input or output must be an identifier, not {name!r}")
        if names.count(name) > 1:
            raise InputError(
                f"two inputs or outputs are named {name!r}; a tensor that is changed in place is only an input, "
                "with written=True"
            )
    if not any(isinstance(operand, Tensor) for operand in operands):
        raise InputError("the declaration has no tensor among its inputs and outputs")
    if not declaration.variants:
        raise InputError("the declaration has no variants")
    if not 1 <= len(declaration.grid) <= 3:
        raise InputError(f"a grid has from 1 to 3 dims, not {len(declaration.grid)}")


def symbols_in(value: object) -> Iterator[str]:
    if isinstance(value, Expression) and value.op == "symbol":
        yield value.operands[0]
    elif isinstance(value, (Expression, Condition)):
        yield from symbols_in(value.operands)
    elif isinstance(value, Tensor):
        yield from symbols_in(layout_of(value))
    elif isinstance(value, Descriptor):
        yield from symbols_in(value.block)
    elif isinstance(value, tuple):
        for item in value:
            yield from symbols_in(item)


def _conjuncts(condition: Condition) -> Iterator[Condition]:
    if condition.op == "&":
        for side in condition.operands:
            yield from _conjuncts(side)
    else:
        yield condition


class Translation:
    """`declared` is the result. The declaration has passed check_declaration."""

    def __init__(self, declaration: Declaration, variant: Variant) -> None:
        self.declared = DeclaredVariant()
        self.declared.name = str(variant)
        self._variant = variant
        self._operands = [*declaration.inputs, *declaration.outputs]
        self._symbols: dict[str, Expr] = {}
        self._reals: dict[str, Expr] = {}
        self._check_dtypes()
        self._add_inputs(declaration)
        self._add_outputs(declaration)
        for condition in map(condition_of, (*declaration.when, *variant.when)):
            for part in _conjuncts(condition):
                self.declared.require(self.margin(part), repr(part))
        self.declared.grid = [self.integer(programs) for programs in (*declaration.grid, 1, 1)[:3]]

    def integer(self, expression: Expression | int) -> Expr:
        return self._weighed(expression_of(expression))[0]

    def margin(self, condition: Condition) -> Expr:
        """At least 0 exactly where the condition holds."""
        left, right = condition.operands
        if condition.op == "&":
            return self.margin(left).min(self.margin(right))
        if condition.op == "|":
            return self.margin(left).max(self.margin(right))
        if condition.op == "==":
            return self.margin((left <= right) & (left >= right))
        if condition.op == "!=":
            return self.margin((left < right) | (left > right))
        gap = left - right if condition.op in (">", ">=") else right - left
        return self.integer(gap - 1 if condition.op in ("<", ">") else gap)

    def real(self, value: Float) -> Expr:
        self.place_of(value)
        return self._reals[value.name]

    def place_of(self, operand: Tensor | Float) -> int:
        """Its place among the inputs and then the outputs."""
        for place, known in enumerate(self._operands):
            if type(known) is type(operand) and known == operand:
                return place
        raise InputError(f"{operand.name!r} is used, but is not one of the declaration's inputs or outputs")

    def _check_dtypes(self) -> None:
        tensors = {operand.name: operand for operand in self._operands if isinstance(operand, Tensor)}
        named = self._variant.dtype
        for name, dtype in named.items() if isinstance(named, Mapping) else ():
            if name not in tensors:
                raise InputError(f"the variant gives a dtype to {name!r}, but the tensors are {', '.join(tensors)}")
            if tensors[name].dtype not in (None, dtype):
                raise InputError(f"{name!r} is declared as {tensors[name].dtype}, but the variant makes it {dtype}")
        for name, tensor in tensors.items():
            dtype = dtype_name_of(tensor, self._variant)
            if dtype is None:
                raise InputError(f"neither the tensor {name!r} nor the variant gives its dtype")
            if dtype not in DTYPES:
                raise InputError(f"{name!r} has the unknown dtype {dtype!r}; the dtypes are {', '.join(DTYPES)}")

    def _bind(self, expressions: tuple[Expression, ...], *, is_signed: bool = False) -> None:
        for expression in expressions:
            name = expression.operands[0] if expression.op == "symbol" else None
            if name is not None and name not in self._symbols and name not in self._variant.constants:
                self._symbols[name] = self.declared.add_symbol(is_signed)

    def _add_inputs(self, declaration: Declaration) -> None:
        self._bind(tuple(it for it in declaration.inputs if isinstance(it, Integer)), is_signed=True)
        for operand in declaration.inputs:
            if isinstance(operand, Tensor):
                sizes, strides = layout_of(operand)
                self._bind(sizes + strides)
        for operand in declaration.inputs:
            if isinstance(operand, Tensor):
                self._add_tensor(operand, is_output=False)
            elif isinstance(operand, Integer):
                self.declared.add_scalar(operand.name, self.integer(operand), False)
            elif operand.name in self._variant.constants:
                raise InputError(f"{operand.name!r} is both a Float that the caller passes and a constant")
            else:
                self._reals[operand.name] = self.declared.add_symbol(True)
                self.declared.add_scalar(operand.name, self._reals[operand.name], True)

    def _add_outputs(self, declaration: Declaration) -> None:
        for output in declaration.outputs:
            for size in output.sizes:
                self.integer(size)  # An error, unless the inputs alone settle it.
        for output in declaration.outputs:
            self._bind(layout_of(output)[1])
        for output in declaration.outputs:
            self._add_tensor(output, is_output=True)

    def _add_tensor(self, tensor: Tensor, *, is_output: bool) -> None:
        sizes, strides = ([self.integer(it) for it in part] for part in layout_of(tensor))
        for what, values in [("size", sizes), ("stride", strides)]:
            for dim, value in enumerate(values):
                if (value.constant or 0) < 0:
                    raise InputError(f"{what} {dim} of {tensor.name!r} is {value.constant}, which is negative")
        dtype = DTYPES[dtype_name_of(tensor, self._variant) or ""]
        self.declared.add_tensor(tensor.name, dtype, sizes, strides, is_output or bool(tensor.written), is_output)

    def _weighed(self, expression: Expression) -> tuple[Expr, int]:
        """With a bound on the sum of its coefficients, which would wrap around beyond 64 bits."""
        op, operands = expression.op, expression.operands
        if op == "multiprocessors":
            return self.declared.multiprocessors(), 1
        if op == "stride":
            self.place_of(operands[0])
            return self._weighed(layout_of(operands[0])[1][operands[1]])
        if op == "symbol":
            if operands[0] in self._symbols:
                return self._symbols[operands[0]], 1
            return self._weighed(expression_of(self._constant(operands[0])))
        if op == "number":
            weight = _checked(abs(operands[0]), expression)
            return Expr(operands[0]), weight
        (left, left_weight), (right, right_weight) = map(self._weighed, operands)
        weight = _checked(left_weight * right_weight if op == "*" else left_weight + right_weight, expression)
        if op in ("//", "%", "cdiv"):
            # An Expr takes its divisors not to be 0.
            self.declared.require(self.margin(operands[1] != 0), f"the divisor {operands[1]} not to be 0")
        result = _OPERATORS[op](left, right)
        return result, weight if result.constant is None else abs(result.constant)

    def _constant(self, name: str) -> Any:
        if name not in self._variant.constants:
            raise InputError(
                f"nothing gives {name} a value: it must stand alone as a size or stride of an input, be an Integer "
                "among the inputs, or be a constant of the variant"
            )
        value = self._variant.constants[name]
        if not isinstance(value, numbers.Integral):
            raise InputError(f"the constant {name} is used as an integer, but is {value!r}")
        return value


def _checked(weight: int, expression: Expression) -> int:
    if weight >= 2**63:
        raise InputError(f"the numbers in {expression} are too large for 64 bits")
    return weight
