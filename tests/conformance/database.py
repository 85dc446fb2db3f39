"""PyTorch's operator database, and the samples taken from it."""

import functools
import random
from typing import NamedTuple

import torch
from torch.testing._internal import common_methods_invocations
from torch.utils._pytree import tree_leaves

TORCH_VERSION = torch.__version__.partition("+")[0]
DTYPES = ("float32", "bfloat16", "int64", "bool")
SAMPLES = {"cpu": ("ordinary", "any", "strided"), "cuda": ("ordinary",)}

# Their results are uninitialised memory.
UNINITIALISED = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}

# Dynamo cannot trace this wrapper of the random ops, and each comparison sets the seed itself.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


class Sample(NamedTuple):
    kind: str
    index: int
    args: tuple
    kwargs: dict

    def __str__(self):
        def text(value):
            if isinstance(value, torch.Tensor):
                return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
            return f"[{', '.join(map(text, value))}]" if isinstance(value, (list, tuple)) else repr(value)

        parts = [*map(text, self.args), *(f"{name}={text(value)}" for name, value in self.kwargs.items())]
        return f"sample {self.index} ({self.kind}): {', '.join(parts)}"


@functools.cache
def entries():
    return {name_of(entry): entry for entry in common_methods_invocations.op_db}


def name_of(entry):
    return ".".join(filter(None, (entry.name, entry.variant_test_name)))


def jobs(device, seed=0, dtypes=DTYPES):
    """Each supported pair of an entry and a dtype."""
    return [
        f"{name} {dtype} {device} {seed}"
        for dtype in dtypes
        for name, entry in entries().items()
        if getattr(torch, dtype) in entry.supported_dtypes(device)
    ]


def _tensors(sample):
    return [leaf for leaf in tree_leaves((sample.input, sample.args, sample.kwargs)) if isinstance(leaf, torch.Tensor)]


def _is_ordinary(sample):
    """Has something to compute on, so that an entry does not pass on scalars and empty tensors alone."""
    tensors = _tensors(sample)
    return all(tensor.numel() for tensor in tensors) and any(tensor.numel() > 1 for tensor in tensors)


def _offered(name, dtype, device, seed):
    torch.manual_seed(seed)
    return list(entries()[name].sample_inputs(device, getattr(torch, dtype), set_seed=False))


def _with_extremes(value):
    if not (isinstance(value, torch.Tensor) and value.is_floating_point() and value.layout is torch.strided):
        return value
    extremes = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0]).to(value)
    drawn = extremes[torch.randint(len(extremes), value.shape)]
    return torch.where(torch.rand(value.shape, device=value.device) < 0.1, drawn, value)


def samples(name, dtype, device, seed, extremes=False):
    """One of each of the device's kinds. Where the entry has too few, one comes again with other values."""
    chooser = random.Random(f"{name} {dtype} {seed}")
    offered = _offered(name, dtype, device, seed)
    chosen = []
    for kind in (("extreme",) if extremes else SAMPLES[device]) if offered else ():
        taken = {sample.index for sample in chosen}
        order = chooser.sample(range(len(offered)), len(offered))
        index = min(order, key=lambda i: (kind != "any" and not _is_ordinary(offered[i]), i in taken))
        sample = _offered(name, dtype, device, chooser.getrandbits(31))[index] if index in taken else offered[index]
        if kind == "strided" and all(tensor.layout is torch.strided for tensor in _tensors(sample)):
            sample = sample.noncontiguous()
        if kind == "extreme":
            sample = sample.transform(_with_extremes)
        chosen.append(Sample(kind, index, (sample.input, *sample.args), dict(sample.kwargs)))
    return chosen
