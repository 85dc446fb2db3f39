"""Calling a kernel's bundle: from Python, and through the C API under flyback-run."""

import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from processes import run_script
from safetensors.torch import load_file, save_file

import flyback
import flyback.triton as ft

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

RUNNER = Path(flyback._core.__file__).parent / "bin" / "flyback-run"
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@triton.jit
def scale(x_ptr, out_ptr, alpha, shift, columns, x_stride, out_stride, BLOCK: tl.constexpr):
    row, at = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(x_ptr + row * x_stride + at, at < columns).to(tl.float32)
    tl.store(out_ptr + row * out_stride + at, x * alpha + shift, at < columns)


@triton.jit
def both_signs(x_ptr, plus_ptr, minus_ptr):
    x = tl.load(x_ptr + tl.program_id(0))
    tl.store(plus_ptr + tl.program_id(0), x)
    tl.store(minus_ptr + tl.program_id(0), -x)


@triton.jit
def increment(x_ptr):
    tl.store(x_ptr + tl.program_id(0), tl.load(x_ptr + tl.program_id(0)) + 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    target = None if torch.cuda.is_available() else "sm_90"
    m, n, block = ft.symbols("M N BLOCK")
    x, out = (ft.Tensor(name, [m, n], strides=[None, 1]) for name in ["x", "out"])
    alpha, shift = ft.Float("alpha"), ft.Integer("shift")
    arguments = {"x_ptr": x, "out_ptr": out, "alpha": alpha, "shift": shift, "columns": n}
    declaration = ft.Declaration(
        inputs=[x, alpha, shift],
        outputs=[out],
        arguments=arguments | {"x_stride": x.stride(0), "out_stride": out.stride(0)},
        grid=[m, ft.cdiv(n, block)],
        variants=[ft.Variant(dtype, {"BLOCK": 64}) for dtype in ["float32", "bfloat16"]],
    )
    ft.export(scale, declaration, folder / "scale.flyback", target)

    x, plus, minus = (ft.Tensor(name, [n]) for name in ["x", "plus", "minus"])
    arguments = {"x_ptr": x, "plus_ptr": plus, "minus_ptr": minus}
    common = {"grid": [n], "variants": [ft.Variant("float32", {})]}
    declaration = ft.Declaration(inputs=[x], outputs=[plus, minus], arguments=arguments, **common)
    ft.export(both_signs, declaration, folder / "both_signs.flyback", target)

    x = ft.Tensor("x", [n], written=True)
    declaration = ft.Declaration(inputs=[x], outputs=[], arguments={"x_ptr": x}, **common)
    ft.export(increment, declaration, folder / "increment.flyback", target)
    return folder


@pytest.fixture(scope="module")
def kernel(folder):
    return flyback.load(folder / "scale.flyback")


def whole_numbers(*sizes, dtype=torch.float32):
    """Small enough that every result here is exact."""
    return torch.randint(-8, 8, sizes, device="cuda").to(dtype)


def test_loading_needs_no_gpu_and_imports_neither_torch_nor_triton(folder):
    script = f"""
        import sys, flyback
        print(flyback.load({str(folder / "scale.flyback")!r}), "torch" in sys.modules, "triton" in sys.modules)
    """
    assert (
        run_script(script, CUDA_VISIBLE_DEVICES="") == "<flyback kernel scale(x, alpha, shift, out=None)> False False"
    )
    with pytest.raises(flyback.ToolchainError, match="the kernel scale cannot run on cpu"):
        flyback.load(folder / "scale.flyback", "cpu")


def test_a_mistaken_call_names_the_kernel_and_the_cause(folder, kernel):
    x = torch.ones(2, 3)
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(2, 3)
    for args, kwargs, message in [
        ((x, 2.0), {}, "did not get 'shift'"),
        ((x, 2.0, 1, x, x), {}, "got 5 arguments"),
        ((x, 2.0, 1), {"x": x}, "got 'x' twice"),
        ((x, 2.0, 1), {"y": x}, "got the unknown argument 'y'"),
        ((x, 2.0, 1), {}, "'x' to be on the GPU, but it is on the CPU"),
        ((x.to("meta"), 2.0, 1), {}, "'x' to be on the GPU"),
        ((fake, 2.0, 1), {}, "'x' to be a plain tensor"),
        ((x.to_sparse(), 2.0, 1), {}, "'x' to be a plain tensor"),
        ((None, 2.0, 1), {}, "'x' to be a plain tensor"),
        ((x._neg_view(), 2.0, 1), {}, "'x' to hold its values"),
    ]:
        with pytest.raises(flyback.InputError, match=f"the kernel scale.*{message}"):
            kernel(*args, **kwargs)
    with pytest.raises(flyback.InputError, match="all of its outputs or none"):
        flyback.load(folder / "both_signs.flyback")(x, minus=x)
    with pytest.raises(TypeError):
        type(kernel)()


@needs_gpu
class TestOnGpu:
    @pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_arguments_go_by_position_or_name_and_are_not_copied(self, kernel, dtype):
        x = whole_numbers(3, 200, dtype=dtype)[:, :130]
        for got in [kernel(x, 2.0, 1), kernel(x, 2, 1, out=None), kernel(shift=1, x=x, alpha=2.0)]:
            assert got.is_contiguous()
            assert got.dtype == dtype
            assert torch.equal(got, x * 2 + 1)
        padded = torch.zeros(3, 144, device="cuda", dtype=dtype)
        out = padded[:, :130]
        assert kernel(x, 2.0, 1, out) is out
        assert kernel(x, 0.5, -3, out=out) is out
        assert torch.equal(out, x * 0.5 - 3)
        assert not padded[:, 130:].any()
        assert kernel(x[:0], 2.0, 1).shape == (0, 130)

    def test_a_call_that_no_variant_takes_says_why(self, kernel):
        x = whole_numbers(4, 64)
        for args, message in [
            ((x.half(), 2.0, 1), "'x' to be float32 or bfloat16, but it is float16"),
            ((x.t(), 2.0, 1), "stride 1 of 'x' to be 1, but it is 64"),
            ((x[:, 1:], 2.0, 1), "'x' to be aligned to 16 bytes, but it is 4 bytes off"),
            ((x, 2.0, 1.5), "'shift' to be a 64-bit integer, but it is a float"),
            ((x, 2.0, 2**31), "'shift' to fit in 32 bits"),
            ((x, 2.0, 1, x.cpu()), "'out' to be on the GPU"),
        ]:
            with pytest.raises(flyback.InputError, match=f"the kernel scale.*{message}"):
                kernel(*args)

    def test_several_outputs_come_as_a_tuple_and_none_as_none(self, folder):
        x = whole_numbers(5)
        split = flyback.load(folder / "both_signs.flyback", "cuda")
        version = x._version
        plus, minus = split(x)
        assert torch.equal(plus, x)
        assert torch.equal(minus, -x)
        swapped = split(x, minus=plus, plus=minus)
        assert [id(it) for it in swapped] == [id(minus), id(plus)]
        assert (x._version, plus._version, minus._version) == (version, 1, 1)
        assert flyback.load(folder / "increment.flyback")(minus) is None
        assert torch.equal(minus, x + 1)
        assert minus._version == 2

    def test_a_graph_captures_the_first_call_and_its_output(self, folder):
        fresh, x, graph = flyback.load(folder / "scale.flyback"), whole_numbers(3, 70), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = fresh(fresh(x, 2.0, 0), 1.0, 5)
        x.copy_(whole_numbers(3, 70))
        graph.replay()
        assert torch.equal(out, x * 2 + 5)

    def test_threads_each_use_their_own_stream(self, kernel):
        def work(shift):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(8, 1024, device="cuda")
                torch.cuda._sleep(20_000_000)  # A launch on another stream would overtake the next line's.
                x += 1
                for _ in range(20):
                    x = kernel(x, 1.0, shift)
                return x.unique().tolist()

        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(work, range(4))) == [[1], [21], [41], [61]]

    def test_a_thread_with_no_context_can_call(self, kernel):
        x = whole_numbers(3, 70)
        out = torch.empty_like(x)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(kernel, x, 3.0, 0, out).result()
        assert torch.equal(out, x * 3)

    def test_flyback_run_runs_it(self, folder, tmp_path):
        def run(name, **inputs):
            save_file(inputs, tmp_path / "in.safetensors")
            command = [RUNNER, folder / name, "--inputs", "in.safetensors", "--outputs", "out.safetensors"]
            done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
            return load_file(tmp_path / "out.safetensors") if done.returncode == 0 else done.stderr

        x = whole_numbers(3, 70, dtype=torch.bfloat16).cpu()
        scalars = {"alpha": torch.tensor(2.0, dtype=torch.float64), "shift": torch.tensor(1)}
        assert torch.equal(run("scale.flyback", x=x, **scalars)["out"], x * 2 + 1)
        assert "the kernel scale does not take this call" in run("scale.flyback", x=x.half(), **scalars)
        assert run("increment.flyback", x=torch.zeros(3))["x"].tolist() == [1, 1, 1]
