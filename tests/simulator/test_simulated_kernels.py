"""Ordinary generated kernels, which plans mix with the templates, give eager's values."""

import pytest
import torch
import torch.nn.functional as F
from generated_cases import CASES
from plan_walker import CannotWalk
from ptx_simulator import KernelFault
from simulated import Simulated
from templates import BF16, E4M3, E5M2, F16, assert_near

QUICK = ("special_values", "integers", "tiles", "scatters", "looped_norm", "short_scans", "ranges")
FUNCTIONS = "sqrt rsqrt exp exp2 expm1 log log2 log1p sin cos tan atan sinh tanh asinh erf erfc lgamma floor round"


@pytest.mark.parametrize("name", [it if it in QUICK else pytest.param(it, marks=pytest.mark.slow) for it in CASES])
def test_each_schedule(name):
    case = CASES[name]
    simulated, arguments = Simulated(case.fn), case.arguments()
    error = 0 if case.exact else {BF16: 2e-2, F16: 2e-3}.get(case.dtype, 1e-4)
    torch.testing.assert_close(simulated(*arguments), case.fn(*arguments), rtol=error, atol=error, equal_nan=True)
    assert simulated.schedules


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float64, marks=pytest.mark.slow)])
def test_cudas_math_library(dtype):
    functions = [getattr(torch, name) for name in FUNCTIONS.split()]
    fn = lambda x: [function(x) for function in functions] + [x.abs().pow(x.cos()), x.fmod(1.7)]
    x = torch.cat([torch.randn(200) * 5, torch.tensor([0, 1e-40, 3e9, -1e30, torch.inf, torch.nan])]).to(dtype)
    simulated = Simulated(fn)
    torch.testing.assert_close(simulated(x), fn(x), equal_nan=True)
    assert not simulated.graphs[0].fallbacks()


def test_conversions_are_exact():
    def fn(halves, *eights):
        wide = halves.float() * 1.001
        return [wide.to(it) for it in (F16, BF16, E4M3, E5M2)] + [it.float() for it in (halves, *eights)]

    every = torch.arange(256).to(torch.uint8)
    arguments = torch.arange(-(2**15), 2**15).short().view(F16), every.view(E4M3), every.view(E5M2)
    simulated = Simulated(fn)
    for got, eager in zip(simulated(*arguments), fn(*arguments), strict=True):
        torch.testing.assert_close(got.float(), eager.float(), rtol=0, atol=0, equal_nan=True)
    assert not simulated.graphs[0].fallbacks()


def test_an_input_that_starts_within_a_vector():
    x = torch.randn(4100)[1:]
    assert torch.equal(Simulated(lambda x: x + 1)(x), x + 1)


def test_a_call_that_breaks_a_guard_is_refused():
    simulated, memory = Simulated(lambda x: x + 1), torch.ones(65)
    simulated(memory[:-1])
    with pytest.raises(CannotWalk, match="not aligned"):
        simulated(memory[1:])


def test_an_index_out_of_range_trips_the_assertion():
    with pytest.raises(KernelFault, match="an assertion failed: index out of range"):
        Simulated(lambda x, at: x[at])(torch.ones(4), torch.tensor([1, 4]))


def test_a_backward_pass():
    fn = lambda x, w: F.gelu(F.linear(x, w))
    gradients = lambda fn, *tensors: torch.autograd.grad(fn(*tensors).sum(), tensors)
    tensors = [(torch.randn(shape) / 2).to(BF16).requires_grad_() for shape in ((40, 32), (24, 32))]
    simulated = Simulated(fn)
    assert_near(gradients(simulated, *tensors), gradients(fn, *(it.double() for it in tensors)), ulps=4)
    assert sum("wgmma" in schedule for schedule in simulated.schedules) == 3
