"""out[i, m, n] = a[i, m, 0] * b[i, 0, n], for both routes. Its speed is that of its stores.

A program writes a tile of BLOCK_M rows and BLOCK_N columns. Rows that start unaligned are shifted to their first whole
vector, and matrices that would leave most of a tile empty are cut into runs of STEP elements.
The sizes are not specialised: `x // VECTOR * VECTOR` tells Triton what a branch has found out.
"""

# Triton would take annotations for types to compile with.
# mypy: ignore-errors
# ruff: noqa: ANN001, ANN202

import triton
import triton.language as tl


@triton.jit
def _product(x, y):
    if x.dtype != tl.float64:
        x = x.to(tl.float32)
        y = y.to(tl.float32)
    return x * y + 0.0  # a sum of products starts at +0, so a zero factor never gives -0


@triton.jit
def _store(to, value, mask):
    tl.store(to, value, mask=mask, cache_modifier=".cs")  # streams, so that the output leaves the inputs in the cache


@triton.jit
def _locate(index, M, N):
    """The batch, row and column of an element. Unsigned division is the cheaper."""
    line = (index.to(tl.uint32) // N.to(tl.uint32)).to(tl.int32)
    batch = (line.to(tl.uint32) // M.to(tl.uint32)).to(tl.int32)
    return batch, line - batch * M, index - line * N


@triton.jit
def _write_tile(
    a, b, out, tile, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    batch, down, across = _locate(tile, (M - 1) // BLOCK_M + 1, (N - 1) // BLOCK_N + 1)
    rows = down * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    columns = across * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    has_column = columns < N // VECTOR * VECTOR
    x = tl.load(a + batch * a_batch + rows * a_row, mask=rows < M)
    y = tl.load(b + batch * (b_batch // VECTOR * VECTOR) + columns * b_column, mask=has_column)
    starts = batch * (out_batch // VECTOR * VECTOR) + rows * (out_row // VECTOR * VECTOR)
    _store(out + starts + columns, _product(x, y), (rows < M) & has_column)


@triton.jit
def _write_shifted_tile(
    a, b, out, tile, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    BLOCK_M: tl.constexpr, WIDTH: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Rows that are 8 apart are aligned alike, so they share their elements of `b`."""
    batch, down, across = _locate(tile, (M - 1) // BLOCK_M + 1, (N - 1) // WIDTH + 1)
    first_rows = down * BLOCK_M + tl.arange(0, 8)[None, :, None]
    rows = first_rows + 8 * tl.arange(0, BLOCK_M // 8)[:, None, None]
    heads = -(batch * out_batch + first_rows * out_row) & (VECTOR - 1)
    steps = across * WIDTH + tl.arange(0, WIDTH)[None, None, :]
    has_column = steps < (N - heads) // VECTOR * VECTOR
    x = tl.load(a + (batch * a_batch + rows * a_row), mask=rows < M)
    y = tl.load(b + (batch * b_batch + (heads + steps) * b_column), mask=has_column)
    starts = (batch * out_batch + rows * out_row + heads) // VECTOR * VECTOR
    _store(out + starts + steps, _product(x, y), (rows < M) & has_column)
    if across == 0:
        _write_row_ends(
            a + batch * a_batch,
            b + batch * b_batch,
            out,
            down * BLOCK_M,
            M,
            N,
            a_row,
            b_column,
            batch * out_batch,
            out_row,
            BLOCK_M,
            VECTOR,
        )


@triton.jit
def _write_row_ends(
    a, b, out, first_row, M, N, a_row, b_column, start, out_row, ROWS: tl.constexpr, VECTOR: tl.constexpr
):
    """The elements before each row's first whole vector, and after its last."""
    index = tl.arange(0, ROWS * 2 * VECTOR)
    row = first_row + index // (2 * VECTOR)
    lane = index % (2 * VECTOR)
    head = -(start + row * out_row) & (VECTOR - 1)
    tail = (N - head) & (VECTOR - 1)
    column = tl.where(lane < head, lane, N - (head + tail - lane))
    wanted = (row < M) & (lane < head + tail)
    x = tl.load(a + row * a_row, mask=wanted)
    y = tl.load(b + column * b_column, mask=wanted)
    _store(out + (start + row * out_row + column), _product(x, y), wanted)


@triton.jit
def _write_vectors(
    a, b, out, first, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    COUNT: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Every row of `b` and `out` is a whole number of aligned vectors."""
    index = first + tl.arange(0, COUNT // VECTOR)[:, None] * VECTOR
    lanes = tl.arange(0, VECTOR)[None, :]
    batch, row, column = _locate(index, M, N)
    x = tl.load(a + batch * a_batch + row * a_row, mask=index < total)
    y = tl.load(b + (batch * b_batch + column * b_column) // VECTOR * VECTOR + lanes * b_column, mask=index < total)
    starts = (batch * out_batch + row * out_row + column) // VECTOR * VECTOR
    _store(out + starts + lanes, _product(x, y), index < total)


@triton.jit
def _write_across_rows(
    a, b, out, first, total, M, N, a_batch, a_row, b_batch, b_column,
    COUNT: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """`out` is contiguous, so a vector may end one row and start the next. A last, partial vector is left out."""
    index = first + tl.arange(0, COUNT // VECTOR)[:, None] * VECTOR
    lanes = tl.arange(0, VECTOR)[None, :]
    is_whole = index <= total - VECTOR
    batch, row, column = _locate(index, M, N)
    left = N - column
    next_batch = tl.where(row == M - 1, batch + 1, batch)
    next_row = tl.where(row == M - 1, 0, row + 1)
    x = tl.load(a + batch * a_batch + row * a_row, mask=is_whole)
    next_x = tl.load(a + next_batch * a_batch + next_row * a_row, mask=is_whole & (left < VECTOR))
    stays = lanes < left
    starts = tl.where(stays, batch * b_batch + column * b_column, next_batch * b_batch - left * b_column)
    y = tl.load(b + (starts + lanes * b_column), mask=is_whole)
    _store(out + index + lanes, _product(tl.where(stays, x, next_x), y), is_whole)


@triton.jit
def _write_elements(
    a, b, out, first, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    COUNT: tl.constexpr,
):  # fmt: skip
    index = first + tl.arange(0, COUNT)
    batch, row, column = _locate(index, M, N)
    x = tl.load(a + (batch * a_batch + row * a_row), mask=index < total)
    y = tl.load(b + (batch * b_batch + column * b_column), mask=index < total)
    _store(out + (batch * out_batch + row * out_row + column), _product(x, y), index < total)


@triton.jit(do_not_specialize=["B", "M", "N", "a_batch", "b_batch", "out_batch", "out_row"])
def outer_product(
    a, b, out, B, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Any grid is right: the programs take turns at the tiles or runs."""
    VECTOR: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    total = B * M * N
    # The stride of a dim of size 1 is never taken, and may be anything.
    b_batch = tl.where(B > 1, b_batch, 0)
    out_batch = tl.where(B > 1, out_batch, 0)
    out_row = tl.where(M > 1, out_row, N)
    is_dense = (out_row == N) & ((B == 1) | (out_batch == M * N))
    bands = B * ((M - 1) // BLOCK_M + 1)
    runs = (total - 1) // STEP + 1

    if ((N | b_batch | out_batch | out_row) % VECTOR == 0) & (b_column == 1):
        tiles = bands * ((N - 1) // BLOCK_N + 1)
        full_tiles = total // (BLOCK_M * BLOCK_N)
        if tiles - full_tiles <= full_tiles // 8:
            for tile in range(program, tiles, programs):
                _write_tile(
                    a, b, out, tile, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
                    BLOCK_M, BLOCK_N, VECTOR,
                )  # fmt: skip
        else:
            for run in range(program, runs, programs):
                _write_vectors(
                    a, b, out, run * STEP, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
                    STEP, VECTOR,
                )  # fmt: skip
    elif (M >= 8) & ((VECTOR == 8) | ~is_dense):  # With fewer elements in a vector, loading each is no bottleneck.
        WIDTH: tl.constexpr = BLOCK_N * 2 if VECTOR == 8 else BLOCK_N  # a warp's vectors lie in one row
        for tile in range(program, bands * ((N - 1) // WIDTH + 1), programs):
            _write_shifted_tile(
                a, b, out, tile, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row, BLOCK_M, WIDTH, VECTOR
            )
    elif is_dense:
        for run in range(program, runs, programs):
            _write_across_rows(a, b, out, run * STEP, total, M, N, a_batch, a_row, b_batch, b_column, STEP, VECTOR)
        if program == programs - 1:
            last = total // VECTOR * VECTOR
            _write_elements(a, b, out, last, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row, VECTOR)
    else:
        for run in range(program, (total - 1) // (STEP // 2) + 1, programs):
            _write_elements(
                a, b, out, run * (STEP // 2), total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
                STEP // 2,
            )  # fmt: skip
