"""The integer expressions and conditions of a declaration, as trees that print as they were written."""

from __future__ import annotations

import functools
import numbers
from dataclasses import dataclass
from typing import Any, NoReturn

from flyback._core import InputError

_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "//": 2, "%": 2}


def _operator(op: str, *, reflected: bool = False) -> Any:
    def apply(self: Expression, other: Expression | int) -> Expression:
        return Expression(op, (expression_of(other), self) if reflected else (self, expression_of(other)))

    return apply


def _comparison(op: str) -> Any:
    def compare(self: Expression, other: Expression | int) -> Condition:
        return Condition(op, (self, expression_of(other)))

    return compare


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    """An integer that is known when the kernel is called.

    A leaf is ("number", value), ("symbol", name), ("stride", tensor, dim) or ("multiprocessors",).
    """

    op: str
    operands: tuple[Any, ...] = ()

    __add__, __radd__ = _operator("+"), _operator("+", reflected=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", reflected=True)
    __mod__, __rmod__ = _operator("%"), _operator("%", reflected=True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")
    __lt__, __le__, __gt__, __ge__ = _comparison("<"), _comparison("<="), _comparison(">"), _comparison(">=")

    def __neg__(self) -> Expression:
        return Expression("*", (expression_of(-1), self))

    def __truediv__(self, other: object) -> NoReturn:
        raise InputError(f"{self} is an integer: divide with // or flyback.triton.cdiv")

    __rtruediv__ = __truediv__

    def __and__(self, other: object) -> NoReturn:
        raise InputError(f"& and | join comparisons, and {self} is not one: write them as (M == 1) | (N >= 2)")

    __rand__ = __or__ = __ror__ = __and__

    def __bool__(self) -> NoReturn:
        raise InputError(f"{self} has no value until the kernel is called, so Python cannot test it")

    def __hash__(self) -> int:
        return hash(repr(self))

    def __repr__(self) -> str:
        if self.op in ("number", "symbol"):
            return str(self.operands[0])
        if self.op == "stride":
            return f"{self.operands[0].name}.stride({self.operands[1]})"
        if self.op == "multiprocessors":
            return self.op
        left, right = self.operands
        if self.op not in _PRECEDENCE:
            return f"{self.op}({left}, {right})"
        level = _PRECEDENCE[self.op]
        return f"{_bracketed(left, level)} {self.op} {_bracketed(right, level + 1)}"


def _bracketed(expression: Expression, level: int) -> str:
    return f"({expression})" if _PRECEDENCE.get(expression.op, level) < level else str(expression)


class Integer(Expression):
    """An integer that the caller passes. It may be negative, and may be used in any expression."""

    def __init__(self, name: str) -> None:
        super().__init__("symbol", (name,))

    @property
    def name(self) -> str:
        name: str = self.operands[0]
        return name


@dataclass(frozen=True, eq=False, repr=False)
class Condition:
    """A comparison of two expressions, or two conditions joined by & or |."""

    op: str
    operands: tuple[Any, Any]

    def __and__(self, other: Condition | bool) -> Condition:
        return Condition("&", (self, condition_of(other)))

    def __or__(self, other: Condition | bool) -> Condition:
        return Condition("|", (self, condition_of(other)))

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> Condition:
        left, right = self.operands
        if self.op in ("&", "|"):
            return Condition("|" if self.op == "&" else "&", (~left, ~right))
        opposites = {"==": "!=", "!=": "==", "<": ">=", ">=": "<", ">": "<=", "<=": ">"}
        return Condition(opposites[self.op], self.operands)

    def __bool__(self) -> NoReturn:
        raise InputError(
            f"{self} is decided when the kernel is called, so `if`, `and`, `or`, `not`, a chain of comparisons and "
            "Python's min and max cannot use it: put it in `when`, join conditions with & | ~, and use "
            "flyback.triton.min and max"
        )

    def __repr__(self) -> str:
        left, right = (f"({side})" if isinstance(side, Condition) else side for side in self.operands)
        return f"{left} {self.op} {right}"


def expression_of(value: object) -> Expression:
    if isinstance(value, Expression):
        return value
    if not isinstance(value, numbers.Integral):
        raise InputError(f"expected an integer or an expression of integers, but got {value!r}")
    return Expression("number", (int(value),))


def condition_of(value: object) -> Condition:
    """A bool is what a comparison of plain integers leaves."""
    if isinstance(value, bool):
        return Condition("==" if value else "!=", (expression_of(0), expression_of(0)))
    if not isinstance(value, Condition):
        raise InputError(f"expected a condition such as N >= 128, but got {value!r}")
    return value


def symbols(names: str) -> tuple[Expression, ...]:
    """A symbol for each name in "M N BLOCK". Each is a size or stride of an input, or a constant of the variant."""
    return tuple(Expression("symbol", (name,)) for name in names.replace(",", " ").split())


def _joined(op: str, *values: Expression | int) -> Expression:
    return functools.reduce(lambda left, right: Expression(op, (left, right)), map(expression_of, values))


def cdiv(dividend: Expression | int, divisor: Expression | int) -> Expression:
    """The quotient, rounded up."""
    return _joined("cdiv", dividend, divisor)


def min(first: Expression | int, *rest: Expression | int) -> Expression:
    return _joined("min", first, *rest)


def max(first: Expression | int, *rest: Expression | int) -> Expression:
    return _joined("max", first, *rest)


multiprocessors = Expression("multiprocessors")
"""How many the GPU has, for the grid of a persistent kernel."""
