"""Users' Triton kernels, and functions that call them. They have a module to themselves, since Triton may be absent."""

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton


@triton.jit
def add_one(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, mask=index < count) + 1, mask=index < count)


@triton.jit
def double_rows(rows, stride, width, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    row = rows + tl.program_id(0) * stride + index
    tl.store(row, tl.load(row, mask=index < width) * 2, mask=index < width)


@triton.jit
def add_to_both(first, second, source, BLOCK: tl.constexpr):
    index = tl.arange(0, BLOCK)
    value = tl.load(source + index)
    tl.store(first + index, tl.load(first + index) + value)
    tl.store(second + index, tl.load(second + index) - value)


@triton.jit(do_not_specialize=["plain"])
def scalars(source, target, bias, scale, negate, one, plain, wide: tl.int64, big, KIND: tl.constexpr = "sum"):
    index = tl.arange(0, 16)
    value = tl.load(source + index * one) * scale
    if bias is not None:
        value += tl.load(bias + index)
    if negate:
        value = -value
    if KIND == "sum":
        value += (plain << 30).to(tl.float32) + ((wide << 30) >> 30) + (big >> 32)  # the first wraps in 32 bits
    tl.store(target + index, value)


@triton.jit
def with_tuple(target, pair):
    tl.store(target + tl.arange(0, 16), tl.full([16], 0, tl.float32) + pair[0] * 100 + pair[1])


@triton.jit
def copy_planes(source, target, stride, area):
    index = tl.arange(0, 64)
    value = tl.load(source + tl.program_id(0) * stride + index, mask=index < area)
    tl.store(target + tl.program_id(0) * area + index, value, mask=index < area)


@triton.jit
def last_of(source, target, count):
    """Its loop's variable must keep its type, so `count` cannot have 64 bits."""
    last = 0
    for _ in range(count):
        last = count - 1
    tl.store(target, tl.load(source + last))


SHIFT = tl.constexpr(1)


@triton.jit
def fill_with_shift(target):
    tl.store(target + tl.arange(0, 16), SHIFT)


CONFIGS = [triton.Config({"BLOCK": 64}, num_warps=2), triton.Config({"BLOCK": 256}, num_warps=4)]


@triton.jit
def accumulate(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    tl.store(target + index, tl.load(target + index, mask=mask) + tl.load(source + index, mask=mask), mask=mask)


def tuned_accumulate(configs=CONFIGS):
    """A function that adds `x` to `total` in place, and its kernel, which has not been tuned yet."""
    kernel = triton.autotune(configs, key=["count"], restore_value=["target"])(accumulate)

    def add(x, total):
        kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, total, x.numel())
        return total * 2

    return add, kernel


guessed_add_one = triton.heuristics({"BLOCK": lambda args: 128 if args["count"] > 64 else 32})(add_one)


@triton.jit
def negate_tiles(source, target):
    at = [tl.program_id(0) * 16, 0]
    target.store(at, -source.load(at))


@triton.jit
def negate_tiles_on_device(source, target, rows):
    at = [tl.program_id(0) * 16, 0]
    tile = tl.make_tensor_descriptor(source, [rows, 32], [32, 1], [16, 32]).load(at)
    tl.make_tensor_descriptor(target, [rows, 32], [32, 1], [16, 32]).store(at, -tile)


def plus_one(x):
    out = torch.empty_like(x)
    add_one[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), BLOCK=64)
    return out


def doubled(rows):
    double_rows[(rows.shape[0],)](rows, rows.stride(0), rows.shape[1], BLOCK=64)
    return rows


@triton_op("flyback_tests::plus_one", mutates_args=())
def plus_one_op(x: torch.Tensor) -> torch.Tensor:
    out = torch.empty_like(x)
    wrap_triton(add_one)[(triton.cdiv(x.numel(), 64),)](x, out, x.numel(), BLOCK=64, num_warps=2)
    return out


# Not the true gradient, so that a test can tell that the kernel ran.
plus_one_op.register_autograd(lambda _, gradient: plus_one_op(gradient.contiguous()))
