"""Whatever flyback does not compile still runs, as PyTorch's own op inside the plan."""

import pytest
import torch
import torch.nn.functional as F
from counts import SOME

import flyback
from flyback.testing import assert_close, assert_compiles, instantiate_device_type_tests, parametrize, subtest
from flyback.testing._assert_compiles import Comparison, counting


@torch.library.custom_op("flyback_tests::blend", mutates_args=())
def blend(
    parts: list[torch.Tensor], count: int, shift: int = 1, *, weight: int = 1, gain: int = 1
) -> list[torch.Tensor]:
    return [(part * weight + count - 2 * shift) * gain for part in parts]


@blend.register_fake
def _(parts, count, shift=1, *, weight=1, gain=1):
    return [torch.empty_like(part) for part in parts]


@torch.library.custom_op("flyback_tests::accumulate", mutates_args=["total"])
def accumulate(total: torch.Tensor, step: torch.Tensor) -> None:
    total.add_(step)


@torch.library.custom_op("flyback_tests::refuse", mutates_args=())
def refuse(x: torch.Tensor) -> torch.Tensor:
    if x.sum() < 0:
        raise ZeroDivisionError("from the op")
    return x.clone()


refuse.register_fake(torch.empty_like)


def sorted_between_kernels(x):
    return (x * 2).sort(-1).values.cos()


