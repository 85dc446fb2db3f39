"""Runs a function compiled and in eager, and holds the one to the other."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import torch
from torch.fx import GraphModule
from torch.overrides import TorchFunctionMode

import flyback
from flyback import _torch
from flyback._backend import backend_around
from flyback._compile import compile_imported
from flyback._core import CompiledGraph
from flyback._explain import record
from flyback._importer import import_graph
from flyback._options import parse_options
from flyback._report import Report
from flyback.testing import _contract
from flyback.testing._contract import Mismatch

_function_numbers = itertools.count()


def assert_compiles(
    fn: Callable[..., Any],
    /,
    *args: Any,
    kernels: int | None = None,
    fallbacks: int | None = 0,
    kwargs: Mapping[str, Any] | None = None,
    then: Iterable[Sequence[Any]] = (),
    exact: bool = False,
    grad: bool = False,
    dynamic: bool | None = False,
    options: Mapping[str, Any] | None = None,
) -> None:
    """Compile a function or module afresh as one graph, and assert that it does what eager does.

    That covers the numerical contract, the results' types and strides, which tensors share memory, what is written to
    the arguments and to a module's state, and that a compiled plan really ran. All runs are on copies of
    the arguments and the module; `fn` runs three times a call, in eager, in float64 and compiled.

    kernels, fallbacks: how many kernel launches, and how many ops left to PyTorch, each call must have. None is any.
    kwargs: keyword arguments for every call.
    then: more tuples of arguments, for later calls of the same compiled function.
    exact: floats must equal eager's, signs of zero included.
    grad: also compare the gradients of whatever requires them. The counts then include the backward's.
    dynamic, options: as for ``torch.compile``.
    """
    __tracebackhide__ = True
    comparison = Comparison(fn, exact=exact, grad=grad, dynamic=dynamic, options=options)
    calls = [args, *then]
    for number, call in enumerate(calls, 1):
        if not isinstance(call, (tuple, list)):
            raise flyback.InputError(f"`then` must hold tuples of arguments, not a {type(call).__name__}")
        where = f"call {number} of {len(calls)}: " if len(calls) > 1 else ""
        try:
            counts = comparison.run(*call, **kwargs or {})
        except Mismatch as mismatch:
            raise Mismatch(mismatch.aspect, f"{where}{mismatch}") from None
        for name, wanted, found in (
            ("kernels", kernels, counts.kernel_launches),
            ("fallbacks", fallbacks, counts.fallback_calls),
        ):
            if wanted not in (None, found):
                raise Mismatch("plan", f"{where}{name}={wanted} was expected, but {found} ran\n{comparison.report}")


@contextlib.contextmanager
def counting() -> Iterator[SimpleNamespace]:
    """Yields an object that, after the block, holds how much each of flyback.stats() grew."""
    counts, before = SimpleNamespace(), flyback.stats()
    yield counts
    vars(counts).update({name: count - before[name] for name, count in flyback.stats().items()})


class Comparison:
    """One compiled function or module, to be compared with eager on any number of calls.

    `backend` takes flyback's place, and `target` names an instruction set. `values=False` is for results that are
    uninitialised memory. `report` describes all that flyback has compiled.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        exact: bool = False,
        grad: bool = False,
        values: bool = True,
        backend: str | _torch.Compiler | None = None,
        target: str | None = None,
        fullgraph: bool = True,
        dynamic: bool | None = False,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if not callable(fn):
            raise flyback.InputError(f"a function or a module is needed, not a {type(fn).__name__}")
        self.report = Report()
        self._exact, self._grad, self._values, self._is_flyback = exact, grad, values, backend is None
        self._target, self._options = target, parse_options(options)
        self._graphs: list[CompiledGraph] = []
        self._eager = self._precise = self._traced = _torch.original_callable(fn)
        if isinstance(_owner_of(self._eager), torch.nn.Module):
            self._eager, self._traced, self._precise = (copy.deepcopy(self._eager) for _ in range(3))
            _owner_of(self._precise).double()
        self._compiled = torch.compile(
            _new_caller_of(self._traced),
            backend=backend or backend_around(self._compile_graph),
            fullgraph=fullgraph,
            dynamic=dynamic,
        )

    def run(self, /, *args: Any, **kwargs: Any) -> SimpleNamespace:
        """Makes one call, on copies of the arguments, and returns its counts."""
        inputs = (args, kwargs)
        devices = sorted({tensor.device.index for tensor in _contract.tensors(inputs) if tensor.is_cuda})
        with torch.random.fork_rng(devices):
            eager, drew = self._call(self._eager, self._eager, _contract.copied(inputs))
            precise = {} if self._exact or drew else self._call_in_float64(inputs)
            runs_before = self._plans_run()
            with counting() as counts:
                got, _ = self._call(self._compiled, self._traced, _contract.copied(inputs))

        for part in got:
            _contract.assert_same_types(got[part], eager[part], part)
            if self._values:
                _contract.assert_same_values(got[part], eager[part], precise.get(part), part, exact=self._exact)
        for part in ("output", "input"):  # AOTAutograd lays an incoming gradient out as it sees fit
            _contract.assert_same_strides(got[part], eager[part], part)
        _contract.assert_same_aliasing((got["input"], got["output"]), (eager["input"], eager["output"]))
        _contract.assert_no_stray_writes(got["input"], eager["input"])
        if self._is_flyback and self._plans_run() == runs_before:
            raise Mismatch("plan", "no compiled plan ran: Dynamo found no tensor ops, or left the function to eager")
        return counts

    def _compile_graph(self, gm: GraphModule, example_inputs: Sequence[Any]) -> CompiledGraph:
        imported = import_graph(gm, example_inputs)
        self._graphs.append(compile_imported(imported, self._options, self._target))
        record(self.report, self._graphs[-1], imported.calls)
        return self._graphs[-1]

    def _plans_run(self) -> int:
        return sum(graph.runs for graph in self._graphs)

    def _call(self, fn: Callable[..., Any], owner: Any, inputs: Any) -> tuple[dict[str, Any], bool]:
        """What the call gave and left behind, and whether it drew random numbers."""
        torch.manual_seed(2)
        seeded = _generator_states()
        with torch.set_grad_enabled(self._grad):
            outputs = fn(*inputs[0], **inputs[1])
        outputs, inputs, owner = _contract.opened(outputs), _contract.opened(inputs), _owner_of(owner)
        state = [*owner.parameters(), *owner.buffers()] if isinstance(owner, torch.nn.Module) else []
        gradients = _gradients(outputs, (inputs, state)) if self._grad else ()
        parts = {"output": outputs, "input": inputs, "state": state, "gradient": gradients}
        return parts, _generator_states() != seeded

    def _call_in_float64(self, inputs: Any) -> dict[str, Any]:
        default = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            for mode in (contextlib.nullcontext(), _WidenOperands()):
                with contextlib.suppress(RuntimeError, TypeError, ValueError, AssertionError), mode:
                    return self._call(self._precise, self._precise, _contract.in_float64(inputs))[0]
            return {}
        finally:
            torch.set_default_dtype(default)


