"""The few ops that PyTorch breaks into simpler ones for flyback.

Tracing a decomposition is slow, and many change an op's strides or rounding, so common ops are lowered in C++ instead.
"""

import functools
from typing import Any

import torch

from flyback import _schemas, _torch

_CANDIDATES = (
    "upsample_nearest1d",
    "upsample_nearest2d",
    "upsample_nearest3d",
    "_upsample_nearest_exact1d",
    "_upsample_nearest_exact2d",
    "_upsample_nearest_exact3d",
    "upsample_linear1d",
    "upsample_bilinear2d",
    "upsample_trilinear3d",
)


@functools.cache
def decompositions() -> dict[Any, Any]:
    table = _torch.get_decompositions([getattr(torch.ops.aten, name).default for name in _CANDIDATES])
    unlowered = {op: function for op, function in table.items() if str(op) not in _schemas.LOWERED_OPS}
    return unlowered | {torch.ops.aten.native_dropout.default: _dropout_on_cpu}


def _dropout_on_cpu(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """As eager's dropout goes there. Only the draw is left to PyTorch, and a kernel can write its result over that."""
    if not (x.is_cpu and x.is_floating_point() and train and isinstance(p, float) and 0 < p < 1):
        return NotImplemented
    if not _torch.is_known_contiguous(x):  # the draws are made in the order of memory
        return NotImplemented
    kept = torch.ops.aten.bernoulli.p(x, 1 - p)
    return x * (kept / (1 - p)), kept != 0
