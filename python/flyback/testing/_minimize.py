"""Shrinks a graph that a backend gets wrong."""

import contextlib
import copy
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from flyback import _torch
from flyback._core import Error, InputError
from flyback.testing import _contract
from flyback.testing._assert_compiles import Comparison, _new_caller_of
from flyback.testing._minimize_case import Case, capture, snapshot, stand_in
from flyback.testing._minimize_script import backend_source, check_writable, function_of, script_of


def minimize(
    fn: Callable[..., Any],
    /,
    *args: Any,
    path: str | os.PathLike[str] = "minimized.py",
    backend: str | _torch.Compiler = "flyback",
    kwargs: Mapping[str, Any] | None = None,
    then: Iterable[Sequence[Any]] = (),
    exact: bool = False,
    grad: bool = False,
    dynamic: bool | None = False,
) -> Path:
    """Shrink a graph that compiles wrongly to the few ops that show the fault, and write them as a script.

    `fn` is a function, a module or a ``GraphModule``; with graph breaks, the first wrong graph is taken. Wrong means
    that ``assert_compiles`` would object to its values, strides, aliasing or writes, or that the backend raises an
    error where eager does not. Outputs and ops are removed, and intermediate values become inputs with the strides and
    offsets that they had, for as long as the same kind of failure remains and ``aot_eager`` does not share it. Each try
    is a compile: expect some tens of them, with progress on stderr. All runs are on copies of the arguments and the
    module.

    The script holds its own input values and needs only torch and flyback, unless the backend or a custom op that
    remains comes from elsewhere. It exits with an error while the fault is there, and with 0 once it is mended.
    Settings made outside `fn`, such as autocast, are not written to it. A fault that kills the process, or trips an
    assertion on a GPU, cannot be shrunk. If the search is interrupted, the smallest graph so far is written.

    path: where to write the script. It is also the result.
    backend: a backend's name, or a function at the top level of a module, as for ``torch.compile``.
    kwargs, then, exact, grad, dynamic: as for ``assert_compiles``.

    Raises ``flyback.InputError`` if nothing is wrong. An error that eager raises is passed on.
    """
    path, calls = Path(path), [args, *then]
    if not callable(fn):
        raise InputError(f"minimize needs a function or a module, not a {type(fn).__name__}")
    if not all(isinstance(call, (tuple, list)) for call in calls):
        raise InputError("`then` must hold tuples of arguments")
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write the script to {path}: it must name a file in a folder that exists")
    backend_source(backend)  # so that a backend which no script could find is refused before the search

    def run_traced(recorder: _torch.Compiler) -> None:
        original = _torch.original_callable(fn)
        traced = copy.deepcopy(original) if isinstance(original, torch.nn.Module) else original
        compiled = torch.compile(_new_caller_of(traced), backend=recorder, dynamic=dynamic)
        with torch.set_grad_enabled(grad):
            for call in calls:
                call_args, call_kwargs = _contract.copied((call, dict(kwargs or {})))
                compiled(*call_args, **call_kwargs)

    devices = sorted({tensor.device.index for tensor in _contract.tensors((calls, kwargs)) if tensor.is_cuda})
    with torch.random.fork_rng(devices):
        for case in capture(run_traced, grad=grad):
            if failure := _failure_of(case, backend, exact):
                search = _Search(case, failure, backend, exact)
                try:
                    search.shrink()
                finally:
                    path.write_text(search.script(), encoding="utf-8")
                return path

    whole = Comparison(fn, backend=_judged(backend), exact=exact, grad=grad, dynamic=dynamic, fullgraph=False)
    failure = _first_failure(lambda *call: whole.run(*call, **kwargs or {}), calls)
    if failure is None:
        raise InputError("there is nothing to minimize: the compiled function agrees with eager on these arguments")
    raise Error(f"the function fails as a whole, but none of its graphs does when compiled alone: {failure.message}")


@dataclass(frozen=True)
class _Failure:
    """Failures of one kind are equal."""

    kind: str
    message: str = field(compare=False)


