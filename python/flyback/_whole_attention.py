"""Attention as one op for the compiler to lower. A bundle has no PyTorch to hand it to."""

import functools
import operator
from typing import Any

import torch
import torch.nn.functional as F

from flyback import _torch

_aten = torch.ops.aten
_GENERAL = _aten.scaled_dot_product_attention.default
# What decomposing leaves in its place. Each also returns what only a backward pass needs.
_VARIANTS = (
    _aten._scaled_dot_product_flash_attention_for_cpu.default,
    _aten._scaled_dot_product_flash_attention.default,
    _aten._scaled_dot_product_efficient_attention.default,
    _aten._scaled_dot_product_cudnn_attention.default,
)


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> torch.Tensor:
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask=mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    )


def _traced(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: torch.Tensor | None, *options: Any
) -> torch.Tensor:
    """Makes guards of the sizes that must agree. Tracing leaves some unchecked, and the lowering trusts them."""
    result = _attention(query, key, value, mask, *options)
    for agree in (key.size(-2) == value.size(-2), query.size(-1) == key.size(-1)):
        _torch.check(agree, lambda: f"attention cannot pair {query.shape}, {key.shape} and {value.shape}")
    for tensor in (key, value):
        tensor.expand(*result.shape[:-3], *tensor.shape[-3:])
    if mask is not None:
        mask.expand(*result.shape[:-1], key.size(-2))
    return result


def _autocast(device: str, *args: Any) -> Any:
    """Narrows the operands as autocast does those of PyTorch's attention."""

    def narrowed(value: Any) -> Any:
        is_eligible = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(torch.get_autocast_dtype(device)) if is_eligible else value

    with torch.autocast(device, enabled=False):
        return torch.ops.flyback.attention.default(*map(narrowed, args))


_library = torch.library.Library("flyback", "FRAGMENT")
_library.define(
    "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, bool is_causal, float? scale, bool enable_gqa)"
    " -> Tensor"
)
_library.impl("attention", _attention, "CompositeExplicitAutograd")
_library.impl("attention", functools.partial(_autocast, "cpu"), "AutocastCPU")
_library.impl("attention", functools.partial(_autocast, "cuda"), "AutocastCUDA")
torch.library.register_fake("flyback::attention", _traced, lib=_library)


def _whole_arguments(node: torch.fx.Node) -> tuple[Any, ...] | None:
    """The arguments of `flyback::attention` that do what `node` does. None if it has dropout."""
    normalized = node.normalized_arguments(torch.nn.Module(), normalize_to_only_use_kwargs=True)
    assert normalized is not None
    given = normalized.kwargs
    if given["dropout_p"] != 0:
        return None
    mask = given.get("attn_mask", given.get("attn_bias"))
    # The variants take fewer heads of keys than of queries without being told.
    enable_gqa = given.get("enable_gqa", True)
    return given["query"], given["key"], given["value"], mask, given["is_causal"], given["scale"], enable_gqa


def keep_attention_whole(graph: torch.fx.Graph) -> None:
    """Points each attention without dropout at `flyback::attention`, which tracing leaves alone."""
    whole = torch.ops.flyback.attention.default
    for node in [node for node in graph.nodes if node.target in (_GENERAL, *_VARIANTS)]:
        arguments = _whole_arguments(node)
        if arguments is None:
            continue
        if node.target == _GENERAL:
            node.target, node.args, node.kwargs = whole, arguments, {}
        elif all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users):
            for user in list(node.users):
                if user.users:
                    user.target, user.args = whole, arguments
                else:
                    graph.erase_node(user)
            graph.erase_node(node)
