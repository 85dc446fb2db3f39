"""Holds a compiled function to eager PyTorch: its values, strides, aliasing and side effects, and what ran."""

import contextlib
import copy
import math
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

import flyback


@contextlib.contextmanager
def counting():
    """Yields an object that, after the block, holds how much each of flyback.stats() grew."""
    counts, before = SimpleNamespace(), flyback.stats()
    yield counts
    vars(counts).update({name: count - before[name] for name, count in flyback.stats().items()})


def rms(tensor):
    largest = tensor.abs().max().item() if tensor.numel() else 0.0
    return largest * (tensor / largest).square().mean().sqrt().item() if largest else 0.0


def assert_accurate(got, eager, precise, what="value"):
    """Against float64, the RMS error is at most twice eager's plus 4 units in the last place of the RMS size."""
    finite = eager.isfinite()
    assert torch.equal(got.isfinite(), finite), f"{what}: NaN or infinity in other places than eager's"
    torch.testing.assert_close(got[~finite], eager[~finite], rtol=0, atol=0, equal_nan=True)
    info = torch.finfo(eager.dtype)
    precise = torch.where(precise.isfinite(), precise.double(), eager.double())
    got, eager, precise = got[finite].double(), eager[finite].double(), precise[finite]
    last_place = info.eps * 2.0 ** math.floor(math.log2(max(rms(precise), info.tiny)))
    error, allowed = rms(got - precise), 2 * rms(eager - precise) + 4 * last_place
    assert error <= allowed, f"{what}: RMS error {error:.3g}, but {allowed:.3g} is allowed"


def assert_identical(got, eager, what="value"):
    torch.testing.assert_close(got, eager, rtol=0, atol=0, equal_nan=True, msg=lambda text: f"{what}: {text}")
    if eager.is_floating_point():
        assert ((got.signbit() == eager.signbit()) | eager.isnan()).all(), f"{what}: a zero has the other sign"


def significant_strides(tensor):
    return [
        step if size > 1 and tensor.numel() else None for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    ]


def assert_matches(got, eager, precise, what):
    """Compares trees of results. With no `precise` run, floats must be identical too."""
    (got, got_structure), (eager, structure) = tree_flatten(got), tree_flatten(eager)
    assert got_structure == structure
    precise = [None] * len(eager) if precise is None else tree_leaves(precise)
    for index, (ours, theirs, exact) in enumerate(zip(got, eager, precise, strict=True)):
        name = f"{what} {index}"
        assert type(ours) is type(theirs), name
        if not isinstance(theirs, torch.Tensor):
            assert ours == theirs, name
            continue
        for field in ("dtype", "shape", "device", "requires_grad"):
            assert getattr(ours, field) == getattr(theirs, field), f"{name}: {field}"
        assert significant_strides(ours) == significant_strides(theirs), f"{name}: strides"
        if theirs.is_floating_point() and exact is not None:
            assert_accurate(ours.detach(), theirs.detach(), exact.detach(), name)
        else:
            assert_identical(ours.detach(), theirs.detach(), name)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def aliasing(tree):
    """For each tensor, the first that shares its storage and the distance between the two in bytes."""
    first, found = {}, []
    for index, tensor in enumerate(tensors(tree)):
        storage = tensor.untyped_storage().data_ptr() if tensor.numel() else ("empty", index)
        owner, address = first.setdefault(storage, (index, tensor.data_ptr()))
        found.append((owner, tensor.data_ptr() - address))
    return found


def assert_no_stray_writes(args, eager_args):
    """Overwrites `args` with eager's values, after which their whole storages must agree."""
    pairs = [(ours.detach(), theirs.detach()) for ours, theirs in zip(tensors(args), tensors(eager_args), strict=True)]
    for ours, theirs in pairs:
        if not torch.equal(ours, theirs):
            ours.copy_(theirs)
    for pair in pairs:
        ours, theirs = (t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in pair)
        assert torch.equal(ours, theirs), "memory around an input was written"


def in_float64(tree):
    def widen(tensor):
        dtype = torch.float64 if tensor.is_floating_point() else tensor.dtype
        return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

    return tree_map_only(torch.Tensor, widen, tree)


def gradients(fn, args, outputs):
    """Of a weighted sum of the outputs. The weights are multiples of 1/8, the same in every dtype."""
    outputs = [output for output in tensors(outputs) if output.requires_grad]
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    generator = torch.Generator().manual_seed(1)
    weights = [(torch.randint(4, 13, output.shape, generator=generator) / 8).to(output) for output in outputs]
    inputs = [tensor for tensor in [*tensors(args), *parameters] if tensor.requires_grad]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


class Comparison:
    """One compiled function or module, to be compared with eager on any number of calls.

    exact: floats must be identical, signs of zero included. grad: gradients are compared too.
    """

    def __init__(self, fn, *, exact=False, grad=False, backend="flyback", fullgraph=True, **compile_options):
        is_module = isinstance(fn, torch.nn.Module)
        self.fn, self.grad = fn, grad
        self.eager = copy.deepcopy(fn) if is_module else fn
        self.precise = None if exact else copy.deepcopy(fn).double() if is_module else fn
        self.compiled = torch.compile(fn, backend=backend, fullgraph=fullgraph, **{"dynamic": False, **compile_options})

    def run(self, *args, **kwargs):
        """Makes one call, on copies of the arguments, and returns its counts."""
        inputs = (args, kwargs)
        eager = self._call(self.eager, self.eager, copy.deepcopy(inputs))
        precise = None if self.precise is None else self._call(self.precise, self.precise, in_float64(inputs))
        with counting() as counts:
            got = self._call(self.compiled, self.fn, copy.deepcopy(inputs))
        for part in got:
            assert_matches(got[part], eager[part], precise[part] if precise else None, part)
        assert aliasing((got["input"], got["output"])) == aliasing((eager["input"], eager["output"])), "aliasing"
        assert_no_stray_writes(got["input"], eager["input"])
        return counts

    def _call(self, fn, owner, inputs):
        torch.manual_seed(2)
        with torch.set_grad_enabled(self.grad):
            outputs = fn(*inputs[0], **inputs[1])
        return {"output": outputs, "input": inputs, "gradient": gradients(owner, inputs, outputs) if self.grad else ()}


def check(fn, *calls, kernels=None, fallbacks=0, **options):
    """Compares `fn` with eager on each tuple of arguments, and returns the counts of each call.

    kernels: the launches of each call; by default at least one, unless there are fallbacks.
    fallbacks: the fallback calls of each call, or None for any number.
    """
    comparison = Comparison(fn, **options)
    all_counts = [comparison.run(*args) for args in calls]
    for counts in all_counts:
        if fallbacks is not None:
            assert counts.fallback_calls == fallbacks
        if kernels is not None:
            assert counts.kernel_launches == kernels
        elif fallbacks == 0:
            assert counts.kernel_launches > 0
    return all_counts
