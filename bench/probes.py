"""Instruments: each takes one kind of figure from a call, or from the machine."""

import gc
import importlib.metadata
import itertools
import os
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

Call = Callable[[], Any]
Figures = dict[str, Any]

_COUNTED_CALLS = 10
_TOP_KERNELS = 25


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


def seconds_per_call(call: Call, calls: int, device: str) -> float:
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def peak_memory(call: Call, device: str) -> Figures:
    """The most that PyTorch's allocator holds during one call: in all, and above what it held before."""
    gc.collect()
    if device == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        above = torch.cuda.max_memory_allocated() - before
    else:
        before, above = _live_cpu_bytes(), _peak_cpu_growth(call)
    return {"peak_bytes": before + above, "peak_above_bytes": above}


def _live_cpu_bytes() -> int:
    tensors = (t for t in gc.get_objects() if type(t) in (torch.Tensor, torch.nn.Parameter))
    storages = (t.untyped_storage() for t in tensors if t.is_cpu and t.layout == torch.strided)
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def _peak_cpu_growth(call: Call) -> int:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    profiler: Any = trace.profiler
    changes = sorted(
        (e for e in profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return max(itertools.accumulate((e.nbytes() for e in changes), initial=0))


def flyback_counts(call: Call) -> Figures:
    """How far each of flyback's counters moves in a call."""
    stats = importlib.import_module("flyback").stats
    before = dict(stats())
    for _ in range(_COUNTED_CALLS):
        call()
    return {"stats": {key: (count - before[key]) / _COUNTED_CALLS for key, count in stats().items()}}


def gpu_work(call: Call) -> Figures:
    """Launches in a call (copies and fills too) and their summed time. It slows this process's later launches."""
    seconds_per_call(call, 3, "cuda")
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        seconds_per_call(call, _COUNTED_CALLS, "cuda")
    times_us = defaultdict(list)
    for event in trace.events() or []:
        if event.device_type.name == "CUDA":
            times_us[event.name].append(event.device_time)
    kernels: list[Figures] = [
        {"name": name[:200], "launches": len(times) / _COUNTED_CALLS, "us": round(sum(times) / _COUNTED_CALLS, 2)}
        for name, times in times_us.items()
    ]
    return {
        "launches": round(sum(kernel["launches"] for kernel in kernels), 1),
        "kernel_us": round(sum(kernel["us"] for kernel in kernels), 2),
        "top_kernels": sorted(kernels, key=lambda kernel: -kernel["us"])[:_TOP_KERNELS],
    }


def copy_rate(device: str) -> float:
    """Bytes read plus bytes written in a second, for a copy far larger than the caches."""
    source = torch.rand(2**28 if device == "cuda" else 2**26, device=device)
    target = source.clone()
    times = [seconds_per_call(lambda: target.copy_(source), 20 if device == "cuda" else 1, device) for _ in range(7)]
    return 2 * source.nbytes / statistics.median(times)


def describe_machine(device: str) -> Figures:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    for package in ("triton", "transformers", "flyback"):
        for distribution in importlib.metadata.distributions(name=package):
            versions.setdefault(package, distribution.version)
    return {
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "cpu": next(names, platform.machine()),
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "versions": versions,
    }
