"""An imported graph as plain data: the calls that built it, which can be pickled and made again."""

import copyreg
import functools
import io
import operator
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch.fx import GraphModule

from flyback import _torch
from flyback._core import AtenGraph
from flyback._importer import Call, Imported, Importer, graph_settings

_Step = tuple[str, tuple[Any, ...], dict[str, Any]]  # a method of AtenGraph, and its arguments


@dataclass(frozen=True)
class Recording:
    steps: list[_Step]
    calls: list[Call]
    constants: list[Any]
    cuda_device: int

    def replay(self) -> Imported:
        graph = AtenGraph()
        for method, args, kwargs in self.steps:
            getattr(graph, method)(*args, **kwargs)
        for name, value in graph_settings().items():  # a backward graph takes those of its first call
            setattr(graph, name, value)
        calls = [call._replace(function=_function_of(call.op)) if _is_op(call.op) else call for call in self.calls]
        return Imported(graph, calls, self.constants, self.cuda_device)


class _Recorder:
    """Stands in for an AtenGraph."""

    def __init__(self, graph: AtenGraph, steps: list[_Step]) -> None:
        vars(self).update(_graph=graph, _steps=steps)

    def __setattr__(self, name: str, value: Any) -> None:
        self._recording("__setattr__")(name, value)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._graph, name)
        return vars(self).setdefault(name, self._recording(name)) if callable(found) else found

    def _recording(self, name: str) -> Callable[..., Any]:
        method, steps = getattr(self._graph, name), self._steps

        def call(*args: Any, **kwargs: Any) -> Any:
            steps.append((name, args, kwargs))
            return method(*args, **kwargs)

        return call


def record(gm: GraphModule, example_inputs: Sequence[Any]) -> tuple[Imported, Recording]:
    graph = AtenGraph()
    steps: list[_Step] = []
    recorder: Any = _Recorder(graph, steps)
    imported = Importer(graph=recorder).run(gm, example_inputs)
    # An op's C function cannot be pickled, and its name leads back to it.
    calls = [
        call._replace(function=None if _is_op(call.op) else call.function, stack_trace=None)  # type: ignore[arg-type]
        for call in imported.calls
    ]
    rest = imported.constants, imported.cuda_device
    return Imported(graph, imported.calls, *rest), Recording(steps, calls, *rest)


def _is_op(name: str) -> bool:
    return name.startswith(("aten.", "prims."))


@functools.cache
def _function_of(op: str) -> Callable[..., Any]:
    return _torch.c_function_of(operator.attrgetter(op)(torch.ops))


def _refuse(value: Any) -> NoReturn:
    raise pickle.PicklingError(f"it holds a {type(value).__name__}, which means nothing in another process")


def dumps(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = pickle.Pickler(file, pickle.HIGHEST_PROTOCOL)
    pickler.dispatch_table = copyreg.dispatch_table | dict.fromkeys(_torch.types_of_one_process(), _refuse)
    pickler.dump(value)
    return file.getvalue()


def loads(stored: bytes) -> Any:
    """The cache is trusted as the user's own code is: it also holds the machine code of kernels."""
    return pickle.loads(stored)
