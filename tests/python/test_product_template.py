"""Hopper's matrix product: what it takes in, what it leaves to cuBLASLt, and its values."""

import pytest
import torch
import torch.nn.functional as F
from templates import (
    ALWAYS,
    BF16,
    DEFAULT,
    E4M3,
    E5M2,
    F16,
    F32,
    assert_near,
    check,
    in_float64,
    needs_hopper,
    randn,
    schedules,
)
from torch.fx.experimental.proxy_tensor import make_fx

import flyback
from flyback._compile import compile_graph
from flyback._options import Options
from flyback.testing import assert_compiles


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def chunked_swiglu(x, w, bias):
    gate, up = F.linear(x, w, bias).chunk(2, -1)
    return F.silu(gate) * up


def query_key_value(x, q, k, v, bias):
    heads = F.linear(x, q, bias).unflatten(-1, (-1, 8)).transpose(0, 1).contiguous()
    return heads, F.linear(x, k), F.linear(x, v) * 0.5


def second_output(x, w, bias):
    product = F.linear(x, w, bias)
    return product, F.gelu(product).float()


def residuals(x, w):
    hidden = x @ w + x
    return (hidden @ w * 0.125 + hidden) @ w.t()


def normalised(x, w, mean, variance, residual):
    return (F.batch_norm(F.linear(x, w), mean, variance.abs() + 1, mean, variance) + residual).relu()


def gathered(x, w, table):
    return F.linear(x, w) + table[(x[:, 0] > 0).long()]


def fused(m, n, k):
    """Each function, its arguments' shapes, its launches and some words of its schedule."""
    x, w = (m, k), (n, k)
    return {
        "gelu": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [x, w, (n,)], 1, "wgmma"),
        "tanh_gelu": (lambda x, w: F.gelu(F.linear(x, w), approximate="tanh"), [x, w], 1, "wgmma"),
        "residual": (lambda x, w, y: torch.addmm(y, x, w.t(), alpha=0.5), [x, w, (m, n)], 1, "wgmma"),
        "second_output": (second_output, [x, w, (n,)], 1, "wgmma"),
        "swiglu": (swiglu, [x, w, w], 1, "gated pair"),
        "chunked_swiglu": (chunked_swiglu, [x, (2 * n, k), (2 * n,)], 1, "gated pair"),
        "crossed_swiglu": (lambda x, a, b: F.silu(x @ a) * (x @ b), [x, (k, n), (k, n)], 1, "gated pair"),
        "query_key_value": (query_key_value, [x, w, (40, k), (264, k), (n,)], 1, "3 products"),
        "residuals": (residuals, [x, (k, k)], 3, "wgmma"),
        "normalised": (normalised, [x, w, (n,), (n,), (m, n)], 1, "wgmma"),
        "odd_gate": (lambda x, w, g: F.linear(x, w) * g.exp(), [x, (n + 3, k), (n + 3,)], 1, "wgmma"),
        "gathered": (gathered, [x, w, (2, n)], 1, "wgmma"),
        "odd_columns": (F.linear, [x, (n + 1, k), (n + 1,)], 1, "wgmma"),
        "padded_rows": (lambda x, w: F.pad(F.linear(x, w), (8, 0)), [x, w], None, "wgmma"),
    }


def scaled(fast=False, dtype=BF16):
    return lambda a, b, *rest: torch._scaled_mm(a, b.t(), *rest, out_dtype=dtype, use_fast_accum=fast)


def exactly_scaled(a, b, rows, columns, bias=0):
    return a @ b.t() * rows * columns + bias


def ends_of(lengths, device="cpu"):
    return torch.tensor(lengths, device=device).cumsum(0).int()


def by_groups(a, b, ends):
    return torch.cat([rows @ matrix for rows, matrix in zip(a.tensor_split(ends.tolist()), b, strict=False)])


