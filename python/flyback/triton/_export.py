"""flyback.triton.export. It needs Triton, and never PyTorch."""

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import flyback
from flyback import _core, _triton
from flyback._core import InputError, ToolchainError
from flyback.triton._arguments import Call
from flyback.triton._declaration import Declaration, options_of
from flyback.triton._translation import check_declaration


def export(
    kernel: Any, declaration: Declaration, path: str | os.PathLike[str], target: str | Sequence[str] | None = None
) -> None:
    """Build each variant of a ``@triton.jit`` kernel for each target, and write them to one file.

    `target` is a GPU such as "sm_90", or a list of them; by default it is this machine's first GPU. With a target, no
    GPU is needed. After any error, `path` is as it was.
    """
    if not _triton.is_installed():
        name = getattr(kernel, "__name__", kernel)
        raise ToolchainError(f"cannot export {name}: Triton is not installed; run `pip install triton`")
    name, formals = _triton.name_of(kernel), _triton.formals(kernel)
    with _naming(name):
        if not isinstance(path, (str, os.PathLike)) or not Path(path).parent.is_dir() or Path(path).is_dir():
            raise InputError(f"the path must name a file in a folder that exists, unlike {path}")
        targets = [(capability, _core.DeclaredPlans()) for capability in _capabilities(target)]
        check_declaration(declaration)

    calls = []  # All are checked before any is built, which takes far longer.
    for variant in declaration.variants:
        with _naming(f"{name} ({variant})"):
            calls.append((variant, Call(formals, declaration, variant), options_of(variant)))
    for capability, plans in targets:
        for variant, call, options in calls:
            with _naming(f"{name} ({variant})"):
                plans.add(call.declared, _triton.build(kernel, call.arguments, options, capability), capability)

    producer = f"flyback {flyback.__version__}, triton {_triton.version()}"
    inputs, outputs = ([it.name for it in group] for group in (declaration.inputs, declaration.outputs))
    with _naming(name):
        _core.write_kernel(Path(path), producer, name, inputs, outputs, targets)


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    try:
        yield
    except (InputError, ToolchainError) as error:
        error.args = (f"cannot export {subject}: {error}",)
        raise


def _capabilities(target: str | Sequence[str] | None) -> list[int]:
    if target is None:
        try:
            return [_core.gpu_capability(None)]
        except _core.Error as error:
            raise InputError(f"name a target such as 'sm_90', since this machine has no usable GPU: {error}") from None
    names = [target] if isinstance(target, str) else target
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f"the target must be a GPU such as 'sm_90', or a list of them, not {target!r}")
    capabilities = {_core.gpu_capability(name): name for name in names}
    if 0 in capabilities:
        raise InputError(f"a Triton kernel needs a GPU target such as 'sm_90', not {capabilities[0]!r}")
    return list(capabilities)
