"""torch.bmm as an outer product. The package's build reads this too, so it imports neither PyTorch nor Triton."""

import flyback.triton as ft

TARGETS = ("sm_90", "sm_100", "sm_120")
JIT_DTYPES = ("float16", "float64")

_LARGEST = 2**31 - 1
_MOST_ROWS_FOR_SHORT_TILES = 96

B, M, N, K, BLOCK_M, BLOCK_N = ft.symbols("B M N K BLOCK_M BLOCK_N")
a = ft.Tensor("a", [B, M, K], strides=[None, None, None])
b = ft.Tensor("b", [B, K, N], strides=[None, None, None])
out = ft.Tensor("out", [B, M, N], strides=[None, None, 1])

DECLARATION = ft.Declaration(
    inputs=[a, b],
    outputs=[out],
    arguments={
        "a": a,
        "b": b,
        "out": out,
        "B": B,
        "M": M,
        "N": N,
        "a_batch": a.stride(0),
        "a_row": a.stride(1),
        "b_batch": b.stride(0),
        "b_column": b.stride(2),
        "out_batch": out.stride(0),
        "out_row": out.stride(1),
    },
    # A small product gets more programs than it has full tiles, so that none has several turns.
    grid=[ft.max(ft.cdiv(B * M * N, BLOCK_M * BLOCK_N), ft.min(ft.cdiv(B * M * N, 1024), 512))],
    when=[
        K == 1,
        N >= 128,
        B >= 1,
        M >= 1,
        B * M * N <= _LARGEST,
        (B - 1) * a.stride(0) + (M - 1) * a.stride(1) <= _LARGEST,
        (B - 1) * b.stride(0) + (N - 1) * b.stride(2) <= _LARGEST,
        (B - 1) * out.stride(0) + (M - 1) * out.stride(1) + (N - 1) <= _LARGEST,
    ],
    variants=[
        ft.Variant(
            dtype,
            {"BLOCK_M": rows, "BLOCK_N": 128, "STEP": 2048},
            warps=4,
            stages=1,
            when=[suits],
            # Unfused, a product that underflows to -0 becomes +0.
            options={"enable_fp_fusion": False},
            equal_to_1=["a_row", "b_column"],
        )
        for dtype in ("float32", "bfloat16")
        for rows, suits in [(32, M <= _MOST_ROWS_FOR_SHORT_TILES), (64, M > _MOST_ROWS_FOR_SHORT_TILES)]
    ],
)
