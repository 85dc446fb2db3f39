"""Finds a class's generic tests, and hides them from the runners while code can still call them."""

import contextlib
import contextvars
import inspect
import unittest
from collections.abc import Iterator
from typing import Any

from flyback.testing._parametrize import PARAMETRIZERS

# On a test that was made from a generic one: the latter's name and definition.
GENERATED = "_flyback_generated"

_running: contextvars.ContextVar[Any] = contextvars.ContextVar("running", default=None)


class _Hidden:
    """Stands in for a test. Runners look on the class and collect only what is callable, which this is not.

    With no test of its own, it covers one that the class inherits.
    """

    def __init__(self, owner: type, name: str, test: Any) -> None:
        self.owner, self.name, self.test = owner, name, test

    def __get__(self, instance: Any, cls: type) -> Any:
        if instance is None and not isinstance(_running.get(), cls):
            return self
        if self.test is None:
            return getattr(super(self.owner, cls if instance is None else instance), self.name)
        return self.test.__get__(instance, cls)


@contextlib.contextmanager
def running(instance: Any) -> Iterator[None]:
    """Collection is over once a test runs, so it may then call `Base.test_bar(self, device)`."""
    token = _running.set(instance)
    try:
        yield
    finally:
        _running.reset(token)


def function_of(test: Any) -> Any:
    return test.__func__ if isinstance(test, staticmethod | classmethod) else test


def has_mark(test: Any, mark: str) -> bool:
    return hasattr(test, mark) or hasattr(function_of(test), mark)


def _is_test(name: str, value: Any) -> bool:
    is_function = inspect.isfunction(function_of(value))
    return name.startswith("test") and is_function and not has_mark(value, "_pytestfixturefunction")


def tests_of(cls: type) -> dict[str, Any]:
    """Inherited and hidden ones included, those of base classes first."""
    members = {}
    for owner in reversed(cls.__mro__):
        for name, value in vars(owner).items():
            if not isinstance(value, _Hidden):
                source_name, source = getattr(value, GENERATED, (None, None)) if _is_test(name, value) else (None, None)
                members[name] = source if source_name == name else value  # A case may have taken its source's place.
            elif value.test is not None:
                members[name] = value.test
    return {name: value for name, value in members.items() if _is_test(name, value)}


def hide(cls: type, names: list[str]) -> None:
    """A base class keeps its tests, since others may inherit them too, unless they are bound to fail there."""
    for name in names:
        if not isinstance(vars(cls).get(name), _Hidden):
            setattr(cls, name, _Hidden(cls, name, vars(cls).get(name)))
    for base in cls.__mro__[1:]:
        for name, value in list(vars(base).items()) if issubclass(base, unittest.TestCase) else ():
            if _is_test(name, value) and _needs_arguments(value) and not callable(getattr(cls, name)):
                setattr(base, name, _Hidden(base, name, value))


def _needs_arguments(test: Any) -> bool:
    device = inspect.signature(function_of(test)).parameters.get("device")
    return has_mark(test, PARAMETRIZERS) or (device is not None and device.default is device.empty)
