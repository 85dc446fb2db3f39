"""Turns a class of generic tests into tests that a runner collects."""

import contextlib
import inspect
import textwrap
from collections.abc import Iterable, Iterator, MutableMapping
from typing import Any, TypeVar

from flyback.testing._devices import device_class, select_devices
from flyback.testing._generic_tests import GENERATED, function_of, has_mark, hide, tests_of
from flyback.testing._parametrize import PARAMETRIZERS, cases_of
from flyback.testing._specialize import as_method, specialize

_Class = TypeVar("_Class", bound=type)


def instantiate_device_type_tests(
    generic_test_class: type,
    scope: MutableMapping[str, Any],
    *,
    only_for: str | Iterable[str] | None = None,
    except_for: str | Iterable[str] | None = None,
) -> None:
    """Put the subclasses `TestFooCPU` and `TestFooCUDA` of `TestFoo` in `scope`, which is the module's `globals()`.

    `test_bar(self, device)` becomes `test_bar_cpu` and `test_bar_cuda`, and is itself no longer collected. The tests
    of a device that this machine lacks are skipped.
    """
    generic = generic_test_class
    tests = _checked_tests(generic)
    with _naming(f"{generic.__qualname__} ({textwrap.shorten(', '.join(tests), 80)})"):
        devices = select_devices(only_for, except_for)
    classes = {}
    for device in devices:
        cls = device_class(generic, device, scope.get("__name__", generic.__module__))
        if cls.__name__ in scope:
            raise ValueError(f"{generic.__qualname__}: its module already has a {cls.__name__}")
        for name, test in _expand(generic, cls, tests, device.type).items():
            setattr(cls, name, test)
        classes[cls.__name__] = cls
    hide(generic, list(tests))
    scope.update(classes)


def instantiate_parametrized_tests(generic_cls: _Class) -> _Class:
    """Replace each parametrized test of a class by its cases, with no devices. It can decorate the class."""
    tests = {
        name: test
        for name, test in _checked_tests(generic_cls).items()
        if has_mark(test, PARAMETRIZERS) or has_mark(test, GENERATED) or not callable(getattr(generic_cls, name))
    }
    expanded = _expand(generic_cls, generic_cls, tests, None)
    hide(generic_cls, list(tests))
    for name, test in expanded.items():
        setattr(generic_cls, name, test)
    return generic_cls


def _checked_tests(generic: Any) -> dict[str, Any]:
    if not inspect.isclass(generic):
        raise TypeError(f"{getattr(generic, '__qualname__', generic)}: only a class of tests can be instantiated")
    return tests_of(generic)


def _expand(generic: type, cls: type, tests: dict[str, Any], device: str | None) -> dict[str, Any]:
    """The tests for `cls`. Those that a base class generated are made again, since their source may be overridden."""
    expanded: dict[str, Any] = {}
    sources: dict[str, str] = {}
    for generic_name, test in tests.items():
        if has_mark(test, GENERATED):
            continue
        with _naming(f"{generic.__qualname__}.{generic_name}"):
            if inspect.isgeneratorfunction(function_of(test)):
                raise TypeError("a test cannot yield, since its body would never run")
            for case in cases_of(as_method(test), device):
                name = case.test_name(generic_name, device)
                if name in sources:
                    other = "two of its cases" if sources[name] == generic_name else f"it and {sources[name]}"
                    raise ValueError(f"{other} would share the name {name}; tell them apart with name_fn or subtest")
                if hasattr(cls, name) and name not in tests:
                    raise ValueError(f"one of its cases would share the name {name} with a member of the class")
                expanded[name], sources[name] = specialize(cls, test, name, case, device), generic_name
                setattr(expanded[name], GENERATED, (generic_name, test))
    return expanded


@contextlib.contextmanager
def _naming(test: str) -> Iterator[None]:
    """Misuse is found far from where the test is known."""
    try:
        yield
    except TypeError as error:
        raise TypeError(f"{test}: {error}") from error
    except ValueError as error:
        raise ValueError(f"{test}: {error}") from error
