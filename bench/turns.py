"""Times several sides of one piece of work, which take turns."""

import statistics
import time
from collections.abc import Callable

import torch
from probes import Call, Figures

_ROUNDS = 21
_HOST_CALLS = 400  # few enough that the launch queue never fills
_GRAPH_CALLS = 10

Round = Callable[[], float]  # gives the microseconds of one call


def in_turns(sides: dict[str, Round], rounds: int = _ROUNDS) -> dict[str, Figures]:
    times: dict[str, list[float]] = {side: [] for side in sides}
    for turn in range(rounds + 1):
        for side in list(sides)[:: 1 if turn % 2 else -1]:
            times[side].append(sides[side]())
    return {side: {"us": round(statistics.median(us[1:]), 3)} for side, us in times.items()}


def on_host(call: Call) -> Round:
    """The time until a call returns. The GPU is waited for off the clock."""

    def run() -> float:
        call()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(_HOST_CALLS):
            call()
        seconds = time.perf_counter() - start
        torch.cuda.synchronize()
        return seconds / _HOST_CALLS * 1e6

    return run


def on_gpu(call: Call) -> Round:
    """The time of its kernels, replayed from a CUDA graph so that the host does not count."""
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_GRAPH_CALLS):
            call()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def run() -> float:
        graph.replay()  # keeps the GPU busy while the timed one is queued
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / _GRAPH_CALLS * 1e3

    return run
