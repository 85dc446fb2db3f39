"""What is measured, and the work folder that `prepare` fills for `measure`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

MODELS = ["distilgpt2", "bert", "vit", "resnet18"]
DECODE, SMALL_KERNEL = "decode", "small_kernel"
WORKLOADS = [*MODELS, DECODE, SMALL_KERNEL]
RUNTIME = "runtime"  # the row that holds the library's size

FLYBACK, PEER, BARE = "flyback", "aotinductor", "bare"

DECODED_TOKENS = 32
_BATCHES = {"cpu": [1], "cuda": [1, 16]}


def sides(workload: str) -> list[str]:
    return [BARE if workload == SMALL_KERNEL else PEER, FLYBACK]


def batches(workload: str, device: str) -> dict[str, int]:
    """A workload's rows, by name. The first also holds what is measured once, such as the time to export."""
    return {f"{workload}_b{batch}": batch for batch in _BATCHES[device]} if workload in MODELS else {workload: 1}


def first_row(workload: str) -> str:
    return next(iter(batches(workload, "cpu")))


@dataclass(frozen=True)
class Work:
    folder: Path
    device: str
    tiny: bool

    def harness(self, side: str) -> Path:
        return self.folder / "harness" / side

    def program(self, workload: str) -> Path:
        return self.folder / workload / "program.pt2"

    def model(self, workload: str, side: str) -> Path:
        return self.folder / workload / ("package.pt2" if side == PEER else "model.flyback")

    def record(self, subject: str, step: str) -> Path:
        """Where a step of `prepare` leaves its figures or its error. Its log lies beside it."""
        return self.folder / subject / f"{step}.json"

    def read(self, subject: str, step: str) -> dict[str, Any]:
        path = self.record(subject, step)
        return json.loads(path.read_text()) if path.exists() else {"error": f"prepare: no {subject}/{step}"}
