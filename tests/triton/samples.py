"""The bundles that the tests export: each has a kernel, a declaration, a target and the features that it needs."""

import dataclasses
import functools
import importlib
import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import sample_kernels as kernels
import triton.language as tl
from triton.backends.nvidia.compiler import CUDAOptions

import flyback.triton as ft
from flyback import _triton
from flyback.triton import matmul

M, N, K, BLOCK, ROWS, COLUMNS = ft.symbols("M N K BLOCK ROWS COLUMNS")


def _descriptor_fields():
    if _triton.descriptor_api() != "stable":
        return {}
    return importlib.import_module("triton.tools.tensor_descriptor").TensorDescriptor.__dataclass_fields__


def _has_gluon():
    return importlib.util.find_spec("triton.experimental") and importlib.util.find_spec("triton.experimental.gluon")


HAS = {
    "Blackwell": hasattr(tl, "tuple"),  # They came together.
    "cooperative launches": hasattr(CUDAOptions, "launch_cooperative_grid"),
    "device descriptors": kernels.make_descriptor is not None,
    "Gluon": bool(_has_gluon()),
    "host descriptors": _triton.descriptor_api() is not None,
    "NaN padding": "padding" in _descriptor_fields(),
    "PDL": hasattr(CUDAOptions, "launch_pdl"),
    "stable descriptors": _triton.descriptor_api() == "stable",
    "tf32 rounding": "round_f32_to_tf32" in _descriptor_fields(),
    "tuples": hasattr(tl, "tuple"),
    "warp specialisation": "warp_specialize" in inspect.signature(tl.range).parameters,
}


def skip_without(*features):
    for feature in features:
        if not HAS[feature]:
            pytest.skip(f"Triton {_triton.version()} has no {feature}")


class Sample(NamedTuple):
    kernel: Callable[[], Any]
    declaration: ft.Declaration
    target: str = "sm_90"
    needs: tuple[str, ...] = ()

    def export(self, path):
        skip_without(*self.needs)
        ft.export(self.kernel(), self.declaration, path, target=self.target)


def doubling(*variants):
    x, out = ft.Tensor("x", [N], [None]), ft.Tensor("out", [N])
    arguments = {"x": x, "bias": None, "out": out, "stride": x.stride(0), "n": N}
    return ft.Declaration(inputs=[x], outputs=[out], arguments=arguments, grid=[ft.cdiv(N, BLOCK)], variants=variants)


def doubling_with(**options):
    return doubling(ft.Variant("float32", {"BLOCK": 1024}, options=options))


def _specialised():
    return doubling(
        ft.Variant("float32", {"BLOCK": 1024}, equal_to_1=["stride"], multiples_of_16=["n"]),
        ft.Variant("float32", {"BLOCK": 256}, warps=2, unaligned=["x"], wide=["stride"]),
    )


def _scalars():
    flag, narrow, long, wide = map(ft.Integer, ["flag", "narrow", "long", "wide"])
    half, single, precise = map(ft.Float, ["half", "single", "precise"])
    inputs = [ft.Tensor("out", [7], written=True), flag, half, narrow, long, single, wide, precise]
    arguments = {each.name: each for each in inputs}
    return ft.Declaration(inputs=inputs, arguments=arguments, grid=[1], variants=[ft.Variant("float64", wide=["wide"])])


