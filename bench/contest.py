"""The order of a measurement: which processes a workload gets, what may overlap, and what runs alone."""

import dataclasses
import itertools
import os
import shutil
import statistics
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import backends
import workers
import workloads
from probes import Figures
from workers import Failure, Lead, Worker

_STEADY_TIMEOUT_SHARE = 0.2  # of the time that a compile may take, for requests that compile nothing
_COMPILES_IN_GENERATE = 6
_EAGER_STEPS_AT_ONCE = 4  # each may take 15 GB


@dataclass(frozen=True)
class Settings:
    device: str
    backends: list[str]
    jobs: int
    rounds: int
    compiles: int
    timeout: float
    times_compiles: bool
    profile: bool
    verbose: bool
    cut_off: float | None = None


@dataclass
class _Entry:
    """One backend on one workload."""

    name: str
    backend: str
    worker: Worker
    figures: Figures = field(default_factory=dict)


Outcome = tuple[str, dict[str, Figures]]  # a workload's name, and its figures by backend


def _outcome(name: str, entries: list[_Entry]) -> Outcome:
    return name, {entry.backend: entry.figures for entry in entries if entry.name == name}


def _orders(entries: list[_Entry]) -> Iterator[list[_Entry]]:
    """Every rotation, forwards and then backwards, so that even a few rounds put each backend in each place."""
    rotations = [entries[first:] + entries[:first] for first in range(len(entries))]
    return itertools.cycle(rotations + [order[::-1] for order in rotations])


def _with_median_first_calls(runs: list[list[_Entry]]) -> list[_Entry]:
    """The last run's entries, with any run's error."""
    for repeats in zip(*runs, strict=True):
        times = [entry.figures.pop("first_s") for entry in repeats if "first_s" in entry.figures]
        last = repeats[-1]
        if times and last.backend != "eager":
            last.figures |= {"first_s": statistics.median(times), "first_s_runs": times}
        last.figures |= next((entry.figures for entry in repeats if "error" in entry.figures), {})
    return runs[-1]


