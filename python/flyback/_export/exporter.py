"""Writes a torch.export program as a bundle."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import sympy  # type: ignore[import-untyped]
import torch
from torch.fx import GraphModule

import flyback
from flyback import _torch
from flyback._core import BundleWriter, FallbackError, InputError
from flyback._export.functional import Functional, make_functional
from flyback._export.importer import BundleImporter
from flyback._export.programs import refuse_merged_inputs
from flyback._export.real_scalars import reals_as_tensors
from flyback._export.signature import is_passed, signature_of
from flyback._export.size_limits import Range, ranges_of, recorded_guards
from flyback._export.weights import Storages, Weight, checked
from flyback._importer import Call
from flyback._options import Options
from flyback._report import innermost_line
from flyback._schemas import DTYPES
from flyback._user_kernels.tuning import needs_tuning, tune


class Exporter:
    """Writes one bundle. A bad `target` is an error at once, before anything is traced."""

    def __init__(self, target: str | Sequence[str] | None, options: Options) -> None:
        targets = [target] if isinstance(target, str) else target
        if not (targets is None or (isinstance(targets, Sequence) and all(isinstance(it, str) for it in targets))):
            raise InputError(f"the target must be a name such as 'cpu' or 'sm_90', or a list of them, not {target!r}")
        self.targets = None if targets is None else list(targets)
        self._triton = options.triton
        self._writer = BundleWriter(["cpu"]) if self.targets is None else BundleWriter(self.targets, self._triton)
        if self._triton:
            self._triton.warm_up()
        self._calls: list[list[Call]] = []  # by graph and node
        self._ranges: dict[sympy.Expr, Range] = {}

    def write(self, program: torch.export.ExportedProgram, path: Path, parameters: Sequence[str] = ()) -> None:
        """`parameters` are those that `forward` takes by position, which a program does not record."""
        refuse_merged_inputs(program)
        functional = make_functional(program)
        signature = signature_of(program, functional.inputs, functional.outputs, parameters)
        inputs = [value for value in functional.inputs if is_passed(value)]
        outputs = [value for value in functional.outputs if is_passed(value)]
        for name, value in zip([*signature.inputs, *signature.outputs], [*inputs, *outputs], strict=True):
            if isinstance(value, torch.Tensor) and (value.dtype not in DTYPES or value.layout is not torch.strided):
                raise InputError(f"{name} is a {value.layout} tensor of {value.dtype}, which a bundle cannot pass")
        if self.targets is None:
            target = _target_of([*inputs, *(weight.value for weight in functional.weights)])
            self._writer = BundleWriter([target], self._triton)
        if needs_tuning(functional.gm):
            self._tune(program, functional)
        self._storages = Storages(self._writer)
        self._ranges = ranges_of(program, functional.gm, inputs)
        # Where the second trace found two sizes unequal, it took the route that serves any.
        guards = recorded_guards(program, functional.inputs)
        guards += [guard for guard in functional.guards if not isinstance(guard, sympy.Ne)]
        self._add_graph(functional.gm, functional.weights, list(dict.fromkeys(guards)), signature.inputs)

        producer = f"flyback {flyback.__version__}, torch {torch.__version__}"
        refused = self._writer.write(path, producer, signature.inputs, signature.outputs, signature.json)
        if refused:
            lines = dict.fromkeys(_describe(self._calls[graph][node], reason) for graph, node, reason in refused)
            has_dropout = any("dropout" in line or "bernoulli" in line for line in lines)
            advice = ["If dropout is not wanted, call model.eval() before exporting."] if has_dropout else []
            raise FallbackError("\n".join(["a bundle cannot hold these ops, which need PyTorch:", *lines, *advice]))

    def _tune(self, program: torch.export.ExportedProgram, functional: Functional) -> None:
        """On copies of the example inputs, if they are on a GPU that the bundle is for."""
        leaves = _torch.pytree.tree_leaves(program.example_inputs)
        if len(leaves) != len(functional.inputs):
            return
        examples = [leaf for leaf, traced in zip(leaves, functional.inputs, strict=True) if is_passed(traced)]
        values = [*examples, *(weight.value for weight in functional.weights)]
        if any(isinstance(it, torch.Tensor) and _torch.is_fake(it) for it in examples):
            return
        here = _target_of(values)
        if here == "cpu" or here not in (self.targets or [here]):
            return
        copies = [
            it.detach().clone(memory_format=torch.contiguous_format) if isinstance(it, torch.Tensor) else it
            for it in examples
        ]
        tune(functional.gm, [*copies, *(it.value.clone() if it.is_state else it.value for it in functional.weights)])

    def _add_graph(
        self,
        gm: GraphModule,
        weights: Sequence[Weight] = (),
        guards: Sequence[sympy.Basic] = (),
        input_names: Sequence[str] = (),
    ) -> int:
        reals_as_tensors(gm)
        examples = [node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder")]
        imported = BundleImporter(self._add_graph, self._ranges, guards, input_names).run(gm, examples)
        constants: list[Weight] = []
        for value in imported.constants:
            if not isinstance(value, torch.Tensor):
                raise InputError(f"a branch or a loop gives {value!r}; a bundle's may give only tensors and integers")
            name = f"constant {len(constants)} of graph {len(self._calls)}"
            constants.append(Weight(name, checked(name, value)))
        self._calls.append(imported.calls)
        return self._writer.add_graph(imported.graph, [self._storages.add(it) for it in (*weights, *constants)])


def _target_of(values: Sequence[Any]) -> str:
    for value in values:
        if isinstance(value, torch.Tensor) and _torch.device_of(value).type == "cuda":
            return "sm_{}{}".format(*torch.cuda.get_device_capability(_torch.device_of(value)))
    return "cpu"


def _describe(call: Call, reason: str) -> str:
    line = innermost_line(call.stack_trace)
    return f"  {call.op}: {reason}" + (f"\n    {line}" if line else "")
