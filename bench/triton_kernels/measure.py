"""The rows of the Triton benchmark. Each side's result is checked before it is timed."""

import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from probes import Call
from results import Row
from turns import Round, in_turns, on_gpu, on_host

import flyback
import flyback.triton as ft
from flyback import overrides
from flyback.triton import matmul
from triton_kernels import kernels

Rows = Iterator[tuple[str, Row]]

_FIRST_CALLS = 3
_OUTER_SHAPES = [  # B, M, N, and perhaps the padding of out's rows
    (1, 1, 128),
    (8, 32, 129),
    (8, 100, 129, 2),
    (64, 97, 200),
    (256, 512, 255, 3),
    (4096, 1, 384),
    (1024, 7, 255),
    (256, 96, 1000),
    (1024, 128, 512),
    (16, 4096, 4096),
    (4096, 129, 255),
    (512, 33, 4100),
    (262144, 1, 512),
]


def _random(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device="cuda", dtype=dtype)


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong result or route: {what}")


def _beside_jit(name: str, clock: Callable[[Call], Round], out: torch.Tensor, aten: Call, **sides: Call) -> Rows:
    """Each of `sides` and `aten` fills `out`."""
    aten()
    expected = out.float()
    for side, call in sides.items():
        out.fill_(float("nan"))
        call()
        _require(bool((out.float() - expected).norm() <= 0.01 * expected.norm()), f"{name}, {side}")
    yield name, {"backends": in_turns({side: clock(call) for side, call in (sides | {"aten": aten}).items()})}


def _adding(name: str, clock: Callable[[Call], Round], add: Any, count: int) -> Rows:
    x, y, out = _random(3, count)
    grid = (count // kernels.BLOCK,)
    yield from _beside_jit(
        name,
        clock,
        out,
        aten=lambda: torch.add(x, y, out=out),
        jit=lambda: kernels.add[grid](x, y, out, count, kernels.BLOCK),
        flyback=lambda: add(x, y, out),
    )


def _softmax(folder: Path) -> Rows:
    ft.export(kernels.softmax, kernels.declare_softmax(), folder / "softmax.flyback")
    softmax = flyback.load(folder / "softmax.flyback")
    x, out = _random(2, 8192, kernels.ROW)
    yield from _beside_jit(
        "kernel: softmax",
        on_gpu,
        out,
        aten=lambda: torch.softmax(x, 1, out=out),
        jit=lambda: kernels.softmax[(len(x),)](x, out, kernels.ROW, kernels.ROW, num_warps=8),
        flyback=lambda: softmax(x, out),
    )


def _matmul(folder: Path) -> Rows:
    from flyback.triton._jit import launch  # Triton's versions differ in how a descriptor is passed.

    declaration = matmul.declaration(dtype="bfloat16")
    ft.export(matmul.kernel(), declaration, folder / "matmul.flyback")
    multiply = flyback.load(folder / "matmul.flyback")
    a, b, out = _random(3, 4096, 4096)
    yield from _beside_jit(
        "kernel: TMA matmul",
        on_gpu,
        out,
        aten=lambda: torch.mm(a, b, out=out),
        jit=lambda: launch(matmul.kernel(), declaration, declaration.variants[0], [a, b, out]),
        flyback=lambda: multiply(a, b, out),
    )


def _first_call(bundle: Path) -> Rows:
    def microseconds(side: str, run: int) -> float:
        caches = {"TRITON_CACHE_DIR": str(bundle.parent / f"triton-{side}-{run}")}
        command = [sys.executable, str(Path(__file__).with_name("first_call.py")), side, str(bundle)]
        return 1e6 * float(subprocess.check_output(command, env=os.environ | caches))

    times = {side: [microseconds(side, run) for run in range(_FIRST_CALLS)] for side in ("jit", "flyback")}
    yield "first call", {"backends": {side: {"us": round(statistics.median(us))} for side, us in times.items()}}


def _with_override(is_enabled: bool, run: Callable[[], Any]) -> Any:
    (overrides.enable if is_enabled else overrides.disable)("bmm")
    return run()


def _check_bmm(name: str, call: Call, route: str) -> None:
    expected = _with_override(False, call)
    before = overrides.counts("bmm")[route]
    _require(torch.equal(_with_override(True, call), expected) and overrides.counts("bmm")[route] == before + 1, name)


def _bmm_on_host(name: str, route: str, a: torch.Tensor, b: torch.Tensor) -> Rows:
    _check_bmm(name, lambda: torch.bmm(a, b), route)
    run = on_host(lambda: torch.bmm(a, b))
    sides = {"aten": lambda: _with_override(False, run), "flyback": lambda: _with_override(True, run)}
    yield name, {"backends": in_turns(sides)}


def _outer_product(dtype: torch.dtype, batch: int, rows: int, columns: int, padding: int = 0) -> Rows:
    name = f"outer {str(dtype).removeprefix('torch.')} {batch} x {rows} x {columns}" + (
        f" + {padding}" if padding else ""
    )
    a, b = _random(batch, rows, 1, dtype=dtype), _random(batch, 1, columns, dtype=dtype)
    out, dense = a.new_empty(batch, rows, columns + padding)[..., :columns], a.new_empty(batch, rows, columns)
    _check_bmm(name, lambda: torch.bmm(a, b, out=out.zero_()).clone(), "aot")
    sides = {"fill": on_gpu(lambda: dense.fill_(1.5))}
    for side in ("aten", "flyback"):  # A graph keeps the route that it was captured with.
        sides[side] = _with_override(side == "flyback", lambda: on_gpu(lambda: torch.bmm(a, b, out=out)))
    yield name, {"bytes": out.nbytes, "read_bytes": a.nbytes + b.nbytes, "backends": in_turns(sides)}


def everything(folder: Path) -> Rows:
    ft.export(kernels.add, kernels.declare_add(), folder / "add.flyback")
    add = flyback.load(folder / "add.flyback")
    yield from _adding("launch", on_host, add, 4096)
    yield from _first_call(folder / "add.flyback")
    yield from _adding("kernel: add", on_gpu, add, 2**26)
    yield from _softmax(folder)
    yield from _matmul(folder)
    yield from _bmm_on_host("covered bmm", "aot", _random(4, 32, 1), _random(4, 1, 128))
    yield from _bmm_on_host("declined: K = 16", "aten", _random(4, 32, 16), _random(4, 16, 128))
    yield from _bmm_on_host("declined: N = 64", "aten", _random(4, 32, 1), _random(4, 1, 64))
    for dtype in (torch.float32, torch.bfloat16):
        for shape in _OUTER_SHAPES:
            yield from _outer_product(dtype, *shape)
