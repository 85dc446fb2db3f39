"""Importing, options and the command line."""

import gc
import importlib.metadata
import pkgutil
import sys

import pytest
import torch
from counts import SOME
from processes import run_python, run_script

import flyback
from flyback._cli import main
from flyback._triton_toolchain import toolchain
from flyback.testing import assert_close, assert_compiles, instantiate_parametrized_tests, parametrize
from flyback.testing._assert_compiles import counting


@instantiate_parametrized_tests
class TestSettings:
    @parametrize(
        "settings",
        [
            {"mode": "max-autotune"},
            {"mode": "reduce-overhead"},
            {"options": {"mode": "max-autotune", "fallback": "allow"}},
        ],
    )
    def test_accepted_options(self, settings):
        fn, x = lambda x: x + 1, torch.randn(5)
        assert_compiles(fn, x, kernels=1, options=settings.get("options", settings))
        with counting() as counts:
            assert_close(torch.compile(fn, backend="flyback", fullgraph=True, **settings)(x), fn(x))
        assert (counts.kernel_launches, counts.fallback_calls) == (1, 0)

    @parametrize(
        "settings,message",
        [
            ({"options": {"fallbak": "error"}}, "no option 'fallbak'.*'fallback', 'mode'"),
            ({"options": {"fallback": True}}, "'fallback' cannot be True.*'allow', 'error'"),
            ({"options": {"codegen": "ptx"}}, "'codegen' cannot be 'ptx'.*'cuda', 'triton'"),
            ({"mode": "fastest"}, "'mode' cannot be 'fastest'.*'max-autotune'"),
        ],
        name_fn=lambda settings, message: "_".join(settings.get("options", settings)),
    )
    def test_bad_option_is_named_with_the_valid_ones(self, settings, message):
        with pytest.raises(Exception, match=message) as raised:
            torch.compile(lambda x: x + 1, backend="flyback", **settings)(torch.ones(2))
        assert isinstance(raised.value.inner_exception, flyback.InputError)

    @parametrize("arguments", [[], ["frobnicate"], ["cache", "purge"]])
    def test_bad_command(self, arguments, capsys):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert "usage: flyback" in capsys.readouterr().err


def test_triton_is_refused_for_the_cpu(tmp_path):
    pytest.importorskip("triton")
    model, x, options = torch.nn.ReLU(), torch.ones(2), {"codegen": "triton"}
    with pytest.raises(Exception, match=r"InputError: .*is for GPUs, and this graph's tensors are on the CPU"):
        torch.compile(lambda x: x + 1, backend="flyback", options=options)(x)
    with pytest.raises(flyback.InputError, match="is for GPUs, and the target is 'cpu-avx2'"):
        flyback.explain(model, x, target="cpu-avx2", options=options)
    for target in (None, ["sm_90", "cpu"]):
        with pytest.raises(flyback.InputError, match="is for GPUs, and this export is for the CPU"):
            flyback.export(model, (x,), tmp_path / "refused.flyback", target=target, options=options)


def test_export_takes_only_codegen_which_needs_triton(tmp_path, monkeypatch):
    arguments = torch.nn.ReLU(), (torch.ones(2),), tmp_path / "refused.flyback"
    with pytest.raises(flyback.InputError, match="no option 'mode'; its only option is 'codegen'"):
        flyback.export(*arguments, options={"mode": "default"})
    toolchain.cache_clear()
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(flyback.ToolchainError, match="needs Triton, which is not installed: pip install triton"):
        flyback.export(*arguments, target="sm_90", options={"codegen": "triton"})


def test_import_loads_no_framework_and_no_gpu_library():
    loaded = run_script("""
        import sys, flyback, flyback.triton
        assert set(flyback.stats().values()) == {0}
        print(*(name for name in ("torch", "triton", "sympy", "numpy") if name in sys.modules))
        maps = open("/proc/self/maps").read()
        print(*(name for name in ("libcuda", "libnvrtc", "libcublas", "libcupti", "/dev/nvidia") if name in maps))
    """)
    assert loaded == ""


