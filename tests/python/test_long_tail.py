"""Less common ops, in the corners that PyTorch's operator samples leave out."""

import torch
import torch.nn.functional as F

from flyback.testing import assert_close, assert_compiles, dtypes, instantiate_device_type_tests

EXTREMES = [torch.nan, torch.inf, -torch.inf, 0.0, 1.5, -2.0, 3.0]


class TestLongTail:
    @dtypes(torch.float32, torch.bfloat16)
    def test_nan_is_skipped_or_kept_as_in_eager(self, device, dtype):
        def fn(a, b):
            both = a + 0 * b.isfinite()
            return (
                torch.fmax(a, b),
                torch.fmin(a, b),
                torch.heaviside(a, b),
                both.nansum(1),
                both.count_nonzero(0),
            )

        values = torch.tensor(EXTREMES, device=device, dtype=dtype)
        assert_compiles(fn, values[:, None], values)

    def test_zeta_of_an_infinite_order(self, device):
        q = torch.tensor([-1.5, 0.5, 1.0, 2.5], device=device)
        assert_compiles(torch.special.zeta, torch.full_like(q, torch.inf), q)

    def test_searches_agree_on_nan_ties_and_unsorted_boundaries(self, device):
        def fn(boundaries, values):
            rows = values.expand(2, -1).contiguous()
            return (
                torch.searchsorted(boundaries, rows),
                torch.searchsorted(boundaries, rows, right=True, out_int32=True),
                torch.bucketize(values, boundaries[0]),
                torch.isin(values, boundaries, invert=True),
            )

        boundaries = torch.tensor([[-2, 0, 1.5, 1.5, 3, torch.nan], [3, -2, torch.inf, 0, 9, 1]], device=device)
        assert_compiles(fn, boundaries, torch.tensor(EXTREMES, device=device), exact=True)

    def test_bools_compare_with_numbers(self, device):
        mask = torch.tensor([True, False, True, False], device=device)
        assert_compiles(torch.heaviside, mask, mask.roll(1).sort()[0], kernels=1)

    def test_a_factory_reads_only_the_shape_of_a_tensor_elsewhere(self, device):
        assert_compiles(lambda x: torch.ones_like(x, device=device) + 1, torch.randn(3, 4).t(), kernels=1)

    def test_gradients_of_rearrangements(self, device):
        def fn(x, slope):
            padded = F.pad(x, (2, 1, 1, 2), mode="reflect")
            return x.diagonal(1, 2, 3), padded, x.unfold(3, 3, 2), F.glu(x), F.prelu(x, slope), x.rot90(1, (2, 3))

        args = (torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 3, 5, 6), (3,)))
        assert_compiles(fn, *args, grad=True)

    def test_a_few_terms_cancel_as_in_eager(self, device):
        terms = torch.tensor([[1e8, 0.3], [-1e8, -0.4], [1.0, 0.1], [0.25, 1e-9]], device=device)
        assert_compiles(lambda x: x.sum(0), terms, exact=True, kernels=1)

    def test_the_gradient_of_a_sharp_softmax_does_not_cancel(self, device):
        y = torch.tensor([9.0, 1.0, -2.0, 0.5, 0.0], device=device).softmax(0)
        gradient = torch.tensor([7.3, -1.1, 4.0, 8.6, 2.2], device=device)
        compiled = torch.compile(torch.ops.aten._softmax_backward_data, backend="flyback", fullgraph=True)
        precise = y.double() * (gradient.double() - gradient.double() @ y.double())
        assert_close(compiled(gradient, y, 0, y.dtype).double(), precise, rtol=3e-7, atol=0)

    def test_a_scatter_into_overlapping_windows(self, device):
        def fn(x):
            windows = (x + 1).unfold(0, 2, 1)
            return windows.select_scatter(windows[:, 1], 1, 0)

        assert_compiles(fn, torch.arange(12.0, device=device), fallbacks=None)

    def test_results_whose_types_pytorch_traces_wrongly(self, device):
        def fn(x, bins):
            rows, inverse, counts = torch.unique(x, dim=1, return_inverse=True, return_counts=True)
            runs = torch.unique_consecutive(x, dim=-1)
            return rows, inverse * 3, counts + 2**30, runs, bins.bincount(bins) / 3

        x = torch.tensor([[1.0, 1, 2, 1], [0, 0, 5, 0]], device=device)
        assert_compiles(fn, x, torch.tensor([3, 1, 3], device=device), fallbacks=None)


instantiate_device_type_tests(TestLongTail, globals())


class TestDivisionByZero:
    @dtypes(torch.int8, torch.int32, torch.int64)
    def test_gives_what_eager_does(self, device, dtype):
        def fn(a, b):
            return a % b, a.fmod(b), a.div(b, rounding_mode="trunc"), a // b

        info = torch.iinfo(dtype)
        a = torch.tensor([0, 1, 7, -1, -7, info.max, info.min], device=device, dtype=dtype)
        assert_compiles(fn, a, torch.zeros_like(a))


instantiate_device_type_tests(TestDivisionByZero, globals(), only_for="cuda")


class TestIntegerProducts:
    @dtypes(torch.int8, torch.int64)
    def test_wrap(self, device, dtype):
        a, b = (torch.randint(-128, 128, shape).to(dtype) for shape in ((2, 5, 33), (2, 33, 7)))
        assert_compiles(lambda a, b: (a @ b, torch.addmm(b[0, 0], a[1], b[1], alpha=3), a[0] @ b[0, :, 0]), a, b)


instantiate_device_type_tests(TestIntegerProducts, globals(), only_for="cpu")


def test_a_fallback_keeps_its_real_strides_on_the_way_out():
    @torch.library.custom_op("flyback_tests::by_columns", mutates_args=())
    def by_columns(x: torch.Tensor) -> torch.Tensor:
        return x.t().contiguous().t()

    by_columns.register_fake(torch.empty_like)
    assert_compiles(lambda x: (by_columns(x), by_columns(x + 1).sum(0)), torch.randn(3, 4), fallbacks=2)
