"""Gathers a bundle and all that runs it into a folder that works wherever it is copied."""

import importlib.metadata
import os
import shutil
from pathlib import Path

from flyback import _core

# In an editable install this is not the folder of the Python files.
INSTALLED = Path(_core.__file__).parent


def gather(bundle: Path, folder: Path) -> None:
    """Everything is found before anything is copied, so that a missing library leaves no half-made folder."""
    files = [bundle, _installed("bin/flyback-run"), _installed("lib/libflyback_runtime.so.*")]
    copies = {folder / file.name: file for file in files}
    for library in _libraries(bundle):
        copies[folder / library.name] = library
    for destination, licence in _licences(list(copies.values())).items():
        copies[folder / "licenses" / destination] = licence
    for destination, source in copies.items():
        _copy(source, destination)


def _installed(pattern: str) -> Path:
    for path in INSTALLED.glob(pattern):
        return path
    raise _core.ToolchainError(f"{INSTALLED} has no {pattern}. Install flyback again.")


def find_library(library: str, cuda_major: int = 13) -> Path:
    """The file that this process would load for one of the libraries that `flyback inspect` names."""
    if library == "oneDNN":
        find_library("OpenMP")  # oneDNN needs it, and would look in the system's folders alone.
    gpu_cure = "Install a CUDA build of PyTorch, which brings it."
    names, cure = {
        "OpenMP": (["libgomp.so.1"], "Install PyTorch, which brings it, or the system's libgomp1."),
        "oneDNN": (["libdnnl.so.3"], "Run `pip install onednn-cpu-gomp`."),
        "cuBLASLt": ([f"libcublasLt.so.{major}" for major in dict.fromkeys([cuda_major, 13, 12])], gpu_cure),
        "cuDNN": (["libcudnn.so.9"], gpu_cure),
    }[library]
    return _core.find_library(names, library, cure)


def _libraries(bundle: Path) -> list[Path]:
    """All but the CUDA driver, which has to match the other machine's kernel."""
    files = []
    for library, cuda_major in _core.libraries_of_bundle(bundle):
        path = find_library(library, cuda_major)
        files.append(path)
        if library == "cuDNN":  # It opens its own parts, and cuBLASLt, as it needs them.
            files += [*sorted(path.parent.glob("libcudnn_*.so.9")), find_library("cuBLASLt", cuda_major)]
    return files


def _licences(files: list[Path]) -> dict[Path, Path]:
    """Those of the wheels that installed these files, each under its wheel's name."""
    names, resolved = {file.name for file in files}, {file.resolve() for file in files}
    licences = {}
    for wheel in importlib.metadata.distributions():
        record = wheel.read_text("RECORD") or ""  # Far quicker than `wheel.files`.
        if not any(f"/{name}," in record for name in names):
            continue
        entries = wheel.files or []
        if any(entry.name in names and Path(entry.locate()).resolve() in resolved for entry in entries):
            for entry in entries:
                is_notice = entry.name.upper().startswith(("LICENSE", "NOTICE", "THIRD-PARTY"))
                if is_notice and (entry.parts[0].endswith(".dist-info") or "share" in entry.parts):
                    inside = entry.parts[entry.parts.index("licenses") + 1 :] if "licenses" in entry.parts else ()
                    licences[Path(wheel.name, *(inside or [entry.name]))] = Path(entry.locate())
    return {name: path for name, path in licences.items() if path.is_file()}


def _copy(source: Path, destination: Path) -> None:
    if destination.exists() and destination.samefile(source):
        return
    destination.parent.mkdir(parents=True, exist_ok=True)
    # A program that runs from the folder has the old file mapped, so that one is replaced and not overwritten.
    draft = destination.with_name(f".{destination.name}.{os.getpid()}")
    try:
        shutil.copy(source, draft)
        draft.replace(destination)
    finally:
        draft.unlink(missing_ok=True)