def _rare_types():
    dtypes = {"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "u8": "uint8", "u16": "uint16", "u32": "uint32"}
    inputs = [ft.Tensor(name, [512], dtype=dtype) for name, dtype in (dtypes | {"keep": "bool"}).items()]
    out = ft.Tensor("out", [512])
    arguments = {each.name: each for each in [*inputs, out]}
    return ft.Declaration(inputs=inputs, outputs=[out], arguments=arguments, grid=[1], variants=[ft.Variant("float32")])


def _tuples():
    x, y, out = ft.Tensor("x", [N]), ft.Tensor("y", [N], [None]), ft.Tensor("out", [N])
    return ft.Declaration(
        inputs=[x, y],
        outputs=[out],
        arguments={"pair": (x, y), "layout": (N, (x.stride(0), y.stride(0))), "out": out},
        grid=[1],
        when=[N <= BLOCK],
        variants=[ft.Variant("float32", {"BLOCK": 128}, equal_to_1=["layout[1][0]"])],
    )


def _counting(sizes, grid):
    x, out = ft.Tensor("x", sizes), ft.Tensor("out", sizes)
    arguments = {"x": x, "out": out}
    return ft.Declaration(inputs=[x], outputs=[out], arguments=arguments, grid=grid, variants=[ft.Variant("int32")])


def tile_product(step=64, stages=3):
    a, b, out = ft.Tensor("a", [128, K]), ft.Tensor("b", [K, 128]), ft.Tensor("out", [128, 128], dtype="float32")
    return ft.Declaration(
        inputs=[a, b],
        outputs=[out],
        arguments={"a": a, "b": b, "out": out, "K": K},
        grid=[1],
        when=[K % step == 0],
        variants=[ft.Variant("float16", {"SIDE": 128, "STEP": step}, warps=8, stages=stages, multiples_of_16=["K"])],
    )


def tile_reading(blocks, padding="zero"):
    """`blocks` is by dtype. The result has whole tiles, and so shows the padding."""
    tiles = [ft.cdiv(M, ROWS), ft.cdiv(N, COLUMNS)]
    x, out = ft.Tensor("x", [M, N], [None, 1]), ft.Tensor("out", [tiles[0] * ROWS, tiles[1] * COLUMNS])
    return ft.Declaration(
        inputs=[x],
        outputs=[out],
        arguments={"x": ft.Descriptor(x, [ROWS, COLUMNS], padding), "out": out, "width": out.size(1)},
        grid=tiles,
        variants=[ft.Variant(dtype, {"ROWS": rows, "COLUMNS": columns}) for dtype, (rows, columns) in blocks.items()],
    )


def _line_reading():
    x, out = ft.Tensor("x", [N]), ft.Tensor("out", [ft.cdiv(N, BLOCK) * BLOCK])
    return ft.Declaration(
        inputs=[x],
        outputs=[out],
        arguments={"x": ft.Descriptor(x, [BLOCK]), "out": out},
        grid=[ft.cdiv(N, BLOCK)],
        variants=[ft.Variant("float32", {"BLOCK": 128})],
    )


def _box_reading():
    x, out = ft.Tensor("x", [M, N, K], [None, None, 1]), ft.Tensor("out", [2, 8, 32])
    arguments = {"x": ft.Descriptor(x, [2, 8, 32], "nan"), "out": out}
    return ft.Declaration(inputs=[x], outputs=[out], arguments=arguments, grid=[1], variants=[ft.Variant("float32")])


def _device_descriptors():
    x, out = ft.Tensor("x", [M, N]), ft.Tensor("out", [M, N])
    return ft.Declaration(
        inputs=[x],
        outputs=[out],
        arguments={"x": x, "out": out, "M": M, "N": N},
        grid=[ft.cdiv(M, BLOCK), ft.cdiv(N, BLOCK)],
        when=[N % 4 == 0],
        variants=[ft.Variant("float32", {"BLOCK": 32})],
    )


def _specialised_warps():
    a, b, out = ft.Tensor("a", [128, K]), ft.Tensor("b", [K, 128]), ft.Tensor("out", [128, 128])
    descriptors = {"a": ft.Descriptor(a, [128, 64]), "b": ft.Descriptor(b, [64, 128])}
    return ft.Declaration(
        inputs=[a, b],
        outputs=[out],
        arguments={**descriptors, "out": ft.Descriptor(out, [128, 128]), "K": K},
        grid=[1],
        variants=[ft.Variant("float16", warps=4, stages=2)],
    )


def _named(name, module="sample_kernels"):
    return lambda: getattr(importlib.import_module(module), name)


@functools.cache
def _from_overrides(name):
    """By its file, as the package's build does, since flyback.overrides imports PyTorch."""
    spec = importlib.util.spec_from_file_location(name, Path(ft.__file__).parents[1] / "overrides" / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _outer_product():
    """Two of the four variants cover each dtype and each tile."""
    shipped = _from_overrides("_bmm").DECLARATION
    return dataclasses.replace(shipped, variants=[shipped.variants[0], shipped.variants[-1]])


# Rows of 256, 128, 64 and 32 bytes: a box narrower than its block, then each swizzle.
TILES = {"bfloat16": (32, 128), "float16": (16, 64), "float32": (16, 16), "uint8": (32, 32)}

_double = functools.partial(Sample, _named("double"))
SAMPLES = {
    "specialised": _double(_specialised()),
    "ampere": _double(doubling_with(), "sm_80"),
    "clusters": _double(doubling_with(num_ctas=2)),
    "cooperative": _double(doubling_with(launch_cooperative_grid=True), needs=("cooperative launches",)),
    "early_start": _double(doubling_with(launch_pdl=True), needs=("PDL",)),
    "scalars": Sample(_named("store_scalars"), _scalars()),
    "rare_types": Sample(_named("add_rare_types"), _rare_types()),
    "tuples": Sample(_named("add_pair"), _tuples(), needs=("tuples",)),
    "grid": Sample(_named("number_programs"), _counting([M, N, K], [M, N, K])),
    "gluon": Sample(_named("count", "sample_gluon_kernel"), _counting([128], [1]), needs=("Gluon",)),
    "shared_memory": Sample(_named("multiply_tile"), tile_product()),
    "tiles": Sample(_named("read_tiles"), tile_reading(TILES), needs=("host descriptors",)),
    "tiles_without_tma": Sample(
        _named("read_tiles"), tile_reading({"float32": TILES["float32"]}), "sm_80", ("stable descriptors",)
    ),
    "line": Sample(_named("read_line"), _line_reading(), needs=("host descriptors",)),
    "box": Sample(_named("read_box"), _box_reading(), needs=("NaN padding",)),
    "box_without_tma": Sample(_named("read_box"), _box_reading(), "sm_80", ("NaN padding",)),
    "device_descriptors": Sample(_named("add_one_by_tiles"), _device_descriptors(), needs=("device descriptors",)),
    "outer_product": Sample(lambda: _from_overrides("_bmm_kernel").outer_product, _outer_product()),
    "matmul": Sample(matmul.kernel, matmul.declaration(dtype="float16"), needs=("host descriptors",)),
    "linear": Sample(
        matmul.kernel, matmul.declaration(dtype="bfloat16", b_is_transposed=True), needs=("host descriptors",)
    ),
}
# No GPU test runs these.
BLACKWELL_SAMPLES = {
    "tensor_memory": Sample(_named("multiply_tile"), tile_product(), "sm_100", ("Blackwell",)),
    "specialised_warps": Sample(
        _named("multiply_with_specialised_warps"),
        _specialised_warps(),
        "sm_100",
        ("stable descriptors", "warp specialisation"),
    ),
}
