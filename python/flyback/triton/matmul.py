"""A persistent matrix product that moves its tiles by TMA, sized for Hopper. Importing this needs no Triton.

``out = a @ b`` in float16 or bfloat16, summed in float32. Each row must be contiguous and start on a multiple of 16
bytes, and N must be a multiple of 8. M and K may be anything from 1.
"""

import importlib
import os
from collections.abc import Sequence
from typing import Any

from flyback import _triton
from flyback._core import InputError
from flyback.triton import _export
from flyback.triton._declaration import Declaration, Descriptor, Tensor, Variant
from flyback.triton._expressions import cdiv, min, multiprocessors, symbols

__all__ = ["declaration", "export", "kernel"]

_DTYPES = ("float16", "bfloat16")
_ELEMENTS_IN_16_BYTES = 8
_LARGE_TILES = {"BLOCK_M": 128, "BLOCK_N": 256, "BLOCK_K": 64}
_SMALL_TILES = {"BLOCK_M": 64, "BLOCK_N": 128, "BLOCK_K": 64}


def declaration(*, dtype: Any = None, b_is_transposed: bool = False) -> Declaration:
    """The call ``(a, b) -> out``, for one `dtype` or by default for both.

    With `b_is_transposed`, ``b`` is [N, K] like a Linear's weight, and ``out = a @ b.T``.
    """
    dtypes = _DTYPES if dtype is None else (str(dtype).removeprefix("torch."),)
    if dtypes[0] not in _DTYPES:
        raise InputError(f"persistent_matmul takes float16 or bfloat16, not {dtype}")
    M, N, K, BLOCK_M, BLOCK_N, BLOCK_K = symbols("M N K BLOCK_M BLOCK_N BLOCK_K")
    a = Tensor("a", [M, K], [None, 1])
    b = Tensor("b", [N, K] if b_is_transposed else [K, N], [None, 1])
    out = Tensor("out", [M, N], [None, 1])
    tiles = cdiv(M, BLOCK_M) * cdiv(N, BLOCK_N)

    variants = []
    for name in dtypes:
        kind = {"IS_BFLOAT16": name == "bfloat16"}
        # Large tiles read less for each product, but must keep most of the GPU busy.
        variants.append(Variant(name, _LARGE_TILES | kind, warps=8, stages=3, when=[2 * tiles > multiprocessors]))
        variants.append(Variant(name, _SMALL_TILES | kind, warps=4, stages=4))
    return Declaration(
        inputs=[a, b],
        outputs=[out],
        arguments={
            "a": Descriptor(a, [BLOCK_M, BLOCK_K]),
            "b": Descriptor(b, [BLOCK_N, BLOCK_K] if b_is_transposed else [BLOCK_K, BLOCK_N]),
            "out": Descriptor(out, [BLOCK_M, BLOCK_N]),
            "M": M,
            "N": N,
            "K": K,
            "B_IS_TRANSPOSED": b_is_transposed,
        },
        grid=[min(multiprocessors, tiles)],
        when=[
            *(size >= 1 for size in (M, N, K)),
            N % _ELEMENTS_IN_16_BYTES == 0,  # TMA stores 16 bytes at a time, even past the end of a row.
            *(tensor.stride(0) % _ELEMENTS_IN_16_BYTES == 0 for tensor in (a, b, out)),
            *(tensor.stride(0) >= tensor.size(1) for tensor in (a, b, out)),
        ],
        variants=variants,
    )


def kernel() -> Any:
    """The ``@triton.jit`` function, written for the descriptors of the installed Triton."""
    if _triton.descriptor_api() is None:
        raise InputError(f"persistent_matmul needs host-side TMA descriptors, which Triton {_triton.version()} lacks")
    return importlib.import_module("flyback.triton._matmul_kernel").persistent_matmul


def export(
    path: str | os.PathLike[str],
    target: str | Sequence[str] | None = None,
    *,
    dtype: Any = None,
    b_is_transposed: bool = False,
) -> None:
    """``flyback.triton.export`` of `kernel` and `declaration`."""
    _export.export(kernel(), declaration(dtype=dtype, b_is_transposed=b_is_transposed), path, target)
