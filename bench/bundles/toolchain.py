"""Builds the C++ programs in harness/, and says where their libraries are."""

import importlib.util
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import torch
from probes import Figures

from bundles import suite

_SOURCES = Path(__file__).resolve().parent / "harness"


def _package(name: str) -> Path:
    spec = importlib.util.find_spec(name)
    if not spec or not spec.submodule_search_locations:
        raise RuntimeError(f"{name} is not installed")
    folders = [Path(folder) for folder in spec.submodule_search_locations]  # an editable install has two
    return next((folder for folder in folders if (folder / "lib").is_dir()), folders[0])


def _flags(side: str, device: str) -> list[str]:
    if side == suite.BARE:
        return []
    root = _package("flyback" if side == suite.FLYBACK else "torch")
    flags = ["-isystem", str(root / "include"), f"-L{root / 'lib'}", f"-Wl,-rpath,{root / 'lib'}"]
    if side == suite.FLYBACK:
        return [*flags, str(_runtime_library())]
    # libtorch_cuda registers the GPU's runner as it loads. Nothing names it, so the linker would drop it.
    libraries = ["torch_cpu", "c10", *(["torch_cuda", "c10_cuda"] if device == "cuda" else [])]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return [*flags, "-Wl,--no-as-needed,--allow-shlib-undefined", *(f"-l{library}" for library in libraries)]


def _runtime_library() -> Path:
    folder = _package("flyback") / "lib"
    if found := sorted(folder.glob("libflyback_runtime.so.*")):
        return found[0]
    raise RuntimeError(f"no libflyback_runtime in {folder}")


def _compile(output: Path, *arguments: str) -> None:
    command = [os.environ.get("CXX", "g++"), "-std=c++20", "-O3", "-march=native", "-o", str(output), *arguments]
    built = subprocess.run(command, capture_output=True, check=False)
    if built.returncode:
        raise RuntimeError(f"cannot build {output.name}: {built.stderr.decode(errors='replace')[:2000]}")


def build_harness(side: str, work: suite.Work) -> Figures:
    program = work.harness(side)
    _compile(program, str(_SOURCES / "main.cpp"), str(_SOURCES / f"{side}.cpp"), *_flags(side, work.device), "-ldl")
    if side == suite.PEER and work.device == "cpu":
        # A package asks for libtorch.so, which only pulls in other libraries: in a CUDA wheel, 2 GB of the GPU's.
        _compile(program.with_name("libtorch.so"), "-shared", "-xc++", os.devnull)
    return {}


def stripped_runtime_bytes() -> int:
    with tempfile.TemporaryDirectory() as folder:
        stripped = Path(folder, "stripped.so")
        subprocess.run(["strip", "-o", stripped, _runtime_library()], check=True)
        return stripped.stat().st_size


def harness_environment(side: str, work: suite.Work) -> dict[str, str]:
    """Both sides get as many threads as PyTorch takes, and the cuBLAS and cuDNN that it uses."""
    torch_folder = _package("torch")
    folders = [work.harness(side).parent, torch_folder / "lib"] if side == suite.PEER else []
    if work.device == "cuda":
        folders += sorted(torch_folder.parent.glob("nvidia/*/lib"))
    search_path = ":".join(filter(None, [*map(str, folders), os.environ.get("LD_LIBRARY_PATH")]))
    threads = dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS"], str(torch.get_num_threads()))
    return {**os.environ, **threads, "LD_LIBRARY_PATH": search_path}


def find_cuda_toolkit() -> None:
    """Sets CUDA_HOME, where AOTInductor looks for headers. PyTorch reads it once, and guesses wrong at a link."""
    nvcc = shutil.which("nvcc")
    homes = [os.environ.get("CUDA_HOME"), nvcc and Path(nvcc).resolve().parents[1], "/usr/local/cuda"]
    for home in filter(None, homes):
        if Path(home, "include", "cuda.h").exists():
            os.environ["CUDA_HOME"] = str(home)
            return