class Contest:
    """Workers are forked from this process, so it must never use CUDA, OpenMP or a compiler."""

    def __init__(self, settings: Settings, scratch: Path) -> None:
        self._settings = settings
        self._scratch = scratch
        self._serials = itertools.count()
        self._workers: list[Worker] = []
        self._disk_is_warm = False
        # That module fixes the folder of Inductor's CPU headers on import, and forked workers would share it.
        header_folder_fixed = settings.device == "cpu" and "torch._inductor.codecache" in sys.modules
        self._start_method = "spawn" if header_folder_fixed else "fork"

    def describe(self) -> Figures:
        """The machine and its copy rate. Falls back on spawning, should an import have made forks useless."""
        for method in dict.fromkeys([self._start_method, "spawn"]):
            self._start_method = method
            entry = _Entry("", "", self._start())
            self._ask([entry], "describe", builds=True)
            self.close()
            if "error" not in entry.figures:
                return entry.figures | {"start_method": self._start_method}
        raise SystemExit(f"cannot measure on {self._settings.device}: {entry.figures['error']}")

    def run_kernels(self, names: list[str]) -> Iterator[Outcome]:
        """All backends share a process and its inputs. A second process, on the same caches, is profiled."""
        timed: Worker | None = None
        profiled: Worker | None = None
        caches = self._scratch / "kernels"
        if self._settings.jobs > 1 and len(names) > 1:
            self._fill_caches(names, caches)
        for name in names:
            timed = timed if timed and not timed.lost else self._start(caches)
            entries = [_Entry(name, backend, timed) for backend in self._timed_on(name)]
            self._ask(entries, "load", builds=True)
            self._ask(entries, "compile", builds=True)
            self._measure(entries)
            if self._settings.profile:
                profiled = profiled if profiled and not profiled.lost else self._start(caches)
                self._profile([dataclasses.replace(e, worker=profiled) for e in entries if e.backend != "nothing"])
            for entry in entries:
                entry.figures.pop("first_s", None)  # not from a fresh process
            self._disk_is_warm = True
            yield _outcome(name, entries)
        self.close()

    def run_models(self, names: list[str]) -> Iterator[Outcome]:
        """Each compile gets a fresh process. Models go in waves, as many as the cores can build at once."""
        if names:
            self._read_compilers_from_disk()
        size = max(self._settings.jobs, len(os.sched_getaffinity(0)) // 3 if self._settings.device == "cuda" else 1)
        for start in range(0, len(names), size):
            wave = names[start : start + size]
            entries = self._compile_repeatedly(wave)
            timed = [entry for entry in entries if entry.backend in self._timed_on(entry.name)]
            for name in wave:
                self._measure([entry for entry in timed if entry.name == name])
                yield _outcome(name, entries)
            if self._settings.profile:
                self._ask(timed, "start_profiler", jobs=len(timed), builds=True, vital=False)
                for name in wave:
                    self._profile([entry for entry in timed if entry.name == name])
                    yield _outcome(name, entries)
            if self._settings.times_compiles and "flyback" in self._settings.backends:
                entries += self._start_warm(
                    [e for e in entries if e.backend == "flyback" and not workloads.trains(e.name)]
                )
                yield from (_outcome(name, entries) for name in wave)
            self.close()

    def run_generation(self, names: list[str]) -> Iterator[Outcome]:
        """Each backend gets a fresh process and empty caches."""
        if names:
            self._read_compilers_from_disk()
        for wave in [names] if self._settings.jobs > 1 else [[name] for name in names]:
            entries = [_Entry(name, backend, self._start()) for name in wave for backend in self._settings.backends]
            self._ask(entries, "load_generation", jobs=len(entries), builds=True)
            ours = frozenset(index for index, entry in enumerate(entries) if entry.backend == "flyback")
            at_once = self._settings.jobs >= len(entries) and not any("error" in entry.figures for entry in entries)
            lead = Lead(ours, self._settings.cut_off) if self._settings.cut_off and ours and at_once else None
            self._ask(entries, "generate", self._settings.jobs, builds=True, patience=_COMPILES_IN_GENERATE, lead=lead)
            for entry in entries:
                if "unfinished_after_s" in entry.figures:
                    entry.figures |= {"generate_s": round(entry.figures.pop("unfinished_after_s"), 2), "cut_off": True}
            yield from (_outcome(name, entries) for name in wave)
            self.close()

    def close(self) -> None:
        """Ends every worker and removes its caches."""
        self._end_workers()
        for worker in self._workers:
            shutil.rmtree(worker.caches, ignore_errors=True)
        self._workers.clear()

    def _end_workers(self) -> None:
        for worker in self._workers:
            worker.kill()
        for worker in self._workers:
            worker.close()

    def _timed_on(self, name: str) -> list[str]:
        return backends.timed_on(name, self._settings.device, self._settings.backends)

    def _fill_caches(self, names: list[str], caches: Path) -> None:
        """Compiles on every core what will be timed alone. What fails here fails again there, and is reported then."""
        pool = [self._start(caches) for _ in range(min(len(names), len(os.sched_getaffinity(0))))]
        entries = [
            _Entry(name, backend, worker)
            for name, worker in zip(names, itertools.cycle(pool))
            for backend in self._timed_on(name)
            if backend not in ("eager", "nothing")
        ]
        self._ask(entries, "fill_caches", jobs=len(pool), builds=True)
        self._end_workers()
        for choice in caches.rglob("*.best_config"):  # Inductor chose these on a busy GPU, so let it choose again
            choice.unlink()

    def _start_warm(self, cold: list[_Entry]) -> list[_Entry]:
        """First calls in new processes: flyback's on the caches that it filled, and that of Dynamo alone."""
        runs = []
        for _ in range(self._settings.compiles):
            self._end_workers()
            ours = [_Entry(entry.name, backends.WARM, self._start(entry.worker.caches)) for entry in cold]
            theirs = [_Entry(entry.name, backends.DYNAMO_ALONE, self._start()) for entry in cold]
            self._ask(ours + theirs, "load", jobs=2 * len(cold), builds=True)
            for entries in (ours, theirs):
                self._ask(entries, "compile", jobs=self._settings.jobs, builds=True)
            runs.append(ours + theirs)
        return _with_median_first_calls(runs)

    def _start(self, caches: Path | None = None) -> Worker:
        own = self._scratch / str(next(self._serials))
        log = None if self._settings.verbose else own.with_suffix(".log")
        self._workers.append(Worker(self._start_method, self._settings.device, caches or own, log))
        return self._workers[-1]

    def _read_compilers_from_disk(self) -> None:
        """A small compile that is thrown away, so that no backend's first model pays for a cold disk."""
        if self._disk_is_warm or not self._settings.times_compiles:
            return
        self._disk_is_warm = True
        entries = [_Entry("tiny_call", backend, self._start()) for backend in ["aot_eager", *self._settings.backends]]
        for command in ("load", "compile"):
            self._ask(entries, command, jobs=len(entries), builds=True)
        self.close()

    def _compile_repeatedly(self, names: list[str]) -> list[_Entry]:
        runs = []
        for _ in range(self._settings.compiles):
            self.close()
            runs.append(self._compile_afresh(names))
        return _with_median_first_calls(runs)

    def _compile_afresh(self, names: list[str]) -> list[_Entry]:
        baseline = ["aot_eager"] if self._settings.times_compiles and self._settings.backends != ["eager"] else []
        entries = []
        for name in names:
            started: dict[str, Worker] = {}
            for backend in dict.fromkeys(baseline + self._timed_on(name)):
                if backend == "eager" and baseline:  # it compiles nothing, so it needs no process of its own
                    started[backend] = started["aot_eager"]
                elif backend == backends.REDUCE_OVERHEAD and "inductor" in started:  # its kernels are the same
                    started[backend] = self._start(started["inductor"].caches)
                else:
                    started[backend] = self._start()
            entries += [_Entry(name, backend, worker) for backend, worker in started.items()]
        is_large = any(workloads.trains(name) and "_b1_" not in name for name in names)
        at_once = _EAGER_STEPS_AT_ONCE if is_large else len(entries)
        self._ask(entries, "load", jobs=at_once, builds=True)
        # One at a time if they are timed, so that no backend's compilers slow another's.
        turns = [[e for e in entries if e.backend == backend] for backend in dict.fromkeys(e.backend for e in entries)]
        for turn in turns if self._settings.times_compiles else [entries]:
            self._ask(turn, "compile", jobs=self._settings.jobs, builds=True)
        steps = [entry for entry in entries if workloads.trains(entry.name) and entry.backend != "aot_eager"]
        self._ask(steps, "add_update", jobs=self._settings.jobs * (1 if is_large else 2), builds=True)
        for entry in entries:
            if entry.backend == backends.REDUCE_OVERHEAD or not self._settings.times_compiles:
                entry.figures.pop("first_s", None)
        return entries

    def _measure(self, entries: list[_Entry]) -> None:
        self._ask(entries, "calibrate")
        rounds_us: dict[str, list[float]] = {entry.backend: [] for entry in entries}
        for order in itertools.islice(_orders(entries), self._settings.rounds):
            self._ask(order, "time_round")
            for entry in entries:
                if "us" in entry.figures:
                    rounds_us[entry.backend].append(entry.figures.pop("us"))
        for entry in entries:
            if "error" not in entry.figures:
                low, median, high = (round(us, 3) for us in statistics.quantiles(rounds_us[entry.backend], n=4))
                entry.figures |= {"us": median, "us_quartiles": [low, high]}
        self._ask([entry for entry in entries if entry.backend in ("flyback", backends.TRITON)], "count", vital=False)
        self._ask(entries, "memory", vital=False)
        self._ask([entry for entry in entries if entry.backend == "flyback"], "time_update", vital=False)
        self._ask(entries, "rest", vital=False)

    def _profile(self, entries: list[_Entry]) -> None:
        self._ask(entries, "profile", builds=True, vital=False)

    def _ask(
        self,
        entries: list[_Entry],
        command: str,
        jobs: int = 1,
        builds: bool = False,
        vital: bool = True,
        patience: int = 1,
        lead: Lead | None = None,
    ) -> None:
        """Adds the replies to the entries' figures. An entry that fails a vital request is asked nothing more."""
        entries = [entry for entry in entries if "error" not in entry.figures]
        timeout = self._settings.timeout * (patience if builds else _STEADY_TIMEOUT_SHARE)
        requests = [(entry.worker, (command, entry.name, entry.backend)) for entry in entries]
        for entry, reply in zip(entries, workers.ask(requests, jobs, timeout, builds, lead), strict=True):
            if isinstance(reply, Failure):
                key = "error" if vital else "warning"
                entry.figures.setdefault(key, f"{command}: {reply.summary}")
                entry.figures.setdefault(f"{key}_detail", reply.detail)
            else:
                entry.figures |= reply
