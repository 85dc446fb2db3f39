"""Fills the work folder. Each step runs in a process of its own, with empty caches, and may fail alone."""

import contextlib
import ctypes
import faulthandler
import gc
import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

import isolation
from probes import Figures

from bundles import exporting, suite, toolchain, tracing

_PR_SET_PDEATHSIG = 1
_DETAIL_CHARACTERS = 3000


@dataclass(frozen=True)
class _Step:
    subject: str
    name: str
    function: Callable[[str, suite.Work], Figures]
    argument: str


def _perform(step: _Step, work: suite.Work, record: Path) -> None:
    os.setsid()  # so that one signal reaches the compilers that it starts
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    with record.with_suffix(".log").open("w") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    faulthandler.enable()
    isolation.keep_caches_in(record.with_suffix(".caches"))
    try:
        figures = step.function(step.argument, work)
    except Exception as error:
        summary = " ".join(f"prepare: {type(error).__name__}: {error}".split())[:400]
        figures = {"error": summary, "error_detail": traceback.format_exc()[-_DETAIL_CHARACTERS:]}
    record.write_text(json.dumps(figures))
    os._exit(0)  # without waiting for a pool of compilers


class _Steps:
    """Steps are forked from this process, so it must not have used CUDA, OpenMP or Inductor."""

    def __init__(self, work: suite.Work, timeout: float) -> None:
        self._work = work
        self._start = time.monotonic()
        self._deadline = self._start + timeout
        self._running: dict[Any, _Step] = {}
        self.succeeded = True

    def start(self, step: _Step, jobs: int) -> None:
        """Waits until fewer than `jobs` are running."""
        self.drain(jobs - 1)
        record = self._work.record(step.subject, step.name)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        shutil.rmtree(record.with_suffix(".caches"), ignore_errors=True)
        sys.stdout.flush()
        process = multiprocessing.get_context("fork").Process(target=_perform, args=(step, self._work, record))
        process.start()
        self._running[process] = step

    def drain(self, down_to: int = 0) -> None:
        while len(self._running) > down_to:
            # A sentinel stays open while a compiler that inherited it lives, hence the short wait.
            wait([process.sentinel for process in self._running], 0.1)
            for process in list(self._running):
                if not process.is_alive():
                    self._finish(process, f"the process died with exit code {process.exitcode}")
                elif time.monotonic() > self._deadline:
                    self._finish(process, "out of time")

    def close(self) -> None:
        for process in list(self._running):
            self._finish(process, "interrupted")

    def _finish(self, process: Any, reason: str) -> None:
        step = self._running.pop(process)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # it may not lead a group yet
        record = self._work.record(step.subject, step.name)
        shutil.rmtree(record.with_suffix(".caches"), ignore_errors=True)
        if not record.exists():
            log = record.with_suffix(".log")
            detail = log.read_text(errors="replace")[-_DETAIL_CHARACTERS:] if log.exists() else ""
            record.write_text(json.dumps({"error": f"prepare: {reason}", "error_detail": detail}))
        figures = self._work.read(step.subject, step.name)
        self.succeeded &= "error" not in figures
        seconds = figures.get("export_s", figures.get("trace_s"))
        outcome = figures.get("error") or ("done" if seconds is None else f"{seconds:.1f}s")
        print(f"{time.monotonic() - self._start:4.0f}s {step.subject} {step.name}: {outcome}", flush=True)


def _import_for_steps() -> None:
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # asking whether there is a GPU must not start CUDA
    import torch._dynamo  # noqa: F401
    import transformers

    for name in ("GPT2Model", "BertModel", "ViTModel", "ResNetModel"):
        getattr(transformers, name)
    gc.freeze()


def _export(side: str, jobs: int) -> Callable[[str, suite.Work], Figures]:
    export = exporting.with_flyback if side == suite.FLYBACK else exporting.with_aotinductor
    return lambda name, work: export(name, work) | {"jobs": jobs}


def prepare(work: suite.Work, names: list[str], only: str | None, jobs: int, timeout: float) -> bool:
    """With `only`, redoes that side and keeps the traced programs. `jobs` is how many exports run at once."""
    if work.device == "cuda":
        toolchain.find_cuda_toolkit()
    pairs = [(name, side) for name in names for side in suite.sides(name) if only in (None, side)]
    cores = len(os.sched_getaffinity(0))
    steps = _Steps(work, timeout)
    try:
        for side in dict.fromkeys(side for _, side in pairs):
            steps.start(_Step("harness", side, toolchain.build_harness, side), jobs=3)
        _import_for_steps()
        for name in names:
            if not only or "error" in work.read(name, "trace"):
                steps.start(_Step(name, "trace", tracing.trace, name), cores)
        steps.drain()
        traced = [name for name in names if "error" not in work.read(name, "trace")]
        exports = [(name, side) for name, side in pairs if side != suite.BARE and name in traced]
        exports.sort(key=lambda pair: pair[1] != suite.PEER)  # the longest first
        jobs = min(jobs, len(exports))
        for name, side in exports:
            steps.start(_Step(name, side, _export(side, jobs), name), jobs)
        steps.drain()
    finally:
        steps.close()
    return steps.succeeded
