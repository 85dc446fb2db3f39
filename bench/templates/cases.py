"""The work that Hopper's templates are measured on, and the sides that each case is run by."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

ROTATED_BYTES = 200 * 10**6

# Keyword arguments of torch.compile; None is eager. The last two time their own candidates on the GPU.
_TMA_ALONE = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "triton.enable_persistent_tma_matmul": True,
    "test_configs.autotune_choice_name_regex": "tma",
}
SIDES: dict[str, dict[str, Any] | None] = {
    "eager": None,
    "flyback": {"backend": "flyback"},
    "template": {"backend": "flyback", "options": {"templates": "always"}},
    "cublaslt": {"backend": "flyback", "options": {"templates": "never"}},
    "inductor": {},
    "inductor-tma": {"options": _TMA_ALONE},
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
}
TUNED_SIDES = ("inductor-tma", "max-autotune")

Work = tuple[Callable[..., Tensor], list[list[Tensor]]]  # a function, and the sets of arguments that it takes in turn


class Case(NamedTuple):
    build: Callable[[], Work]
    sides: tuple[str, ...]  # the first gives the expected result


# Columns, depth and what follows the product. GPT-2 keeps its weights transposed.
_LAYERS = {
    "gpt2 qkv": (2304, 768, "bias"),
    "gpt2 out": (768, 768, "residual"),
    "gpt2 up": (3072, 768, "tanh gelu"),
    "gpt2 down": (768, 3072, "residual"),
    "bert out": (768, 768, "residual"),
    "bert up": (3072, 768, "gelu"),
    "bert down": (768, 3072, "residual"),
    "llama out": (4096, 4096, "residual"),
    "llama key": (1024, 4096, "nothing"),
    "llama up": (14336, 4096, "gate"),
    "llama down": (4096, 14336, "residual"),
}
_ROWS = (1, 16, 128, 2048, 8192)
_SQUARES = (4096, 8192)
_TOKENS, _HIDDEN = 16384, 2048  # of attention, over all its batches and heads


def _random(*shape: int, scale: float = 1, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * scale).to(dtype)


def _weights(layer: str, columns: int, depth: int) -> Tensor:
    """[depth, columns]"""
    scale = depth**-0.5
    return _random(depth, columns, scale=scale) if "gpt2" in layer else _random(columns, depth, scale=scale).t()


def _product(layer: str, rows: int, columns: int, depth: int, sets: int = 1) -> Work:
    return (lambda x, w: x @ w), [[_random(rows, depth), _weights(layer, columns, depth)] for _ in range(sets)]


def _layer(layer: str, rows: int) -> Work:
    columns, depth, follows = _LAYERS[layer]

    def fn(x: Tensor, w: Tensor, bias: Tensor, other: Tensor) -> Tensor:
        y = x @ w if "llama" in layer else torch.addmm(bias, x, w)
        if follows == "gate":
            return F.silu(y) * (x @ other)
        if "gelu" in follows:
            return F.gelu(y, approximate="tanh" if "tanh" in follows else "none")
        return y + other if follows == "residual" else y

    other = _weights(layer, columns, depth) if follows == "gate" else _random(rows, columns)
    return fn, [[_random(rows, depth), _weights(layer, columns, depth), _random(columns), other]]


def _float8(rows: int, columns: int, depth: int, by_rows: bool, fast: bool) -> Work:
    def fn(x: Tensor, w: Tensor, *scales: Tensor) -> Tensor:
        return torch._scaled_mm(x, w.t(), scales[0], scales[1], out_dtype=torch.bfloat16, use_fast_accum=fast)

    scales = [_random(*shape, dtype=torch.float32) for shape in ([(rows, 1), (1, columns)] if by_rows else [(), ()])]
    return fn, [[*(_random(side, depth, dtype=torch.float8_e4m3fn) for side in (rows, columns)), *scales]]


def _grouped(groups: int, cut: str, in_float8: bool) -> Work:
    """Tokens go to experts. Their count is the rows of a forward pass, or the depth of the weights' gradient."""
    tokens, wide, narrow = 8192, 4096, 2048
    shares = (torch.rand(groups, device="cuda") + 0.5).cumsum(0)
    ends = (shares / shares[-1] * tokens / 16).round().int() * 16
    dtype = torch.float8_e4m3fn if in_float8 else torch.bfloat16
    x, experts = _random(tokens, narrow, dtype=dtype), _random(groups, wide, narrow, dtype=dtype)
    if cut == "rows":
        operands, scaled = [x, experts.mT], [(tokens,), (groups, wide)]
    elif cut == "columns":
        operands, scaled = [experts, x.t()], [(groups, wide), (tokens,)]
    else:
        operands, scaled = [_random(tokens, wide, dtype=dtype).t(), x], [(groups * wide,), (groups * narrow,)]
        if in_float8:  # which must run along the depth
            operands = [operands[0].contiguous(), x.t().contiguous().t()]
    if not in_float8:
        return torch._grouped_mm, [[*operands, ends]]
    scales = [_random(*shape, dtype=torch.float32) for shape in scaled]
    return (lambda *tensors: torch._scaled_grouped_mm(*tensors, out_dtype=torch.bfloat16)), [[*operands, *scales, ends]]


