"""The optimizer's part in a `_train` workload, and the tables of those workloads."""

import statistics
from typing import Any

import backends
import probes
import results
import tables
import targets
import torch
import workloads
from probes import Call, Figures
from results import Row, Rows, figure

_RATE = 1e-7  # so that the loss stays where eager's first one was
_ROUNDS, _CALLS = 7, 5


class Stepper:
    """AdamW, compiled by the backend. In eager it is PyTorch's fused kernel."""

    def __init__(self, model: torch.nn.Module, gradients: Call, backend: str) -> None:
        self._parameters, self._gradients = list(model.parameters()), gradients
        kind: dict[str, Any] = {"fused": True} if backend == "eager" else {}
        self._optimizer = torch.optim.AdamW(self._parameters, _RATE, **kind)
        self._update = backends.compiled(self._optimizer.step, backend)
        self._optimizer.zero_grad()

    def __call__(self) -> Any:
        loss = self._gradients()
        self._update()
        self._optimizer.zero_grad()
        return loss

    def time_update(self, device: str) -> Figures:
        """Beside `fused=True`, on the same parameters and gradients."""
        self._gradients()
        sides = {"update_us": self._update, "fused_us": torch.optim.AdamW(self._parameters, _RATE, fused=True).step}
        rounds = [
            {side: probes.seconds_per_call(it, _CALLS, device) for side, it in sides.items()}
            for _ in range(_ROUNDS + 1)
        ]
        self._optimizer.zero_grad()
        return {side: round(statistics.median(times[side] for times in rounds[1:]) * 1e6, 1) for side in sides}


def _over_fused(row: Row) -> float | None:
    return results.ratio(figure(row, "flyback", "fused_us"), figure(row, "flyback", "update_us"))


def _peak_share(row: Row) -> float | None:
    return results.share(row, "peak_bytes")


def verdicts(device: str, rows: Rows) -> str:
    def values(measure: Any) -> targets.Values:
        return targets.values_of(rows, workloads.training_on(device), measure)

    speeds = values(results.speedup)
    return tables.markdown(
        [
            targets.mean("A step, geometric mean of speed over Inductor's", speeds, 1.1 if device == "cuda" else 1),
            targets.each("Each of those", speeds, 0.97, at_most=False),
            targets.each("Peak memory, share of Inductor's", values(_peak_share), 1, at_most=True),
            targets.each("Compile time, share of Inductor's", values(results.compile_share), 1 / 8, at_most=True),
            targets.each("AdamW alone, speed over `fused=True`", values(_over_fused), 1, at_most=False),
        ]
    )


def details(rows: Rows) -> str:
    peers = ("inductor", "flyback")
    return tables.markdown(
        [
            {"workload": name}
            | {f"{side} ms": tables.show(figure(row, side, "us"), scale=1e-3) for side in ("eager", *peers)}
            | {"vs inductor": tables.show(results.speedup(row), "{:.2f}x")}
            | {f"{side} MiB": tables.show(figure(row, side, "peak_bytes"), "{:.0f}", 2**-20) for side in peers}
            | {f"{side} own s": tables.show(results.compile_seconds(row, side), "{:.1f}") for side in peers}
            | {"own share": tables.show(results.compile_share(row)), "jobs": str(row["jobs"])}
            | {"AdamW ms": tables.show(figure(row, "flyback", "update_us"), scale=1e-3)}
            | {"vs fused": tables.show(_over_fused(row), "{:.2f}x")}
            for name, row in rows.items()
            if workloads.trains(name)
        ]
    )
