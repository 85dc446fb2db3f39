"""Cuts a training graph in two, and settles how the tensors that cross are kept."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import GraphModule, Node

from flyback import _torch
from flyback._activations import recompute_activations

aten = torch.ops.aten

# A key of the metadata of a backward graph's input: nothing else holds its memory.
DONATED = "flyback_donated"

# The partitioner expects Inductor's decompositions, and would take any op that they remove for a kernel of its own.
_VIEWS = ("detach", "transpose", "split_with_sizes", "unbind")
_RECOMPUTED = ("native_dropout_backward", "nll_loss_backward", "slice_backward", "select_backward", "constant_pad_nd")
_FUSED = (
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_softmax", "_log_softmax", "nll_loss_forward"),
    *("native_layer_norm_backward", "native_group_norm_backward", "_fused_rms_norm_backward"),
    *("native_batch_norm_backward", "_softmax_backward_data", "_log_softmax_backward_data"),
)

_MAX_POOL = aten.max_pool2d_with_indices.default
# These take the forward pass's input only for its layout.
_POOL_GRADIENTS = (aten.max_pool2d_with_indices_backward.default, aten.avg_pool2d_backward.default)


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **options: Any
) -> tuple[GraphModule, GraphModule]:
    _mask_before_unpooling(joint)
    _forget_unread_operands(joint)
    images = _images_of(joint)
    with _torch.partitioner_told(views=_VIEWS, recomputed=_RECOMPUTED, fused=_FUSED):
        forward, backward = _torch.min_cut_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **options)
    recompute_activations(forward, backward, _with_memory_of_their_own(forward, num_fwd_outputs))
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for saved in _overwritten(forward, num_fwd_outputs):
        if saved.name in taken:
            _keep_as((aten.clone.default, {}, {}), saved, taken[saved.name], num_fwd_outputs)
    for saved in _with_memory_of_their_own(forward, num_fwd_outputs):
        if saved.name not in taken:
            continue
        taken[saved.name].meta[DONATED] = _torch.fills_its_storage(saved.meta["val"])
        if form := _narrower_form(saved) or (saved.name in images and _channels_last_form(saved)):
            _keep_as(form, saved, taken[saved.name], num_fwd_outputs)
    forward.recompile()
    backward.recompile()
    return forward, backward


def _is_static(tensor: torch.Tensor) -> bool:
    return all(isinstance(size, int) for size in (*tensor.shape, *tensor.stride()))


def _undetached(node: Any) -> Any:
    return _undetached(node.args[0]) if node.target in (aten.detach.default, aten.alias.default) else node


def _mask_before_unpooling(joint: GraphModule) -> None:
    """A gradient reaches only a window's maximum, so the pool's small result can stand in for the ReLU's large one."""
    returned = set(map(_storage, joint.graph.output_node().all_input_nodes))  # which the caller may write to
    for mask in joint.graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        unpool, activation, threshold = mask.args
        if unpool.target is not _POOL_GRADIENTS[0] or len(unpool.users) > 1:
            continue
        pools = _undetached(unpool.args[-1]).all_input_nodes
        if len(pools) != 1 or pools[0].target is not _MAX_POOL or pools[0].args[0] is not _undetached(activation):
            continue
        for pooled in [node for node in pools[0].users if node.args[1:] == (0,) and _storage(node) not in returned][:1]:
            gradient = unpool.args[0]
            with joint.graph.inserting_before(unpool):
                masked = joint.graph.call_function(mask.target, (gradient, pooled, threshold))
            masked.meta = {
                "val": mask.target(gradient.meta["val"], pooled.meta["val"], threshold)
            } | _torch.as_backward(mask)
            unpool.update_arg(0, masked)
            mask.target, mask.args = aten.clone.default, (unpool,)


def _forget_unread_operands(joint: GraphModule) -> None:
    for node in joint.graph.nodes:
        if node.target in _POOL_GRADIENTS and _is_static(traced := node.args[1].meta["val"]):
            with joint.graph.inserting_before(node):
                options = {"dtype": traced.dtype, "device": traced.device}
                blank = joint.graph.call_function(aten.empty_strided.default, (traced.shape, traced.stride()), options)
            blank.meta = {"val": traced.new_empty_strided(traced.shape, traced.stride())} | _torch.as_backward(node)
            node.update_arg(1, blank)


def _runs_channels_last(convolution: Node) -> bool:
    """As src/ops/convolution.cpp decides."""
    result, (transposed, _, groups) = convolution.meta["val"], convolution.args[6:9]
    is_kept = result.dtype == torch.float64 or (result.is_cuda and result.dtype == torch.float32)
    return bool(groups == 1 and not transposed and not is_kept and result.dim() == 4)


