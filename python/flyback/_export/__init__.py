"""flyback.export. Importing this does not import torch."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from flyback._core import InputError
from flyback._options import parse_export_options


def export(
    model: Any,
    args: Any = (),
    path: str | os.PathLike[str] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | Sequence[str] | None = None,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Write a module, or a program from ``torch.export``, to one file that runs with no Python and no libtorch.

    `args`, `kwargs` and `dynamic_shapes` are as for ``torch.export.export``. A program needs none of them, and may be
    followed directly by the path. `target` is "cpu", a GPU such as "sm_90", or a list of them; by default it is the
    device that the model's tensors are on. No GPU is needed to export for one. With
    ``options={"codegen": "triton"}``, the GPU's kernels are written in Triton.

    If an op needs PyTorch, a FallbackError lists every such op. After any error, `path` is as it was.
    """
    import torch

    from flyback._export.exporter import Exporter
    from flyback._export.programs import parameters_of, program_of
    from flyback._user_kernels.tracing import traceable_without_gpu

    is_program = isinstance(model, torch.export.ExportedProgram)
    if is_program and path is None and isinstance(args, (str, os.PathLike)):
        args, path = (), args
    if not (is_program or isinstance(model, torch.nn.Module)):
        raise InputError(f"export needs a torch.nn.Module or an ExportedProgram, not a {type(model).__name__}")
    if not isinstance(path, (str, os.PathLike)):
        raise InputError(f"export needs the path of the file to write, not {path!r}")
    if not Path(path).parent.is_dir() or Path(path).is_dir():
        raise InputError(f"cannot write {os.fspath(path)}: it must name a file in a folder that exists")
    if is_program and dynamic_shapes is not None:
        raise InputError("a program's shapes are settled already; give dynamic_shapes to torch.export.export")
    if not (is_program or isinstance(args, tuple)):
        raise InputError(f"export's args must be a tuple of example inputs, not a {type(args).__name__}")

    exporter = Exporter(target, parse_export_options(options))
    with traceable_without_gpu(exporter.targets or ()):
        if is_program:
            exporter.write(model, Path(path))
        else:
            program = program_of(model, args, dict(kwargs or {}), dynamic_shapes)
            exporter.write(program, Path(path), parameters_of(model))