class _WidenOperands(TorchFunctionMode):
    """For a function with narrow tensors of its own, which a matrix product would not mix with float64."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.double() if tensor.is_floating_point() else tensor

        if any(tensor.dtype == torch.float64 for tensor in _contract.tensors((args, kwargs))):
            args, kwargs = _torch.pytree.tree_map_only(torch.Tensor, widen, (args, kwargs))
        return func(*args, **kwargs or {})


def _owner_of(fn: Any) -> Any:
    """The object of a bound method, which a deep copy of the method copies too."""
    return fn.__self__ if isinstance(fn, MethodType) else fn


def _new_caller_of(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps compiled code on the code object, and the sizes it has seen under the code's name."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return fn(*args, **kwargs)

    code = call.__code__.replace(co_name=f"call_{next(_function_numbers)}")
    return FunctionType(code, call.__globals__, closure=call.__closure__)


def _generator_states() -> list[bytes]:
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else [])]
    return [bytes(state.tolist()) for state in states]


def _gradients(outputs: Any, inputs: Any) -> tuple[torch.Tensor | None, ...]:
    """Of a weighted sum of the outputs. The weights are multiples of 1/8, the same in every dtype."""
    outputs, inputs = ([t for t in _contract.tensors(tree) if t.requires_grad] for tree in (outputs, inputs))
    if not outputs:
        raise flyback.InputError("grad=True, but no output requires a gradient")
    if not inputs:
        raise flyback.InputError("grad=True, but no argument requires a gradient; to check a module's, pass it as `fn`")
    generator = torch.Generator().manual_seed(1)
    weights = [(torch.randint(4, 13, output.shape, generator=generator) / 8).to(output) for output in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)
