"""Each way to install flyback gives a package that runs the main example outside the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parents[2]
EXPORT_A_PRODUCT = """
import flyback, torch
from safetensors.torch import save_file
model, x = torch.nn.Linear(32, 48), torch.randn(16, 32)
flyback.export(model, (x,), "linear.flyback")
save_file({"input": x}, "in.safetensors")
save_file({"output0": model(x).detach()}, "expected.safetensors")
"""
COVER_AN_OUTER_PRODUCT = """
import sys
sys.modules["triton"] = None
import flyback, torch
for target in ("sm_90", "sm_100", "sm_120"):
    found = flyback.overrides.covers("bmm", torch.ones(2, 4, 1), torch.ones(2, 1, 128), target=target)
    assert found, found.reason
"""


def run(*command, cwd):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["FLYBACK_CACHE_DIR"] = str(cwd / "cache")
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, f"{command} failed:\n{result.stdout}\n{result.stderr}"
    return result.stdout


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT, cwd=folder)
    (path,) = folder.glob("flyback-*.whl")
    return path


def check_install(requirement, folder):
    venv.create(folder / "venv", with_pip=True)
    python = folder / "venv/bin/python"
    run(python, "-m", "pip", "install", "--no-deps", requirement, "onednn-cpu-gomp", cwd=folder)
    # Borrow PyTorch from this environment, which saves a download of several gigabytes.
    (site_packages,) = folder.glob("venv/lib/python*/site-packages")
    (site_packages / "borrowed.pth").write_text(sysconfig.get_path("platlib") + "\n")

    location = run(python, "-c", "import flyback._core as core; print(core.__file__)", cwd=folder)
    assert Path(location.strip()).is_relative_to(site_packages)
    assert "flyback" in run(python, "-c", "import torch; print(torch.compiler.list_backends())", cwd=folder)
    assert "host compiler" in run(folder / "venv/bin/flyback", "doctor", cwd=folder)
    run(python, "-c", COVER_AN_OUTER_PRODUCT, cwd=folder)

    shutil.copytree(ROOT / "examples", folder / "examples")
    assert "eager" in run(python, "examples/generate.py", cwd=folder).lower()
    assert any((folder / "cache/entries").iterdir()), "the example built no kernel"

    # The program on PATH is the native one, and finds oneDNN with no variable set.
    program = folder / "venv/bin/flyback-run"
    assert program.read_bytes().startswith(b"\x7fELF")
    run(python, "-c", EXPORT_A_PRODUCT, cwd=folder)
    run(
        "env", "-i", program, "linear.flyback", "--inputs", "in.safetensors", "--outputs", "out.safetensors", cwd=folder
    )
    torch.testing.assert_close(load_file(folder / "out.safetensors"), load_file(folder / "expected.safetensors"))
    package = run(folder / "venv/bin/flyback", "--cmake-dir", cwd=folder).strip()
    assert Path(package, "flybackConfig.cmake").is_file()


def test_wheel_holds_only_the_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
    assert all(name.startswith(("flyback/", "flyback-")) for name in names)
    assert sum(name.startswith("flyback/_core.") and name.endswith(".so") for name in names) == 1
    assert {
        "flyback/bin/flyback-nvrtc",
        "flyback/bin/flyback-run",
        "flyback/include/dlpack/LICENSE",
        "flyback/include/dlpack/dlpack.h",
        "flyback/include/flyback/flyback.h",
        "flyback/include/flyback/flyback.hpp",
        "flyback/kernels/bmm.flyback",
        "flyback/lib/cmake/flyback/flybackConfig.cmake",
        "flyback/lib/libflyback_runtime.so.1",
    } <= set(names)
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))


def test_wheel_installs_and_runs(wheel, tmp_path):
    check_install(wheel, tmp_path)


def test_git_url_installs_and_runs(tmp_path):
    check_install(f"git+{ROOT.as_uri()}", tmp_path)
