"""Makes one runnable test from a generic test and one choice of its arguments."""

import contextlib
import functools
import inspect
import sys
import unittest
from collections.abc import Callable, Iterator
from inspect import Parameter
from typing import Any

from flyback.testing._generic_tests import function_of, running
from flyback.testing._names import is_op
from flyback.testing._op_info import OpInfo
from flyback.testing._parametrize import PARAMETRIZERS, Case
from flyback.testing._samples import tracking_samples

_BY_KEYWORD = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def as_method(test: Any) -> Any:
    """A new function that takes `self`, whatever kind of method `test` is. Decorators may change it freely."""
    function = function_of(test)

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return test.__get__(self, type(self))(*args, **kwargs)

    async def awaiting(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return await method(self, *args, **kwargs)

    result: Any = functools.wraps(function)(awaiting if inspect.iscoroutinefunction(function) else method)
    vars(result).update(vars(test))
    if isinstance(test, staticmethod):
        parameters = inspect.signature(function).parameters.values()
        result.__signature__ = inspect.Signature([Parameter("self", Parameter.POSITIONAL_ONLY), *parameters])
    return result


def specialize(cls: type, test: Any, name: str, case: Case, device: str | None) -> Callable[..., Any]:
    method = as_method(test)
    signature = inspect.signature(method)
    arguments = _arguments(signature, case, device)
    left = [parameter for parameter in signature.parameters.values() if parameter.name not in arguments]
    # pytest's fixtures may supply the rest to a plain class, and so may any decorator, such as `mock.patch`.
    if issubclass(cls, unittest.TestCase) and not case.decorators and not hasattr(function_of(test), "__wrapped__"):
        for parameter in left[1:]:
            if parameter.kind in _BY_KEYWORD and parameter.default is Parameter.empty:
                raise TypeError(f"nothing supplies its argument {parameter.name!r}")
    for decorator in case.decorators:
        method = decorator(method)
    foreign_ops = [value for value in arguments.values() if is_op(value) and not isinstance(value, OpInfo)]

    @contextlib.contextmanager
    def surroundings(self: Any) -> Iterator[None]:
        __tracebackhide__ = True
        with running(self), tracking_samples(self, name, foreign_ops):
            yield

    def specialized(self: Any, /, **fixtures: Any) -> Any:
        __tracebackhide__ = True
        with surroundings(self):
            return method(self, **arguments, **fixtures)

    async def awaiting(self: Any, /, **fixtures: Any) -> Any:
        with surroundings(self):
            return await method(self, **arguments, **fixtures)

    result: Any = functools.wraps(method)(awaiting if inspect.iscoroutinefunction(function_of(test)) else specialized)
    result.__name__, result.__qualname__ = name, f"{cls.__qualname__}.{name}"
    result.__signature__ = signature.replace(parameters=left)
    vars(result).pop(PARAMETRIZERS, None)
    if not issubclass(cls, unittest.TestCase):
        mark_for_pytest(result)
    return result


def _arguments(signature: inspect.Signature, case: Case, device: str | None) -> dict[str, Any]:
    parameters = list(signature.parameters.values())
    takes_any = any(parameter.kind is Parameter.VAR_KEYWORD for parameter in parameters)
    taken = {parameter.name for parameter in parameters[1:] if parameter.kind in _BY_KEYWORD}
    for name in case.arguments:
        if name not in taken and not takes_any:
            raise TypeError(f"it is given the argument {name!r}, which it does not take")
    if device is not None and "device" in case.arguments:
        raise ValueError("a decorator supplies 'device', which comes from its class")
    wants_device = device is not None and ("device" in taken or takes_any)
    return {**case.arguments, "device": device} if wants_device else dict(case.arguments)


def mark_for_pytest(target: Any) -> None:
    """pytest heeds unittest's decorators only in a TestCase, so a plain class and its tests get the matching marks."""
    if pytest := sys.modules.get("pytest"):
        if getattr(target, "__unittest_skip__", False):
            pytest.mark.skip(reason=target.__unittest_skip_why__)(target)
        if getattr(target, "__unittest_expecting_failure__", False):
            pytest.mark.xfail(strict=True)(target)
