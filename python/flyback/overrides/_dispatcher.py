"""What overrides use of PyTorch's private names. flyback._torch has the rest, but imports Dynamo, and so Triton."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from flyback import _core
from flyback._core import InputError

# From 2.14 on, PyTorch sends these through a Python router of its own, to serve the calls that flyback's override does.
_SUPERSEDED = {"bmm"}


@dataclass(frozen=True)
class Operator:
    """An ATen overload that returns new tensors, and the one that writes them to `out` arguments."""

    functional: OpOverload
    out: OpOverload | None

    def __str__(self) -> str:
        return self.functional.name()

    @property
    def base_name(self) -> str:
        return self.functional._schema.name.removeprefix("aten::")

    @property
    def arguments(self) -> list[torch.Argument]:
        return self.functional._schema.arguments

    @property
    def result_count(self) -> int:
        return len(self.functional._schema.returns)

    @property
    def out_names(self) -> list[str]:
        return [argument.name for argument in self.out._schema.arguments if argument.is_out] if self.out else []


def find_operator(op: object) -> Operator:
    if isinstance(op, OpOverload):
        return _named(op.name() if "." in op.name() else f"{op.name()}.default")
    if isinstance(op, OpOverloadPacket):
        return _named(op._qualified_op_name)
    if not isinstance(op, str):
        raise InputError(f"an operator is a name such as 'bmm', or a member of torch.ops.aten, not {op!r}")
    return _named(op)


@functools.cache
def _named(name: str) -> Operator:
    base, _, suffix = name.removeprefix("aten::").partition(".")
    packet = getattr(torch.ops.aten, base, None) if base.isidentifier() else None
    if not isinstance(packet, OpOverloadPacket):
        raise InputError(f"{name!r} is not an ATen operator")
    overloads = {overload: getattr(packet, overload) for overload in packet.overloads()}
    eligible = [overload for overload, op in overloads.items() if _makes_new_tensors(op)]
    chosen = next((it for it in ([suffix] if suffix else ["default", "Tensor"]) if it in eligible), None)
    if chosen is None:
        choices = ", ".join(f"{base}.{overload}" for overload in eligible) or "none"
        raise InputError(f"{name!r} is not an overload that only returns new tensors; of those, {base} has {choices}")
    functional = overloads[chosen]
    if _has_kernel(functional, "CompositeImplicitAutograd") and not _has_kernel(functional, "CUDA"):
        raise InputError(f"PyTorch computes {name!r} and its gradient through other operators, so override those")
    return Operator(functional, next((op for op in overloads.values() if _is_out_form(op, functional)), None))


def _has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def _makes_new_tensors(op: OpOverload) -> bool:
    schema = op._schema
    return (
        bool(schema.returns)
        and all(isinstance(result.type, torch.TensorType) for result in schema.returns)
        and all(value.alias_info is None for value in [*schema.arguments, *schema.returns])
        and torch._C._dispatch_has_kernel(op.name())
    )


def _is_out_form(op: OpOverload, functional: OpOverload) -> bool:
    inputs = [(it.name, str(it.type)) for it in op._schema.arguments if not it.is_out]
    outs = len(op._schema.arguments) - len(inputs)
    schema = functional._schema
    return outs == len(schema.returns) and inputs == [(it.name, str(it.type)) for it in schema.arguments]


def is_overridden(op: OpOverload, key: str) -> bool:
    """Whether a kernel that must keep its calls stands in front of ATen's."""
    hidden = torch._C._dispatch_dump(op.name()).count(f"\n{key} (inactive):")
    name = op.name().removeprefix("aten::")
    routers = getattr(sys.modules.get("torch._native.registry"), "_override_libs", {})
    return hidden > (name in _SUPERSEDED and ("aten", name, key) in routers)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Register kernels without PyTorch's warning that one hides another.

    It warns once in a process, and on stderr if the kernel is native. So it is made to warn from Python first.
    """
    warns_always = torch.is_warn_always_enabled()
    torch.set_warn_always(False)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
            library = torch.library.Library("flyback_overrides", "FRAGMENT")
            library.define("hidden() -> ()")
            for _ in range(2):
                library.impl("hidden", lambda: None, "CPU", allow_override=True)
            library._destroy()
            yield
    finally:
        torch.set_warn_always(warns_always)


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """A kernel may be called from eager code within a compiled function, where Dynamo takes each new frame."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


def put_in_front(op: OpOverload, key: str, kernel: Callable[..., Any]) -> Callable[[], None]:
    """Send calls to `kernel`, and on to the present one if it returns NotImplemented. Returns what undoes this."""
    previous = torch.library.get_kernel(op, key)

    def route(keys: Any, *args: Any, **kwargs: Any) -> Any:
        result = kernel(*args, **kwargs)
        if result is not NotImplemented:
            return result
        return _core.with_numbers_as_tensors(lambda: previous.call_boxed(keys, *args, **kwargs))

    hide_from_dynamo(route)
    library = torch.library.Library("aten", "IMPL")
    library.impl(op, route, key, with_keyset=True, allow_override=True)
    return library._destroy


def storage_key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def reaches_kernels_as_it_is(tensor: torch.Tensor) -> bool:
    """False if PyTorch would give it to another backend, or to Python."""
    has_own_dispatch = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    is_special = tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized
    return not (has_own_dispatch or is_special) and torch._C._has_storage(tensor)
