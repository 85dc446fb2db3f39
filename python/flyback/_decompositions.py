"""The few ops that PyTorch breaks into simpler ones for flyback.

Tracing a decomposition is slow, and many change an op's strides or rounding, so common ops are lowered in C++ instead.
"""

import functools
import operator
from typing import Any

import torch

from flyback import _torch

_MANY_CLASSES = 1024

# Ops whose decompositions in PyTorch keep eager's values, strides and errors.
_LONG_TAIL = (
    "_chunk_cat.default",
    "_prelu_kernel_backward.default",
    "_weight_norm_interface.default",
    "block_diag.default",
    "glu_backward.default",
    "linalg_cross.default",
    "reflection_pad1d_backward.default",
    "reflection_pad2d_backward.default",
    "reflection_pad3d_backward.default",
    "renorm.default",
    "rot90.default",
    "tril_indices.default",
    "triu_indices.default",
    "unfold_backward.default",
)


@functools.cache
def decompositions(for_gpu: bool = False, for_training: bool = False) -> dict[Any, Any]:
    """With `for_gpu`, tensors on the CPU stand for a GPU's."""
    table = _torch.get_decompositions([operator.attrgetter(name)(torch.ops.aten) for name in _LONG_TAIL])
    table |= {_torch.log_softmax: _log_softmax_in_parts} if for_training else {}
    return table if for_gpu else table | {torch.ops.aten.native_dropout.default: _dropout_on_cpu}


def _log_softmax_in_parts(x: torch.Tensor, dim: int, half_to_float: bool) -> Any:
    """So that a loss can keep the logits and two numbers for each row, and need never write the whole result."""
    classes = _torch.as_traced(x.size(dim)) if x.dim() > 0 else 1
    if (classes or 0) < _MANY_CLASSES or not x.is_floating_point() or not _torch.is_known_contiguous(x):
        return NotImplemented
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    shifted = wide - wide.amax(dim, keepdim=True)
    result = shifted - shifted.exp().sum(dim, keepdim=True).log()
    return result if half_to_float else result.to(x.dtype)


def _dropout_on_cpu(x: torch.Tensor, p: float, train: bool | None) -> Any:
    """As eager's dropout goes there. Only the draw is left to PyTorch, and a kernel can write its result over that."""
    if not (x.is_cpu and x.is_floating_point() and train and isinstance(p, float) and 0 < p < 1):
        return NotImplemented
    if not _torch.is_known_contiguous(x):  # the draws are made in the order of memory
        return NotImplemented
    kept = torch.ops.aten.bernoulli.p(x, 1 - p)
    return x * (kept / (1 - p)), kept != 0
