"""How the adapter reads kernels, and that it leaves Triton as it was."""

import importlib
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import sample_kernels as kernels
import triton
import triton.language as tl
from samples import SAMPLES, doubling_with

import flyback.triton as ft
from flyback import InputError, _triton
from flyback._core import DType, Parameter, ParameterKind

drivers = importlib.import_module("triton.runtime.driver").driver
FILL = tl.constexpr(1)


@triton.jit(do_not_specialize=["count"])
def annotated(out, count, long: "tl.int64", precise: tl.float64, BLOCK: tl.constexpr = 32):
    pass


@triton.jit
def fill(out):
    tl.store(out, FILL)


def test_formals():
    assert _triton.formals(annotated) == [
        ("out", False, None, False, None, True, True),
        ("count", False, None, False, None, False, False),
        ("long", False, DType.Int64, False, None, True, True),
        ("precise", False, DType.Float64, False, None, True, True),
        ("BLOCK", True, None, True, 32, True, True),
    ]


def test_autotune_and_heuristics_are_unwrapped():
    configs = [triton.Config({"BLOCK": block}) for block in (32, 64)]
    with _triton.without_gpu(90):
        wrapped = triton.autotune(configs, key=["n"])(triton.heuristics({"bias": lambda _: None})(kernels.double))
    assert _triton.jit_function(wrapped) is kernels.double
    assert _triton.source_of(wrapped).startswith("def double(")


def test_tritons_driver_is_as_it_was_after_an_export_or_a_failure(tmp_path):
    before = dict(vars(drivers))
    SAMPLES["grid"].export(tmp_path / "grid.flyback")
    with pytest.raises(InputError):
        ft.export(kernels.double, doubling_with(num_warps=3), tmp_path / "refused.flyback", target="sm_90")
    assert {name: id(value) for name, value in vars(drivers).items()} == {name: id(it) for name, it in before.items()}


def test_the_stand_in_driver_nests_and_is_for_one_thread(monkeypatch):
    def target():
        return drivers.active.get_current_target()

    real = types.SimpleNamespace(get_current_target=lambda: "the real target")
    monkeypatch.setitem(vars(drivers), "active" if "active" in vars(drivers) else "_active", real)
    with _triton.without_gpu(80), ThreadPoolExecutor(1) as other_thread:
        with _triton.without_gpu(90):
            assert target().arch == 90
        assert target().arch == 80
        assert other_thread.submit(target).result() == "the real target"
    assert drivers.active is real


def test_the_size_of_the_jit_cache():
    kernel = triton.jit(fill.fn)
    tensor = types.SimpleNamespace(dtype="torch.float32", data_ptr=lambda: 0)
    assert _triton.jit_cache_size(kernel) == 0
    with _triton.without_gpu(90):
        kernel.run(tensor, grid=(1,), warmup=True)
    assert _triton.jit_cache_size(kernel) == 1


def test_a_changed_global_is_not_answered_from_tritons_cache(monkeypatch):
    arguments = {"out": Parameter(ParameterKind.Pointer, DType.Int32)}
    _triton.build(fill, arguments, {}, 90)
    monkeypatch.setitem(globals(), "FILL", tl.constexpr(2))
    with pytest.raises(InputError, match="fill reads the global FILL, which has changed"):
        _triton.build(fill, arguments, {}, 90)


def test_the_environment_cannot_change_the_target(monkeypatch):
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm90")
    binary = _triton.build(fill, {"out": Parameter(ParameterKind.Pointer, DType.Int32)}, {}, 80)
    assert ".target sm_80" in binary.ptx
