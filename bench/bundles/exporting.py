"""Times the step from an exported program to a file, under flyback or AOTInductor. Each needs a fresh process."""

import ctypes
import functools
import gc
import importlib
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from probes import Figures

from bundles import suite


def _seconds(export: Callable[[], object]) -> float:
    gc.collect()
    gc.freeze()
    start = time.perf_counter()
    with torch.no_grad():
        export()
    return round(time.perf_counter() - start, 3)


def with_flyback(name: str, work: suite.Work) -> Figures:
    import flyback

    importlib.import_module("flyback._export.exporter")  # or the first export would
    program, path = torch.export.load(work.program(name)), work.model(name, suite.FLYBACK)
    args, kwargs = program.example_inputs
    seconds = _seconds(lambda: flyback.export(program, args, path, kwargs=kwargs))
    return {"export_s": seconds, "file_bytes": path.stat().st_size}


def _let_linker_find_driver() -> None:
    """AOTInductor links with -lcuda, and a container often has only libcuda.so.1."""
    ctypes.CDLL("libcuda.so.1")
    files = (line.split()[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    if driver := next((file for file in files if "/libcuda.so" in file), None):
        folder = tempfile.mkdtemp()
        Path(folder, "libcuda.so").symlink_to(driver)
        os.environ["LIBRARY_PATH"] = ":".join(filter(None, [os.environ.get("LIBRARY_PATH"), folder]))


def with_aotinductor(name: str, work: suite.Work) -> Figures:
    for module in ("compile_fx", "package", "codegen.cpp_wrapper_gpu" if work.device == "cuda" else "codegen.cpp"):
        importlib.import_module(f"torch._inductor.{module}")
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    if work.device == "cuda":
        _let_linker_find_driver()
        torch._inductor.config.cpp.vec_isa_ok = False  # or it probes the CPU with builds that no GPU model needs
    figures, settings = {}, {}
    if not shutil.which("openssl"):  # it hashes its headers with that program
        settings = {"aot_inductor.precompile_headers": False, "cpp_cache_precompile_headers": False}
        figures = {"warning": "prepare: no openssl, so headers were not precompiled"}
    program, path = torch.export.load(work.program(name)), work.model(name, suite.PEER)
    compile_program = functools.partial(torch._inductor.aoti_compile_and_package, inductor_configs=settings)
    seconds = _seconds(lambda: compile_program(program, package_path=str(path)))
    if work.device == "cpu" and not pick_vec_isa():
        raise RuntimeError("Inductor could not build vector code here, so it is no fair peer")
    return figures | {"export_s": seconds, "file_bytes": path.stat().st_size}
