"""Finds a class's generic tests, and hides them from the runners while code can still call them."""

import contextlib
import contextvars
import inspect
import unittest
from collections.abc import Iterator
from typing import Any

from flyback.testing._parametrize import PARAMETRIZERS

# Marks a test that was made from a generic one.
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


def _definitions(cls: type) -> dict[str, tuple[type, Any]]:
    """Each test with the class that defines it, base classes first."""
    found = {}
    for owner in reversed(cls.__mro__):
        for name, value in vars(owner).items():
            if name.startswith("test") and not (isinstance(value, _Hidden) and value.test is None):
                found[name] = (owner, value.test if isinstance(value, _Hidden) else value)
    return {
        name: (owner, test)
        for name, (owner, test) in found.items()
        if inspect.isfunction(function_of(test)) and not has_mark(test, "_pytestfixturefunction")
    }


def tests_of(cls: type) -> dict[str, Any]:
    """Inherited and hidden ones included."""
    return {name: test for name, (_, test) in _definitions(cls).items()}


def hide(cls: type, names: list[str]) -> None:
    """A base class keeps its test, since others may inherit it too, unless it would be collected there and fail."""
    definitions = _definitions(cls)
    for name in names:
        owner, test = definitions[name]
        needs_arguments = has_mark(test, PARAMETRIZERS) or "device" in inspect.signature(function_of(test)).parameters
        if owner is cls or (issubclass(owner, unittest.TestCase) and needs_arguments):
            setattr(owner, name, _Hidden(owner, name, test))
        if owner is not cls:
            setattr(cls, name, _Hidden(cls, name, None))
