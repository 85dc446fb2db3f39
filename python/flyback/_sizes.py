"""Translates PyTorch's symbolic integers into expressions that a plan can evaluate.

A plan learns a symbol's value only by reading it: as a whole size, stride or integer of an input or of a host call's
result. So an expression is usable only once `bind` has been given values that determine it.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch

from flyback import _torch
from flyback._core import AtenGraph, Expr

Integer = int | torch.SymInt

# Stands in for a size that depends on data. It is no multiple of 16, so that nothing is assumed of it.
_UNKNOWN_HINT = 100

_FOLDS: dict[str, Callable[[Expr, Expr], Expr]] = {
    "Add": operator.add,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "CeilDiv": Expr.ceil_div,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "Max": Expr.max,
    "Min": Expr.min,
    "Identity": operator.add,
}


class UnknownSizeError(Exception):
    """`part` is a symbol that nothing has bound, or a function that an Expr cannot hold."""

    def __init__(self, part: sympy.Expr) -> None:
        super().__init__(part)
        self.part = part


class Sizes:
    def __init__(self, graph: AtenGraph, ranges: Mapping[sympy.Expr, tuple[int | None, int | None]]) -> None:
        self._graph = graph
        self._ranges = ranges
        self._shape_env: Any = None
        self._translated: dict[sympy.Expr, int | Expr] = {}
        self._known: dict[sympy.Expr, Expr] = {}
        self._multiples: dict[sympy.Expr, tuple[int, Expr]] = {}  # s: (2, e), where 2 * s is e
        self._stand_ins: dict[sympy.Expr, sympy.Dummy] = {}  # for wholes whose parts are unknown
        self._offset_parts: dict[sympy.Expr, sympy.Dummy] = {}

    def translate(self, value: Integer) -> int | Expr:
        if isinstance(value, int):
            return value
        key = _torch.traced_expression(value)
        translated = self._translated.get(key)
        if translated is not None:
            return translated
        expression = self._expression_of(value)
        try:
            translated = self._translated[key] = _plain(self.convert(expression))
        except UnknownSizeError:
            translated = _plain(self.convert(self._with_stand_ins(expression)))
        return translated

    def translate_offset(self, value: Integer) -> int | Expr:
        """An unknown part of a storage offset gets a symbol that never has a value.

        It cancels when a tensor's offset is taken from its views'. Where it does not, the host makes the view.
        """
        if isinstance(value, int):
            return value
        if not self._offset_parts:
            with contextlib.suppress(UnknownSizeError):
                return self.translate(value)
        expression = self._expression_of(value)
        for part, stand_in in self._offset_parts.items():
            expression = expression.xreplace({part: stand_in})
        expression = self._with_stand_ins(expression)
        while True:
            try:
                return _plain(self.convert(expression))
            except UnknownSizeError as unknown:
                stand_in = self._offset_parts[unknown.part] = sympy.Dummy(integer=True)
                self._known[stand_in] = self._new_symbol(unknown.part, is_extent=False)
                expression = expression.xreplace({unknown.part: stand_in})

    def bind(self, integers: Sequence[torch.SymInt], extents: Sequence[torch.SymInt]) -> None:
        """Give symbols to what is new among values that the plan reads together. `extents` are never negative."""
        pending = [
            (self._expression_of(value), is_extent)
            for values, is_extent in ((extents, True), (integers, False))
            for value in values
            if _torch.traced_expression(value) not in self._translated
        ]
        for expression, is_extent in pending:
            if expression.is_Symbol and expression not in self._known:
                self._known[expression] = self._new_symbol(expression, is_extent)
        for expression, is_extent in pending:
            try:
                self.convert(expression)
            except UnknownSizeError as unknown:
                self._bind_whole(expression, unknown.part, is_extent)

    def bind_flag(self, symbol: sympy.Symbol) -> Expr:
        """For the 0 or 1 that a bool tensor's element is read as."""
        self._known[symbol] = self._graph.add_symbol(0, 1, 1)
        return self._known[symbol]

    def margin(self, condition: sympy.Basic) -> Expr:
        """An integer that is negative just where the condition is false."""
        kind = type(condition).__name__
        if kind in ("BooleanTrue", "BooleanFalse"):
            return Expr(0 if condition else -1)
        if kind in ("And", "Or"):
            return functools.reduce(Expr.min if kind == "And" else Expr.max, map(self.margin, condition.args))
        if kind == "Not":
            return Expr(-1) - self.margin(condition.args[0])
        if not isinstance(condition, sympy.Rel):
            raise UnknownSizeError(condition)
        over = self.convert(condition.lhs) - self.convert(condition.rhs)
        under, one = Expr(0) - over, Expr(1)
        margins = {">=": over, ">": over - one, "<=": under, "<": under - one}
        return (margins | {"==": over.min(under), "!=": over.max(under) - one})[condition.rel_op]

    def _expression_of(self, value: torch.SymInt) -> sympy.Expr:
        self._shape_env = _torch.shape_env_of(value)
        return _torch.current_expression(value)

    def _new_symbol(self, expression: sympy.Expr, is_extent: bool) -> Expr:
        low, high = self._ranges.get(expression) or _torch.symbol_range(self._shape_env, expression)
        hint = _torch.traced_value(self._shape_env, expression)
        if hint is None:
            # No guard holds such a symbol to its range; only its sign is asserted before every use.
            low, high, hint = (0 if low is not None and low >= 0 else None), None, _UNKNOWN_HINT
        return self._graph.add_symbol(0 if low is None and is_extent else low, high, hint)

    def _bind_whole(self, expression: sympy.Expr, part: sympy.Expr, is_extent: bool) -> None:
        try:
            self.convert(self._with_stand_ins(expression))
        except UnknownSizeError:
            whole = self._new_symbol(expression, is_extent)
            self._stand_ins[expression] = sympy.Dummy(integer=True)
            self._known[self._stand_ins[expression]] = whole
            if self._solve(expression, part, whole):
                # The value must stay a bare symbol, whatever form the solution gives it.
                self._known[expression] = whole

    def _solve(self, expression: sympy.Expr, part: sympy.Expr, whole: Expr) -> bool:
        """Learn `part`, if `expression` is a nonzero multiple of it plus something known."""
        rest, term = expression.as_independent(part, as_Add=True)
        factor, remaining = term.as_independent(part, as_Add=False)
        if remaining != part:
            return False
        try:
            multiple, divisor = whole - self.convert(rest), self.convert(factor)
        except UnknownSizeError:
            return False
        if divisor.constant is None and divisor.low < 1:
            return False
        self._known[part] = multiple // divisor
        if divisor.constant is not None:
            self._multiples[part] = (divisor.constant, multiple)
        return True

    def _with_stand_ins(self, expression: sympy.Expr) -> sympy.Expr:
        if expression in self._stand_ins:
            return self._stand_ins[expression]
        return expression.subs([pair for pair in self._stand_ins.items() if pair[0] not in self._known])

    def convert(self, expression: sympy.Expr) -> Expr:
        if expression.is_Integer:
            return Expr(int(expression))
        if (known := self._known.get(expression)) is not None:
            return known
        kind, args = type(expression).__name__, expression.args
        if kind in ("Add", "Mul"):
            numerator, denominator = expression.as_numer_denom()
            if denominator != 1:  # The whole is an integer, so the division is exact.
                return self.convert(numerator) // self.convert(denominator)
        if kind == "Mul":
            return self._convert_product(expression)
        if kind in _FOLDS:
            return functools.reduce(_FOLDS[kind], map(self.convert, args))
        if kind in ("Pow", "PowByNatural") and args[1].is_Integer and args[1] > 0:
            return functools.reduce(operator.mul, [self.convert(args[0])] * int(args[1]))
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt") and (ratio := _as_ratio(args[0])):
            top, bottom = map(self.convert, ratio)
            if kind == "CeilToInt":
                return top.ceil_div(bottom)
            if kind == "FloorToInt" or (top.low >= 0 and bottom.low >= 0):
                return top // bottom
        raise UnknownSizeError(expression)

    def _convert_product(self, expression: sympy.Expr) -> Expr:
        coefficient, factors = expression.as_coeff_mul()
        product = Expr(1)
        for factor in factors:
            if factor in self._multiples and coefficient % self._multiples[factor][0] == 0:
                divisor, multiple = self._multiples[factor]
                coefficient //= divisor
                product *= multiple
            else:
                product *= self.convert(factor)
        return product * Expr(int(coefficient))


def _as_ratio(real: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr] | None:
    """The two integers whose quotient a float is, where rounding cannot carry it past a whole number."""
    if type(real).__name__ == "IntTrueDiv":
        return real.args[0], real.args[1]
    scale, rest = real.as_coeff_Mul()
    if type(rest).__name__ == "ToFloat":
        top, bottom = float(scale).as_integer_ratio()
        if abs(top) <= 1024 and bottom <= 1024:
            return top * rest.args[0], sympy.Integer(bottom)
    return None


def _plain(expression: Expr) -> int | Expr:
    constant = expression.constant
    return expression if constant is None else constant
