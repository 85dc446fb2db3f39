"""Has the backward compute an activation function's result again, where it keeps that function's input anyway.

PyTorch's partitioner saves both, since a matrix product needs the result in memory. But the function's own gradient
reads the same input, so the result costs only its write.
"""

import operator

import torch
from torch.fx import GraphModule, Node

from flyback import _torch

_FEWEST_BYTES = 4 << 20
_MOST_OPS = 24
_FURTHEST_MOVE = 48  # nodes
_MOST_INPUTS = 2  # of the result's size, as a gate has


def recompute_activations(forward: GraphModule, backward: GraphModule, candidates: list[Node]) -> None:
    """The candidates are saved tensors with memory of their own, which no caller can write to."""
    known = {node.name: node for node in backward.graph.nodes}
    taken = {node.name for node in backward.graph.find_nodes(op="placeholder")}
    private = set(candidates)
    for saved in candidates:
        if saved.name in taken and (recipe := _recipe(saved, taken, private)):
            taken.remove(saved.name)
            _follow(recipe, known)
            place = _torch.pytree.arg_tree_leaves(*forward.graph.output_node().args).index(saved)
            _torch.replace_outputs(forward, slice(place, place + 1), [])


def _bytes(node: Node) -> int:
    traced = node.meta.get("val")
    return (_torch.as_traced(traced.numel()) or 0) * traced.element_size() if isinstance(traced, torch.Tensor) else 0


def _is_cheap(node: Node) -> bool:
    op = node.target
    if node.op != "call_function" or "recompute" in node.meta:  # a checkpoint's policy has spoken
        return False
    if not isinstance(op, _torch.OpOverload):
        return op is operator.getitem
    if op is _torch.to_copy:
        return bool(node.meta["val"].device == node.all_input_nodes[0].meta["val"].device)
    is_pure = op.namespace == "aten" and torch.Tag.nondeterministic_seeded not in op.tags
    return is_pure and (op.is_view or op is _torch.unsafe_view or torch.Tag.pointwise in op.tags)


def _recipe(result: Node, taken: set[str], private: set[Node]) -> list[Node] | None:
    """The nodes that lead to the result from other saved activations, in order."""
    steps: dict[Node, None] = {}
    sources: set[Node] = set()

    def visit(node: Node, depth: int) -> bool:
        if node is not result and node.name in taken:
            sources.add(node)
            return node in private or not isinstance(node.meta.get("val"), torch.Tensor)
        if node not in steps:
            if depth > _MOST_OPS or not _is_cheap(node) or not all(visit(it, depth + 1) for it in node.all_input_nodes):
                return False
            steps[node] = None
        return len(steps) <= _MOST_OPS

    size = _bytes(result)
    is_worthwhile = (
        size >= _FEWEST_BYTES and visit(result, 0) and size <= sum(map(_bytes, sources)) <= _MOST_INPUTS * size
    )
    return list(steps) if is_worthwhile else None


def _use_after(gradient: set[Node], result: Node) -> None:
    """Moves what needs the result below the nodes of the function's gradient, so that one kernel can make both."""
    nodes = list(result.graph.nodes)
    first = min(map(nodes.index, result.users))
    last = max(map(nodes.index, gradient), default=0)
    needy = [result]
    for node in nodes[first : last + 1] if last - first <= _FURTHEST_MOVE else []:
        if any(source in needy for source in node.all_input_nodes):
            if node in gradient or node.is_impure() or getattr(node.target, "namespace", None) != "aten":
                return
            needy.append(node)
    for node in reversed(needy[1:]):
        nodes[last].append(node)


def _follow(recipe: list[Node], known: dict[str, Node]) -> None:
    """A step that the backward already takes is shared, and moves up if it came later."""
    given = known.pop(recipe[-1].name)
    graph = given.graph
    read = {source.name for step in recipe for source in step.all_input_nodes} & known.keys()
    _use_after({user for name in read for user in known[name].users}, given)
    places = {node: place for place, node in enumerate(graph.nodes)}
    first_user = min(given.users, key=places.__getitem__)
    for step in recipe:
        if step.name not in known:
            with graph.inserting_before(first_user):
                known[step.name] = graph.node_copy(step, lambda source: known[source.name])
        elif places[known[step.name]] > places[first_user]:
            first_user.prepend(known[step.name])
    given.replace_all_uses_with(known[recipe[-1].name])
    graph.erase_node(given)
