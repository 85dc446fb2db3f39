"""A coarse comparison with eager, so that a wrong result is never timed."""

import math

import torch

_CHUNK = 2**24  # elements widened to float64 at a time
_RANDOM_TOLERANCE = 0.25


def _norm(tensor: torch.Tensor) -> float:
    return math.hypot(*(chunk.double().norm().item() for chunk in tensor.reshape(-1).split(_CHUNK)))


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    chunks = zip(a.reshape(-1).split(_CHUNK), b.reshape(-1).split(_CHUNK), strict=True)
    return math.hypot(*((x.double() - y.double()).norm().item() for x, y in chunks))


@torch.no_grad()
def check(got: list[torch.Tensor], want: list[torch.Tensor], random: bool) -> float:
    """Gives the largest relative error, or raises. Random results can only be compared by their norms."""
    worst = 0.0
    for index, (g, w) in enumerate(zip(got, want, strict=True)):
        if (g.shape, g.dtype) != (w.shape, w.dtype):
            raise ValueError(f"wrong result: output {index} is {g.dtype} {g.shape}, not {w.dtype} {w.shape}")
        error = (abs(_norm(g) - _norm(w)) if random else _distance(g, w)) / _norm(w)
        tolerance = _RANDOM_TOLERANCE if random else 5e-2 if w.is_cuda else 1e-3
        if not error < tolerance:
            raise ValueError(f"wrong result: output {index} has a relative error of {error:.1e}")
        worst = max(worst, error)
    return worst


def poison(outputs: list[torch.Tensor]) -> None:
    """Spoils checked outputs: the next call reuses their memory, and must not pass by writing nothing."""
    for output in outputs:
        output.detach().fill_(math.nan)
