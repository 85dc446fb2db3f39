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
        self._configs = list(getattr(self.kernel, "configs", ()))
        self.settings: list[dict[str, Any]] = [config.all_kwargs() for config in self._configs] or [{}]
        self.has_hooks = any(config.pre_hook for config in self._configs)
        self._choice: tuple[int, str] | None = None
        if self.is_open:
            self._choose(self.kernel.cache.get(self._key(node)), "the autotuner's cached choice")

    @property
    def is_open(self) -> bool:
        return len(self._configs) > 1 and self._choice is None

    def run(self, **arguments: Any) -> Any:
        """Run the node as PyTorch does, and keep the config that Triton takes."""
        if self.is_open:
            # The op works on clones. This run's are dropped, since tracing may have lost the kernel's restore_value.
            self._op(**arguments)
            self._choose(self.kernel.best_config, "the fastest on the first inputs")
        return self._op(**arguments)

    def ranking(self) -> list[tuple[int, str]]:
        """The configs to try in turn, each with what to say of it."""
        if len(self._configs) <= 1:
            return [(0, self._describe(0))]
        untimed = "the first config that builds and fits, since " + (
            "the autotuner's choice does not" if self._choice else "none was timed"
        )
        reasons = dict([self._choice] if self._choice else [])
        reasons |= {index: untimed for index in range(len(self._configs)) if index not in reasons}
        return [(index, f"{self._describe(index)} ({reason})") for index, reason in reasons.items()]

    def _describe(self, index: int) -> str:
        return ", ".join(["Triton", *(f"{name}={value}" for name, value in self.settings[index].items())])

    def _choose(self, config: Any, reason: str) -> None:
        if config is not None and config.all_kwargs() in self.settings:
            self._choice = self.settings.index(config.all_kwargs()), reason

    def _key(self, node: Node) -> tuple[Any, ...] | None:
        """What the autotuner would look up for the inputs that were traced."""
        traced: Any = torch.fx.map_arg(node.kwargs["kwargs"], lambda it: it.meta.get("val"))
        given = {**_torch.constants_of_user_kernel(node), **traced}
        descriptors: Mapping[str, Any] = node.kwargs["tma_descriptor_metadata"]  # type: ignore[assignment]
        names = [formal.name for formal in _triton.formals(self.kernel) if formal.name in given]
        values = [_torch.as_traced(given[name]) for name in getattr(self.kernel, "keys", ()) if name in names]
        if not all(isinstance(value, (int, float, str)) for value in values):
            return None
        tensors = [given[name] for name in names if isinstance(given[name], torch.Tensor) and name not in descriptors]
        return *values, *(str(tensor.dtype) for tensor in tensors)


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
