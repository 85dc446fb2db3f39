"""Lets PyTorch trace Triton kernels where it would not: with no GPU, and in a direct call under torch.export."""

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from flyback import _torch, _triton
from flyback._core import InputError

# Tracing only asks Triton which arguments a kernel writes, so any GPU serves when the target names none.
_ANY_CAPABILITY = 90


class NeedsDynamoError(Exception):
    """A kernel takes a host-side descriptor, which only Dynamo traces."""


def _uses_triton() -> bool:
    return sys.modules.get("triton") is not None


@contextlib.contextmanager
def traceable_without_gpu(targets: Sequence[str]) -> Iterator[None]:
    if not _uses_triton() or torch.cuda.is_available():
        yield
        return
    capabilities = [int(name[3:]) for name in targets if name.startswith("sm_") and name[3:].isdigit()]
    capability = max(capabilities, default=_ANY_CAPABILITY)
    with _triton.without_gpu(capability), _torch.triton_taken_as_usable(_triton.descriptor_api()):
        yield


@contextlib.contextmanager
def direct_calls_traced() -> Iterator[None]:
    """A launch on traced tensors becomes a node, as it would under ``torch.library.wrap_triton``.

    One with a descriptor is skipped, so that the later descriptors are checked too before the block fails.
    """
    if not _uses_triton():
        yield
        return
    skipped = []

    def diverted(launch: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(launch)
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *kwargs.values()]
            if descriptors := [it for it in given if hasattr(it, "block_shape") and _is_traced(getattr(it, "base", 0))]:
                for descriptor in descriptors:
                    _refuse_options(kernel, descriptor)
                skipped.append(kernel)
                return None
            if not any(map(_is_traced, given)):
                return launch(kernel, *args, **kwargs)
            return torch.library.wrap_triton(kernel).run(*args, **kwargs)

        return run

    runtime = sys.modules["triton"].runtime
    with contextlib.ExitStack() as patches:
        for kind in (runtime.JITFunction, runtime.Autotuner):
            patches.callback(setattr, kind, "run", kind.run)
            kind.run = diverted(kind.run)
        try:
            yield
        except Exception as error:
            if isinstance(error, InputError) or not skipped:
                raise
    if skipped:
        raise NeedsDynamoError


def _refuse_options(kernel: Any, descriptor: Any) -> None:
    """Dynamo keeps only a descriptor's tensor and block, and in PyTorch 2.11 says nothing of the rest."""
    for field in dataclasses.fields(descriptor):
        if field.default is not dataclasses.MISSING and (value := getattr(descriptor, field.name)) != field.default:
            raise InputError(
                f"the Triton kernel {_triton.name_of(kernel)} takes a descriptor with {field.name}={value!r}, which "
                "PyTorch cannot trace: make the descriptor in the kernel"
            )


def _is_traced(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and _torch.is_fake(value)


def without_launches(gm: GraphModule) -> Callable[..., Any]:
    """Runs a graph, but leaves what its Triton kernels would write as it is."""
    if not any(map(_torch.calls_user_kernel, gm.graph.nodes)):
        return gm.forward
    return lambda *inputs: _Skipper(gm).run(*inputs)


class _Skipper(Interpreter):
    def run_node(self, n: Node) -> Any:
        if not _torch.calls_user_kernel(n):
            return super().run_node(n)
        _, arguments = self.fetch_args_kwargs_from_env(n)
        return {name: arguments["kwargs"][name].clone() for name in arguments["tensors_to_clone"]}
