"""Compiles a kernel with no GPU, and apart from its JIT."""

import functools
import re
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from flyback._core import ToolchainError, TritonBinary
from flyback._triton.driver import target_of, without_gpu
from flyback._triton.installation import UnexportableError, module, naming, version
from flyback._triton.kernels import jit_function
from flyback._triton.metadata import binary_of
from flyback._triton.signatures import Signature

_FIRST_CAPABILITY_WITH_CLUSTERS = 90
_MOST_WARPS = 32
_LARGEST_CLUSTER = 16


def build(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, Any], capability: int) -> TritonBinary:
    """Compile one form of a kernel.

    ``arguments`` gives each parameter a ``Parameter``, a ``Descriptor``, a constant or a tuple of those.
    """
    function = jit_function(kernel)
    with naming(function.__name__), without_gpu(capability):
        _check_target(capability)
        if name := changed_global(function):
            raise UnexportableError(f"reads the global {name}, which has changed since Triton first compiled it")
        signature = Signature(function, arguments, capability)
        compiled = _compile(signature.source(), _complete_options(function, options, capability), capability)
        return binary_of(compiled, signature.descriptors, capability)


def _check_target(capability: int) -> None:
    """For a GPU that it does not know, LLVM ends the process."""
    known = _assembler_targets()
    if known and capability not in known:
        raise UnexportableError(f"cannot be built for sm_{capability}, which Triton {version()} does not know")


@functools.cache
def _assembler_targets() -> frozenset[int]:
    """Empty where Triton was packaged without an assembler of its own."""
    folder = Path(module().__file__).parent / "backends" / "nvidia" / "bin"
    usages = [
        subprocess.run([ptxas, "--help"], capture_output=True, text=True, check=False).stdout
        for ptxas in folder.glob("ptxas*")
    ]
    return frozenset(int(number) for usage in usages for number in re.findall(r"'sm_(\d+)", usage))


def changed_global(function: Any) -> str | None:
    """Triton hashes a kernel's globals once, so after a change its disk cache would answer with the old kernel."""
    for (name, _), (value, scope) in function.used_global_vals.items():
        if name in scope and scope[name] != value:
            return str(name)
    return None


def _complete_options(function: Any, given: Mapping[str, Any], capability: int) -> dict[str, Any]:
    backend = module("triton.compiler").make_backend(target_of(capability))
    known = module("triton.backends.nvidia.compiler").CUDAOptions.__dataclass_fields__
    options = {key: value for key, value in given.items() if value is not None}
    if options.get("instrumentation_mode"):
        raise UnexportableError("asks for instrumentation, which needs Triton's own launcher")
    # Triton would ignore these.
    if unknown := [key for key, value in options.items() if key not in known and value is not False]:
        raise UnexportableError(f"is given the option '{unknown[0]}', which Triton {version()} does not have")
    if options.get("num_ctas", 1) != 1 and capability < _FIRST_CAPABILITY_WITH_CLUSTERS:
        raise UnexportableError(f"asks for num_ctas={options['num_ctas']}, and sm_{capability} has no clusters")
    for key, most in (("num_warps", _MOST_WARPS), ("num_ctas", _LARGEST_CLUSTER)):
        if not (isinstance(value := options.get(key, 1), int) and 1 <= value <= most and value.bit_count() == 1):
            raise UnexportableError(f"asks for {key}={value!r}, but {key} must be a power of 2 from 1 to {most}")
    options.setdefault("debug", bool(getattr(function, "debug", False)))
    if "arch" in known:
        options["arch"] = f"sm{capability}"  # Or TRITON_OVERRIDE_ARCH would change the target.
    try:
        return dict(vars(backend.parse_options(options)))
    except (AssertionError, TypeError, ValueError) as error:
        raise UnexportableError(f"is given options that Triton refuses: {error}") from error


def _compile(source: Any, options: dict[str, Any], capability: int) -> Any:
    try:
        return module().compile(source, target=target_of(capability), options=options)
    except module("triton.compiler").CompilationError as error:
        raise UnexportableError(f"does not compile for sm_{capability}: {_with_causes(error)}") from error
    except Exception as error:
        raise ToolchainError(f"Triton {version()} failed for sm_{capability}: {_with_causes(error)}") from error


def _with_causes(error: BaseException) -> str:
    """Triton's outer errors give only a place in the source."""
    message = str(error) or repr(error)
    if error.__cause__ is None or (cause := _with_causes(error.__cause__)) in message:
        return message
    return f"{message}\n{cause}"
