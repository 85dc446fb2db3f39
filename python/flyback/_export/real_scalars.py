"""Turns run-time Python floats, such as `x.shape[1] ** -0.5` or `x.item()`, into 0-d float64 tensors.

A plan has no such values, but a lowering takes a 0-d tensor wherever it takes a number to compute with.
"""

import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from flyback import _torch

aten = torch.ops.aten

_TENSOR_OPS = {
    operator.add: aten.add.Tensor,
    operator.sub: aten.sub.Tensor,
    operator.mul: aten.mul.Tensor,
    operator.truediv: aten.div.Tensor,
    operator.pow: aten.pow.Tensor_Tensor,
    operator.neg: aten.neg.default,
    torch.sym_float: aten.clone.default,
    torch.sym_max: aten.maximum.default,
    torch.sym_min: aten.minimum.default,
    _torch.sym_sqrt: aten.sqrt.default,
    aten._local_scalar_dense.default: aten.sum.default,
}


def reals_as_tensors(gm: GraphModule) -> None:
    made: dict[Node, Node] = {}

    def call(op: Any, *args: Any, like: Node) -> Node:
        node = gm.graph.call_function(op, args, {"dtype": torch.float64} if op is aten.sum.default else {})
        traced = torch.empty((), dtype=torch.float64)  # only its layout is read
        node.meta = {"val": traced, "stack_trace": like.meta.get("stack_trace")}
        return node

    def is_known(value: Any) -> bool:
        return not (isinstance(value, Node) and isinstance(value.meta["val"], torch.SymFloat)) or value in made

    def as_tensor(value: Any, like: Node) -> Node:
        if isinstance(value, Node) and (value in made or isinstance(value.meta["val"], torch.Tensor)):
            return made.get(value, value)
        return call(aten.scalar_tensor.default, value, like=like)

    for node in list(gm.graph.nodes):
        traced = node.meta.get("val")
        if isinstance(traced, torch.SymFloat) and node.target in _TENSOR_OPS and all(map(is_known, node.args)):
            with gm.graph.inserting_before(node):
                made[node] = call(_TENSOR_OPS[node.target], *(as_tensor(arg, node) for arg in node.args), like=node)
        elif isinstance(node.target, _torch.OpOverload) and isinstance(traced, (torch.Tensor, tuple, list)):
            for operand in made.keys() & set(node.all_input_nodes):
                node.replace_input_with(operand, made[operand])
    for node in reversed(made):
        if not node.users:
            gm.graph.erase_node(node)
