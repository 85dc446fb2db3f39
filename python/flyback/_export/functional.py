"""Turns a torch.export program into the kind of graph that the compiler takes: functional ATen ops, then updates."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node

from flyback import _torch
from flyback._core import InputError
from flyback._decompositions import decompositions
from flyback._draw_order import draws_in_eager_order
from flyback._export.kernel_strides import has_user_kernels, keep_kernel_strides
from flyback._export.signature import is_passed
from flyback._export.weights import Weight, arrange_weights, store_filters_channels_last
from flyback._schemas import schema_of
from flyback._upsampling import upsampling_kept_whole
from flyback._whole_attention import keep_attention_whole

aten = torch.ops.aten


@dataclass(frozen=True)
class Functional:
    gm: GraphModule  # takes the inputs that are passed and then the weights, and gives the outputs that are passed
    inputs: list[Any]  # the traced leaves of the arguments, constants included
    outputs: list[Any]
    weights: list[Weight]
    guards: list[Any]  # what this second trace assumed of sizes


def make_functional(program: torch.export.ExportedProgram) -> Functional:
    source = _copy_of(program.graph_module)
    placeholders = source.graph.find_nodes(op="placeholder")
    outputs = _user_outputs(program, source, placeholders)
    user_nodes, named_weights = _split_inputs(program, placeholders)
    inputs = [node.meta.get("val") for node in user_nodes]
    passed_nodes = [node for node in user_nodes if is_passed(node.meta.get("val"))]
    reads_strides = _reads_strides(source)
    weights, weight_of = arrange_weights(named_weights, keep_layouts=reads_strides or has_user_kernels(program.graph))
    tensors = [value for value in inputs if isinstance(value, torch.Tensor)]
    if reads_strides and not all(map(_torch.is_known_contiguous, tensors)):
        raise InputError("the model uses as_strided, so its example inputs must be contiguous, as a bundle's are")

    def run(*values: Any) -> list[Any]:
        given = dict(zip(passed_nodes, values, strict=False))
        given |= {node: values[len(passed_nodes) + index] for node, index in weight_of.items()}
        try:
            results = _torch.run_traced(source, [given.get(node, node.meta.get("val")) for node in placeholders])
        except (RuntimeError, ValueError) as error:
            if str(error).startswith(("Cannot view a tensor", "view size is not compatible")):
                message = "the model writes through a view that needs other strides; export it with contiguous examples"
                raise InputError(message) from error
            raise
        return [*(result for result, traced in zip(results, outputs, strict=True) if is_passed(traced)), *values]

    def examples() -> list[Any]:
        return [_contiguous_like(node.meta["val"]) for node in passed_nodes] + [weight.fake() for weight in weights]

    # Only a GPU's bundle draws random numbers, wherever the model was traced.
    table = decompositions(for_gpu=True)
    table = table | dict.fromkeys([aten.index_copy.default, aten.index_add.default], _tie_lengths)
    mode = _torch.fake_mode_of([node.meta.get("val") for node in source.graph.nodes])
    guards_before = len(_torch.guards_of(mode))
    with mode, torch.no_grad(), upsampling_kept_whole(), draws_in_eager_order():
        # Functionalising takes as long as tracing does, and most models have no need of it.
        gm = _torch.trace(run, examples(), table) if _only_reads(source) else None
        if gm is None or not _only_reads(gm):
            gm = _torch.trace(_torch.functionalised(run), examples(), table)
            _remove_tokens(gm.graph, len(passed_nodes) + len(weights))
        _finish(gm, weights)
    for weight, node in zip(weights, gm.graph.find_nodes(op="placeholder")[len(passed_nodes) :], strict=True):
        store_filters_channels_last(weight, node)
    return Functional(gm, inputs, outputs, weights, _torch.guards_of(mode)[guards_before:])


def _tie_lengths(x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor, **options: Any) -> Any:
    """Decomposes nothing, but makes a guard of what eager checks and tracing does not."""
    if x.dim() == source.dim() > 0:
        for size, wanted, at in zip(source.shape, x.shape, range(x.dim()), strict=True):
            is_right = size == (index.numel() if at == dim % x.dim() else wanted)
            _torch.check(is_right, lambda: "the source's shape does not match the index and the destination")
    return NotImplemented


def _only_reads(gm: GraphModule) -> bool:
    def is_plain(op: Any) -> bool:
        if not isinstance(op, _torch.OpOverload):
            return not isinstance(op, _torch.HigherOrderOperator)
        if op.namespace not in ("aten", "prims", "flyback"):  # functionalising is what opens a triton_op
            return False
        return not schema_of(op).mutates and op is not aten.native_batch_norm.default  # which writes without saying so

    return all(is_plain(node.target) for node in gm.graph.nodes)


def _copy_of(gm: GraphModule) -> GraphModule:
    """With attention kept whole. A view may become a copy, if nothing later writes to its memory."""
    graph = torch.fx.Graph()
    graph.output(graph.graph_copy(gm.graph, {}))
    keep_attention_whole(graph)
    written_later = set()
    for node in reversed(graph.nodes):
        if node.target is aten.view.default and _base_of(node) not in written_later:
            node.target = aten.reshape.default
        elif isinstance(node.target, _torch.OpOverload) and schema_of(node.target).mutates:
            written_later.add(_base_of(node))
        elif _torch.calls_user_kernel_in_place(node):
            written_later.update(map(_base_of, node.all_input_nodes))
    keep_kernel_strides(graph)
    named = {node.target: _torch.attribute_of(node) for node in gm.graph.find_nodes(op="get_attr")}
    return GraphModule({name: _copy_of(it) if isinstance(it, GraphModule) else it for name, it in named.items()}, graph)


def _base_of(node: Node) -> Node:
    """What `node` may share its memory with, beneath all views and writes in place."""
    while node.args and isinstance(node.args[0], Node):
        schema = schema_of(node.target) if isinstance(node.target, _torch.OpOverload) else None
        if not (node.target is operator.getitem or (schema is not None and (schema.is_view or schema.mutates))):
            break
        node = node.args[0]
    return node


def _user_outputs(program: torch.export.ExportedProgram, gm: GraphModule, placeholders: Sequence[Node]) -> list[Any]:
    """Leaves `gm` with only those, and returns them as traced. A decomposed program returns what it updates too."""
    signature = program.graph_signature
    by_name = {
        spec.target or spec.arg.name: node for spec, node in zip(signature.input_specs, placeholders, strict=True)
    }
    output = gm.graph.output_node()
    kept, updates = [], []
    for spec, value in zip(signature.output_specs, _torch.pytree.tree_leaves(output.args), strict=True):
        if spec.kind is OutputKind.USER_OUTPUT:
            kept.append(value)
        elif spec.kind.name.endswith("_MUTATION"):
            updates.append((by_name[str(spec.target)], value))
        else:
            raise InputError(f"a bundle cannot hold a program with a {spec.kind.name.lower()} output")
    with gm.graph.inserting_before(output):
        # The copies must not change what is returned, or what a later copy reads.
        copies = {value: value for value in [*kept, *(value for _, value in updates)] if isinstance(value, Node)}
        for value in copies if updates else ():
            if isinstance(value.meta.get("val"), torch.Tensor) and _shares_memory(value, [to for to, _ in updates]):
                copies[value] = gm.graph.call_function(aten.clone.default, (value,))
        for to, value in updates:
            gm.graph.call_function(aten.copy_.default, (to, copies[value]))
    output.args = (tuple(copies[value] if isinstance(value, Node) else value for value in kept),)
    return [value.meta["val"] if isinstance(value, Node) else value for value in kept]


def _shares_memory(node: Node, others: Sequence[Node]) -> bool:
    tensors = [other.meta["val"] for other in others if isinstance(other.meta.get("val"), torch.Tensor)]
    return _torch.storage_key(node.meta["val"]) in map(_torch.storage_key, tensors)


def _split_inputs(
    program: torch.export.ExportedProgram, placeholders: Sequence[Node]
) -> tuple[list[Node], dict[Node, tuple[str, torch.Tensor]]]:
    """The user's inputs, and the name and value of each weight that is used."""
    values = {**program.constants, **program.state_dict}
    users, weights = [], {}
    for spec, node in zip(program.graph_signature.input_specs, placeholders, strict=True):
        if spec.kind is InputKind.USER_INPUT:
            users.append(node)
        elif not isinstance(value := values.get(str(spec.target)), torch.Tensor):
            raise InputError(f"a bundle cannot hold the program's {spec.kind.name.lower()} {spec.target or node.name}")
        elif node.users:
            weights[node] = (str(spec.target), value)
    return users, weights


