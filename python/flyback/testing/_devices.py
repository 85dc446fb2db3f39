"""The devices that tests run on, and the class that gives a generic class each one's set-up and teardown."""

import contextlib
import inspect
import unittest
from collections.abc import Iterable
from typing import Any

import torch

from flyback.testing._samples import seed_generators
from flyback.testing._specialize import mark_for_pytest


class Device:
    type = "cpu"

    def why_missing(self) -> str | None:
        return None

    def set_up_class(self) -> None:
        pass

    def tear_down_class(self) -> None:
        pass

    def set_up(self) -> None:
        seed_generators(0)

    def tear_down(self) -> None:
        pass


class Cuda(Device):
    type = "cuda"

    def why_missing(self) -> str | None:
        return None if torch.cuda.is_available() else "needs a CUDA device"

    def set_up_class(self) -> None:
        torch.cuda.init()

    def tear_down_class(self) -> None:
        torch.cuda.empty_cache()

    def tear_down(self) -> None:
        # A kernel's fault surfaces later than its launch. Waiting here charges it to the right test.
        torch.cuda.synchronize()


DEVICES = {device.type: device for device in (Device(), Cuda())}


def select_devices(only_for: str | Iterable[str] | None, except_for: str | Iterable[str] | None) -> list[Device]:
    wanted, unwanted = _device_types(only_for, "only_for"), _device_types(except_for, "except_for")
    if both := [name for name in wanted if name in unwanted]:
        raise ValueError(f"{both[0]!r} is in both only_for and except_for")
    names = [name for name in DEVICES if (only_for is None or name in wanted) and name not in unwanted]
    if not names:
        raise ValueError("only_for and except_for leave no device")
    return [DEVICES[name] for name in names]


def _device_types(given: Any, what: str) -> list[str]:
    if given is None:
        return []
    names = [str(name) for name in (given if isinstance(given, Iterable) and not isinstance(given, str) else [given])]
    for name in names:
        if name not in DEVICES:
            raise ValueError(f"{what} names the unknown device {name!r}; the devices are {', '.join(DEVICES)}")
    return names


def device_class(generic: type, device: Device, module: str) -> type:
    """A subclass whose hooks run the device's and then the generic class's, so the latter need not call `super()`."""
    cls = _unittest_class(generic, device) if issubclass(generic, unittest.TestCase) else _pytest_class(generic, device)
    cls.__name__ = cls.__qualname__ = generic.__name__ + device.type.upper()
    cls.__module__, cls.__doc__, cls.device_type = module, generic.__doc__, device.type
    if reason := device.why_missing():
        unittest.skip(reason)(cls)
    if not issubclass(generic, unittest.TestCase):
        mark_for_pytest(cls)
    return cls


def _unittest_class(generic: Any, device: Device) -> Any:
    # Cleanups run last, and even after a set-up that failed.
    class OnDevice(generic):
        @classmethod
        def setUpClass(cls) -> None:
            device.set_up_class()
            cls.addClassCleanup(device.tear_down_class)
            super().setUpClass()

        def setUp(self) -> None:
            device.set_up()
            self.addCleanup(device.tear_down)
            super().setUp()

    return OnDevice


def _pytest_class(generic: Any, device: Device) -> Any:
    class OnDevice(generic):
        @classmethod
        def setup_class(cls) -> None:
            device.set_up_class()
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(device.tear_down_class)
                _call_hook(getattr(super(), "setup_class", None), cls)
                on_failure.pop_all()

        @classmethod
        def teardown_class(cls) -> None:
            try:
                _call_hook(getattr(super(), "teardown_class", None), cls)
            finally:
                device.tear_down_class()

        def setup_method(self, method: Any) -> None:
            device.set_up()
            with contextlib.ExitStack() as on_failure:
                on_failure.callback(device.tear_down)
                _call_hook(getattr(super(), "setup_method", None), method)
                on_failure.pop_all()

        def teardown_method(self, method: Any) -> None:
            try:
                _call_hook(getattr(super(), "teardown_method", None), method)
            finally:
                device.tear_down()

    return OnDevice


def _call_hook(hook: Any, argument: Any) -> None:
    """pytest lets a hook leave its argument out, and `setup_class` be a plain function."""
    if hook is not None:
        hook(*([argument] if inspect.signature(hook).parameters else []))