def by_columns(a, b, ends):
    return by_groups(b.t(), a.mT, ends).t()


def by_depth(a, b, ends):
    pieces = zip(a.tensor_split(ends.tolist(), 1), b.tensor_split(ends.tolist()), strict=True)
    return torch.stack([left @ right for left, right in pieces][:-1])


def grouped_forms(lengths, m, n, device):
    """For groups of these lengths: each function, its arguments, its exact form and some words of its schedule."""
    ends = ends_of(lengths, device)
    count, total, wide = len(lengths), sum(lengths), -(-sum(lengths) // 16) * 16
    make = lambda *shapes, dtype=BF16: randn(*shapes, dtype=dtype, device=device)
    in_float8 = lambda a, b, x, y, ends: torch._scaled_grouped_mm(a, b.mT, x, y, ends, out_dtype=BF16)
    scaled_rows = lambda a, x: a * x.view(*a.shape[:-1], 1)
    return {
        "columns": (
            lambda a, b, ends: torch._grouped_mm(a, b, ends)[:, :total],
            [*make((count, m, n), (n, wide)), ends],
            by_columns,
            "by columns",
        ),
        "columns_transposed": (
            lambda a, b, ends: torch._grouped_mm(a.mT, b.mT, ends)[:, :total],
            [*make((count, n, m), (wide, n)), ends],
            lambda a, b, ends: by_columns(a.mT, b.mT, ends),
            "by columns",
        ),
        "columns_in_float8": (
            lambda *tensors: in_float8(*tensors)[:, :total],
            [*make((count, m, n), (wide, n), dtype=E4M3), *make((count, m), (wide,), dtype=F32), ends],
            lambda a, b, x, y, ends: by_columns(scaled_rows(a, x), scaled_rows(b, y).mT, ends),
            "by columns",
        ),
        "gradient": (
            lambda a, b, ends: torch._grouped_mm(a.t(), b, ends),
            [*make((total + 5, m), (total + 5, n)), ends],
            lambda a, b, ends: by_depth(a.t(), b, ends),
            "by depth",
        ),
        "accumulated_gradient": (
            lambda a, b, sums, ends: torch._grouped_mm(a.t(), b, ends) + sums,
            [*make((total, m), (total, n)), *make((count, m, n), dtype=F32), ends],
            lambda a, b, sums, ends: by_depth(a.t(), b, ends) + sums,
            "by depth",
        ),
        "along_depth": (
            lambda a, b, ends: torch._grouped_mm(a, b.t(), ends),
            [*make((m, wide), (n, wide)), ends],
            lambda a, b, ends: by_depth(a, b.t(), ends),
            "by depth",
        ),
        "along_depth_in_float8": (
            in_float8,
            [*make((m, wide), (n, wide), dtype=E4M3), *make((count * m,), (count * n,), dtype=F32), ends],
            lambda a, b, x, y, ends: by_depth(a, b.t(), ends) * x.view(count, m, 1) * y.view(count, 1, n),
            "by depth",
        ),
    }


GROUPED_FORMS = list(grouped_forms([16], 16, 16, "cpu"))


def with_recipe(recipe, **options):
    """What F.scaled_mm calls. PyTorch 2.11 cannot trace that function."""
    recipes, op = [recipe.value], torch.ops.aten._scaled_mm_v2
    return lambda a, b, x, y, bias=None: op(a, b.t(), [x], recipes, [], [y], recipes, [], bias, BF16, **options)


class TestWhatIsBuilt:
    @pytest.mark.parametrize("name", fused(0, 0, 0))
    def test_neighbours_are_fused_in(self, name):
        fn, shapes, launches, words = fused(72, 48, 32)[name]
        found = schedules(fn, *randn(*shapes, device="cpu"), target="sm_90")
        assert launches in (None, len(found)), found
        assert any(words in schedule for schedule in found), found

    @pytest.mark.parametrize(
        ("depth", "start", "dtype", "target", "reason"),
        [
            (36, 0, BF16, "sm_90", "aligned to 16 bytes"),
            (32, 1, BF16, "sm_90", "aligned to 16 bytes"),
            (32, 0, F32, "sm_90", "only half-precision"),
            (32, 0, BF16, "sm_80", "needs a Hopper GPU"),
        ],
    )
    def test_explain_says_why_the_library_runs(self, depth, start, dtype, target, reason):
        x = torch.ones(16 * depth + start, dtype=dtype)[start:].view(16, depth)
        report = flyback.explain(lambda x: (x @ x.t()).relu(), x, target=target, options=ALWAYS)
        (call,) = report.library_calls
        assert reason in call.reason
        assert f"cuBLASLt, since {call.reason}" in str(report)

    def test_dynamic_rows_get_a_kernel_for_each_range(self):
        x, w = randn((100, 64), (64, 64), device="cpu")
        torch._dynamo.mark_dynamic(x, 0, min=2, max=500)
        few, more = schedules(lambda x, w: x @ w, x, w, target="sm_90")
        assert few.endswith("up to 64 rows")
        assert more.endswith("from 65 rows")

    def test_the_cost_model_takes_what_gains(self):
        def route(fn, *shapes):
            arguments = [torch.empty(shape, dtype=BF16) for shape in shapes]
            gm = make_fx(lambda *tensors: [fn(*tensors)], tracing_mode="fake")(*arguments)
            compiled = compile_graph(gm, arguments, Options(), "sm_90")
            return [schedule for _, _, schedule, *_ in compiled.launches()] + [
                call[2] for call in compiled.library_calls()
            ]

        assert route(F.linear, (4096, 4096), (4096, 4096)) == ["the library is expected to be as quick"]
        (gated,) = route(swiglu, (8192, 1024), (2816, 1024), (2816, 1024))
        assert "tiles of 128 x" in gated
        (few_rows,) = route(F.linear, (16, 4096), (1024, 4096))
        assert "tiles of 16 x" in few_rows
        assert "depth split" in few_rows

    def test_a_product_that_may_have_no_columns_shares_no_launch(self, data_dependent_sizes):
        def fn(x, w, kept):
            chosen = w[kept]
            return F.linear(x, chosen), F.linear(x, w)

        arguments = *randn((16, 64), (64, 64), device="cpu"), torch.ones(64, dtype=torch.bool)
        kernels = flyback.explain(fn, *arguments, target="sm_90", options=ALWAYS).kernels
        assert ["products" in kernel.schedule for kernel in kernels if "wgmma" in kernel.schedule] == [False, False]

    @pytest.mark.parametrize(("rows", "target"), [(0, "sm_90"), (8, "sm_80"), (8, None)])
    def test_float8_that_is_empty_or_not_on_hopper_is_left_to_pytorch(self, rows, target):
        report = flyback.explain(lambda x: x.to(E5M2).t(), torch.ones(rows, 4), target=target)
        assert [fallback.op for fallback in report.fallbacks] == ["aten._to_copy.default", "aten.t.default"]

    def test_float8_and_groups(self):
        def fn(x, w, scale, experts, ends):
            return torch._grouped_mm(scaled()((x / scale).to(E4M3), w, scale, scale).relu(), experts, ends)

        x, experts = randn((24, 32), (2, 48, 16), device="cpu")
        arguments = x, torch.ones(48, 32).to(E4M3), torch.ones(()), experts, torch.tensor([8, 24], dtype=torch.int32)
        *_, float8, grouped = (it for it in schedules(fn, *arguments, target="sm_90", options=DEFAULT) if "wgmma" in it)
        assert "float8" in float8
        assert "grouped" in grouped

    def test_float16_groups_that_need_aligned_offsets_are_left_to_pytorch(self):
        fn, (a, b, ends), _, _ = grouped_forms([5, 27], 16, 16, "cpu")["along_depth"]
        arguments = a.half(), b.half(), ends
        try:
            gm = make_fx(lambda *tensors: [fn(*tensors)], tracing_mode="fake")(*arguments)
        except RuntimeError:
            pytest.skip("this PyTorch cannot trace groups in float16")
        ((_, reason),) = compile_graph(gm, arguments, Options(templates="always"), "sm_90").fallbacks()
        assert "offsets that are not aligned" in reason

    def test_groups_along_memory_alone_are_left_to_pytorch_by_default(self):
        forms = grouped_forms([8, 24], 16, 16, "cpu")
        fn, arguments, _, _ = forms["gradient"]
        assert "grouped by depth" in schedules(fn, *arguments, target="sm_90", options=DEFAULT)[-1]
        fn, arguments, _, _ = forms["along_depth"]
        (fallback,) = flyback.explain(fn, *arguments, target="sm_90").fallbacks
        assert 'templates="always"' in fallback.reason


@needs_hopper
class TestValuesCUDA:
    @pytest.mark.parametrize("dtype", [BF16, F16])
    @pytest.mark.parametrize(
        "sizes", [(8, 8, 8), (24, 4104, 1032), (136, 264, 2056), (1000, 1512, 200), (3000, 4104, 328)]
    )
    def test_either_operand_transposed(self, sizes, dtype):
        def fn(*matrices):
            a, at, b, bt = (matrices[k::4] for k in range(4))
            return a[0] @ b[0], a[1] @ bt[0].t(), at[0].t() @ b[1], at[1].t() @ bt[1].t()

        m, n, k = sizes
        check(fn, randn(*[(m, k), (k, m), (k, n), (n, k)] * 2, dtype=dtype), launches=4)

    @pytest.mark.parametrize("sizes", [(3, 48, 32), (61, 1032, 1024), (333, 520, 264), (4099, 2056, 136)])
    @pytest.mark.parametrize("name", fused(0, 0, 0))
    def test_fused_neighbours(self, name, sizes):
        fn, shapes, launches, words = fused(*sizes)[name]
        arguments = [x / sizes[2] ** 0.25 for x in randn(*shapes)]
        check(fn, arguments, words=words, launches=launches, ulps=4)

    def test_batches(self):
        def fn(a, b, one):
            return (
                a @ b.mT,
                (a.mT @ a).relu(),
                torch.bmm(one.expand(len(b), -1, -1), b.mT),
                torch.baddbmm(a[..., :1], a, b.mT),
            )

        check(fn, randn((37, 136, 72), (37, 200, 72), (1, 17, 72)), ulps=3)

    def test_sizes_that_change(self):
        calls = [
            randn((m, k), (n, k), (n,))
            for m, n, k in [(900, 528, 256), (2, 16, 16), (64, 32, 2048), (65, 48, 80), (768, 64, 32), (769, 4096, 64)]
        ]
        check(lambda x, w, b: F.linear(x, w, b).relu(), *calls, dynamic=True)

    def test_operands_that_lose_their_alignment_go_to_the_library(self):
        fn = lambda x, w: (x @ w).relu()
        (memory, w), compiled = (
            randn((130 * 72 + 1,), (64, 64)),
            torch.compile(fn, backend="flyback", options=ALWAYS, dynamic=True),
        )
        for start, stride in (0, 72), (1, 72), (0, 65), (0, 72):
            x = memory.as_strided((130, 64), (stride, 1), start)
            assert_near(compiled(x, w), in_float64(fn, x, w))

    def test_infinities_and_nans_stay_in_their_rows_and_columns(self):
        x, w = randn((20, 200), (72, 200))
        x[3, 199], w[71, 0] = torch.nan, torch.inf
        check(F.linear, [x, w])

    def test_one_plus_tanh_at_every_half_precision_value(self):
        x, w = torch.zeros(2**16, 8, device="cuda", dtype=BF16), torch.ones(8, 8, device="cuda", dtype=BF16)
        x[:, 0] = torch.arange(2**16, device="cuda").short().view(BF16)
        fn = lambda x, w: (x @ w).float().tanh() + 1
        torch.testing.assert_close(check(fn, [x, w], launches=1), fn(x, w), rtol=5e-7, atol=2e-7, equal_nan=True)

    def test_long_streams_of_weights_follow_each_other(self):
        def fn(x, up, down):
            return F.linear(F.linear(x, up).tanh(), down)

        x, up, down = (x / 8 for x in randn((9, 1024), (8200, 1024), (1024, 8200)))
        assert all("kPrefetchedSteps" in kernel.source for kernel in flyback.explain(fn, x, up, down).kernels)
        check(fn, [x, up, down], launches=2, ulps=4)

    def test_dropout_and_gradients(self):
        x, w = randn((300, 64), (136, 64))
        assert_compiles(lambda x, w: F.dropout(F.linear(x, w).exp2().add(1), 0.3) == 0, x, w, kernels=1, options=ALWAYS)
        model = torch.nn.Sequential(torch.nn.Linear(64, 136), torch.nn.GELU(), torch.nn.Linear(136, 24)).to(x)
        assert_compiles(model, x[:296].requires_grad_(), grad=True, options=ALWAYS)

    def test_max_autotune_times_the_library_too(self, empty_cache):
        fn, arguments = lambda x, w, b: F.gelu(F.linear(x, w, b)), randn((2048, 768), (3072, 768), (3072,))
        options = DEFAULT | {"mode": "max-autotune"}
        report = flyback.explain(fn, *arguments, options=options)
        assert "timed against cuBLASLt" in str(report) or "the template was timed" in str(report)
        assert all("; tuned: best of" in kernel.schedule for kernel in report.kernels)
        assert_near(torch.compile(fn, backend="flyback", options=options)(*arguments), in_float64(fn, *arguments))

    def test_a_replay_follows_its_inputs(self):
        def fn(x, w):
            for _ in range(8):
                x = F.linear(x, w).tanh()
            return x

        compiled, (w,), kept = torch.compile(fn, backend="flyback", options=ALWAYS), randn((64, 64)), []
        before = flyback.stats()["graph_replays"]
        for _ in range(12):
            kept += randn((40, 64))
            kept.append(compiled(kept[-1], w))
        assert flyback.stats()["graph_replays"] > before
        plain = torch.compile(fn, backend="flyback", options=ALWAYS | {"mode": "max-autotune-no-cudagraphs"})
        assert all(torch.equal(plain(x, w), y) for x, y in zip(kept[::2], kept[1::2], strict=True))

    @pytest.mark.parametrize("sizes", [(5, 16, 16), (333, 528, 1040), (2100, 4112, 272)])
    @pytest.mark.parametrize("fast", [False, True])
    def test_float8(self, sizes, fast):
        m, n, k = sizes
        (a, b), (bias,) = randn((m, k), (n, k), dtype=E4M3), randn((n,))
        rows, columns, one = randn((m, 1), (1, n), (), dtype=F32)
        check(scaled(fast), [a, b, rows, columns, bias], exact=exactly_scaled, words="float8", launches=1, ulps=4)
        check(
            scaled(fast),
            [a.float().to(E5M2), b, one, one + 2],
            exact=exactly_scaled,
            words="float8",
            launches=1,
            ulps=4,
        )

    @pytest.mark.parametrize("dtype", [E4M3, E5M2])
    def test_conversions_of_float8_are_exact(self, dtype):
        halves = torch.arange(-(2**15), 2**15, device="cuda").short().view(F16)
        every = torch.arange(256, device="cuda").to(torch.uint8).view(dtype)
        fn = lambda x, y: (x.to(dtype).float(), (x.float() * 1.001).to(dtype), y.view(16, 16).t().contiguous().half())
        assert schedules(fn, halves, every)
        for got, eager in zip(
            torch.compile(fn, backend="flyback", options=DEFAULT)(halves, every), fn(halves, every), strict=True
        ):
            torch.testing.assert_close(got.float(), eager.float(), rtol=0, atol=0, equal_nan=True)

    @pytest.mark.parametrize("rows", [[0, 5, 0, 0, 300, 1, 128, 0], [3000, 0, 1027], [0, 0, 3]])
    def test_groups(self, rows):
        ends = ends_of(rows, "cuda")
        a, b, crossed = randn((sum(rows), 144), (len(rows), 272, 144), (len(rows), 144, 272))
        check(
            lambda a, b, ends: torch._grouped_mm(a, b.mT, ends),
            [a, b, ends],
            exact=lambda a, b, ends: by_groups(a, b.mT, ends),
            words="grouped",
        )
        check(torch._grouped_mm, [a, crossed, ends], exact=by_groups, words="grouped")
        check(
            lambda a, b, x, y, ends: torch._scaled_grouped_mm(a, b.mT, x, y, ends, out_dtype=BF16),
            [a.to(E4M3), b.to(E4M3), *randn(a.shape[:1], b.shape[:2], dtype=F32), ends],
            exact=lambda a, b, x, y, ends: by_groups(a * x[:, None], b.mT * y[:, None], ends),
            words="grouped",
            ulps=4,
        )

    @pytest.mark.parametrize("name", GROUPED_FORMS)
    @pytest.mark.parametrize("lengths", [[0, 16, 0, 0, 304, 128, 0], [3008, 0, 1040]])
    def test_groups_of_columns_and_of_the_depth(self, name, lengths):
        fn, arguments, exact, words = grouped_forms(lengths, 1032, 528, "cuda")[name]
        check(fn, arguments, exact=exact, words=words, ulps=4)

    def test_groups_of_the_depth_have_any_length(self):
        fn, arguments, exact, words = grouped_forms([0, 5, 301, 1, 0, 64, 1027], 264, 1032, "cuda")["gradient"]
        arguments[0][5, 0] = arguments[1][-1, 0] = torch.nan
        check(fn, arguments, exact=exact, words=words)

    def test_float8_with_recipes(self):
        (a, b), (rows, columns, one) = (
            randn((333, 272), (528, 272), dtype=E4M3),
            randn((333, 1), (1, 528), (1,), dtype=F32),
        )
        check(with_recipe(F.ScalingType.RowWise), [a, b, rows, columns], exact=exactly_scaled, launches=1, ulps=4)
        check(with_recipe(F.ScalingType.TensorWise), [a, b, one, one + 2], exact=exactly_scaled, launches=1, ulps=4)

    def test_a_bundle_rebuilds_its_descriptors(self, tmp_path):
        class Model(torch.nn.Module):
            def forward(self, x, gate, up, down, scale, ends):
                hidden = swiglu(x, gate, up)
                return (
                    hidden,
                    scaled()(x.to(E4M3), down, scale, scale),
                    torch._grouped_mm(x, torch.stack([gate, up]).mT, ends),
                )

        def arguments(rows):
            x, gate, up = (it / 8 for it in randn((rows, 512), (1024, 512), (1024, 512)))
            return (
                x,
                gate,
                up,
                up.to(E4M3),
                torch.tensor(0.5, device="cuda"),
                torch.tensor([1, rows], device="cuda").int(),
            )

        path, shapes = tmp_path / "m.flyback", [{0: torch.export.Dim.DYNAMIC}, *[None] * 5]
        flyback.export(Model(), arguments(2048), path, dynamic_shapes=shapes, options=DEFAULT)
        bundle = flyback.load(path)
        for given in map(arguments, [2048, 2, 300, 5000]):
            assert_near(bundle(*given), Model()(*given), ulps=6)
