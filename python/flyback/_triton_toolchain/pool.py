"""The user's side of the processes that build kernels: a server, and the workers that it forks on demand.

Threads would not do: much of a build holds the GIL, LLVM may end its process, and Triton takes settings from the
environment. Nor would multiprocessing's pools, which either fork a process that has CUDA or import its __main__ again.
"""

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, Pipe, wait
from pathlib import Path
from typing import IO

from flyback import _core, _triton
from flyback._core import ToolchainError, TritonBinary
from flyback._triton_toolchain.messages import Job, Setup, dumps, loads

_SERVE = "import sys; sys.path[:] = sys.argv[1:]; from flyback._triton_toolchain.server import serve; serve()"
_LONGEST_LOG = 20_000  # bytes; a failed pass prints the whole module


def environment() -> dict[str, str]:
    """This process's, less whatever would steer a build."""
    kept = {name: value for name, value in os.environ.items() if not _triton.steers_builds(name)}
    return kept | _triton.SETTINGS_FOR_PRIVATE_BUILDS


def _text_of(log: IO[bytes]) -> str:
    size, half = os.fstat(log.fileno()).st_size, _LONGEST_LOG // 2
    if size <= _LONGEST_LOG:
        text = os.pread(log.fileno(), size, 0)
    else:
        text = os.pread(log.fileno(), half, 0) + b"\n[...]\n" + os.pread(log.fileno(), half, size - half)
    return text.decode(errors="backslashreplace").strip()


class _Worker:
    def __init__(self, server: socket.socket) -> None:
        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        self.connection, theirs = Pipe()
        with theirs, contextlib.suppress(ConnectionError):  # `accepts` finds out
            socket.send_fds(server, [b"w"], [theirs.fileno(), self.log.fileno()], socket.MSG_NOSIGNAL)

    def accepts(self, job: Job) -> bool:
        """False if it has ended, as an idle one does."""
        try:
            if self.connection.poll():
                return False
            self.connection.send_bytes(dumps(job))
            self.connection.recv_bytes()
        except (ConnectionError, EOFError):
            return False
        return True

    def result(self, job: Job) -> TritonBinary | ToolchainError:
        try:
            answer = loads(self.connection.recv_bytes())
        except (OSError, EOFError):
            answer = "the compiler crashed, or was killed"
        if isinstance(answer, TritonBinary):
            return answer
        what = f"Triton {_triton.version()} cannot build the generated kernel {job.source.name} for sm_{job.capability}"
        return ToolchainError("\n\n".join(filter(None, [f"{what}:", answer, _text_of(self.log), job.source.text])))

    def close(self) -> None:
        self.connection.close()
        self.log.close()


class _Server:
    def __init__(self, setup: Setup, variables: Mapping[str, str]) -> None:
        self.workers: list[_Worker] = []
        with contextlib.ExitStack() as on_failure:
            self._folder = tempfile.mkdtemp(prefix="flyback-triton-")
            on_failure.callback(shutil.rmtree, self._folder, ignore_errors=True)
            Path(self._folder, "setup").write_bytes(dumps(setup))
            self.log = on_failure.enter_context(tempfile.TemporaryFile())
            self.socket, theirs = map(on_failure.enter_context, socket.socketpair())
            for end in (self.socket, theirs):
                end.setblocking(True)  # whatever the default timeout
            folders = [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]
            self._process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, *folders],
                stdin=theirs.fileno(),
                stdout=self.log,
                stderr=self.log,
                env={**variables, "TMPDIR": self._folder},
                start_new_session=True,  # Ctrl-C is for the user's process to handle
            )
            theirs.close()
            on_failure.pop_all()

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def close(self) -> None:
        for worker in self.workers:
            worker.close()
        self.socket.close()
        self.log.close()

    def disown(self) -> None:
        """In a fork, where these processes belong to the parent."""
        self.close()
        self._process.returncode = 0

    def stop(self) -> None:
        if not self.has_ended():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self.close()
        shutil.rmtree(self._folder, ignore_errors=True)


class Pool:
    def __init__(self, setup: Setup, variables: Mapping[str, str]) -> None:
        self._setup, self._variables = setup, variables
        self._lock = threading.Lock()  # one batch at a time, since each may use every processor
        self._server: _Server | None = None
        atexit.register(self._stop)
        os.register_at_fork(after_in_child=self._disown)

    def start(self) -> None:
        with self._lock, contextlib.suppress(ToolchainError):  # a build will say so, if one is needed
            self._running_server()

    def build(self, jobs: Mapping[str, Job], keep: Callable[[str, TritonBinary], None]) -> None:
        """Gives `keep` each job's key and binary. After a failure no more builds start."""
        with self._lock:
            try:
                failure = self._build(jobs, keep)
            except BaseException:
                self._stop()
                raise
        if failure:
            raise failure

    def _build(self, jobs: Mapping[str, Job], keep: Callable[[str, TritonBinary], None]) -> ToolchainError | None:
        waiting = sorted(jobs, key=lambda key: len(jobs[key].source.text))  # the longest starts first
        processors = _core.usable_processors()
        busy: dict[Connection, tuple[_Worker, str]] = {}
        failure = None
        while busy or (waiting and not failure):
            if waiting and not failure and len(busy) < processors:
                key = waiting.pop()
                worker = self._worker_on(jobs[key], busy)
                busy[worker.connection] = worker, key
                continue
            ready = wait(list(busy))
            for connection in [each for each in busy if each in ready]:
                worker, key = busy.pop(connection)
                result = worker.result(jobs[key])
                if isinstance(result, TritonBinary):
                    keep(key, result)
                else:
                    failure = failure or result
        return failure

    def _worker_on(self, job: Job, busy: Mapping[Connection, object]) -> _Worker:
        # A second server takes over from one that ends just now, for having been idle.
        for is_last_try in (False, True):
            server = self._server if busy and self._server else self._running_server()
            for worker in [each for each in server.workers if each.connection not in busy]:
                if worker.accepts(job):
                    return worker
                server.workers.remove(worker)
                worker.close()
            server.workers.append(_Worker(server.socket))
            if server.workers[-1].accepts(job):
                return server.workers[-1]
            if busy or is_last_try:
                break
            self._stop()
        raise ToolchainError(f"the process that builds Triton kernels has ended:\n{_text_of(server.log)}")

    def _running_server(self) -> _Server:
        if self._server is None or self._server.has_ended():
            self._stop()
            try:
                self._server = _Server(self._setup, self._variables)
            except OSError as error:
                raise ToolchainError(f"cannot start the process that builds Triton kernels: {error}") from error
        return self._server

    def _stop(self) -> None:
        server, self._server = self._server, None
        if server:
            server.stop()

    def _disown(self) -> None:
        self._lock = threading.Lock()
        server, self._server = self._server, None
        if server:
            server.disown()
