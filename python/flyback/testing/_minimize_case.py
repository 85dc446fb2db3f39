"""A graph with the values of its inputs, and the ways to make a smaller one of it."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from flyback._torch import pytree


@dataclass(frozen=True)
class Case:
    """`root` holds the subgraphs that `graph` names. Each of `calls` has a value for each input."""

    root: GraphModule
    graph: Graph
    calls: list[list[Any]]
    dynamic: bool
    grad: bool

    @property
    def inputs(self) -> list[Node]:
        return list(self.graph.find_nodes(op="placeholder"))

    @property
    def ops(self) -> list[Node]:
        return [node for node in self.graph.nodes if node.op.startswith("call_")]

    @property
    def outputs(self) -> list[Node]:
        return self.graph.output_node().all_input_nodes

    def without_calls(self, calls: Collection[int]) -> "Case":
        return replace(self, calls=[call for index, call in enumerate(self.calls) if index not in calls])

    def without_outputs(self, outputs: Collection[Node]) -> "Case":
        """What only they needed goes too."""
        return self._rebuilt(set(), [node for node in self.outputs if node not in outputs], return_orphans=False)

    def without_ops(self, ops: Collection[Node]) -> "Case":
        """What the ops gave becomes inputs, and what only they took becomes outputs."""
        return self._rebuilt(set(ops), [node for node in self.outputs if node not in ops], return_orphans=True)

    def bypassing(self, ops: Collection[Node]) -> "Case":
        """An operand takes each op's place, which leaves the ops before and after it joined, so they can still fuse."""
        graph = Graph()
        copies: dict[Node, Node] = {}
        graph.output(graph.graph_copy(self.graph, copies))
        for op in map(copies.__getitem__, ops):
            if operand := stand_in(op):
                op.replace_all_uses_with(operand)
                graph.erase_node(op)
        return replace(self, graph=graph).without_ops(())

    def _rebuilt(self, removed: set[Node], outputs: list[Node], *, return_orphans: bool) -> "Case":
        kept: set[Node] = set()
        for node in reversed(self.graph.nodes):
            if node.op in ("placeholder", "output") or node in removed:
                continue
            # An op that never had a user is there for what it writes.
            is_orphan = bool(node.users) and node not in outputs and kept.isdisjoint(node.users)
            if is_orphan and return_orphans and _shape_of(node) is not None:
                outputs = [node, *outputs]
            elif is_orphan:
                continue
            kept.add(node)

        body = [node for node in self.graph.nodes if node in kept]
        used = dict.fromkeys([*(operand for node in body for operand in node.all_input_nodes), *outputs])
        sources = [node for node in used if node not in kept]
        values = [self._values_when_first_used(sources, kept, call) for call in self.calls]

        graph = Graph()
        copies: dict[Node, Any] = {}
        inputs: list[Node] = []
        for source in sources:
            if all(isinstance(call[source], int) and call[source] == values[0][source] for call in values):
                copies[source] = values[0][source]
            if self.dynamic or source not in copies:
                copies[source] = graph.placeholder(f"x{len(inputs)}")
                copies[source].meta = source.meta
                inputs.append(source)
        for node in body:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple(copies[node] for node in outputs))
        return replace(self, graph=graph, calls=[[call[node] for node in inputs] for call in values])

    def _values_when_first_used(self, sources: Sequence[Node], users: set[Node], call: list[Any]) -> dict[Node, Any]:
        """Not when they were made: an op that is being removed may have written to them since."""
        values = dict(zip(self.inputs, call, strict=True))
        wanted = {node for node in sources if node not in values}

        class Recorder(Interpreter):
            def run_node(self, node: Node) -> Any:
                for operand in wanted.intersection(node.all_input_nodes if node in users else ()):
                    values[operand] = snapshot(self.env[operand])
                    wanted.remove(operand)
                return super().run_node(node)

        if wanted:
            with torch.set_grad_enabled(self.grad):
                Recorder(self.root, graph=self.graph).run(*snapshot(call))
        return values


def snapshot(tree: Any) -> Any:
    """A copy whose tensors are plain leaves, with the same strides, offsets and sharing of memory."""

    def as_leaf(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().requires_grad_(tensor.requires_grad)

    return copy.deepcopy(pytree.tree_map_only(torch.Tensor, as_leaf, tree))


def _traced_value(node: Node) -> Any:
    return node.meta.get("example_value")


def _shape_of(node: Node) -> str | None:
    """As text, since to compare symbolic sizes would add guards."""
    value = _traced_value(node)
    return str(value.shape) if isinstance(value, torch.Tensor) else None


def stand_in(op: Node) -> Node | None:
    """An operand with the shape of the op's result, and a computed one for choice."""
    alike = [operand for operand in op.all_input_nodes if _shape_of(op) and _shape_of(operand) == _shape_of(op)]
    return min(alike, key=lambda operand: operand.op == "placeholder", default=None)


def capture(run: Callable[[Any], None], *, grad: bool) -> list[Case]:
    """`run` compiles with the backend that it is given. Returns a case for each graph that it then calls."""
    graphs: list[tuple[GraphModule, list[list[Any]]]] = []

    def recording_backend(gm: GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        calls: list[list[Any]] = []
        graphs.append((gm, calls))

        def record_and_run(*args: Any) -> Any:
            calls.append(snapshot(list(args)))
            return gm.forward(*args)

        return record_and_run

    run(recording_backend)
    return [_case_of(gm, calls, grad) for gm, calls in graphs if calls]


def _case_of(gm: GraphModule, calls: list[list[Any]], grad: bool) -> Case:
    graph = Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    inputs = graph.find_nodes(op="placeholder")
    symbols = {str(_traced_value(node)): node for node in inputs if isinstance(_traced_value(node), torch.SymInt)}
    case = Case(gm, graph, calls, dynamic=bool(symbols), grad=grad)

    # Dynamo passes each symbolic size apart. Read from its tensor, it is the same symbol when it is traced again.
    with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
        for node in filter(_shape_of, inputs):
            for dim, size in enumerate(_traced_value(node).shape):
                if (symbol := symbols.pop(str(size), None)) and symbol.users:
                    symbol.replace_all_uses_with(graph.call_method("size", (node, dim)))
    return case.without_ops(list(filter(_shape_of, graph.find_nodes(op="get_attr"))))