class TestFallbacks:
    def test_op_with_no_lowering(self, device):
        assert_compiles(sorted_between_kernels, torch.randn(4, 21, device=device), kernels=2, fallbacks=1)

    def test_dtypes_that_flyback_does_not_compute_in(self, device):
        def fn(x, z):
            return torch.fft.rfft(x + 1).abs() * 2, (z.conj() * 2j).imag + 1, x.to(torch.float8_e4m3fn).float()

        args = torch.randn(3, 16, device=device), torch.randn(5, dtype=torch.complex64, device=device)
        assert_compiles(fn, *args, exact=True, kernels=SOME, fallbacks=SOME)

    def test_custom_op_gets_its_arguments_in_order(self, device):
        def fn(a, b):
            first, second = torch.ops.flyback_tests.blend(
                [a + 1, b], a.shape[0], gain=2 * a.shape[1], weight=a.shape[0] + 1
            )
            return first * second

        calls = [[torch.randn(shape, device=device), torch.randn(shape, device=device)] for shape in [(3, 5), (6, 4)]]
        assert_compiles(fn, *calls[0], then=calls[1:], dynamic=True, kernels=2, fallbacks=1)

    def test_custom_op_that_mutates(self, device):
        def fn(total, x):
            scratch = x * 2
            accumulate(scratch[1:], x[:-1])
            accumulate(total, scratch)
            return total + scratch

        assert_compiles(fn, torch.randn(12, device=device), torch.randn(12, device=device), exact=True, fallbacks=2)

    def test_error_in_an_op_reaches_the_caller(self, device):
        compiled = torch.compile(lambda x: refuse(x + 1) * 2, backend="flyback")
        with pytest.raises(ZeroDivisionError, match="from the op"):
            compiled(torch.full((4,), -5.0, device=device))
        assert compiled(torch.ones(4, device=device)).tolist() == [4.0] * 4

    def test_cond_and_while_loop(self, device):
        def fn(x):
            y = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t - 1, [x * 2])
            steps = torch.zeros((), dtype=torch.int64, device=x.device)
            return torch.while_loop(lambda i, t: i < 3, lambda i, t: (i + 1, t * 2), (steps, y))[1] + 1

        x = torch.rand(7, device=device)
        assert_compiles(fn, x, then=[[-x]], fallbacks=2)

    def test_cond_on_a_size(self, device):
        fn = lambda x: torch.cond(x.shape[0] > 5, lambda t: t * 2, lambda t: t - 1, [x + 1])
        first, *later = ([torch.randn(n, device=device)] for n in (4, 9))
        assert_compiles(fn, *first, then=later, dynamic=True, fallbacks=None)

    def test_ops_with_side_effects_run_in_order(self, device, capfd):
        def fn(x):
            torch.ops.aten._print("first")
            y = torch.linalg.inv(x + torch.eye(3, device=x.device))
            torch.ops.aten._print("second")
            return y * 2

        x = torch.rand(3, 3, device=device) / 4
        result = torch.compile(fn, backend="flyback", fullgraph=True)(x)
        assert capfd.readouterr().out.split() == ["first", "second"]
        assert_close(result, fn(x))

    @pytest.mark.usefixtures("data_dependent_sizes")
    def test_sizes_that_depend_on_data(self, device):
        def fn(x):
            kept = x[x > 0]
            return (x > 0).nonzero() * 2, torch.cat([kept, kept]).exp(), kept.sum()

        x = torch.randn(6, 7, device=device)
        assert_compiles(fn, x, then=[[x - 1], [-x.abs()]], kernels=SOME, fallbacks=None)

    @pytest.mark.usefixtures("data_dependent_sizes")
    def test_item(self, device):
        def fn(x, count, scale):
            n = (count + 0).item()  # Dynamo would guard on an input's own value.
            return x[:n] * 2, x.select(0, n)[1:] + n, x[n:].sum(0), x * scale.item()

        x = torch.randn(8, 5, device=device)
        calls = [(x, torch.tensor(n, device=device), torch.tensor(n / 4, device=device)) for n in (3, 0, -2)]
        assert_compiles(fn, *calls[0], then=calls[1:], fallbacks=None)

    @pytest.mark.usefixtures("data_dependent_sizes")
    @parametrize(
        "holds",
        [
            subtest(lambda n: n <= 4, name="bound"),
            subtest(lambda n: n == 4, name="equality"),
            subtest(lambda n: n % 2 == 0, name="divisor"),
        ],
    )
    def test_runtime_checks_are_kept(self, device, holds):
        def fn(x, count):
            n = (count + 0).item()
            torch._check(holds(n))
            return x.new_ones(n) * x.sum()

        x = torch.randn(5, device=device)
        assert_compiles(fn, x, torch.tensor(4), fallbacks=None)
        compiled = torch.compile(fn, backend="flyback", fullgraph=True, dynamic=False)
        compiled(x, torch.tensor(4))
        with pytest.raises(RuntimeError, match="Runtime assertion failed"):
            compiled(x, torch.tensor(7))

    def test_random_numbers_equal_eagers(self, device):
        fn = lambda x: (
            torch.rand_like(x) + x,
            torch.randn(5, device=x.device),
            torch.randint(9, (4,), device=x.device),
        )
        assert_compiles(fn, torch.zeros(33, device=device), exact=True, fallbacks=None)

    def test_graph_breaks(self, device):
        def fn(x):
            y = x.exp()
            torch._dynamo.graph_break()
            return y.sum(0)

        counts = Comparison(fn, fullgraph=False).run(torch.randn(6, 9, device=device))
        assert (counts.kernel_launches, counts.fallback_calls) == (2, 0)

    def test_fallbacks_can_be_refused(self, device):
        x = torch.randn(4, 21, device=device)
        with counting() as counts, pytest.raises(Exception, match=r"aten\.sort") as raised:
            torch.compile(sorted_between_kernels, backend="flyback", options={"fallback": "error"})(x)
        assert isinstance(raised.value.inner_exception, flyback.FallbackError)
        assert counts.kernels_built == counts.kernel_launches == 0

    def test_library_calls_are_not_refused(self, device):
        fn = lambda image, w: torch.conv2d(image, w).relu().flatten(1) @ image.flatten(1).t()
        assert_compiles(
            fn,
            torch.randn(2, 3, 4, 4, device=device),
            torch.randn(3, 3, 1, 1, device=device),
            kernels=SOME,
            options={"fallback": "error"},
        )


instantiate_device_type_tests(TestFallbacks, globals())


class TestGpuOnly:
    def test_tensors_on_two_devices(self, device):
        fn = lambda x, y, scale: ((x * scale).cpu() + y, y.exp().to(x.device))
        assert_compiles(fn, torch.randn(9, device=device), torch.randn(9), torch.tensor(1.5), fallbacks=None)

    def test_a_mask_of_whole_rows_keeps_attention_whole(self, device):
        def attend(query, key, value, rows):
            return F.scaled_dot_product_attention(query, key, value, attn_mask=rows.expand(-1, -1, -1, 48))

        operands = [torch.randn(2, 4, 48, 64, device=device, dtype=torch.bfloat16) for _ in range(3)]
        args = (*operands, torch.rand(2, 1, 48, 1, device=device) < 0.7)
        assert_compiles(attend, *args, kernels=SOME)
        report = flyback.explain(attend, *args)
        assert not report.library_calls
        assert any(kernel.name == "fused_attention" for kernel in report.kernels)


instantiate_device_type_tests(TestGpuOnly, globals(), only_for="cuda")
