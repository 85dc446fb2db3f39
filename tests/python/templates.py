"""Checks what Hopper's templates compute against float64, and builds them where there is no GPU."""

import pytest
import torch
from torch.utils import _pytree as pytree

import flyback

DEFAULT = {"codegen": "cuda"}
ALWAYS = DEFAULT | {"templates": "always"}
BF16, F16, F32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2

needs_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)


def randn(*shapes, dtype=BF16, device="cuda"):
    return [torch.randn(shape, device=device).to(dtype) for shape in shapes]


def in_float64(fn, *args):
    return fn(*pytree.tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args))


def poisoned_call(fn, *args):
    """The second call's results, in the memory of the first's, which was filled with NaN."""
    for result in pytree.tree_leaves(fn(*args)):
        if not any(result is argument for argument in args):
            result.untyped_storage().fill_(0xFF)
    del result
    return fn(*args)


def assert_near(got, exact, ulps=2):
    """Each element is within a few units in the last place of itself or of its tensor's typical size."""
    for ours, theirs in zip(pytree.tree_leaves(got), pytree.tree_leaves(exact), strict=True):
        assert ours.shape == theirs.shape
        error = ulps * torch.finfo(BF16 if ours.dtype == F32 else ours.dtype).eps
        typical = float(theirs.double().nan_to_num(0, 0, 0).square().mean().sqrt().nan_to_num())
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=error, atol=error * typical, equal_nan=True)


def schedules(fn, *args, target=None, options=ALWAYS):
    """Of every launch, where nothing is left to a library or to PyTorch."""
    report = flyback.explain(fn, *args, target=target, options=options)
    assert not report.fallbacks
    assert not report.library_calls
    return [kernel.schedule for kernel in report.kernels]


def check(fn, *calls, words="wgmma", launches=None, exact=None, ulps=2, dynamic=False):
    """`exact` stands in for a function that cannot run in float64."""
    found = schedules(fn, *calls[0])
    assert any(words in schedule for schedule in found), found
    assert launches in (None, len(found)), found
    compiled = torch.compile(fn, backend="flyback", options=ALWAYS, dynamic=dynamic, fullgraph=True)
    for args in calls:
        got = poisoned_call(compiled, *args)
        assert_near(got, in_float64(exact or fn, *args), ulps)
    return got