def _judged(backend: str | _torch.Compiler) -> str | _torch.Compiler | None:
    return None if backend == "flyback" else backend


def _first_failure(run: Callable[..., Any], calls: Iterable[Sequence[Any]]) -> _Failure | None:
    try:
        for call in calls:
            run(*call)
    except _contract.Mismatch as mismatch:
        return None if mismatch.aspect == "plan" else _Failure(mismatch.aspect, str(mismatch))
    except Exception as error:
        if cause := _torch.error_of_backend(error):
            message = f"{type(cause).__name__}: {cause}".strip().splitlines()[0]
            # The first words tell errors of one class apart. Later ones tend to name sizes and nodes, which change.
            return _Failure(" ".join(re.findall(r"[A-Za-z]+", message)[:4]), message)
    return None


def _failure_of(case: Case, backend: str | _torch.Compiler, exact: bool) -> _Failure | None:
    """Raises if no script could hold the case, or if eager refuses it."""
    check_writable(case.calls)
    fn = function_of(case)
    with torch.set_grad_enabled(case.grad):
        outputs = [fn(*snapshot(call)) for call in case.calls]
    if case.grad and not any(tensor.requires_grad for tensor in _contract.tensors(outputs)):
        return _failure_of(replace(case, grad=False), backend, exact)
    comparison = Comparison(fn, backend=_judged(backend), exact=exact, grad=case.grad, dynamic=case.dynamic)
    return _first_failure(comparison.run, case.calls)


class _Search:
    """Delta debugging: tries to do without runs of parts, from long ones down to single parts, until none can go."""

    def __init__(self, case: Case, failure: _Failure, backend: str | _torch.Compiler, exact: bool) -> None:
        self._case, self._failure, self._backend, self._exact = case, failure, backend, exact
        self._ops_at_first = len(case.ops)
        self._is_in_tracing = _failure_of(case, "aot_eager", exact) == failure

    def shrink(self) -> None:
        while True:
            before = self._case
            self._remove_runs(lambda case: list(range(len(case.calls))), Case.without_calls)
            if self._case.grad:
                self._try(lambda: replace(self._case, grad=False))
            if self._case.dynamic and len(self._case.calls) == 1:
                self._try(lambda: replace(self._case, dynamic=False).without_ops(()))
            self._remove_runs(lambda case: case.outputs, Case.without_outputs)
            self._remove_runs(lambda case: case.ops, Case.without_ops)
            self._remove_runs(lambda case: list(filter(stand_in, case.ops)), Case.bypassing)
            if self._case is before:
                return

    def script(self) -> str:
        lines = [
            f"{len(self._case.ops)} of a graph's {self._ops_at_first} ops, which fail on PyTorch {torch.__version__}:",
            f"  {self._failure.message}",
            *(["aot_eager fails alike, so the fault is in PyTorch's tracing."] if self._is_in_tracing else []),
        ]
        return script_of(self._case, "\n".join(lines), self._backend, {"exact": self._exact})

    def _remove_runs(self, parts_of: Callable[[Case], list[Any]], remove: Callable[[Case, list[Any]], Case]) -> None:
        length = len(parts_of(self._case))
        while length:
            length = (length + 1) // 2
            end = len(parts_of(self._case))  # From the back: what follows a fault only hides it.
            while end > 0:
                start = max(end - length, 0)
                self._try(functools.partial(remove, self._case, parts_of(self._case)[start:end]))
                end = min(start, len(parts_of(self._case)))
            if length == 1:
                return

    def _try(self, make: Callable[[], Case]) -> None:
        with contextlib.suppress(Exception):  # Many a cut gives a program that eager refuses.
            case = make()
            if not (case.ops and case.calls):
                return
            failure = _failure_of(case, self._backend, self._exact)
            if failure != self._failure or failure is None:
                return
            if self._is_in_tracing or _failure_of(case, "aot_eager", self._exact) != failure:
                self._case, self._failure = case, failure
                print(f"minimize: {len(case.ops)} of {self._ops_at_first} ops left", file=sys.stderr)
