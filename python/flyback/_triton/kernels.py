"""Reads a ``@triton.jit`` function without running or compiling it."""

from typing import Any, NamedTuple

from flyback._core import DType, InputError
from flyback._triton.dtypes import annotated_dtype
from flyback._triton.installation import module, naming


class Formal(NamedTuple):
    """One of a kernel's parameters."""

    name: str
    is_constexpr: bool
    annotation: DType | None
    has_default: bool
    default: Any
    specialises: bool
    specialises_on_alignment: bool


def jit_function(kernel: Any) -> Any:
    """The function under any ``autotune`` and ``heuristics``."""
    runtime = module("triton.runtime")
    while isinstance(kernel, (runtime.Autotuner, runtime.Heuristics)):
        kernel = kernel.fn
    if isinstance(kernel, runtime.JITFunction):
        return kernel
    # By name, since the interpreter's module needs NumPy.
    if type(kernel).__name__ == "InterpretedFunction":
        raise InputError(
            f"the Triton kernel {kernel.fn.__name__} was defined with TRITON_INTERPRET set, so Triton can only "
            "interpret it: unset that variable"
        )
    name = getattr(kernel, "__name__", None) or f"an object of type {type(kernel).__name__}"
    raise InputError(f"{name} is no Triton kernel: it needs @triton.jit")


def name_of(kernel: Any) -> str:
    return str(jit_function(kernel).__name__)


def source_of(kernel: Any) -> str:
    return str(jit_function(kernel).src)


def parameter_names(function: Any) -> list[str]:
    return list(function.arg_names)


def formals(kernel: Any) -> list[Formal]:
    function = jit_function(kernel)
    with naming(function.__name__):
        return [_formal(parameter) for parameter in function.params]


def _formal(parameter: Any) -> Formal:
    specialises = not parameter.do_not_specialize
    return Formal(
        name=parameter.name,
        is_constexpr=parameter.is_constexpr,
        annotation=annotated_dtype(parameter.annotation),
        has_default=parameter.has_default,
        default=parameter.default if parameter.has_default else None,
        specialises=specialises,
        specialises_on_alignment=specialises and not getattr(parameter, "do_not_specialize_on_alignment", False),
    )


def jit_cache_size(kernel: Any) -> int:
    """How many compiled forms of the kernel its JIT holds, over all devices."""
    function = jit_function(kernel)
    if hasattr(function, "device_caches"):
        return sum(len(compiled) for compiled, *_ in function.device_caches.values())
    return sum(len(compiled) for compiled in function.cache.values())
