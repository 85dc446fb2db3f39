"""The source of the kernel behind ``flyback.triton.matmul``. Importing it imports Triton."""

# Triton would take annotations for types to compile with.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

import inspect

import triton
import triton.language as tl

from flyback import _triton
from flyback.triton.helpers import place_tile

_CAN_FLATTEN_LOOPS = tl.constexpr("flatten" in inspect.signature(tl.range).parameters)


@triton.jit
def persistent_matmul(
    a,
    b,
    out,
    M,
    N,
    K,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    IS_BFLOAT16: tl.constexpr,
    B_IS_TRANSPOSED: tl.constexpr,
):
    """``a``, ``b`` and ``out`` are descriptors, so TMA pads the ragged edges with zeros and clips the stores."""
    DTYPE: tl.constexpr = tl.bfloat16 if IS_BFLOAT16 else tl.float16
    # Unlike tl.cdiv, these cannot overflow.
    tiles_m, tiles_n, steps = (M - 1) // BLOCK_M + 1, (N - 1) // BLOCK_N + 1, (K - 1) // BLOCK_K + 1
    if _CAN_FLATTEN_LOOPS:  # The next tile's loads then overlap this tile's store.
        for tile in tl.range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0), flatten=True):
            _multiply_tile(a, b, out, tile, tiles_m, tiles_n, steps, BLOCK_M, BLOCK_N, BLOCK_K, DTYPE, B_IS_TRANSPOSED)
    else:
        for tile in range(tl.program_id(0), tiles_m * tiles_n, tl.num_programs(0)):
            _multiply_tile(a, b, out, tile, tiles_m, tiles_n, steps, BLOCK_M, BLOCK_N, BLOCK_K, DTYPE, B_IS_TRANSPOSED)


@triton.jit
def _multiply_tile(
    a,
    b,
    out,
    tile,
    tiles_m,
    tiles_n,
    steps,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    DTYPE: tl.constexpr,
    B_IS_TRANSPOSED: tl.constexpr,
):
    tile_m, tile_n = place_tile(tile, tiles_m, tiles_n)
    m, n = tile_m * BLOCK_M, tile_n * BLOCK_N
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
    for step in range(steps):
        k = step * BLOCK_K
        left = _load(a, m, k, BLOCK_M, BLOCK_K, DTYPE)
        if B_IS_TRANSPOSED:
            right = tl.trans(_load(b, n, k, BLOCK_N, BLOCK_K, DTYPE))
        else:
            right = _load(b, k, n, BLOCK_K, BLOCK_N, DTYPE)
        total = tl.dot(left, right, total)
    _store(out, m, n, total.to(DTYPE))


# Chosen here and not in the kernel, where Triton looks up names even in a branch that it drops.
if _triton.descriptor_api() == "stable":

    @triton.jit
    def _load(descriptor, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr):
        return descriptor.load([row, column])

    @triton.jit
    def _store(descriptor, row, column, block):
        descriptor.store([row, column], block)

else:

    @triton.jit
    def _load(descriptor, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr):
        return tl._experimental_descriptor_load(descriptor, [row, column], [ROWS, COLUMNS], DTYPE)

    @triton.jit
    def _store(descriptor, row, column, block):
        tl._experimental_descriptor_store(descriptor, block, [row, column])
