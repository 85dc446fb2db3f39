"""The kernels that are timed both ways."""

import triton
import triton.language as tl

import flyback.triton as ft

BLOCK = 1024
ROW = 8192


@triton.jit
def add(x, y, out, n, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.load(x + at, mask=at < n) + tl.load(y + at, mask=at < n), mask=at < n)


@triton.jit
def softmax(x, out, width, ROW: tl.constexpr):  # noqa: ANN001, ANN201
    columns = tl.arange(0, ROW)
    at = tl.program_id(0) * width + columns
    row = tl.load(x + at, mask=columns < width, other=float("-inf")).to(tl.float32)
    powers = tl.exp(row - tl.max(row, 0))
    tl.store(out + at, powers / tl.sum(powers, 0), mask=columns < width)


def declare_add() -> ft.Declaration:
    (n,) = ft.symbols("n")
    x, y, out = (ft.Tensor(name, [n]) for name in ("x", "y", "out"))
    return ft.Declaration(
        inputs=[x, y],
        outputs=[out],
        arguments={"x": x, "y": y, "out": out, "n": n},
        grid=[ft.cdiv(n, BLOCK)],
        variants=[ft.Variant("bfloat16", {"BLOCK": BLOCK}, multiples_of_16=["n"])],
    )


def declare_softmax() -> ft.Declaration:
    rows, width = ft.symbols("rows width")
    x, out = (ft.Tensor(name, [rows, width]) for name in ("x", "out"))
    return ft.Declaration(
        inputs=[x],
        outputs=[out],
        arguments={"x": x, "out": out, "width": width},
        grid=[rows],
        when=[width <= ROW],
        variants=[ft.Variant("bfloat16", {"ROW": ROW}, warps=8, multiples_of_16=["width"])],
    )
