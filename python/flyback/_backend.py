"""The entry point that torch.compile calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from flyback import _torch
from flyback._attention import lift_row_masks
from flyback._compile import compile_graph
from flyback._decompositions import decompositions
from flyback._options import Options, parse_options
from flyback._stride_repairs import stride_repairs
from flyback._type_repairs import traced_types_repaired
from flyback._upsampling import upsampling_kept_whole


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    return backend_for(parse_options(options, mode))(gm, example_inputs)


def backend_for(options: Options, target: str | None = None) -> _torch.Compiler:
    """A backend whose `target` may name an instruction set, such as "cpu-avx2", in place of the processor's widest."""
    return backend_around(lambda gm, example_inputs: compile_graph(gm, example_inputs, options, target))


def backend_around(compiler: _torch.Compiler) -> _torch.Compiler:
    """A backend that gives each ATen graph, forward or backward, to `compiler`."""

    def flyback(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        lift_row_masks(gm)
        with upsampling_kept_whole(), traced_types_repaired():
            return _torch.through_aot_autograd(gm, example_inputs, compiler, decompositions() | stride_repairs())

    return flyback
