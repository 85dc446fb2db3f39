"""report.save: kernels as files that run and time themselves."""

import gc
import math
import os
import re
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flyback
from flyback import _triton
from flyback._saving.text import comment, origin
from flyback.testing import instantiate_device_type_tests

TRITON = {"codegen": "triton"}
TIME = re.compile(r": \d+\.\d+ us, \d+\.\d GB/s")
PATH = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/local/cuda/bin"])


def run(path, **variables):
    """Runs the command that the file starts with."""
    command = re.search(r"To run it.*\n\S+ +(.*)", path.read_text())[1]
    environment = os.environ | {"PATH": PATH, "OMP_WAIT_POLICY": "passive"} | variables
    return subprocess.run(
        command, shell=True, cwd=path.parent, env=environment, capture_output=True, text=True, check=False, timeout=300
    )


def mean_of(result):
    assert result.returncode == 0, result.stderr
    return float(re.search(r"mean of the results: (\S+)", result.stdout)[1])


def edit(path, old, new):
    heading, code = path.read_text().split("\n\n", 1)
    assert old in code
    path.write_text(f"{heading}\n\n{code.replace(old, new)}")


def shifted(x):
    return (x - x) + 3.5


def test_a_cpp_kernel_runs_and_takes_an_edit(tmp_path):
    x = torch.randn(37, 50, dtype=torch.float16)
    torch._dynamo.mark_dynamic(x, 0)
    report, tensor = flyback.explain(shifted, x), weakref.ref(x)
    del x
    gc.collect()
    assert tensor() is None
    (kernel,) = report.kernels
    assert kernel.language == "C++"
    assert kernel.locations == [f"{__file__}:{shifted.__code__.co_firstlineno + 1}: return (x - x) + 3.5"]

    (path,) = report.save(tmp_path / "new" / "folder")
    assert path.name == f"{kernel.name}.cpp"
    assert "return (x - x) + 3.5" in path.read_text()
    edit(path, "3.5", "7.5")
    result = run(path)
    assert mean_of(result) == 7.5
    assert TIME.search(result.stdout)


def test_a_cpp_combo_runs_in_threads(tmp_path):
    def several(x, table, rows, counts):
        counts.mul_(2)
        return x.softmax(0), table[rows], rows // rows

    report = flyback.explain(several, torch.randn(64, 2048), torch.randn(2, 8), torch.ones(5).long(), torch.ones(9))
    path = next(path for path in report.save(tmp_path) if path.name.startswith("combo"))
    result = run(path, OMP_NUM_THREADS="2")
    assert 0 < mean_of(result) < 100
    assert TIME.search(result.stdout)


def test_a_kernel_that_rejects_the_samples_prints_no_time(tmp_path):
    (path,) = flyback.explain(lambda x: x // (x - 1), torch.full((8,), 3)).save(tmp_path)
    result = run(path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "divided by zero" in result.stderr


def test_names_are_unique_and_errors_are_clear(tmp_path):
    def thrice(x):
        for shift in (1, 2, 1):
            x = (x + shift).sort().values
        return x

    report = flyback.explain(thrice, torch.randn(8))
    paths = report.save(str(tmp_path))
    assert [path.name for path in paths] == ["fused_add.cpp", "fused_add_2.cpp"]
    with pytest.raises(flyback.InputError, match="is not a folder"):
        report.save(paths[0])
    with pytest.raises(flyback.InputError, match="path of a folder"):
        report.save(None)


def test_the_models_text_stays_in_its_comment():
    lines = ["m.py:1: x  # coding: rot13", "m.py:2: a\nb\fc\rd\0e\udc80", "m.py:3: x + \\ ", "m.py:4: " + "y\\" * 200]
    in_python = comment("#", origin(["aten.add.Tensor"], lines))
    assert eval(compile(f"{in_python}1".encode(), "saved.py", "eval")) == 1
    for line in comment("//", origin(["aten.add.Tensor"], lines)).splitlines():
        assert line.startswith("//")
        assert not line.rstrip().endswith("\\")
        assert len(line) <= 120


@pytest.mark.skipif(not _triton.is_installed(), reason="needs Triton")
def test_a_triton_kernel_runs_under_the_interpreter_and_takes_an_edit(tmp_path):
    report = flyback.explain(shifted, torch.randn(37, 50), target="sm_90", options=TRITON)
    (kernel,) = report.kernels
    assert kernel.language == "Triton"
    assert kernel.source.startswith("# Ops: aten.sub.Tensor, aten.add.Tensor\n# From:\n")
    assert f"{kernel.name} (Triton): " in str(report)
    (path,) = report.save(tmp_path)
    edit(path, "3.5", "7.5")
    assert mean_of(run(path, TRITON_INTERPRET="1")) == 7.5


class TestOnGpu:
    def test_each_kind_of_kernel_runs_and_times_itself(self, device, tmp_path):
        def half(*sizes):
            return torch.randn(sizes, device=device, dtype=torch.float16)

        def kinds(x, scale, long_rows, rows, a, b, query, keys):
            results = [(x.T + 1).contiguous() * scale]
            torch._dynamo.graph_break()
            results.append(long_rows.softmax(-1))
            torch._dynamo.graph_break()
            results.append(a[rows])
            torch._dynamo.graph_break()
            results += [a.mul_(torch.rand_like(a)), torch.randn_like(b)]
            torch._dynamo.graph_break()
            results.append((a @ b).relu())
            return results, F.scaled_dot_product_attention(query, keys, keys)

        x, rows = half(30, 50), torch.arange(8, device=device)
        torch._dynamo.mark_dynamic(x, [0, 1])
        inputs = [x, torch.tensor(2.0), half(2, 131072), rows, half(256, 128), half(128, 512)]
        inputs += [half(1, 4, 1, 64), half(1, 4, 2048, 64)]
        paths = flyback.explain(kinds, *inputs).save(tmp_path / "cuda")
        if _triton.is_installed():
            saved = flyback.explain(kinds, *inputs, options=TRITON).save(tmp_path / "triton")
            in_triton = [path for path in saved if path.suffix == ".py"]
            assert len(in_triton) >= 5
            paths += in_triton
        paths = [path for path in paths if path.suffix != ".cu" or shutil.which("nvcc", path=PATH)]
        if not paths:
            pytest.skip("needs nvcc or Triton")
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for path, result in zip(paths, pool.map(run, paths), strict=True):
                assert 0 < abs(mean_of(result)) < math.inf, path
                assert TIME.search(result.stdout), path


instantiate_device_type_tests(TestOnGpu, globals(), only_for="cuda")
