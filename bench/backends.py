"""The ways a workload is compiled, and which of them each workload gets."""

from collections.abc import Callable
from typing import Any

import torch
import workloads

REDUCE_OVERHEAD = "inductor-reduce-overhead"
MAX_AUTOTUNE = "inductor-max-autotune"
TUNED = "flyback-max-autotune"
COMBOS = "inductor-combos"
DYNAMIC = "flyback-dynamic"
TRITON = "flyback-triton"
WARM = "flyback-warm"  # in a new process, on the caches that a cold compile left
DYNAMO_ALONE = "dynamo-eager"


def _do_nothing(graph: torch.fx.GraphModule, inputs: list[torch.Tensor]) -> Callable[..., Any]:
    """A backend that leaves only Dynamo's own cost in a call."""
    result = graph(*inputs)
    return lambda *_: result


_VARIANTS: dict[str, dict[str, Any]] = {
    REDUCE_OVERHEAD: {"backend": "inductor", "mode": "reduce-overhead"},
    COMBOS: {"backend": "inductor", "options": {"combo_kernels": True}},
    DYNAMIC: {"backend": "flyback", "dynamic": True},
    TRITON: {"backend": "flyback", "options": {"codegen": "triton"}},
    MAX_AUTOTUNE: {"backend": "inductor", "mode": "max-autotune"},
    TUNED: {"backend": "flyback", "mode": "max-autotune"},
    WARM: {"backend": "flyback"},
    DYNAMO_ALONE: {"backend": "eager"},
    "nothing": {"backend": _do_nothing},
}


def compiled(fn: Callable[..., Any], backend: str, dynamic: bool | None = False) -> Callable[..., Any]:
    if backend == "eager":
        return fn
    settings: dict[str, Any] = {"backend": backend, "dynamic": dynamic} | _VARIANTS.get(backend, {})
    return torch.compile(fn, **settings)


def timed_on(name: str, device: str, chosen: list[str]) -> list[str]:
    """The chosen backends, and those of their variants that a target names for this workload."""
    gpu_peers = device == "cuda" and {"inductor", "flyback"} <= set(chosen)
    wanted = {
        REDUCE_OVERHEAD: gpu_peers and name in workloads.models(1) + workloads.DECODE,
        COMBOS: gpu_peers and name == "many_rand",
        DYNAMIC: "flyback" in chosen and name in workloads.LARGE,
        "nothing": name == "tiny_call",
    }
    return list(dict.fromkeys([*chosen, *(variant for variant, is_wanted in wanted.items() if is_wanted)]))
