"""Builds the bundle of the bmm override. Usage: build_kernels.py EXTENSION OUTPUT

It runs before flyback is installed, and with no PyTorch, so it loads each part from its file.
"""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType

SOURCES = Path(__file__).resolve().parents[1] / "python"


def load(name: str, path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(extension: str, output: str) -> None:
    load("flyback._core", Path(extension))
    flyback = load("flyback", SOURCES / "flyback/__init__.py")
    bmm = load("bmm", SOURCES / "flyback/overrides/_bmm.py")
    kernel = load("bmm_kernel", SOURCES / "flyback/overrides/_bmm_kernel.py").outer_product
    Path(output).parent.mkdir(parents=True, exist_ok=True)
    flyback.triton.export(kernel, bmm.DECLARATION, output, target=bmm.TARGETS)


if __name__ == "__main__":
    main(*sys.argv[1:])
