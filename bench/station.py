"""What a worker process does: holds one workload, and compiles and measures it under one backend or several."""

import gc
import importlib
import time
from typing import Any

import backends
import checks
import probes
import torch
import workloads
from generation import Generation
from probes import Call, Figures
from torch.utils._pytree import tree_leaves
from training import Stepper

_ROUND_SECONDS = {"cpu": 0.02, "cuda": 0.03}
_LEAST_CALLS = {"cpu": 1, "cuda": 4}  # on a GPU, enough for the host to run ahead as it does in a real loop
_NO_WARM_UP_SECONDS = 0.05  # a call this long hides the cost of waking the process


def _require_vector_code() -> None:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if not pick_vec_isa():  # Inductor then runs scalar code, without a word
        raise RuntimeError("Inductor could not build vector code here, so it is no fair peer")


class Station:
    """Each public method is a request: it takes a workload's name and a backend's, and gives figures."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._name = ""
        self._work: workloads.Work | None = None
        self._generation: Generation | None = None
        self._want: list[torch.Tensor] = []
        self._calls: dict[str, Call] = {}
        self._estimates: dict[str, float] = {}
        if device == "cuda":
            torch.set_num_threads(1)  # many workers build models at once, and no timed call uses these threads

    def describe(self, _name: str, _backend: str) -> Figures:
        return {"machine": probes.describe_machine(self._device), "copy_bytes_per_s": probes.copy_rate(self._device)}

    def load(self, name: str, backend: str) -> Figures:
        """Builds the workload and runs it in eager, which also pays for the start-up of PyTorch's libraries."""
        if name != self._name:
            if self._name:
                torch.compiler.reset()
            self._name, self._work, self._want, self._calls = "", None, [], {}
            gc.collect()
            if self._device == "cuda":
                torch.cuda.empty_cache()
            torch.set_grad_enabled(workloads.trains(name))
            self._work = workloads.build(name, self._device)
            self._want = [output.detach() for output in tree_leaves(self._bind("eager")())]
            self._name = name
        return self.rest(name, backend)

    def rest(self, name: str, _backend: str) -> Figures:
        """Gives back the memory of a training step, since several workers must fit."""
        if self._device == "cuda" and workloads.trains(name):
            torch.cuda.empty_cache()
        return {}

    def fill_caches(self, name: str, backend: str) -> Figures:
        """Compiles for another process, beside many that do the same."""
        from torch._inductor import config

        config.compile_threads = 1
        self.load(name, backend)
        self._bind(backend)()
        return {}

    def load_generation(self, name: str, _backend: str) -> Figures:
        self._generation = Generation(name, self._device)
        return {}

    def generate(self, _name: str, backend: str) -> Figures:
        assert self._generation
        figures = self._generation.run(backend)
        if backend == "inductor" and self._device == "cpu":
            _require_vector_code()
        return figures

    def compile(self, name: str, backend: str) -> Figures:
        """Times the first call. Later calls are checked too, as they may take another path, such as a replay."""
        gc.collect()
        probes.synchronize(self._device)
        start = time.perf_counter()
        call = self._bind(backend)
        result = call()
        probes.synchronize(self._device)
        first_s = time.perf_counter() - start
        if backend == "inductor" and self._device == "cpu":
            _require_vector_code()
        error = self._check(result, backend)
        del result
        for _ in range(4 if self._device == "cuda" else 1):
            error = max(error, self._check(call(), backend))
        self._calls[backend] = call
        self.rest(name, backend)
        figures: Figures = {"first_s": round(first_s, 3), "relative_error": error}
        if backend == backends.WARM:
            figures["graph_cache_hits"] = importlib.import_module("flyback").stats()["graph_cache_hits"]
        if self._work and not workloads.is_model(name):
            figures["least_bytes"] = sum(tensor.nbytes for tensor in (*self._work[1], *self._want))
        return figures

    def add_update(self, name: str, backend: str) -> Figures:
        """Makes a whole step of a compiled loss and its backward."""
        assert self._work
        call = self._calls[backend] = Stepper(vars(self._work[0])["model"], self._calls[backend], backend)
        for _ in range(5 if self._device == "cuda" else 2):
            self._check(call(), backend)
        return self.rest(name, backend)

    def calibrate(self, _name: str, backend: str) -> Figures:
        self._want = []  # every backend has been checked, and it must not count as memory in use
        call = self._calls[backend]
        probes.seconds_per_call(call, 3 if self._device == "cuda" else 1, self._device)
        self._estimates[backend] = probes.seconds_per_call(call, _LEAST_CALLS[self._device], self._device)
        return {}

    def time_round(self, _name: str, backend: str) -> Figures:
        call, estimate = self._calls[backend], self._estimates[backend]
        calls = max(_LEAST_CALLS[self._device], round(_ROUND_SECONDS[self._device] / estimate))
        if estimate < _NO_WARM_UP_SECONDS:
            probes.seconds_per_call(call, 1 + calls // 5, self._device)
        self._estimates[backend] = probes.seconds_per_call(call, calls, self._device)
        return {"us": self._estimates[backend] * 1e6}

    def count(self, _name: str, backend: str) -> Figures:
        return probes.flyback_counts(self._calls[backend])

    def memory(self, _name: str, backend: str) -> Figures:
        return probes.peak_memory(self._calls[backend], self._device)

    def time_update(self, _name: str, backend: str) -> Figures:
        stepper = self._calls[backend]
        return stepper.time_update(self._device) if isinstance(stepper, Stepper) else {}

    def start_profiler(self, _name: str, _backend: str) -> Figures:
        """Pays for the profiler's slow start, which many workers can do at once."""
        probes.gpu_work(lambda: torch.ones(1, device=self._device))
        return {}

    def profile(self, name: str, backend: str) -> Figures:
        self.load(name, backend)
        if backend not in self._calls:
            self.compile(name, backend)
        return probes.gpu_work(self._calls[backend])

    def _bind(self, backend: str) -> Call:
        assert self._work
        fn, args = self._work
        fn = backends.compiled(fn, backend)

        def train() -> Any:
            loss = fn(*args)
            loss.backward()
            return loss

        return train if torch.is_grad_enabled() else lambda: fn(*args)

    def _check(self, result: Any, backend: str) -> float:
        outputs = tree_leaves(result)
        error = checks.check(outputs, self._want, workloads.draws_random_numbers(self._name))
        if backend != "nothing":  # it gives the same tensor each time
            checks.poison(outputs)
        return error
