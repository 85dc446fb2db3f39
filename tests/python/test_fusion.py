import pytest
import torch
import torch.nn.functional as F
from counts import SOME

import flyback
from flyback import _core
from flyback.testing import (
    assert_close,
    assert_compiles,
    instantiate_device_type_tests,
    instantiate_parametrized_tests,
    parametrize,
)
from flyback.testing._assert_compiles import Comparison, counting

ISAS = ["portable", "avx2", "avx512"]


def layer_norm(x, y, w):
    return F.layer_norm(x + y, x.shape[-1:], w, w)


def softmax(x, y, w):
    return (x * 0.125 + y).softmax(-1)


def rms_norm_with_residual(x, y, w):
    residual = x + y
    return residual, residual * torch.rsqrt(residual.pow(2).mean(-1, keepdim=True) + 1e-6) * w


def rotary_embedding(x, y, w):
    first, second = x.chunk(2, -1)
    return x * y.cos() + torch.cat([-second, first], -1) * y.sin()


def gelu_in_pieces(x, y, w):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x.pow(3))))


class TestFusion:
    @parametrize(
        "fn",
        [layer_norm, softmax, rms_norm_with_residual, rotary_embedding, gelu_in_pieces],
        name_fn=lambda fn: fn.__name__,
    )
    def test_is_one_kernel(self, device, fn):
        def call(columns, dtype):
            return [
                torch.randn(s, device=device, dtype=dtype) for s in [(3, 11, columns), (3, 11, columns), (columns,)]
            ]

        assert_compiles(fn, *call(256, torch.bfloat16), then=[call(86, torch.float32)], kernels=1)

    def test_views_cost_no_kernel(self, device):
        assert_compiles(
            lambda x: x.t().unsqueeze(0)[:, 1:].expand(2, -1, -1), torch.randn(5, 7, device=device), kernels=0
        )

    def test_repeated_layers_are_built_once(self, device, empty_cache):
        def layers(x, weights):
            for weight in weights:
                x = F.layer_norm(x @ weight, [32]).relu()
            return x

        args = torch.randn(8, 32, device=device), [torch.randn(32, 32, device=device) for _ in range(6)]
        with counting() as counts:
            assert_compiles(layers, *args, kernels=6)
        # On a GPU the last does not work in place, since a small output gets memory of its own.
        assert counts.kernels_built == (1 if device == "cpu" else 2)

    def test_reduction_gives_the_same_bits_every_time(self, device):
        compiled = torch.compile(lambda x: (x.sum(), x.sum(0), x.var(1)), backend="flyback")
        x = torch.randn(700, 1500, device=device)
        first = compiled(x)
        for _ in range(5):
            assert_close(compiled(x), first, rtol=0, atol=0)

    def test_matrix_product_is_a_library_call_between_kernels(self, device):
        fn = lambda x, w, b: F.gelu(F.linear(x.sin(), w, b))
        args = [torch.randn(shape, device=device) for shape in [(9, 24), (40, 24), (40,)]]
        assert_compiles(fn, *args, kernels=2)
        assert [call.op for call in flyback.explain(fn, *args).library_calls] == ["aten.addmm.default"]

    def test_a_mask_that_positions_settle_costs_nothing(self, device):
        def masked_product(a, b):
            rows = torch.arange(a.shape[0], device=a.device)[:, None]
            return torch.where(rows + 1 > 0, a @ b, 0), torch.where(rows < 0, 0, b @ a)

        def nearly_settled(a):
            rows = torch.arange(a.shape[0], device=a.device)[:, None]
            return [
                torch.where(mask, a, 0)
                for mask in (rows > 0, rows < 7, rows <= 0, rows - 7 >= 0, rows + (2**63 - 4) > 0)
            ]

        a, b = torch.randn(2, 8, 8, device=device)
        assert_compiles(masked_product, a, b, kernels=0)
        assert_compiles(nearly_settled, a, kernels=SOME, exact=True)

    def test_a_stored_maximum_is_still_the_maximum_of_an_unrounded_value(self, device):
        def shifted(x):
            scaled = x * 3.3
            top = scaled.amax(-1, keepdim=True)
            return (scaled - top).amax(-1), top

        x = (torch.randn(64, 40, device=device) * 1e5).bfloat16()
        assert not torch.compile(shifted, backend="flyback")(x)[0].any()


instantiate_device_type_tests(TestFusion, globals())


@instantiate_parametrized_tests
class TestInstructionSets:
    @parametrize("isa", ISAS)
    def test_each_instruction_set(self, isa):
        if ISAS.index(isa) > ISAS.index(_core.host_isa()):
            pytest.skip(f"this processor lacks {isa}")

        def fn(x, half, index):
            return x.softmax(-1), x.argmax(0), (half * x.tanh()).half(), x[index].sum(0), (index * 3 % 5).int()

        args = torch.randn(19, 75), torch.randn(75).bfloat16(), torch.randint(19, (37,))
        counts = Comparison(fn, target=f"cpu-{isa}").run(*args)
        assert (counts.kernel_launches, counts.fallback_calls) == (SOME, 0)
