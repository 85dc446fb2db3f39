import shutil
import signal
import textwrap
import warnings

import pytest
import torch
import torch.nn.functional as F
from processes import run_python
from torch.fx.experimental.proxy_tensor import make_fx

import flyback
from flyback._compile import compile_graph
from flyback._options import Options
from flyback.testing import assert_close, assert_compiles, instantiate_device_type_tests, parametrize, subtest
from flyback.testing._assert_compiles import counting


def compile_afresh(device="cpu", fn=lambda x: x * 3 + 1):
    torch.compiler.reset()
    with counting() as counts:
        assert_compiles(fn, torch.randn(20, device=device), kernels=1)
    return counts


def write_program(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return str(path)


class TestBadInput:
    def test_wrong_inputs_to_a_compiled_graph(self, device):
        x = torch.randn(4, 6, device=device)
        compiled = compile_graph(make_fx(lambda x: [x + 1], tracing_mode="fake")(x), [x], Options())
        unlike = [None, "x", x.double(), x[:2], x.flatten(), x.to("meta"), x.to_sparse()]
        for inputs in ([], [x, x], *([value] for value in unlike)):
            with pytest.raises(flyback.InputError, match="expected"):
                compiled(inputs)
        assert_close(compiled([x]), [x + 1])

    def test_users_names_never_become_code(self, device):
        name = 'zebra*/ "\\\n#error zebra'
        module = torch.nn.ModuleDict({name: torch.nn.LayerNorm(8)}).to(device)

        def zebra(zebra_input):
            return module[name](zebra_input["*/ #error zebra"]) + 1

        report = flyback.explain(zebra, {"*/ #error zebra": torch.randn(3, 8, device=device)})
        assert report.kernels
        assert not any("zebra" in kernel.source for kernel in report.kernels)

    def test_paths_never_pass_through_a_shell(self, device, tmp_path, monkeypatch):
        folder = tmp_path / "a b;'\"$(touch marker)`touch marker`é"
        folder.mkdir()
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("FLYBACK_CACHE_DIR", str(folder))
        monkeypatch.setenv("TMPDIR", str(folder))
        assert compile_afresh(device).kernels_built == 1
        assert compile_afresh(device).cache_hits == 1
        assert not list(tmp_path.rglob("marker"))

    @parametrize(
        "damage",
        [
            subtest(lambda data: b"", name="empty"),
            subtest(lambda data: data[: len(data) // 2], name="cut_short"),
            subtest(lambda data: data[:-40] + bytes(b ^ 1 for b in data[-40:]), name="bits_flipped"),
        ],
    )
    def test_damaged_cache_entry_is_a_miss(self, device, empty_cache, damage):
        compile_afresh(device)
        for path in filter(lambda path: path.is_file(), empty_cache.rglob("*")):
            path.write_bytes(damage(path.read_bytes()))
        assert compile_afresh(device).kernels_built == 1
        assert compile_afresh(device).cache_hits == 1

    def test_unusable_cache_folder_costs_one_warning(self, device, empty_cache):
        empty_cache.write_text("a file in the folder's place stops even root")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compile_afresh(device)
            compile_afresh(device, lambda x: x.cos())
        (warning,) = [warning for warning in caught if "FLYBACK_CACHE_DIR" in str(warning.message)]
        assert str(empty_cache) in str(warning.message)


instantiate_device_type_tests(TestBadInput, globals())


class TestGpuOnly:
    def test_index_out_of_range_on_the_gpu(self, device):
        script = f"""
            import torch
            compiled = torch.compile(lambda table, ids: table[ids] + 1, backend="flyback")
            for index in (9, 10):
                compiled(torch.randn(10, 8, device="{device}"), torch.tensor([1, index], device="{device}"))
                torch.cuda.synchronize()
                print("served", index, flush=True)
        """
        result = run_python("-c", textwrap.dedent(script))
        assert "served 9" in result.stdout
        assert "served 10" not in result.stdout
        assert "device-side assert" in result.stderr


instantiate_device_type_tests(TestGpuOnly, globals(), only_for="cuda")


@pytest.mark.usefixtures("empty_cache")
def test_missing_compiler(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(Exception, match=r"no-such-compiler.*Install g\+\+") as raised:
        compile_afresh()
    assert isinstance(raised.value.inner_exception, flyback.ToolchainError)
    monkeypatch.delenv("CXX")
    assert compile_afresh().kernels_built == 1


@pytest.mark.usefixtures("empty_cache")
def test_failing_compiler_is_quoted(monkeypatch, tmp_path):
    monkeypatch.setenv("CXX", write_program(tmp_path / "broken", r"printf 'out of cheese \377' >&2; exit 3"))
    with pytest.raises(flyback.ToolchainError, match="out of cheese"):
        flyback.explain(lambda x: x + 1, torch.ones(4))


def test_index_out_of_range_on_the_cpu():
    compiled = torch.compile(lambda table, ids: F.embedding(ids, table) + 1, backend="flyback")
    table = torch.randn(10, 8)
    for bad in (10, -1, 2**40):
        with pytest.raises(IndexError):
            compiled(table, torch.tensor([1, bad, 2]))
    assert_close(compiled(table, torch.tensor([1, 9, 2])), table[[1, 9, 2]] + 1)


def test_integer_division_by_zero_on_the_cpu():
    with pytest.raises(RuntimeError, match=r"(?i)zero"):
        torch.compile(lambda a, b: a // b, backend="flyback")(torch.arange(40), torch.arange(40) - 33)


def test_graph_for_another_machine_refuses_to_run():
    if torch.version.cuda is None:
        pytest.skip("this build of PyTorch brings no NVRTC")
    x = torch.randn(4)
    compiled = compile_graph(make_fx(lambda x: [x + 1], tracing_mode="fake")(x), [x], Options(), "sm_90")
    with pytest.raises(flyback.InputError, match="another machine"):
        compiled([x])


@pytest.mark.usefixtures("empty_cache")
def test_process_killed_while_it_compiles(tmp_path, monkeypatch):
    """The compiler stays the same file throughout, so both processes use the same cache key."""
    once = tmp_path / "kill-once"
    once.touch()
    real = shutil.which("c++") or shutil.which("g++") or shutil.which("clang++")
    wrapper = f'"{real}" "$@" || exit\nif [ -e "{once}" ]; then rm "{once}"; kill -9 $PPID; fi'
    monkeypatch.setenv("CXX", write_program(tmp_path / "compiler", wrapper))
    script = "import torch; torch.compile(lambda x: x * 3 + 1, backend='flyback')(torch.randn(20))"
    assert run_python("-c", script, TMPDIR=str(tmp_path)).returncode == -signal.SIGKILL
    once.unlink(missing_ok=True)  # Never this process.
    assert compile_afresh().kernels_built == 1
    assert compile_afresh().cache_hits == 1
