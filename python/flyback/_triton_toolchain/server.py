"""The process that pays Triton's one-time costs and forks the workers, and the workers themselves.

Its input is a socket, on which each message asks for a worker. TMPDIR is its own folder, which it removes.
"""

import contextlib
import faulthandler
import gc
import linecache
import multiprocessing
import os
import shutil
import socket
import sys
import tempfile
import types
from multiprocessing.connection import Connection, wait
from pathlib import Path

from flyback import _triton
from flyback._core import DType, Error, Parameter, ParameterKind, ToolchainError, TritonBinary
from flyback._triton_toolchain.messages import Job, Setup, Source, dumps, loads

_IDLE_SECONDS = 60
_WARM_UP = """\
import triton
import triton.language as tl
from triton.language.extra import libdevice


@triton.jit
def warm_up(values):
    tl.store(values, libdevice.exp(tl.load(values)))
"""


def serve() -> None:
    folder = Path(os.environ["TMPDIR"])
    try:
        requests = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        _prepare(loads((folder / "setup").read_bytes()))
        _fork_on_demand(requests)
    finally:
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()
        shutil.rmtree(folder, ignore_errors=True)


def _prepare(setup: Setup) -> None:
    faulthandler.enable()
    sys.modules["torch"] = None  # type: ignore[assignment]  # importing it would take seconds
    if _triton.identity() != setup.triton:
        raise ToolchainError(f"a new process finds Triton {_triton.identity()}, and not {setup.triton}")
    _triton.skip_hashing_itself()
    import flyback.triton

    vars(flyback.triton)["helpers"] = _module_of("flyback.triton.helpers", setup.helpers)
    with contextlib.suppress(Error):  # a real build will say what is wrong
        _build(Job(Source("warm_up", _WARM_UP, [("values", Parameter(ParameterKind.Pointer, DType.Float32), ())]), 90))
    gc.collect()  # ends the threads of MLIR's context, which a fork would wait for
    gc.freeze()


def _fork_on_demand(requests: socket.socket) -> None:
    while True:
        if not wait([requests], _IDLE_SECONDS):
            if multiprocessing.active_children():
                continue
            return
        message, descriptors, _, _ = socket.recv_fds(requests, 1, 2)
        if not message:  # the user's process has ended
            return
        multiprocessing.get_context("fork").Process(target=_work, args=(requests, *descriptors)).start()
        for descriptor in descriptors:
            os.close(descriptor)


def _work(requests: socket.socket, channel: int, log: int) -> None:
    requests.close()
    os.set_inheritable(channel, False)  # or ptxas would keep it open after a crash
    for stream in (1, 2):
        os.dup2(log, stream)
    connection = Connection(channel)
    with contextlib.suppress(ConnectionError, EOFError):
        while connection.poll(_IDLE_SECONDS):
            job = loads(connection.recv_bytes())
            os.ftruncate(log, 0)
            os.lseek(log, 0, os.SEEK_SET)
            connection.send_bytes(b"")
            answer: TritonBinary | str
            try:
                answer = _build(job)
            except Exception as error:
                answer = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            sys.stdout.flush()
            connection.send_bytes(dumps(answer))


def _module_of(name: str, text: str) -> types.ModuleType:
    """From no file, since a kernel's asserts would hold the file's path. Triton reads the text from linecache."""
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path = name.replace(".", "/") + ".py"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    exec(compile(text, path, "exec", dont_inherit=True), vars(module))
    return module


def _build(job: Job) -> TritonBinary:
    source = job.source
    kernel = vars(_module_of("flyback_kernel", source.text)).get(source.name)
    if kernel is None:
        raise ToolchainError(f"the module has no function {source.name}")
    arguments = {
        name: _triton.Descriptor(parameter, tuple(block)) if parameter.kind == ParameterKind.Map else parameter
        for name, parameter, block in source.formals
    }
    options = {
        "num_warps": source.warps,
        "num_stages": source.stages,
        "debug": source.asserts,
        # The adapter drops those of these that a Triton lacks.
        "enable_fp_fusion": False,
        "enable_reflect_ftz": False,
        "sanitize_overflow": False,
    }
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TRITON_CACHE_DIR"] = cache
        return _triton.build(kernel, arguments, options, job.capability)
