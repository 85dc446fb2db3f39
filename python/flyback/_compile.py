"""Compiles one ATen graph."""

import time
from collections.abc import Sequence
from typing import Any

from torch.fx import GraphModule

from flyback import _torch
from flyback._bernoulli import bernoulli
from flyback._core import CompiledGraph, Templates
from flyback._importer import Call, Imported, import_graph
from flyback._options import Options


def compile_graph(
    gm: GraphModule, example_inputs: Sequence[Any], options: Options, target: str | None = None
) -> CompiledGraph:
    """Return a callable that takes the list of inputs, empties it, and returns the list of outputs.

    Its `timings` are the seconds spent in each stage. With a `target` that names a GPU, or an instruction set that this
    processor lacks, it is built but refuses to run.
    """
    start = time.perf_counter()
    imported = import_graph(gm, example_inputs)
    import_seconds = time.perf_counter() - start
    compiled = compile_imported(imported, options, target)
    compiled.timings = {"import": import_seconds}
    for stage, seconds in compiled.pass_timings():
        compiled.timings[stage] = compiled.timings.get(stage, 0.0) + seconds
    return compiled


def compile_imported(imported: Imported, options: Options, target: str | None) -> CompiledGraph:
    """Uses up `imported.graph`."""
    calls = imported.calls
    compiled = CompiledGraph(
        imported.graph,
        imported.cuda_device,
        imported.constants,
        callee_of=lambda node: _quickest(calls[node]).template(),
        target=target,
        refuse_fallbacks=options.fallback == "error",
        replay=options.replay,
        autotune=options.mode.startswith("max-autotune"),
        triton=options.triton,
        templates=Templates[options.templates.upper().replace("-", "_")],
    )
    _torch.mark_boxed(compiled)
    return compiled


def _quickest(call: Call) -> Call:
    return call._replace(function=bernoulli) if call.op == "aten.bernoulli.p" else call
