"""Let a declared Triton kernel serve an ATen operator in eager code.

A call takes the first route that fits: a kernel built ahead of time, Triton's JIT, ATen. Importing enables none.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from flyback import _core
from flyback._core import InputError
from flyback.overrides import _bmm
from flyback.overrides._dispatcher import Operator, find_operator
from flyback.overrides._override import Coverage, Override
from flyback.triton import Declaration

__all__ = ["Coverage", "counts", "covers", "disable", "disabled", "enable", "register"]

# Beside the extension, which an editable install keeps apart from this file.
_SHIPPED_BUNDLES = Path(_core.__file__).parent / "kernels"

_lock = threading.RLock()
_overrides: dict[Operator, Override] = {}


def register(
    op: object,
    declaration: Declaration,
    *,
    bundle: str | os.PathLike[str] | None = None,
    kernel: Any = None,
    jit_dtypes: Sequence[Any] = (),
) -> None:
    """Offer a declared kernel for `op`, in place of any earlier one. If that was enabled, this is.

    The declaration's inputs are the operator's first arguments, in order. `bundle` is what ``flyback.triton.export``
    made of it. `kernel` serves the JIT route, for the variants' dtypes and `jit_dtypes`: give a function that returns
    it, so that Triton is imported only when that route is first taken.
    """
    operator = find_operator(op)
    if bundle is None and kernel is None:
        raise InputError(f"an override of {operator} needs a bundle, a kernel or both")
    if not (bundle is None or isinstance(bundle, (str, os.PathLike))):
        raise InputError(f"bundle must be a path, not {bundle!r}")
    if not (kernel is None or callable(kernel) or hasattr(kernel, "__getitem__")):
        raise InputError(f"kernel must be a Triton kernel, or a function that returns one, not {kernel!r}")
    if not isinstance(jit_dtypes, (list, tuple, set)):
        raise InputError(f"jit_dtypes must be a list of dtypes, not {jit_dtypes!r}")
    override = Override(operator, declaration, None if bundle is None else Path(bundle), kernel, jit_dtypes)
    with _lock:
        earlier = _overrides.get(operator)
        _overrides[operator] = override
        if earlier is not None and earlier.is_enabled:
            earlier.disable()
            override.enable()


def enable(*ops: object) -> None:
    """Put these overrides, or all of them, in PyTorch's dispatcher. No other thread may be calling the operators."""
    with _lock:
        for override in [_override_of(op) for op in ops or ("bmm", *(it.functional for it in _overrides))]:
            override.enable()


def disable(*ops: object) -> None:
    """Take these overrides, or all of them, out again. No other thread may be calling the operators."""
    with _lock:
        for override in [_override_of(op) for op in ops] or _overrides.values():
            override.disable()


@contextlib.contextmanager
def disabled(jit_only: bool = False) -> Iterator[None]:
    """Within the block, calls on every thread skip both routes, or the JIT route alone. Blocks may nest."""
    _core.hold_off_overrides(bool(jit_only), 1)
    try:
        yield
    finally:
        _core.hold_off_overrides(bool(jit_only), -1)


def covers(op: object, *args: Any, target: str | None = None, out: Any = None) -> Coverage:
    """Whether a kernel built ahead of time takes this call when the override is on, and if not, why.

    `target` is a GPU such as "sm_90"; by default it is the tensors' or this machine's. Meta tensors count as being on
    it, and so do CPU tensors if it is named.
    """
    if not (target is None or isinstance(target, str)):
        raise InputError(f"the target must be a GPU such as 'sm_90', not {target!r}")
    return _override_of(op).covers(args, target, out)


def counts(op: object) -> dict[str, int]:
    """The calls that have reached the override, by the route that served them: "aot", "jit" and "aten"."""
    return _override_of(op).counts()


def _override_of(op: object) -> Override:
    operator = find_operator(op)
    with _lock:
        if operator not in _overrides and str(operator) == "aten::bmm":
            bundle = _SHIPPED_BUNDLES / "bmm.flyback"
            register(op, _bmm.DECLARATION, bundle=bundle, kernel=_load_bmm_kernel, jit_dtypes=_bmm.JIT_DTYPES)
        if operator not in _overrides:
            raise InputError(f"{operator} has no override; flyback.overrides.register adds one")
        return _overrides[operator]


def _load_bmm_kernel() -> Any:
    from flyback.overrides._bmm_kernel import outer_product

    return outer_product
