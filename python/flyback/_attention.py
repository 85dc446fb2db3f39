"""Keeps attention whole where PyTorch would take it apart before flyback sees it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from flyback import _torch

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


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


def _has_row_mask(node: Node) -> bool:
    arguments = dict(zip(_PARAMETERS, node.args, strict=False)) | dict(node.kwargs)
    given = arguments.get("attn_mask")
    mask = given.meta.get("example_value") if isinstance(given, Node) else None
    result = node.meta.get("example_value")
    return bool(
        isinstance(mask, torch.Tensor)
        and isinstance(result, torch.Tensor)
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
