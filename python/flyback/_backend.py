"""The entry point that torch.compile calls."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from flyback import _torch
from flyback._attention import guard_attention_sizes, lift_row_masks
from flyback._decompositions import decompositions
from flyback._draw_order import draws_in_eager_order
from flyback._options import parse_options
from flyback._stride_repairs import stride_repairs
from flyback._type_repairs import traced_types_repaired
from flyback._unused_draws import unused_draws_kept
from flyback._upsampling import upsampling_kept_whole
from flyback._warm_start import compile_or_load

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    parsed = parse_options(options, mode)

    def trace(compiler: _torch.Compiler) -> Callable[..., Any]:
        if parsed.triton:
            parsed.triton.warm_up()  # only here, since a graph from the cache is likely to find its kernels there too
        return backend_around(compiler)(gm, example_inputs)

    with _few_collections():
        return compile_or_load(gm, example_inputs, parsed, trace)


@contextlib.contextmanager
def _few_collections() -> Iterator[None]:
    """Tracing makes many objects that live on, which Python's collector would walk again and again."""
    young, *older = gc.get_threshold()
    gc.set_threshold(young and max(young, _OBJECTS_BETWEEN_COLLECTIONS), *older)  # 0 turns it off
    try:
        yield
    finally:
        gc.set_threshold(young, *older)


def backend_around(compiler: _torch.Compiler, for_gpu: bool = False) -> _torch.Compiler:
    """A backend that gives each ATen graph, forward or backward, to `compiler`. It always traces."""

    def flyback(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        guard_attention_sizes(gm, for_gpu)
        lift_row_masks(gm)
        trains = torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in example_inputs)
        with upsampling_kept_whole(), traced_types_repaired(), draws_in_eager_order(), unused_draws_kept() as partition:
            table = decompositions(for_gpu, trains) | stride_repairs()
            return _torch.through_aot_autograd(gm, example_inputs, compiler, table, partition)

    return flyback
