"""A stand-in for Triton's driver, which even a compile asks for the target."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from flyback._triton.installation import module

_WARP_THREADS = 32


def target_of(capability: int) -> Any:
    return module("triton.backends.compiler").GPUTarget("cuda", capability, _WARP_THREADS)


class _StandIn:
    def __init__(self, capability: int) -> None:
        self._capability = capability

    def get_current_target(self) -> Any:
        return target_of(self._capability)

    def get_current_device(self) -> int:
        return -self._capability  # A kernel remembers its target by device, so no real device may share the number.

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_benchmarker(self) -> Any:
        return module("triton.testing").do_bench


class _DriverByThread:
    """Triton has one driver for the process, and other threads may be launching kernels through it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._stand_ins: dict[int, list[_StandIn]] = {}
        self._displaced: Any = None

    def __getattr__(self, name: str) -> Any:
        if stand_ins := self._stand_ins.get(threading.get_ident()):
            return getattr(stand_ins[-1], name)
        return getattr(_drivers().default if self._displaced is None else self._displaced, name)

    @contextmanager
    def standing_in(self, stand_in: _StandIn) -> Iterator[None]:
        drivers, thread = _drivers(), threading.get_ident()
        with self._lock:
            if not self._stand_ins:
                # Where `active` is a property, reading it would start the real driver.
                state = vars(drivers)
                self._displaced = state["active" if "active" in state else "_active"]
                drivers.set_active(self)
            self._stand_ins.setdefault(thread, []).append(stand_in)
        try:
            yield
        finally:
            with self._lock:
                self._stand_ins[thread].pop()
                if not self._stand_ins[thread]:
                    del self._stand_ins[thread]
                if not self._stand_ins:
                    drivers.set_active(self._displaced)


def _drivers() -> Any:
    return module("triton.runtime.driver").driver


_DRIVER = _DriverByThread()


@contextmanager
def without_gpu(capability: int) -> Iterator[None]:
    """On this thread, Triton believes in a GPU of that compute capability. It can compile, but not launch."""
    with _DRIVER.standing_in(_StandIn(capability)):
        yield