def test_entry_point_needs_no_import_and_loads_no_more_of_inductor_than_aot_eager():
    extra = run_script("""
        import sys, torch
        def modules_after(backend):
            torch.compile(lambda x: x.sin() + 1, backend=backend)(torch.ones(3))
            return {name for name in sys.modules if name.startswith(("torch._inductor", "triton"))}
        before = modules_after("aot_eager")
        print(*modules_after("flyback") - before)
        assert sys.modules["flyback"].stats()["kernel_launches"] == 1
    """)
    assert extra == ""


def test_public_names():
    packages = {"overrides", "testing", "triton"}
    assert {module.name for module in pkgutil.iter_modules(flyback.__path__) if module.name[0] != "_"} == packages
    assert {name for name in vars(flyback) if name[0] != "_"} - packages == {*flyback.__all__} - {"__version__"}
    declaring = {"Declaration", "Descriptor", "Float", "Integer", "Tensor", "Variant", "export"}
    assert {*flyback.triton.__all__} == declaring | {"cdiv", "max", "min", "multiprocessors", "symbols"}
    assert flyback.__version__ == importlib.metadata.version("flyback")
    assert list(flyback.stats()) == [
        "kernel_launches",
        "fallback_calls",
        "graph_replays",
        "graph_captures",
        "kernels_built",
        "cache_hits",
        "graph_cache_hits",
    ]


def test_doctor():
    result = run_python("-m", "flyback", "doctor")
    assert result.returncode == 0, result.stderr
    findings = dict(line.split(": ", 1) for line in result.stdout.splitlines() if ": " in line)
    assert {"flyback", "PyTorch", "host compiler", "CPU", "NVRTC", "cache"} <= set(findings)
    assert "not usable" not in findings["host compiler"]
    assert torch.version.cuda is None or "not usable" not in findings["NVRTC"]


def test_doctor_names_a_missing_compiler(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    main(["doctor"])
    assert "not usable: CXX names 'no-such-compiler'" in capsys.readouterr().out


def test_cache_command(empty_cache, capsys):
    assert_compiles(lambda x: x + 1, torch.randn(5), kernels=SOME)
    (empty_cache / "notes.txt").write_text("not an entry")
    for arguments, entries in [(["cache"], 1), (["cache", "clear"], 0), (["cache"], 0)]:
        assert main(arguments) == 0
        assert f"{empty_cache}, {entries} entries" in capsys.readouterr().out
    assert (empty_cache / "notes.txt").exists()


def test_a_plain_inference_call_runs_no_python_below_dynamo():
    def files_run_by(function, *args):
        compiled, seen = torch.compile(function, backend="flyback"), set()
        compiled(*args)
        sys.setprofile(lambda frame, event, _: seen.add(frame.f_code.co_filename) if event == "call" else None)
        try:
            compiled(*args)
        finally:
            sys.setprofile(None)
        return [name for name in seen if name.endswith("runtime_wrappers.py") or "/flyback/_" in name]

    assert files_run_by(lambda x: x + 1, torch.ones(3)) == []
    assert files_run_by(lambda x: x.add_(1) * 2, torch.ones(3)) == []
    assert files_run_by(lambda x: x[1:], torch.ones(3)) != []  # PyTorch makes the view


@pytest.mark.parametrize("young", [0, 300])
def test_a_compile_leaves_the_garbage_collector_as_it_was(young):
    usual = gc.get_threshold()
    gc.set_threshold(young)
    try:
        torch.compile(lambda x: x + 1, backend="flyback")(torch.ones(3))
        with pytest.raises(RuntimeError, match="PyTorch would have to run"):
            torch.compile(torch.linalg.inv, backend="flyback", options={"fallback": "error"})(torch.eye(3))
        assert gc.get_threshold() == (young, *usual[1:])
    finally:
        gc.set_threshold(*usual)


def test_such_a_call_may_write_to_a_tensor_from_inference_mode():
    run = torch.compile(lambda x: x.add_(1) * 2, backend="flyback")
    run(torch.ones(3))
    with torch.inference_mode():
        x = torch.ones(3)
        assert run(x).tolist() == [4] * 3
    assert x.tolist() == [2] * 3