def _heads(length: int, depth: int) -> list[list[Tensor]]:
    return [[_random(_TOKENS // length, _HIDDEN // depth, length, depth) for _ in range(3)]]


def _attention(length: int, depth: int, is_causal: bool) -> Work:
    return (lambda *heads: F.scaled_dot_product_attention(*heads, is_causal=is_causal)), _heads(length, depth)


def _flex(kind: str, length: int, depth: int) -> Work:
    slopes = 2 ** -torch.linspace(0.5, 8, _HIDDEN // depth, device="cuda")
    score_mods = {
        "alibi": lambda score, b, h, q, k: score + slopes[h] * (k - q),
        "soft cap": lambda score, b, h, q, k: 30 * torch.tanh(score / 30),
    }
    window = 1024 if kind == "window" else length

    def keeps(b: Tensor, h: Tensor, q: Tensor, k: Tensor) -> Tensor:
        return (q >= k) & (q - k <= window) if kind == "window" else q >= k

    score_mod, mask = score_mods.get(kind), create_block_mask(keeps, None, None, length, length, "cuda")
    return (lambda q, k, v: flex_attention(q, k, v, score_mod, mask)), _heads(length, depth)  # type: ignore[return-value]


def all_cases() -> dict[str, Case]:
    """By name, whose first word is its group."""
    cases: dict[str, Case] = {}

    def add(name: str, sides: tuple[str, ...], build: Callable[..., Work], *arguments: Any) -> None:
        cases[name] = Case(functools.partial(build, *arguments), sides)

    alone = ("cublaslt", "template", "inductor-tma")
    for side in _SQUARES:
        add(f"alone square {side}", alone, _product, "square", side, side, side)
    for (layer, (columns, depth, _)), rows in itertools.product(_LAYERS.items(), _ROWS):
        add(f"fused {layer} M={rows}", ("inductor", "flyback", "max-autotune"), _layer, layer, rows)
        if rows >= 2048:
            add(f"alone {layer} M={rows}", alone, _product, layer, rows, columns, depth)
        if rows <= 16 and columns * depth >= 4096**2:
            sets = -(-ROTATED_BYTES // (2 * columns * depth))
            add(f"streaming {layer} M={rows}", ("eager", "flyback"), _product, layer, rows, columns, depth, sets)
    for sizes, by_rows, fast in itertools.product([(4096,) * 3, (2048, 14336, 4096)], (False, True), (False, True)):
        name = f"float8 {'x'.join(map(str, sizes))} by {'row' if by_rows else 'tensor'}{' fast' if fast else ''}"
        add(name, ("eager", "flyback"), _float8, *sizes, by_rows, fast)
    for cut, groups, in_float8 in itertools.product(("rows", "columns", "depth"), (8, 64), (False, True)):
        name = f"grouped {groups} by {cut} {'float8' if in_float8 else 'bf16'}"
        add(name, ("eager", "template"), _grouped, groups, cut, in_float8)
    for length, depth, is_causal in itertools.product((512, 2048, 8192), (64, 128), (False, True)):
        name = f"attention {length} x {depth}{' causal' if is_causal else ''}"
        add(name, ("eager", "template"), _attention, length, depth, is_causal)
    for kind, depth in itertools.product(("causal", "window", "alibi", "soft cap"), (64, 128)):
        add(f"flex {kind} 4096 x {depth}", ("inductor", "flyback"), _flex, kind, 4096, depth)
    return cases
