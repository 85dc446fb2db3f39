import math

import pytest
import torch
import torch.nn.functional as F

from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests


def with_ties(device, *shape, dtype=torch.float32):
    return torch.randn(shape, device=device).round().to(dtype)


class TestPooling:
    @dtypes(torch.bfloat16)
    def test_max_pool_gradients(self, device, dtype):
        def fn(a, b, c, d, volume):
            return (
                F.max_pool2d(a, 3, 2, 1),
                F.max_pool2d(b, (2, 3), 2, dilation=2, ceil_mode=True),
                F.max_pool2d(c, 4, 1, 2),
                F.adaptive_max_pool2d(d, (6, 5)),
                F.max_pool3d(volume, 2),
            )

        images = [with_ties(device, 2, 3, 9, 10, dtype=dtype) for _ in range(4)]
        images[0][0, 0, 4, 3:5] = math.nan
        images[:2] = [x.contiguous(memory_format=torch.channels_last) for x in images[:2]]
        volume = with_ties(device, 2, 4, 5, 6, dtype=dtype)
        assert_compiles(fn, *(x.requires_grad_() for x in (*images, volume)), grad=True)

    def test_average_pool_gradients(self, device):
        def fn(x, volume):
            return (
                F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False),
                F.avg_pool2d(x, (2, 3), (3, 2), (0, 1), ceil_mode=True),
                F.avg_pool2d(x, (9, 10), 1, divisor_override=3),
                F.avg_pool2d(x, 9, 1, 4),
                F.adaptive_avg_pool2d(x, (3, 13)),
                F.avg_pool3d(volume, (1, 2, 3), 2, (0, 1, 1)),
                F.adaptive_avg_pool3d(volume, (3, 2, 12)),
            )

        x, volume = (torch.randn(s, device=device, requires_grad=True) for s in [(2, 3, 9, 10), (1, 2, 4, 5, 6)])
        assert_compiles(fn, x, volume, grad=True)

    def test_gradients_with_changing_sizes(self, device):
        def fn(x):
            return F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2), F.adaptive_avg_pool2d(x, 4)

        calls = [(torch.randn(2, 3, *size, device=device, requires_grad=True),) for size in [(9, 11), (14, 7)]]
        assert_compiles(fn, *calls[0], then=calls[1:], grad=True, dynamic=True)

    def test_unpooling(self, device):
        def fn(x, last, volume):
            return (
                F.max_unpool2d(*F.max_pool2d(x, 3, 2, return_indices=True), 3, 2),
                F.max_unpool2d(*F.max_pool2d(last, 2, return_indices=True), 2, output_size=(9, 11)),
                F.max_unpool3d(*F.max_pool3d(volume, 2, return_indices=True), 2),
            )

        x = torch.randn(2, 3, 9, 11, device=device)
        last = x.contiguous(memory_format=torch.channels_last)
        assert_compiles(fn, x, last, torch.randn(2, 4, 6, 4, device=device), exact=True)

    @dtypes(torch.bfloat16)
    def test_fractional_max_pool(self, device, dtype):
        def fn(x, volume, draws):
            return (
                F.fractional_max_pool2d(x, (2, 3), (7, 9), return_indices=True, _random_samples=draws[..., :2]),
                F.fractional_max_pool3d(volume, 2, (3, 1, 4), return_indices=True, _random_samples=draws),
            )

        x, volume = with_ties(device, 2, 3, 12, 23, dtype=dtype), with_ties(device, 2, 3, 7, 4, 9, dtype=dtype)
        x[0, 0, 4, 3:5] = math.nan
        assert_compiles(fn, x, volume, (torch.rand(2, 3, 3, device=device) * 0.9).to(dtype), exact=True)

    def test_unfold_and_fold(self, device):
        def fn(x):
            results = []
            for window in [(3, 1, 1, 2), ((2, 3), (3, 2), (0, 2), (1, 3)), (8, 1, 3, 1)]:
                columns = F.unfold(x, *window)
                results += [columns, F.fold(columns, x.shape[-2:], *window)]
            return results

        assert_compiles(fn, with_ties(device, 2, 3, 9, 10), exact=True)

    def test_channel_shuffle(self, device):
        x = torch.randn(2, 6, 3, 5, device=device)
        last = x.contiguous(memory_format=torch.channels_last)
        assert_compiles(lambda x: F.channel_shuffle(x + 1, 3), x, then=[(last,)], kernels=1, exact=True)


instantiate_device_type_tests(TestPooling, globals())


def test_integer_averages_truncate():
    x = torch.randint(-9, 9, (2, 3, 9, 10))
    assert_compiles(lambda x: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 8, divisor_override=-3)), x)


def test_unpooling_checks_its_indices():
    compiled = torch.compile(lambda x, indices: F.max_unpool2d(x, indices, 2), backend="flyback")
    with pytest.raises(IndexError):
        compiled(torch.ones(2, 1, 1), torch.tensor([4, 0]).view(2, 1, 1))
