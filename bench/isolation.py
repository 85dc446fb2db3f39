"""Keeps caches, page faults and other processes out of a process's measurements."""

import ctypes
import fcntl
import os
import tempfile
from pathlib import Path
from typing import Any

# Inductor keeps its precompiled headers under TMPDIR, and the CUDA driver its JIT output under CUDA_CACHE_PATH.
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FLYBACK_CACHE_DIR", "CUDA_CACHE_PATH", "TMPDIR")


def keep_caches_in(folder: Path) -> None:
    for variable in _CACHE_VARIABLES:
        path = folder / variable.lower()
        path.mkdir(parents=True, exist_ok=True)
        os.environ[variable] = str(path)
    tempfile.tempdir = None  # tempfile remembers the old TMPDIR otherwise


def take_turns_tuning(lock: Path) -> None:
    """Has Inductor time its candidates only while no other process with this lock times its own."""
    from torch._inductor.runtime.benchmarking import benchmarker

    def in_turn(*args: Any, **kwargs: Any) -> Any:
        with lock.open("w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            return type(benchmarker).benchmark_gpu(benchmarker, *args, **kwargs)

    benchmarker.benchmark_gpu = in_turn  # type: ignore[method-assign]


def keep_freed_memory() -> None:
    """Has glibc keep what is freed, or page faults on each large output hide a CPU kernel's own time."""
    m_trim_threshold, m_mmap_max = -1, -4
    libc = ctypes.CDLL(None)
    libc.mallopt(m_trim_threshold, 2**31 - 1)
    libc.mallopt(m_mmap_max, 0)
