"""Keeps what AOTAutograd made of a graph in the disk cache, so that a later process need not trace it again."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from flyback import _core, _torch
from flyback._compile import compile_graph, compile_imported
from flyback._options import Options
from flyback._warm_start.key import UncacheableError, key_of
from flyback._warm_start.recording import Recording, dumps, loads, record

Function = Callable[..., Any]


@dataclass
class _Entry:
    forward: Recording | None = None  # None where tracing ended by asking Dynamo to start again
    backward: bytes | None = None  # a Recording, which is opened only if a gradient is asked for
    wrapping: _torch.Wrapping | None = None  # None where the forward graph is called directly
    effects: _torch.TracingEffects | None = None


def compile_or_load(
    gm: GraphModule, inputs: Sequence[Any], options: Options, trace: Callable[[_torch.Compiler], Function]
) -> Function:
    """`trace` sends the graph through AOTAutograd, to the compiler that it is given."""
    try:
        if os.environ.get("FLYBACK_GRAPH_CACHE") == "0" or torch.compiler.config.force_disable_caches:
            raise UncacheableError("it is switched off")
        key = key_of(gm, inputs, options)
    except Exception as reason:  # a release of PyTorch may also have moved something that the key reads
        _core.log(f"graph cache bypassed: {reason}")
        key = None
    if key is None:
        return trace(functools.partial(compile_graph, options=options))
    entry = _load(key)
    if entry is None:
        _core.log("graph cache miss")
        return _trace_and_store(key, options, trace)
    _core.log("graph cache hit")
    if entry.forward is None:
        raise _torch.RestartWithConstantFloats
    _core.count_graph_cache_hit()
    return _revive(entry.forward, entry, _torch.held_tensors(gm), options)


def _load(key: str) -> _Entry | None:
    stored = _core.load_from_cache(key)
    if stored is None:
        return None
    try:
        entry: _Entry = loads(stored)
    except Exception as error:  # as when a constant's device is out of memory; tracing will say so properly
        _core.log(f"graph cache entry unreadable: {error!r}")
        return None
    return entry if entry.effects and entry.effects.repeat() else None


def _revive(recording: Recording, entry: _Entry, held: list[torch.Tensor], options: Options) -> Function:
    forward = compile_imported(recording.replay(), options, None)
    if entry.wrapping is None:
        return functools.partial(forward.call_unboxed, *held)

    @functools.cache
    def compiled_backward() -> _core.CompiledGraph:
        assert entry.backward
        return compile_imported(loads(entry.backward).replay(), options, None)

    def backward(inputs: list[Any]) -> list[Any]:
        return compiled_backward()(inputs)

    wrapped = entry.wrapping.apply(forward, backward)
    return lambda *inputs: wrapped([*held, *inputs])


def _trace_and_store(key: str, options: Options, trace: Callable[[_torch.Compiler], Function]) -> Function:
    entry, effects = _Entry(), _torch.TracingEffects()
    forward: list[_core.CompiledGraph] = []

    def compiler(aten: GraphModule, inputs: Sequence[Any]) -> _core.CompiledGraph:
        if forward:
            return compile_graph(aten, inputs, options)
        imported, entry.forward = record(aten, inputs)
        forward.append(compile_imported(imported, options, None))
        return forward[0]

    def store() -> None:
        entry.effects = effects.finish()
        _core.store_in_cache(key, dumps(entry))

    try:
        with _torch.wrappings_noted() as wrappings:
            result = trace(compiler)
    except _torch.RestartWithConstantFloats:
        with _failure_logged():
            entry.forward = None
            store()
        raise
    with _failure_logged():
        if getattr(result, "func", None) != forward[0].call_unboxed:
            ((entry.wrapping, backward),) = (describe() for describe in wrappings)
            with torch.no_grad(), _torch.autocast_disabled():  # as AOTAutograd compiles it
                entry.backward = dumps(record(*backward)[1]) if backward else None
        store()
    return result


@contextlib.contextmanager
def _failure_logged() -> Iterator[None]:
    """The graph is compiled by now, so nothing that keeps it out of the cache is the user's problem."""
    try:
        yield
    except Exception as error:
        _core.log(f"graph cache entry not stored: {error}")
