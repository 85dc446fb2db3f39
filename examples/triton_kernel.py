"""Builds a Triton kernel ahead of time, and calls the result. Needs Triton, PyTorch and a GPU."""

import tempfile
from pathlib import Path

import torch
import triton
import triton.language as tl

import flyback
import flyback.triton as ft


@triton.jit
def axpy(x_ptr, y_ptr, out_ptr, alpha, n, BLOCK: tl.constexpr):  # noqa: ANN001, ANN201
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = at < n
    tl.store(out_ptr + at, alpha * tl.load(x_ptr + at, inside) + tl.load(y_ptr + at, inside), inside)


N, BLOCK = ft.symbols("N BLOCK")
x, y, out = ft.Tensor("x", [N]), ft.Tensor("y", [N]), ft.Tensor("out", [N])
alpha = ft.Float("alpha")

AXPY = ft.Declaration(
    inputs=[x, y, alpha],
    outputs=[out],
    arguments={"x_ptr": x, "y_ptr": y, "out_ptr": out, "alpha": alpha, "n": N},
    grid=[ft.cdiv(N, BLOCK)],
    variants=[
        ft.Variant("float32", {"BLOCK": 1024}, multiples_of_16=["n"]),  # Triton can then use wide loads.
        ft.Variant("float32", {"BLOCK": 256}),
    ],
)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "axpy.flyback")
        ft.export(axpy, AXPY, path)  # With target="sm_90", this needs no GPU.
        kernel = flyback.load(path)  # From here on, nothing needs Triton.

        a, b = torch.arange(5.0, device="cuda"), torch.ones(5, device="cuda")
        print(kernel(a, b, 2.0).tolist())
        kernel(a, b, -1.0, out=b)
        print(b.tolist())
        try:
            kernel(a.half(), b.half(), 2.0)
        except flyback.InputError as error:
            print(error)


if __name__ == "__main__":
    main()
