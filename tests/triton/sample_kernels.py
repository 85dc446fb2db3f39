"""Small kernels that between them take every kind of argument."""

import triton
import triton.language as tl

from flyback import _triton

make_descriptor = getattr(tl, "make_tensor_descriptor", getattr(tl, "_experimental_make_tensor_descriptor", None))


@triton.jit
def double(x, bias, out, stride, n, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = 2 * tl.load(x + index * stride, mask=index < n)
    if bias is not None:
        value += tl.load(bias)
    tl.store(out + index, value, mask=index < n)


@triton.jit
def store_scalars(out, flag: tl.int1, half: tl.float16, narrow, long: tl.int64, single, wide, precise: tl.float64):
    tl.store(out + 0, tl.where(flag, 10, 20).to(tl.float64))
    tl.store(out + 1, half.to(tl.float32).to(tl.float64))
    tl.store(out + 2, narrow.to(tl.float64))
    tl.store(out + 3, long.to(tl.float64))
    tl.store(out + 4, single.to(tl.float64))
    tl.store(out + 5, wide.to(tl.float64))
    tl.store(out + 6, precise)


@triton.jit
def add_rare_types(e4m3, e5m2, u8, u16, u32, keep, out):
    index = tl.arange(0, 512)
    total = tl.load(e4m3 + index).to(tl.float32) + tl.load(e5m2 + index).to(tl.float32)
    total += tl.load(u8 + index).to(tl.float32) + tl.load(u16 + index).to(tl.float32)
    total += (tl.load(u32 + index) >> 24).to(tl.float32)
    tl.store(out + index, tl.where(tl.load(keep + index), total, 0.0))


@triton.jit
def add_pair(pair, layout, out, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    inside = index < layout[0]
    first = tl.load(pair[0] + index * layout[1][0], mask=inside)
    tl.store(out + index, first + tl.load(pair[1] + index * layout[1][1], mask=inside), mask=inside)


@triton.jit
def number_programs(x, out):
    index = (tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)) * tl.num_programs(2) + tl.program_id(2)
    tl.store(out + index, tl.load(x + index) + index)


@triton.jit
def multiply_tile(a, b, out, K, SIDE: tl.constexpr, STEP: tl.constexpr):
    side, step = tl.arange(0, SIDE), tl.arange(0, STEP)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for k in range(0, K, STEP):
        left = tl.load(a + side[:, None] * K + (k + step)[None, :])
        total += tl.dot(left, tl.load(b + (k + step)[:, None] * SIDE + side[None, :]))
    tl.store(out + side[:, None] * SIDE + side[None, :], total)


if _triton.descriptor_api() == "stable":

    @triton.jit
    def _load_tile(x, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr):
        return x.load([row, column])

    @triton.jit
    def _load_line(x, start, BLOCK: tl.constexpr):
        return x.load([start])

else:

    @triton.jit
    def _load_tile(x, row, column, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DTYPE: tl.constexpr):
        return tl._experimental_descriptor_load(x, [row, column], [ROWS, COLUMNS], DTYPE)

    @triton.jit
    def _load_line(x, start, BLOCK: tl.constexpr):
        return tl._experimental_descriptor_load(x, [start], [BLOCK], tl.float32)


# These store through pointers, since a wrong swizzle on both sides would cancel out.
@triton.jit
def read_tiles(x, out, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    row, column = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS
    tile = _load_tile(x, row, column, ROWS, COLUMNS, out.dtype.element_ty)
    tl.store(out + (row + tl.arange(0, ROWS))[:, None] * width + (column + tl.arange(0, COLUMNS))[None, :], tile)


@triton.jit
def read_line(x, out, BLOCK: tl.constexpr):
    start = tl.program_id(0) * BLOCK
    tl.store(out + start + tl.arange(0, BLOCK), _load_line(x, start, BLOCK))


@triton.jit
def read_box(x, out):
    index = tl.arange(0, 2)[:, None, None] * 256 + tl.arange(0, 8)[None, :, None] * 32 + tl.arange(0, 32)[None, None, :]
    tl.store(out + index, x.load([0, 0, 0]))


@triton.jit
def add_one_by_tiles(x, out, M, N, BLOCK: tl.constexpr):
    source = make_descriptor(x, [M, N], [N, 1], [BLOCK, BLOCK])
    destination = make_descriptor(out, [M, N], [N, 1], [BLOCK, BLOCK])
    row, column = tl.program_id(0) * BLOCK, tl.program_id(1) * BLOCK
    destination.store([row, column], source.load([row, column]) + 1)


@triton.jit
def multiply_with_specialised_warps(a, b, out, K):
    total = tl.zeros((128, 128), tl.float32)
    for k in tl.range(0, K, 64, warp_specialize=True):
        total = tl.dot(a.load([0, k]), b.load([k, 0]), total)
    out.store([0, 0], total.to(tl.float16))


@triton.jit
def assert_small(out, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK < 8, "the block is too long")
    tl.store(out + tl.arange(0, BLOCK), 0)
