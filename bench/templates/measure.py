"""Cases are compiled side by side, in a process each, and then timed one at a time on a quiet GPU."""

import functools
import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any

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
    def __init__(self, case: Case) -> None:
        torch.compiler.reset()
        torch.manual_seed(0)
        self._fn, self._sets = case.build()
        self._expected: torch.Tensor | None = None
        self._calls: dict[str, Callable[[], Any]] = {}

    def enter(self, side: str) -> None:
        fn = _compiled(self._fn, side)
        got = fn(*self._sets[0]).float()
        if self._expected is None:
            self._expected = got
        if not (got - self._expected).norm() <= 0.02 * self._expected.norm():
            raise RuntimeError(f"{side} gives a wrong result")
        self._calls[side] = lambda: [fn(*arguments) for arguments in self._sets]

    def time(self) -> Row:
        figures = in_turns({side: on_gpu(call) for side, call in self._calls.items()}, _ROUNDS)
        return {
            "backends": {side: {"us": round(each["us"] / len(self._sets), 3)} for side, each in figures.items()},
            "bytes": sum(tensor.nbytes for tensor in self._sets[0]),
        }


def _work(names: list[str | None], with_tuned: bool, barrier: Any, lock: Any, rows: Any) -> None:
    """One name for each wave. Every worker meets the barrier twice in each, whatever fails."""
    cases = all_cases()
    for name in names:
        contest, row = None, {}
        try:
            if name:
                contest = _Contest(cases[name])
                for side in (side for side in cases[name].sides if side not in TUNED_SIDES):
                    contest.enter(side)
                torch.cuda.synchronize()
        except Exception as error:
            contest, row = None, {"backends": {}, "error": f"{type(error).__name__}: {error}"[:500]}
        barrier.wait(_PATIENCE)
        with lock:
            try:
                if name and contest:
                    for side in (side for side in cases[name].sides if side in TUNED_SIDES and with_tuned):
                        contest.enter(side)
                    row = contest.time() | {"machine": _machine()}
                    if name.startswith("streaming"):
                        row["copy_bytes_per_s"] = probes.copy_rate("cuda")
            except Exception as error:
                row = {"backends": {}, "error": f"{type(error).__name__}: {error}"[:500]}
        if name:
            rows.put((name, row))
        barrier.wait(_PATIENCE)
        del contest
        torch.cuda.empty_cache()


@functools.cache
def _machine() -> probes.Figures:
    return probes.describe_machine("cuda")


def measure(names: list[str], jobs: int, with_tuned: bool) -> Iterator[tuple[str, Row]]:
    """This process must not have started CUDA."""
    context = multiprocessing.get_context("fork")
    jobs = min(jobs, len(names))
    padded: list[str | None] = [*names, *[None] * (-len(names) % jobs)]
    shared = context.Barrier(jobs), context.Lock(), context.Queue()
    workers = [context.Process(target=_work, args=(padded[k::jobs], with_tuned, *shared)) for k in range(jobs)]
    try:
        for worker in workers:
            worker.start()
        for _ in names:
            while shared[-1].empty():
                if any(worker.exitcode for worker in workers):
                    raise SystemExit("a worker has died")
                time.sleep(0.1)
            yield shared[-1].get()
    finally:
        for worker in workers:
            worker.kill()
