"""out[i, m, n] = a[i, m, 0] * b[i, 0, n], for both routes. Its speed is that of its stores.

A program writes BLOCK_M rows of BLOCK_N elements. Where the matrices fill such tiles, a row is a piece of a matrix's
row. Elsewhere the rows are cut from the elements in order, so that a short or ragged matrix leaves no thread idle and
stores stay aligned. The sizes are not specialised: `x // VECTOR * VECTOR` tells Triton what a branch has found out.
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
    tl.store(out + starts + columns, _product(x, y), mask=(rows < M) & has_column)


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
    tl.store(out + starts + lanes, _product(x, y), mask=index < total)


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
    y = tl.load(b + (batch * b_batch + column * b_column) + lanes * b_column, mask=is_whole & stays)
    next_y = tl.load(b + (next_batch * b_batch - left * b_column) + lanes * b_column, mask=is_whole & ~stays)
    tl.store(out + index + lanes, _product(tl.where(stays, x, next_x), tl.where(stays, y, next_y)), mask=is_whole)


@triton.jit
def _write_elements(
    a, b, out, first, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    COUNT: tl.constexpr,
):  # fmt: skip
    index = first + tl.arange(0, COUNT)
    batch, row, column = _locate(index, M, N)
    x = tl.load(a + (batch * a_batch + row * a_row), mask=index < total)
    y = tl.load(b + (batch * b_batch + column * b_column), mask=index < total)
    tl.store(out + (batch * out_batch + row * out_row + column), _product(x, y), mask=index < total)


@triton.jit(do_not_specialize=["B", "M", "N", "a_batch", "b_batch", "out_batch", "out_row"])
def outer_product(
    a, b, out, B, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The grid has a program for each BLOCK_M * BLOCK_N elements. Outside tiles, it writes STEP of them at a time."""
    VECTOR: tl.constexpr = 128 // out.dtype.element_ty.primitive_bitwidth
    BLOCK: tl.constexpr = BLOCK_M * BLOCK_N
    program = tl.program_id(0)
    programs = tl.num_programs(0)
    total = B * M * N
    first = program * BLOCK
    # The stride of a dim of size 1 is never taken, and may be anything.
    b_batch = tl.where(B > 1, b_batch, 0)
    out_batch = tl.where(B > 1, out_batch, 0)
    out_row = tl.where(M > 1, out_row, N)

    if ((N | b_batch | out_batch | out_row) % VECTOR == 0) & (b_column == 1):
        tiles = B * ((M - 1) // BLOCK_M + 1) * ((N - 1) // BLOCK_N + 1)
        if tiles - programs <= programs // 8:
            for skipped in range(0, tiles - program, programs):
                _write_tile(
                    a, b, out, program + skipped, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
                    BLOCK_M, BLOCK_N, VECTOR,
                )  # fmt: skip
        else:
            for done in range(0, tl.minimum(BLOCK, total - first), STEP):
                _write_vectors(
                    a, b, out, first + done, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row,
                    STEP, VECTOR,
                )  # fmt: skip
    elif (out_row == N) & ((B == 1) | (out_batch == M * N)):
        for done in range(0, tl.minimum(BLOCK, total - first), STEP):
            start = (first + done) // VECTOR * VECTOR
            _write_across_rows(a, b, out, start, total, M, N, a_batch, a_row, b_batch, b_column, STEP, VECTOR)
        if program == programs - 1:
            last = total // VECTOR * VECTOR
            _write_elements(a, b, out, last, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row, VECTOR)
    else:
        for done in range(0, tl.minimum(BLOCK, total - first), STEP // 4):
            _write_elements(
                a, b, out, first + done, total, M, N, a_batch, a_row, b_batch, b_column, out_batch, out_row, STEP // 4
            )
