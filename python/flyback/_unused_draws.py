"""Keeps random numbers that nothing uses through tracing, since drawing them moves the generator on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import GraphModule

from flyback import _partition, _torch

_NAMES = (
    *("rand", "rand_like", "randn", "randn_like", "randint", "randint_like"),
    *("uniform", "normal", "normal_functional", "bernoulli", "native_dropout", "_fused_dropout"),
    *("randperm", "multinomial", "exponential", "cauchy", "geometric", "log_normal", "poisson", "binomial", "random"),
    *("_standard_gamma", "_sample_dirichlet", "rrelu_with_noise_functional"),
)
_PACKETS = [getattr(torch.ops.aten, name) for name in _NAMES]
_DRAWS = frozenset(getattr(packet, name) for packet in _PACKETS for name in packet.overloads())


@contextlib.contextmanager
def unused_draws_kept() -> Iterator[Callable[..., tuple[GraphModule, GraphModule]]]:
    """Gives the partitioner to trace with."""
    added = _DRAWS - _torch.kept_when_unused

    def partition(joint: GraphModule, inputs: Any, **options: Any) -> tuple[GraphModule, GraphModule]:
        # Or it would keep every draw in the backward graph too.
        _torch.kept_when_unused.difference_update(added)
        try:
            return _with_draws(joint, inputs, **options)
        finally:
            _torch.kept_when_unused.update(added)

    _torch.kept_when_unused.update(added)
    try:
        yield partition
    finally:
        _torch.kept_when_unused.difference_update(added)


def _with_draws(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    """The forward graph's unused draws pass through the partitioner as outputs."""
    unused = [it for it in joint.graph.nodes if it.target in _DRAWS and not it.users and not _torch.is_backward(it)]
    own = num_fwd_outputs
    _torch.replace_outputs(joint, slice(own, own), unused)
    forward, backward = _partition.partition(joint, inputs, num_fwd_outputs=own + len(unused), **options)
    _torch.replace_outputs(forward, slice(own, own + len(unused)), [])
    return forward, backward
