"""The kernel that takes a norm's gradients along its rows and down its columns at once."""

import pytest
import torch
import torch.nn.functional as F
from simulated import Simulated, randn
from templates import BF16, F32, assert_near


@pytest.mark.parametrize(("rows", "columns", "dtype"), [(4300, 72, F32), (270, 2312, BF16), (265, 4616, F32)])
def test_column_sums(rows, columns, dtype):
    def gradients(fn, gradient, *arguments):
        leaves = [x.detach().requires_grad_() for x in arguments]
        return torch.autograd.grad(fn(*leaves), leaves, gradient)

    fn = lambda x, gain, bias: F.layer_norm(x, [columns], gain, bias)
    tensors = randn((rows, columns), (rows, columns), (columns,), (columns,), dtype=dtype)
    simulated = Simulated(fn)
    got = gradients(simulated, *tensors)
    assert sum("with column sums" in schedule for schedule in simulated.schedules) == 1, simulated.schedules
    assert_near(got, gradients(fn, *(x.double() for x in tensors)), ulps=2 if dtype == BF16 else 0.002)
