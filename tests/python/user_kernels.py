"""A user's Triton kernel. It has a module to itself, since Triton may be absent."""

import triton
import triton.language as tl


@triton.jit
def add_one(source, target, count, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + index, tl.load(source + index, mask=index < count) + 1, mask=index < count)
