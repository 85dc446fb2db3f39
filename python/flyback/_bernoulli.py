"""Dropout's draw on the CPU, with eager's values and generator state, several times as fast as PyTorch makes it."""

import functools

import torch

from flyback._core import draw_bernoulli

_FEWEST_ELEMENTS = 4096  # below this, the set-up costs what the draw saves


def bernoulli(like: torch.Tensor, p: float, *, generator: torch.Generator | None = None) -> torch.Tensor:
    """As `aten.bernoulli.p`."""
    is_plain = type(like) is torch.Tensor and like.is_cpu and like.is_contiguous()
    if is_plain and like.numel() >= _FEWEST_ELEMENTS and _draws_as_pytorch(like.dtype):
        out = torch.empty(like.shape, dtype=like.dtype, device="cpu")
        if draw_bernoulli(out.view(-1), p, torch.default_generator if generator is None else generator):
            return out
    drawn: torch.Tensor = torch.ops.aten.bernoulli.p(like, p, generator=generator)
    return drawn


@functools.cache
def _draws_as_pytorch(dtype: torch.dtype) -> bool:
    """Some builds of PyTorch draw with MKL instead."""
    ours, theirs = torch.Generator().manual_seed(1), torch.Generator().manual_seed(1)
    for count, p in ((_FEWEST_ELEMENTS + 3, 0.9), (100_000, 0.3)):
        out = torch.empty(count, dtype=dtype, device="cpu")
        expected = torch.empty_like(out).bernoulli_(p, generator=theirs)
        if not draw_bernoulli(out, p, ours) or not torch.equal(out, expected):
            return False
    return torch.equal(ours.get_state(), theirs.get_state())
