"""One operator's override. The C++ router decides each call; this installs it, and launches the JIT route."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from flyback import _core, _triton
from flyback._core import InputError
from flyback.overrides import _dispatcher
from flyback.overrides._dispatcher import Operator
from flyback.triton import Declaration, Tensor, Variant, _jit
from flyback.triton._translation import check_declaration

# Meta tensors have no address, so each storage is given one, this many bytes from the last.
_STORAGE_SPACING = 2**56


@dataclass(frozen=True)
class Coverage:
    """True if a kernel that was built ahead of time takes the call. If none does, `reason` says why."""

    reason: str | None = None

    def __bool__(self) -> bool:
        return self.reason is None


class Override:
    def __init__(
        self,
        operator: Operator,
        declaration: Declaration,
        bundle: Path | None,
        kernel: Any,
        jit_dtypes: Sequence[Any],
        *,
        on_cpu: bool = False,
    ) -> None:
        """`on_cpu` is for tests: it overrides the CPU's kernels, and takes the CPU for the first GPU."""
        _check_fit(operator, declaration)
        self._operator = operator
        self._declaration = declaration
        self._kernel = kernel
        self._key = "CPU" if on_cpu else "CUDA"
        self._failed: set[int] = set()
        self._undo: list[Callable[[], None]] = []
        self.is_enabled = False

        plans, self._variants = None, list[Variant]()
        if kernel is not None and _triton.is_installed():
            plans, self._variants = _jit.jit_plans(declaration, [*_dtypes_of(declaration), *jit_dtypes])
        self._why_no_bundle = None
        if bundle is None or not bundle.exists():
            self._why_no_bundle = f"{operator} has no bundle" if bundle is None else f"the bundle {bundle} is missing"
            bundle = None
        _dispatcher.hide_from_dynamo(self._launch_jit)
        counts = len(declaration.inputs), len(declaration.outputs)
        self._router = _core.Router(*counts, bundle, plans, self._launch_jit, on_cpu)

    def enable(self) -> None:
        if self.is_enabled:
            return
        self.is_enabled = True
        if self._key == "CUDA" and torch.version.cuda is None:  # No tensor can be on an NVIDIA GPU.
            return
        operator = self._operator
        arguments = operator.arguments
        takes_only_tensors = all(isinstance(argument.type, torch.TensorType) for argument in arguments)
        try:
            with _dispatcher.quietly():
                for op in filter(None, [operator.functional, operator.out]):
                    name = op.name().removeprefix("aten::")
                    may_be_native = takes_only_tensors and not _dispatcher.is_overridden(op, self._key)
                    if not (may_be_native and self._router.install(operator.base_name, name, op is operator.out)):
                        self._undo.append(_dispatcher.put_in_front(op, self._key, self._route))
        except BaseException:
            self.disable()
            raise

    def disable(self) -> None:
        self._router.uninstall()
        while self._undo:
            self._undo.pop()()
        self.is_enabled = False

    def counts(self) -> dict[str, int]:
        return self._router.counts()

    def covers(self, args: Sequence[Any], target: str | None, out: Any) -> Coverage:
        if target is not None:
            _core.check_target(target)
        if self._why_no_bundle is not None:
            return Coverage(self._why_no_bundle)
        inputs = self._inputs_of(args, {})
        if isinstance(inputs, str):
            return Coverage(inputs)
        outs = [] if out is None else list(out) if isinstance(out, (tuple, list)) else [out]
        if out is not None and len(outs) != len(self._operator.out_names):
            return Coverage(f"{self._operator} takes {len(self._operator.out_names)} tensors as out, not {len(outs)}")
        values = [*inputs, *outs]
        tensors = [value for value in values if isinstance(value, torch.Tensor)]
        if not all(map(_dispatcher.reaches_kernels_as_it_is, tensors)):
            return Coverage("a tensor is not a plain strided one")
        if len(devices := {tensor.device for tensor in tensors}) > 1:
            return Coverage(f"the tensors are on several devices: {', '.join(sorted(map(str, devices)))}")

        homes: dict[int, int] = {}

        def storage_of(value: Any) -> int | None:
            if isinstance(value, torch.Tensor) and value.is_meta:
                return homes.setdefault(_dispatcher.storage_key(value), (len(homes) + 1) * _STORAGE_SPACING)
            if isinstance(value, torch.Tensor) and value.is_cpu and target is not None:
                return value.untyped_storage().data_ptr()
            return None

        usual_device = -1
        if target is None and torch.version.cuda is not None and torch.cuda.is_available():
            usual_device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
        elif target is None and any(tensor.is_cuda for tensor in tensors):
            return Coverage("the tensors are not on an NVIDIA GPU")
        return Coverage(self._router.why_declined(values, list(map(storage_of, values)), target, usual_device))

    def _inputs_of(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any] | str:
        """The declaration's inputs, or why the call is not one that it describes."""
        formals = self._operator.arguments
        if len(args) > len(formals):
            return f"{self._operator} takes {len(formals)} arguments, not {len(args)}"
        values = list(args)
        for formal in formals[len(args) :]:
            if formal.name not in kwargs and not formal.has_default_value():
                return f"{self._operator} needs the argument {formal.name!r}"
            values.append(kwargs.get(formal.name, formal.default_value))
        declared = len(self._declaration.inputs)
        for formal, value in zip(formals[declared:], values[declared:], strict=True):
            if isinstance(value, torch.Tensor) or value != formal.default_value:
                return f"it needs {formal.name!r} to be {formal.default_value!r}"
        return values[:declared]

    def _route(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self._inputs_of(args, kwargs)
        outs = [kwargs[name] for name in self._operator.out_names if name in kwargs]
        # No plan takes an empty list, so the call is counted as ATen's.
        made = self._router.route([] if isinstance(inputs, str) else [*inputs, *outs])
        if made is None:
            return NotImplemented
        results = outs or made
        return results[0] if len(results) == 1 else tuple(results)

    def _launch_jit(self, plan: int, arguments: list[Any]) -> list[torch.Tensor] | None:
        if plan in self._failed:
            return None
        is_loaded = hasattr(self._kernel, "__getitem__")  # A kernel is indexed by its grid.
        try:
            if not is_loaded:
                self._kernel, is_loaded = self._kernel(), True
            return _jit.launch(self._kernel, self._declaration, self._variants[plan], arguments)
        except torch.OutOfMemoryError:  # ATen raises it anew.
            return None
        except Exception as error:
            is_first = not self._failed
            self._failed.add(plan)
            if not is_loaded:
                self._router.close_jit_route()
            if is_first:
                message = f"flyback leaves calls of {self._operator} to ATen, since Triton's JIT failed: {error!r}"
                warnings.warn(message, RuntimeWarning, stacklevel=2)
            return None


def _dtypes_of(declaration: Declaration) -> list[Any]:
    groups = (it.dtype.values() if isinstance(it.dtype, Mapping) else [it.dtype] for it in declaration.variants)
    return list(dict.fromkeys(dtype for group in groups for dtype in group))


def _check_fit(operator: Operator, declaration: Declaration) -> None:
    check_declaration(declaration)
    inputs, formals = declaration.inputs, operator.arguments
    problem = None
    if len(inputs) > len(formals) or not all(formal.has_default_value() for formal in formals[len(inputs) :]):
        problem = f"its inputs are {[it.name for it in inputs]}, but the operator's are {[it.name for it in formals]}"
    elif len(declaration.outputs) != operator.result_count:
        problem = f"it has {len(declaration.outputs)} outputs, but the operator has {operator.result_count}"
    for declared, formal in zip(inputs, formals, strict=False):
        if isinstance(declared, Tensor) != (str(formal.type) in ("Tensor", "Optional[Tensor]")):
            problem = problem or f"its input {declared.name!r} cannot stand for {formal.name!r}, a {formal.type}"
        elif isinstance(declared, Tensor) and declared.written:
            problem = problem or f"it writes to its input {declared.name!r}, but the operator does not"
    if problem is not None:
        raise InputError(f"the declaration cannot serve {operator}: {problem}")
