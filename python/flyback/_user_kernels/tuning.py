"""Chooses among an autotuned kernel's configs. Only Triton times them, and only on real data."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Interpreter, Node

from flyback import _torch, _triton

_TUNING = "flyback_tuning"  # a key of a node's metadata


class Tuning:
    """The choice for one node."""

    def __init__(self, node: Node) -> None:
        self.kernel = _torch.user_kernel_of(node)
        self._op: Any = node.target
        self.settings = _triton.configs_of(self.kernel) or [{}]
        self._choice: tuple[int, str] | None = None
        if self.is_open:
            self._choose(self._cached_config(node), "the autotuner's cached choice")

    @property
    def is_open(self) -> bool:
        return len(self.settings) > 1 and self._choice is None

    def run(self, **arguments: Any) -> Any:
        """Run the node as PyTorch does, and keep the config that Triton takes."""
        if self.is_open:
            # The op works on clones. This run's are dropped, since tracing may have lost the kernel's restore_value.
            self._op(**arguments)
            self._choose(_triton.last_config(self.kernel), "the fastest on the first inputs")
        return self._op(**arguments)

    def ranking(self) -> list[tuple[int, str]]:
        """The configs to try in turn, each with what to say of it."""
        if len(self.settings) == 1:
            return [(0, self._describe(0))]
        untimed = "the first config that builds and fits, since " + (
            "the autotuner's choice does not" if self._choice else "none was timed"
        )
        reasons = dict([self._choice] if self._choice else [])
        reasons |= {index: untimed for index in range(len(self.settings)) if index not in reasons}
        return [(index, f"{self._describe(index)} ({reason})") for index, reason in reasons.items()]

    def _describe(self, index: int) -> str:
        return ", ".join(["Triton", *(f"{name}={value}" for name, value in self.settings[index].items())])

    def _choose(self, config: dict[str, Any] | None, reason: str) -> None:
        if config is not None and config in self.settings:
            self._choice = self.settings.index(config), reason

    def _cached_config(self, node: Node) -> dict[str, Any] | None:
        """For the inputs that were traced."""
        traced: Any = torch.fx.map_arg(node.kwargs["kwargs"], lambda it: it.meta.get("val"))
        given = {**_torch.constants_of_user_kernel(node), **traced}
        descriptors: Mapping[str, Any] = node.kwargs["tma_descriptor_metadata"]  # type: ignore[assignment]
        dtypes = {
            name: value.dtype
            for name, value in given.items()
            if isinstance(value, torch.Tensor) and name not in descriptors
        }
        return _triton.cached_config(self.kernel, {name: _torch.as_traced(it) for name, it in given.items()}, dtypes)


def tuning_of(node: Node) -> Tuning:
    if _TUNING not in node.meta:
        node.meta[_TUNING] = Tuning(node)
    tuning: Tuning = node.meta[_TUNING]
    return tuning


def needs_tuning(gm: GraphModule) -> bool:
    return any(tuning_of(node).is_open for node in gm.graph.nodes if _torch.calls_user_kernel(node))


def tune(gm: GraphModule, inputs: Sequence[Any]) -> None:
    """Run the graph once in PyTorch, which may write to `inputs`."""
    with torch.no_grad():
        _Tuner(gm).run(*inputs)


class _Tuner(Interpreter):
    def run_node(self, n: Node) -> Any:
        if _torch.calls_user_kernel(n):
            return tuning_of(n).run(**self.fetch_args_kwargs_from_env(n)[1])
        return super().run_node(n)
