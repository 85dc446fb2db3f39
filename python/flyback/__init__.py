"""A C++ tensor compiler and runtime for PyTorch: ``torch.compile(model, backend="flyback")``."""

import os as _os
import sys as _sys
from importlib import import_module as _import_module

from flyback import _accelerate, _core
from flyback._core import Error, FallbackError, InputError, InternalError, ToolchainError
from flyback._explain import explain
from flyback._export import export
from flyback._load import load

__all__ = [
    "Error",
    "FallbackError",
    "InputError",
    "InternalError",
    "ToolchainError",
    "__version__",
    "explain",
    "export",
    "load",
    "stats",
]
__version__ = "0.1.0"

# The empty entry is the working folder, which is no place to trust.
_core.add_package_folders([entry for entry in _sys.path if entry and isinstance(entry, str)])
_core.set_nvrtc_program(_os.path.join(_os.path.dirname(_core.__file__), "bin", "flyback-nvrtc"))
_accelerate.register()


def stats() -> dict[str, int]:
    """Count what this process has done so far.

    ``kernel_launches`` are runs of generated code and ``fallback_calls`` are ops that PyTorch ran; library calls are
    neither. ``kernels_built`` went through a compiler, and ``cache_hits`` did not need to. ``graph_cache_hits``
    are graphs that came from the cache without being traced again.
    ``graph_replays`` and ``graph_captures`` count CUDA graphs, whose kernels are in ``kernel_launches`` too.
    """
    return _core.stats()


def __getattr__(name: str) -> object:
    if name in ("overrides", "testing", "triton"):  # On first use, because the first two import torch.
        return _import_module(f"flyback.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
