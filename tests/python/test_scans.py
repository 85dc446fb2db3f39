import math

import torch

from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests


def awkward(shape, device, dtype):
    """Few distinct values, so that there are many ties."""
    values = torch.tensor([0, 1, 2, 3, 100, -1, -0.0, -5, -math.inf, math.inf, math.nan])
    weights = torch.tensor([9, 3, 3, 1, 0.2, 9, 9, 9, *([3, 0.2, 0.3] if dtype.is_floating_point else [0] * 3)])
    picked = values[torch.multinomial(weights, math.prod(shape), replacement=True)].view(shape)
    return (picked if dtype.is_floating_point else picked.long()).to(device, dtype)


class TestScans:
    @dtypes(torch.float32, torch.bfloat16, torch.int64, torch.bool)
    def test_running_extremes_keep_eagers_ties_and_nans(self, device, dtype):
        def fn(x):
            return x.cummax(0), x.cummin(-1), x[0, 0].cummax(0), x[:1].cummin(0), x[:0].cummax(1)

        assert_compiles(fn, awkward((9, 70), device, dtype), exact=True)

    @dtypes(torch.float64, torch.float32)
    def test_logcumsumexp_is_stable(self, device, dtype):
        def fn(x, odd):
            rising = torch.arange(1100, device=device).to(dtype) * 4
            ends = x[0, 0].logcumsumexp(0), x[:0].logcumsumexp(1)
            return x.logcumsumexp(0), x.logcumsumexp(1), rising.logcumsumexp(0), odd.logcumsumexp(1), ends

        odd = awkward((40, 9), device, dtype)
        odd[0], odd[1] = -math.inf, math.inf
        assert_compiles(fn, torch.randn(5, 300, device=device, dtype=dtype), odd)

    def test_gradients_with_changing_sizes(self, device):
        def fn(x):
            return x.cummax(1).values + x.logcumsumexp(1)

        first, second = (torch.randn(shape, device=device, requires_grad=True) for shape in [(3, 17), (5, 40)])
        assert_compiles(fn, first, then=[(second,)], grad=True, dynamic=True)


instantiate_device_type_tests(TestScans, globals())
