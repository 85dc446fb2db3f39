"""Cases are compiled side by side, in several processes, and then timed one at a time on a quiet GPU."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import isolation
import probes
import torch
from results import Row
from turns import in_turns, on_gpu

from templates.cases import SIDES, TUNED_SIDES, Case, all_cases

_ROUNDS = 7
_PATIENCE = 1800  # seconds


def _compiled(fn: Callable[..., Any], side: str) -> Callable[..., Any]:
    settings = SIDES[side]
    return fn if settings is None else torch.compile(fn, dynamic=False, fullgraph=True, **settings)


class _Contest:
    """A case whose sides are compiled and checked."""

    def __init__(self, case: Case, with_tuned: bool) -> None:
        torch.manual_seed(0)
        fn, self._sets = case.build()
        self._sides = {side: _compiled(fn, side) for side in case.sides if with_tuned or side not in TUNED_SIDES}
        expected = None
        for side, compiled in self._sides.items():
            got = compiled(*self._sets[0]).float()
            expected = got if expected is None else expected
            if not (got - expected).norm() <= 0.02 * expected.norm():
                raise RuntimeError(f"{side} gives a wrong result")

    def time(self) -> Row:
        rounds = {side: on_gpu(functools.partial(self._call, fn)) for side, fn in self._sides.items()}
        figures = in_turns(rounds, _ROUNDS)
        return {
            "backends": {side: {"us": round(each["us"] / len(self._sets), 3)} for side, each in figures.items()},
            "bytes": sum(tensor.nbytes for tensor in self._sets[0]),
        }

    def _call(self, fn: Callable[..., Any]) -> list[torch.Tensor]:
        return [fn(*arguments) for arguments in self._sets]


def _failure(error: Exception) -> Row:
    return {"backends": {}, "error": f"{type(error).__name__}: {error}"[:500]}


def _work(with_tuned: bool, scratch: Path, names: Any, barrier: Any, lock: Any, rows: Any) -> None:
    """Compiles cases until none is left, waits for the other workers to do so, and then times its own."""
    isolation.take_turns_tuning(scratch / "tuning.lock")
    cases, contests = all_cases(), {}
    # Cases share their functions' code, and all stay compiled.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = len(cases) * len(SIDES)
    for name in iter(names.get, None):
        try:
            contests[name] = _Contest(cases[name], with_tuned)
            torch.cuda.empty_cache()
        except Exception as error:
            rows.put((name, _failure(error)))
    barrier.wait(_PATIENCE)
    with lock:
        for name in list(contests):
            try:
                row = contests.pop(name).time() | {"machine": _machine()}
                if name.startswith("streaming"):
                    row["copy_bytes_per_s"] = probes.copy_rate("cuda")
            except Exception as error:
                row = _failure(error)
            rows.put((name, row))
    barrier.wait(_PATIENCE)  # a process that ends would disturb the GPU


@functools.cache
def _machine() -> probes.Figures:
    return probes.describe_machine("cuda")


def measure(names: list[str], jobs: int, with_tuned: bool, scratch: Path) -> Iterator[tuple[str, Row]]:
    """This process must not have started CUDA."""
    context = multiprocessing.get_context("fork")
    jobs = min(jobs, len(names))
    waiting, rows = context.Queue(), context.Queue()
    for name in [*names, *[None] * jobs]:
        waiting.put(name)
    shared = with_tuned, scratch, waiting, context.Barrier(jobs), context.Lock(), rows
    workers = [context.Process(target=_work, args=shared) for _ in range(jobs)]
    try:
        for worker in workers:
            worker.start()
        for _ in names:
            while rows.empty():
                if any(worker.exitcode for worker in workers):
                    raise SystemExit("a worker has died")
                time.sleep(0.1)
            yield rows.get()
    finally:
        for worker in workers:
            worker.kill()