def _images_of(joint: GraphModule) -> set[str]:
    """The names of the tensors that channels-last convolutions read, and of all that is computed from their results."""
    follows: set[Node] = set()
    read: set[Node] = set()
    for node in joint.graph.nodes:
        if node.target is aten.convolution.default and _runs_channels_last(node):
            follows.add(node)
            read.update(node.all_input_nodes)
        elif not follows.isdisjoint(node.all_input_nodes) and _keeps_layout(node.target):
            follows.add(node)
    return {node.name for node in follows | read}


def _keeps_layout(op: Any) -> bool:
    if not isinstance(op, _torch.OpOverload):
        return op is operator.getitem
    words = ("batch_norm", "group_norm", "pool2d", "upsample", "_to_copy", "detach", "cat")
    return torch.Tag.pointwise in op.tags or any(word in op.name() for word in words)


def _outputs(graph: torch.fx.Graph) -> list[Any]:
    return list(graph.output_node().args[0])  # type: ignore[arg-type]


def _storage(node: Any) -> int | None:
    traced = node.meta.get("val") if isinstance(node, Node) else None
    return _torch.storage_key(traced) if isinstance(traced, torch.Tensor) and traced.layout == torch.strided else None


def _overwritten(forward: GraphModule, users_outputs: int) -> list[Node]:
    """The partitioner may save an input to recompute from, although the forward pass goes on to write to it."""
    writes = forward.graph.find_nodes(op="call_function", target=aten.copy_.default)
    written = {_storage(write.args[0]) for write in writes} - {None}
    return [
        node for node in _outputs(forward.graph)[users_outputs:] if _storage(node) in written and node not in writes
    ]


def _with_memory_of_their_own(forward: GraphModule, users_outputs: int) -> list[Node]:
    """Of the saved tensors."""
    outputs = _outputs(forward.graph)
    holders = [*forward.graph.find_nodes(op="placeholder"), *forward.graph.find_nodes(op="get_attr"), *outputs]
    counts = Counter(map(_storage, holders))
    return [node for node in outputs[users_outputs:] if _storage(node) is not None and counts[_storage(node)] == 1]


# An op that puts a tensor in another form, with its keyword arguments there and back.
_Form = tuple[Callable[..., Any], dict[str, Any], dict[str, Any]]


def _narrower_form(saved: Node) -> _Form | None:
    pool = saved.args[0] if saved.target is operator.getitem and saved.args[1] == 1 else None
    if not isinstance(pool, Node) or pool.target is not _MAX_POOL:
        return None
    image = pool.all_input_nodes[0].meta["val"]
    if not _is_static(image) or (places := image.size(-2) * image.size(-1)) > 2**31:
        return None
    narrow = torch.int16 if places <= 2**15 else torch.int32
    layout = {"memory_format": torch.channels_last} if image.dim() == 4 else {}
    usual = {"memory_format": _torch.suggest_memory_format(saved.meta["val"])}
    return _torch.to_copy, {"dtype": narrow, **layout}, {"dtype": torch.int64, **usual}


def _channels_last_form(saved: Node) -> _Form | None:
    traced = saved.meta["val"]
    if traced.dim() != 4 or not _torch.is_known_contiguous(traced):
        return None
    return aten.clone.default, {"memory_format": torch.channels_last}, {"memory_format": torch.contiguous_format}


def _first_work(graph: torch.fx.Graph) -> Node:
    first: Node = next(node for node in graph.nodes if node.op != "placeholder")
    return first


def _keep_as(form: _Form, saved: Node, taken: Node, users_outputs: int) -> None:
    """Both copies fuse with their neighbours, so only the new form is ever in memory."""
    op, there, back = form
    traced = saved.meta["val"]
    with saved.graph.inserting_before(_first_work(saved.graph) if saved.op == "placeholder" else saved.next):
        kept = saved.graph.call_function(op, (saved,), there)
    kept.meta = {"val": op(traced, **there), "stack_trace": saved.meta.get("stack_trace")}
    outputs = _outputs(saved.graph)
    others = [kept if node is saved else node for node in outputs[users_outputs:]]
    saved.graph.output_node().args = ((*outputs[:users_outputs], *others),)

    with taken.graph.inserting_before(_first_work(taken.graph)):
        restored = taken.graph.call_function(op, (taken,), back)
    restored.meta = {"val": taken.meta["val"]}
    taken.replace_all_uses_with(restored, lambda user: user is not restored)
    taken.meta["val"] = kept.meta["val"]