def _reads_strides(gm: GraphModule) -> bool:
    graphs = [module.graph for module in gm.modules() if isinstance(module, GraphModule)]
    return any("as_strided" in str(node.target) for graph in graphs for node in graph.nodes)


def _contiguous_like(traced: Any) -> Any:
    if not isinstance(traced, torch.Tensor):
        return traced
    return torch.empty(traced.shape, dtype=traced.dtype, device=traced.device)


def _remove_tokens(graph: torch.fx.Graph, input_count: int) -> None:
    """Functionalising chains the ops that have side effects by tokens, which it adds as inputs."""
    for node in reversed(graph.find_nodes(op="call_function", target=torch.ops.higher_order.with_effects)):
        _, op, *args = node.args
        traced = node.meta["val"][1:]
        node.target, node.args = op, tuple(args)
        node.meta["val"] = traced[0] if len(traced) == 1 else traced
        for user in list(node.users):
            if not user.users:
                graph.erase_node(user)
            elif len(traced) == 1:
                user.replace_all_uses_with(node)
                graph.erase_node(user)
            else:
                user.update_arg(1, user.args[1] - 1)
    for token in graph.find_nodes(op="placeholder")[input_count:]:
        graph.erase_node(token)


def _finish(gm: GraphModule, weights: Sequence[Weight]) -> None:
    """The graph ends with each input's last value. Those become updates, and the outputs get memory of their own."""
    placeholders, output = gm.graph.find_nodes(op="placeholder"), gm.graph.output_node()
    results = _torch.pytree.tree_leaves(output.args)
    count = len(results) - len(placeholders)
    taken = [*placeholders, *gm.graph.find_nodes(op="get_attr")]
    with gm.graph.inserting_before(output):
        for position, result in enumerate(results[:count]):
            traced = result.meta["val"] if isinstance(result, Node) else None
            if isinstance(traced, torch.Tensor):
                if _shares_memory(result, taken) or not _torch.is_known_contiguous(traced):
                    results[position] = _contiguous_clone(result)
                taken.append(results[position])
        for position, (node, last) in enumerate(zip(placeholders, results[count:], strict=True)):
            if last is node or not isinstance(node.meta.get("val"), torch.Tensor):
                continue
            if last.meta["val"].shape != node.meta["val"].shape:
                raise InputError("the model changes the shape of an input or a buffer in place")
            gm.graph.call_function(aten.copy_.default, (node, last)).meta = {**last.meta, "val": node.meta["val"]}
            if (index := position - len(placeholders) + len(weights)) >= 0:
                weights[index].is_state = True
    output.args = (results[:count],)
    for module in gm.modules():
        if isinstance(module, GraphModule):
            module.graph.eliminate_dead_code()


def _contiguous_clone(node: Node) -> Node:
    clone = node.graph.call_function(aten.clone.default, (node,), {"memory_format": torch.contiguous_format})
    clone.meta = {"val": _contiguous_like(node.meta["val"]), "stack_trace": node.meta.get("stack_trace")}
    return clone
