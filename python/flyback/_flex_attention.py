"""Prepares flex_attention for its kernel, which compiles its two functions in."""

from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from flyback import _torch

_SCORE_MOD, _BLOCK_MASK = 3, 4  # positions among its arguments
_WHOLE_SIDE = 1 << 30  # of the one block that stands for no mask


def drop_empty_block_masks(gm: GraphModule) -> None:
    """With no mask, PyTorch still builds a mask's tables, by a sort that would be a fallback."""
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.higher_order.flex_attention):
        mask: Any = node.args[_BLOCK_MASK]
        if all(isinstance(side, int) and side == _WHOLE_SIDE for side in mask[-3:-1]):
            tables = mask[2:-3]
            node.update_arg(_BLOCK_MASK, (*mask[:2], *[None] * len(tables), *mask[-3:]))
            _erase_if_unused([table for table in tables if isinstance(table, Node)])


def _erase_if_unused(nodes: list[Node]) -> None:
    erased = set()
    while nodes:
        node = nodes.pop()
        is_unused = all(user.target is torch.ops.aten._assert_tensor_metadata.default for user in node.users)
        if node not in erased and node.op == "call_function" and is_unused:
            nodes += node.all_input_nodes
            for each in [*node.users, node]:
                node.graph.erase_node(each)
            erased.add(node)


def functions_of(node: Node) -> list[GraphModule]:
    """The score_mod and the mask_mod. None for any other node."""
    if node.target is not torch.ops.higher_order.flex_attention:
        return []
    arguments = _torch.pytree.tree_leaves([node.args[_SCORE_MOD], node.args[_BLOCK_MASK]])
    score_mod, mask_mod = (_torch.attribute_of(arguments[position]) for position in (0, -1))
    return [_with_float32_score(score_mod), mask_mod]


def _with_float32_score(score_mod: GraphModule) -> GraphModule:
    """It is traced with the query's type, and called with float32."""
    graph = Graph()
    graph.output(graph.graph_copy(score_mod.graph, {}))
    copy = GraphModule(score_mod, graph)
    score = next(iter(graph.nodes))
    score.meta["val"] = score.meta["val"].new_empty((), dtype=torch.float32)
    for node in graph.nodes:
        if node.op == "call_function":
            node.meta["val"] = _torch.infer_value(node)
    return copy
