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
    return {op: function for op, function in table.items() if str(op) not in _schemas.LOWERED_OPS}
