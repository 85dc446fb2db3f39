"""Prepares attention while Dynamo's graph still has it whole."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import guard_or_false, statically_known_true

from flyback import _torch

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def guard_attention_sizes(gm: GraphModule, for_gpu: bool) -> None:
    """Make guards of the lengths that must agree, which tracing leaves for PyTorch's kernels to check as they run.

    A cache's keys and values each have a symbol of their own, and flyback's kernel needs to know that they are equal.
    """
    for node in gm.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments = _arguments_of(node)
        query, key, value, mask = (_traced(arguments.get(name)) for name in _PARAMETERS[:4])
        if query is None or key is None or value is None or not query.dim() == key.dim() == 4:
            continue
        if not (for_gpu or query.is_cuda):
            continue
        for tensor, dim, length in (value, -2, key.size(2)), (mask, -1, key.size(2)), (mask, -2, query.size(2)):
            if tensor is not None and tensor.dim() >= 2:
                guard_or_false(tensor.size(dim) == length)


def lift_row_masks(gm: GraphModule) -> None:
    """Apply a mask that is broadcast along the keys to the result instead.

    Such a mask keeps or drops whole rows. Hugging Face's encoders make one whenever they are traced without padding.
    PyTorch's fused GPU kernels refuse its stride of 0, which leaves float32 matrix products that are many times slower.
    """
    nodes = gm.graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention)
    lifted = [node for node in nodes if _has_row_mask(node)]
    for node in lifted:
        node.target = _attention_then_mask
    if lifted:
        gm.recompile()


def _arguments_of(node: Node) -> dict[str, Any]:
    return dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)


def _traced(argument: Any) -> torch.Tensor | None:
    value = argument.meta.get("example_value") if isinstance(argument, Node) else None
    return value if isinstance(value, torch.Tensor) else None


def _has_row_mask(node: Node) -> bool:
    arguments = _arguments_of(node)
    mask, result = _traced(arguments.get("attn_mask")), _traced(node)
    return bool(
        mask is not None
        and result is not None
        and result.is_cuda
        and not result.requires_grad  # the gradients would have other strides
        and result.dtype in (torch.float16, torch.bfloat16)
        and mask.dtype == torch.bool
        and mask.dim() > 0
        and statically_known_true(mask.stride(-1) == 0)
        and statically_known_true(mask.size(-1) > 0)
        and arguments.get("dropout_p", 0) == 0
        and arguments.get("is_causal", False) is False
        and _torch.is_known_contiguous(result)
    )


def _attention_then_mask(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attn_mask: torch.Tensor, *args: Any, **kwargs: Any
) -> torch.Tensor:
    result = F.scaled_dot_product_attention(query, key, value, None, *args, **kwargs)
    return torch.where(attn_mask[..., :1], result, 0).contiguous()
