"""Shows what a function compiles to."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

from flyback import _core
from flyback._options import parse_options
from flyback._report import Fallback, Kernel, Language, LibraryCall, Replay, Report, innermost_line
from flyback._saving.samples import samples_of
from flyback._saving.text import comment, origin

if TYPE_CHECKING:
    from torch.fx import GraphModule

    from flyback._importer import Call, Imported


def explain(
    fn: Callable[..., Any],
    /,
    *args: Any,
    target: str | None = None,
    options: Mapping[str, Any] | None = None,
    **kwargs: Any,
) -> Report:
    """Compile ``fn(*args, **kwargs)`` afresh and report its kernels, library calls, fallbacks and replays.

    This runs `fn` once, side effects included, and covers every graph of that run. Functions that are already compiled
    keep their code. A backward graph that did not run is in the report's `backward`.

    `target` is a GPU such as "sm_90", or one of "cpu", "cpu-portable", "cpu-avx2" and "cpu-avx512". A GPU target needs
    no GPU: tensors on the CPU are taken to be on it, its kernels are built, and PyTorch does the running, which
    then leaves out any Triton kernels.
    `options` are those of ``torch.compile(backend="flyback")``.
    """
    # These bring in torch, which `import flyback` must not.
    from flyback import _torch
    from flyback._backend import backend_around
    from flyback._compile import compile_imported
    from flyback._importer import import_graph
    from flyback._user_kernels.tracing import traceable_without_gpu, without_launches

    if not callable(fn):
        raise _core.InputError(f"explain needs a function or a module, not {type(fn).__name__}")
    if target is not None:
        _core.check_target(str(target))
    parsed = dataclasses.replace(parse_options(options), explains=True)
    graphs: list[tuple[_core.CompiledGraph, list[Call]]] = []
    unrun: list[Imported] = []

    def compile_and_record(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        imported = import_graph(gm, example_inputs)
        if not gm.graph.output_node().meta.get(_torch.IS_BACKWARD):
            return build(gm, imported)
        unrun.append(imported)

        @functools.cache
        def built() -> Callable[..., Any]:
            unrun[:] = [other for other in unrun if other is not imported]
            return build(gm, imported)

        def backward(inputs: list[Any]) -> Any:
            return built()(inputs) if isinstance(built(), _core.CompiledGraph) else built()(*inputs)

        _torch.mark_boxed(backward)
        return backward

    def build(gm: GraphModule, imported: Imported) -> Callable[..., Any]:
        if imported.cuda_device < 0 and not str(target).startswith("sm_"):
            _refuse_user_kernels(gm)
        compiled = compile_imported(imported, parsed, target)
        graphs.append((compiled, imported.calls))
        if compiled.runnable:
            return compiled
        return gm.forward if imported.cuda_device >= 0 else without_launches(gm)

    function = _with_own_code(_torch.original_callable(fn))
    with traceable_without_gpu([str(target)]), _torch.backward_compiled_at_once():
        _torch.run_with_private_compile(
            _with_own_code(lambda: function(*args, **kwargs)),
            backend_around(compile_and_record, str(target).startswith("sm_")),
        )
    # Only now, since a graph's first run tunes its Triton kernels.
    report = Report()
    for compiled, calls in graphs:
        record(report, compiled, calls)

    # A graph can be compiled once only, and its fallbacks are for the report to show, not to refuse.
    allowing = dataclasses.replace(parsed, fallback="allow")
    for imported in reversed(unrun):
        once = functools.cache(functools.partial(compile_imported, imported, allowing, target))
        report._unrun.append(functools.partial(_record_later, once, imported.calls))
    return report


def _record_later(compile_graph: Callable[[], _core.CompiledGraph], calls: list[Call], report: Report) -> None:
    record(report, compile_graph(), calls)


def _refuse_user_kernels(gm: GraphModule) -> None:
    from flyback import _torch, _triton

    for node in filter(_torch.calls_user_kernel, gm.graph.nodes):
        name = _triton.name_of(_torch.user_kernel_of(node))
        raise _core.InputError(f"the Triton kernel {name} needs a GPU: give explain a target such as 'sm_90'")


def _with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo keeps what it compiles on the code object, so a copy starts with nothing and leaves nothing behind."""
    # Dynamo knows PyTorch's functions by identity, and marked ones by their attributes.
    if not isinstance(function, FunctionType) or function.__dict__ or str(function.__module__).split(".")[0] == "torch":
        return function
    copy = FunctionType(
        function.__code__.replace(), function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def record(report: Report, compiled: _core.CompiledGraph, calls: list[Call]) -> None:
    report.replays += [Replay(report.graphs, text) for text in compiled.replays()]
    report.graphs += 1
    report.kernels += _kernels(compiled, calls)
    report.library_calls += [LibraryCall(calls[node].op, *about) for node, *about in compiled.library_calls()]
    report.fallbacks += [
        Fallback(calls[node].op, reason, innermost_line(calls[node].stack_trace))
        for node, reason in compiled.fallbacks()
    ]


def _kernels(compiled: _core.CompiledGraph, calls: list[Call]) -> Iterator[Kernel]:
    codes = compiled.kernels()
    launches = zip(compiled.launches(), samples_of(compiled.plan()), strict=True)
    times = functools.cache(compiled.launch_times)
    for number, ((kernel, nodes, schedule, refusals, moved, multiplies), sample) in enumerate(launches):
        name, source, binary = codes[kernel]
        own_calls = [calls[node] for node in nodes if node >= 0]
        ops = [call.op for call in own_calls]
        locations = list(dict.fromkeys(filter(None, (innermost_line(call.stack_trace) for call in own_calls))))
        if sample is not None and sample.triton is not None:
            source = comment("#", origin(ops, locations)) + source
        language: Language = "Triton" if sample is None or sample.triton else "CUDA" if sample.is_on_gpu else "C++"
        time = functools.partial(lambda k: times()[k], number)
        yield Kernel(
            name, source, binary, ops, schedule, refusals, language, locations, sample, int(moved), multiplies, time
        )
