"""One side's C++ program on one workload. harness/main.cpp lists the requests."""

import contextlib
import os
import re
import select
import signal
import subprocess
import time
from pathlib import Path

from bundles import suite, toolchain

_TIMEOUT_SECONDS = {"cpu": 60, "cuda": 20}


class Entrant:
    """Between requests it is stopped, so that its OpenMP threads take no core from the other side."""

    def __init__(self, work: suite.Work, workload: str, side: str) -> None:
        self._timeout = _TIMEOUT_SECONDS[work.device]
        self._log = work.folder / workload / f"{side}.run.log"
        command = [work.harness(side), work.model(workload, side), work.device]
        environment = toolchain.harness_environment(side, work)
        with self._log.open("w") as log:
            self.started = time.perf_counter()
            self._process = subprocess.Popen(
                command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
            )
        self._answer()

    def ask(self, request: str) -> float:
        assert self._process.stdin
        self._process.send_signal(signal.SIGCONT)
        with contextlib.suppress(BrokenPipeError):  # its death is found out below
            self._process.stdin.write(f"{request}\n".encode())
        return self._answer()

    def peak_bytes(self) -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", self._read_proc("status"))[0])

    def library_bytes(self) -> int:
        """The size of the shared libraries that it has loaded, less the one that AOTInductor made of the model."""
        files = set(re.findall(r" (/.*\.so[.\d]*)$", self._read_proc("maps"), re.MULTILINE))
        return sum(os.path.getsize(file) for file in files if not file.endswith(".wrapper.so"))

    def close(self) -> None:
        """Lets it end by itself if it will, since AOTInductor's loader then removes what it unpacked."""
        self._process.send_signal(signal.SIGCONT)
        try:
            self._process.communicate(timeout=5)
        except subprocess.TimeoutExpired:
            self._process.kill()

    def _read_proc(self, name: str) -> str:
        return Path(f"/proc/{self._process.pid}/{name}").read_text()

    def _answer(self) -> float:
        assert self._process.stdout
        while select.select([self._process.stdout], [], [], self._timeout)[0]:
            line = self._process.stdout.readline()
            if line.startswith(b"= "):
                self._process.send_signal(signal.SIGSTOP)
                return float(line[2:])
            if not line:
                message = " ".join(self._log.read_text(errors="replace").split())[:600]
                raise RuntimeError(f"exit code {self._process.wait()}: {message}")
        self._process.kill()
        raise RuntimeError(f"no answer in {self._timeout} s")
