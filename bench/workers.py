"""Worker processes that run only while they answer a request, and whose failures come back as values."""

import contextlib
import ctypes
import faulthandler
import math
import multiprocessing
import os
import signal
import sys
import time
import traceback
from collections.abc import Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import isolation
import probes
from probes import Figures
from station import Station

_PR_SET_PDEATHSIG = 1
_DETAIL_CHARACTERS = 4000


@dataclass(frozen=True)
class Failure:
    summary: str
    detail: str = ""
    fatal: bool = True  # the process is of no further use


@dataclass(frozen=True)
class Lead:
    """Once these requests are answered, the others have until `factor` times as long has passed."""

    requests: frozenset[int]
    factor: float


def _serve(connection: Connection, device: str, caches: Path, log: Path | None) -> None:
    os.setsid()  # so that one signal reaches the compilers that a backend starts
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if log:
        with log.open("a") as file:
            os.dup2(file.fileno(), 1)
            os.dup2(file.fileno(), 2)
    faulthandler.enable()
    isolation.keep_caches_in(caches)
    isolation.keep_freed_memory()
    os.environ["TEARDOWN_CUPTI"] = "0"  # restarting the profiler's library can crash beside CUDA graphs
    station = Station(device)
    while True:
        command, name, backend = connection.recv()
        try:
            reply = getattr(station, command)(name, backend)
            probes.synchronize(device)
        except Exception as error:
            summary = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            reply = Failure(summary, traceback.format_exc()[-_DETAIL_CHARACTERS:], fatal=not _still_works(device))
        connection.send(reply)


def _still_works(device: str) -> bool:
    """A fault on the GPU fails every later call in the process."""
    try:
        probes.synchronize(device)
    except Exception:
        return False
    return True


class Worker:
    """Between requests it is stopped, so that neither its OpenMP threads nor its compilers take a core."""

    def __init__(self, start_method: str, device: str, caches: Path, log: Path | None) -> None:
        context: Any = multiprocessing.get_context(start_method)
        self.caches = caches
        self.lost: Failure | None = None
        self.connection, theirs = context.Pipe()
        self._log = log
        self._process = context.Process(target=_serve, args=(theirs, device, caches, log))
        sys.stdout.flush()
        self._process.start()
        theirs.close()

    def send(self, message: tuple[str, str, str], with_children: bool) -> None:
        with contextlib.suppress(OSError):  # a dead worker is found out by receive
            (os.killpg if with_children else os.kill)(self._process.pid, signal.SIGCONT)
        with contextlib.suppress(OSError):
            self.connection.send(message)

    def receive(self) -> Figures | Failure:
        try:
            reply: Figures | Failure = self.connection.recv()
        except (EOFError, OSError):
            self._process.join(5)
            return self.give_up(f"the worker died with exit code {self._process.exitcode}")
        self._signal_group(signal.SIGSTOP)
        if isinstance(reply, Failure) and reply.fatal:
            self.give_up(reply.summary)
        return reply

    def give_up(self, reason: str) -> Failure:
        self.close()
        self.lost = Failure(f"lost with its process: {reason}")
        output = self._log.read_text(errors="replace") if self._log and self._log.exists() else ""
        return Failure(reason, output[-_DETAIL_CHARACTERS:])

    def kill(self) -> None:
        if not self.connection.closed:
            self.connection.close()
            self._signal_group(signal.SIGKILL)
            self._process.kill()  # it may not lead a group yet

    def close(self) -> None:
        self.kill()
        self._process.join(20)

    def _signal_group(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


def ask(
    requests: Sequence[tuple[Worker, tuple[str, str, str]]],
    jobs: int,
    timeout: float,
    with_children: bool,
    lead: Lead | None = None,
) -> list[Figures | Failure]:
    """Sends the requests, `jobs` at a time. Unless with_children, what a worker has started stays stopped.

    With a `lead`, all must start at once, and one that is cut off answers with the seconds that it had had.
    """
    start, cutoff = time.monotonic(), math.inf
    replies: dict[int, Figures | Failure] = {}
    waiting = dict(enumerate(requests))
    running: dict[Worker, tuple[int, float]] = {}
    while waiting or running:
        for index, (worker, message) in list(waiting.items()):
            if worker.lost:
                replies[index] = worker.lost
            elif len(running) < jobs and worker not in running:
                worker.send(message, with_children)
                running[worker] = index, time.monotonic() + timeout
            else:
                continue
            del waiting[index]
        if running:
            first_deadline = min(cutoff, *(deadline for _, deadline in running.values()))
            wait([worker.connection for worker in running], max(0, first_deadline - time.monotonic()))
        for worker, (index, deadline) in list(running.items()):
            if worker.connection.poll():
                replies[index] = worker.receive()
            elif time.monotonic() >= deadline:
                replies[index] = worker.give_up(f"no answer in {timeout:g} s")
            elif time.monotonic() >= cutoff:
                replies[index] = {"unfinished_after_s": cutoff - start}
                worker.give_up("it was far behind")
            else:
                continue
            del running[worker]
        if lead and cutoff == math.inf and lead.requests <= replies.keys():
            cutoff = start + lead.factor * (time.monotonic() - start)
    return [replies[index] for index in range(len(requests))]
