"""Products among random neighbours give float64's values, whatever is fused into them."""

import pytest
import torch
from random_products import Program
from simulated import Simulated
from templates import ALWAYS, DEFAULT

QUICK_SEEDS = [6, 28, 39, 45, 54, 59]  # gated pairs, shared launches, updates, a gradient and dynamic sizes
SLOW_GROUPS = [range(start, start + 25) for start in range(0, 150, 25)]


def results_of(fn, program, call, dtype):
    """Outputs, then inputs as they are left, then gradients."""
    arguments = program.arguments(call, dtype)
    outputs = fn(*arguments)
    results = [*outputs, *arguments]
    if program.has_gradient:
        generator = torch.Generator().manual_seed(0)
        outputs = [it for it in outputs if it.requires_grad]
        weights = [torch.randn(it.shape, generator=generator).to(program.dtype).to(it.dtype) for it in outputs]
        leaves = [it for it in arguments if it.requires_grad]
        results += torch.autograd.grad(outputs, leaves, weights, materialize_grads=True)
    return [it.detach() for it in results]


def runs_the_template(seed, options):
    """Checks the values too. Each may be a few times as far from float64's as eager's worst in its tensor."""
    torch.compiler.reset()
    program = Program(seed)
    dtype = program.dtype
    simulated = Simulated(program.function(dtype), options, dynamic=program.is_dynamic, seed=seed, most_clusters=2)
    for call in program.calls:
        exact, eager = (results_of(program.function(it), program, call, it) for it in (torch.float64, dtype))
        got = results_of(simulated, program, call, dtype)
        for number, (ours, theirs, wanted) in enumerate(zip(got, eager, exact, strict=True)):
            where = f"result {number} of call {call}, seed {seed}:\n{program.source}"
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), where
            error = 4 * torch.finfo(dtype).eps
            slack = float(3 * (theirs - wanted).abs().max() + error * wanted.square().mean().sqrt())
            assert ((ours - wanted).abs() <= slack + error * wanted.abs()).all(), where
    return any("wgmma" in schedule for schedule in simulated.schedules)


@pytest.mark.parametrize("seed", QUICK_SEEDS)
def test_a_few_programs(seed):
    assert runs_the_template(seed, ALWAYS)


@pytest.mark.slow
@pytest.mark.parametrize("options", [ALWAYS, DEFAULT], ids=["always", "default"])
@pytest.mark.parametrize("seeds", SLOW_GROUPS, ids=lambda seeds: f"from_{seeds.start}")
def test_many_programs(seeds, options):
    assert sum(runs_the_template(seed, options) for seed in seeds) > len(seeds) / 2
