"""Checks and times what `prepare` left in the work folder."""

import contextlib
import json
import math
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from probes import Figures
from results import Rows

from bundles import suite, toolchain
from bundles.entrant import Entrant

_STARTS = {"cpu": 3, "cuda": 1}
_ROUND_SECONDS = {"cpu": 0.1, "cuda": 0.02}
_NO_WARM_UP_SECONDS = 0.05  # a request this long hides the cost of waking the process
_TOLERANCES = {"float32": 1e-3, "bfloat16": 5e-2}
_REQUESTS = {suite.DECODE: "decode", suite.SMALL_KERNEL: "launch"}


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def _read(path: Path, dtype: str) -> torch.Tensor:
    return torch.frombuffer(bytearray(path.read_bytes()), dtype=getattr(torch, dtype))


class _Side:
    """One side of a workload. An error is kept in the row that met it, and the next row starts a new process."""

    def __init__(self, work: suite.Work, workload: str, name: str) -> None:
        self.name = name
        self._work, self._workload = work, workload
        self._folder = work.folder / workload
        self._entrant: Entrant | None = None
        self._counts: dict[str, int] = {}  # of calls in a round
        self._warm_ups: dict[str, int] = {}
        self._rounds_us: dict[str, list[float]] = {}
        traced = work.read(workload, "trace")
        self._cases = traced.get("cases", {})
        exported = {} if name == suite.BARE else work.read(workload, name)
        failed = next((step for step in (traced, work.read("harness", name), exported) if "error" in step), None)
        self.figures: dict[str, Figures] = {row: dict(failed or {}) for row in suite.batches(workload, work.device)}
        self._first_row = suite.first_row(workload)
        self.figures[self._first_row] = exported | self.figures[self._first_row]

    def start(self) -> None:
        """Times several starts, and checks every row's results in the last of those processes."""
        for row in self._sound_rows():
            with self._recording(row):
                if row == self._first_row:
                    self._time_starts(row)
                self.figures[row]["relative_error"] = self._check(row)

    def calibrate(self, row: str) -> None:
        if row in self._sound_rows():
            with self._recording(row):
                self._bind(self._cases[row]["calls"][0])
                count = suite.DECODED_TOKENS if self._workload == suite.DECODE else 1
                while (seconds := self._time(count) * count) < _ROUND_SECONDS[self._work.device] / 2:
                    if self._workload == suite.DECODE:
                        break
                    count *= 2
                self._counts[row] = count
                self._warm_ups[row] = math.ceil(count / 4) if seconds / count < _NO_WARM_UP_SECONDS else 0

    def time_round(self, row: str) -> None:
        if row in self._sound_rows():
            with self._recording(row):
                if self._warm_ups[row]:
                    self._time(self._warm_ups[row])
                self._rounds_us.setdefault(row, []).append(self._time(self._counts[row]) * 1e6)

    def conclude(self, row: str) -> None:
        """Checks again, as later calls may take another path, such as a replay."""
        if row not in self._sound_rows():
            return
        with self._recording(row):
            figures = self.figures[row]
            figures["relative_error"] = max(figures["relative_error"], self._check(row))
            low, median, high = (round(us, 3) for us in statistics.quantiles(self._rounds_us[row], n=4))
            figures |= {"us": median, "us_quartiles": [low, high]}
            if self._work.device == "cpu":
                entrant = self._running()
                figures |= {"peak_bytes": entrant.peak_bytes(), "library_bytes": entrant.library_bytes()}
                if self.name == suite.FLYBACK:
                    figures["planned_bytes"] = int(entrant.ask("planned"))

    def close(self) -> None:
        if self._entrant:
            self._entrant.close()
        self._entrant = None

    def _sound_rows(self) -> list[str]:
        return [row for row, figures in self.figures.items() if "error" not in figures]

    @contextlib.contextmanager
    def _recording(self, row: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.figures[row]["error"] = f"measure: {error}"
            self.close()

    def _running(self) -> Entrant:
        self._entrant = self._entrant or Entrant(self._work, self._workload, self.name)
        return self._entrant

    def _time(self, count: int) -> float:
        return self._running().ask(f"{_REQUESTS.get(self._workload, 'latency')} {count}")

    def _bind(self, inputs: list[Figures]) -> None:
        words = ["bind"]
        for tensor in inputs:
            words += [_quoted(self._folder / tensor["file"]), tensor["dtype"], len(tensor["sizes"]), *tensor["sizes"]]
        self._running().ask(" ".join(map(str, words)))

    def _time_starts(self, row: str) -> None:
        ready, answered = [], []
        for _ in range(_STARTS[self._work.device]):
            self.close()
            entrant = self._running()
            ready.append(time.perf_counter() - entrant.started)
            self._bind(self._cases[row]["calls"][0])
            entrant.ask("call")
            answered.append(time.perf_counter() - entrant.started)
        if self._work.device == "cpu":  # on a GPU, every program starts at once
            for key, runs in [("ready_s", ready), ("first_result_s", answered)]:
                self.figures[row][key] = round(statistics.median(runs), 4)

    def _check(self, row: str) -> float:
        case, path = self._cases[row], self._folder / f"{self.name}.output.bin"
        dtype = case["want"]["dtype"]
        worst = 0.0
        wanted = _read(self._folder / case["want"]["file"], dtype).chunk(len(case["calls"]))
        for inputs, want in zip(case["calls"], wanted, strict=True):
            self._bind(inputs)
            self._running().ask("call")
            self._running().ask(f"save {_quoted(path)}")
            got = _read(path, dtype)
            if len(got) != len(want):
                raise ValueError(f"wrong result: {len(got)} elements, not {len(want)}")
            pairs = list(zip(got.split(2**18), want.split(2**18), strict=True))
            distance = math.hypot(*(torch.dist(g.float(), w.float()).item() for g, w in pairs))
            error = distance / math.hypot(*(w.float().norm().item() for _, w in pairs))
            if not error < _TOLERANCES[dtype]:
                raise ValueError(f"wrong result: a relative error of {error:.1e}")
            worst = max(worst, error)
        return worst


def _time_rows(work: suite.Work, workload: str, sides: list[_Side], rounds: int) -> Rows:
    traced = work.read(workload, "trace")
    rows = {}
    for row in suite.batches(workload, work.device):
        for side in sides:
            side.calibrate(row)
        for index in range(rounds):
            for side in sides[:: -1 if index % 2 else 1]:
                side.time_round(row)
        with ThreadPoolExecutor(len(sides)) as pool:
            list(pool.map(_Side.conclude, sides, [row] * len(sides)))
        rows[row] = {key: traced[key] for key in ("trace_s", "weight_bytes") if key in traced}
        rows[row] |= {"rounds": rounds, "backends": {side.name: side.figures[row] for side in sides}}
    return rows


def _runtime_size() -> Rows:
    try:
        figures: Figures = {"stripped_bytes": toolchain.stripped_runtime_bytes()}
    except Exception as error:
        figures = {"error": f"measure: {error}"}
    return {suite.RUNTIME: {"backends": {suite.FLYBACK: figures}}}


def measure(work: suite.Work, names: list[str], rounds: int) -> Iterator[Rows]:
    """Gives each workload's rows as they are finished."""
    if work.device == "cpu":
        yield _runtime_size()
    # Starts are timed on the CPU, so there each has the machine to itself.
    for wave in [names] if work.device == "cuda" else [[name] for name in names]:
        workloads = {name: [_Side(work, name, side) for side in suite.sides(name)] for name in wave}
        everyone = [side for sides in workloads.values() for side in sides]
        with ThreadPoolExecutor(len(everyone) if work.device == "cuda" else 1) as pool:
            try:
                list(pool.map(_Side.start, everyone))
                for name, sides in workloads.items():
                    yield _time_rows(work, name, sides, rounds)
            finally:
                list(pool.map(_Side.close, everyone))
