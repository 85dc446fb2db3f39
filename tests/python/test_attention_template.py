"""Hopper's attention, for scaled_dot_product_attention and flex_attention."""

import pytest
import torch
import torch.nn.functional as F
from templates import ALWAYS, BF16, DEFAULT, F16, assert_near, check, in_float64, needs_hopper, randn, schedules
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import flyback
from flyback._compile import compile_graph
from flyback._options import Options
from flyback.testing import assert_compiles

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
ULPS = 4  # the weights are rounded too


def attention(**options):
    return lambda *tensors: F.scaled_dot_product_attention(*tensors, **options)


def heads(batch, queries, keys, depth, count=4, key_count=4, **options):
    return randn((batch, count, queries, depth), *[(batch, key_count, keys, depth)] * 2, **options)


def variants(length, device):
    """Each score_mod and mask_mod."""
    slopes = 2.0 ** -torch.arange(1.0, 5.0, device=device)
    documents = torch.arange(length, device=device) // 170
    causal = lambda b, h, q, k: q >= k
    return {
        "plain": (None, None),
        "causal": (None, causal),
        "window": (None, lambda b, h, q, k: (q >= k) & (q - k <= 200)),
        "alibi": (lambda s, b, h, q, k: s + slopes[h] * (k - q), causal),
        "soft_cap": (lambda s, b, h, q, k: 2 * torch.tanh(s / 2), None),
        "documents": (None, lambda b, h, q, k: documents[q] == documents[k]),
        "empty_rows": (None, lambda b, h, q, k: (q > 150 * h) & (k > 3 + b)),
    }


def flex(name, tensors, block=128, **options):
    batch, count, queries, _ = tensors[0].shape
    keys, device = tensors[1].size(2), tensors[0].device
    score_mod, mask_mod = variants(max(queries, keys), device)[name]
    mask = mask_mod and create_block_mask(mask_mod, batch, count, queries, keys, device, BLOCK_SIZE=block)
    return lambda q, k, v: flex_attention(q, k, v, score_mod, mask, enable_gqa=True, **options)


def packed(positions):
    """As transformers tells sequences apart by where their positions start again."""
    sequence = (positions.diff(prepend=positions[:1] - 1) != 1).cumsum(0)
    at = torch.arange(len(positions), device=positions.device)
    return (positions[at[None]] <= positions[at[:, None]]) & (sequence[at[None]] == sequence[at[:, None]])


# Masks from the positions, and how attention takes each.
SPELT_OUT = {
    "compared": (lambda at: at[None] < at[:, None] + 1, ", causal"),
    "lower": (lambda at: at.new_ones(len(at), len(at), dtype=torch.bool).tril(), ", causal"),
    "added": (lambda at: at.new_full((len(at), len(at)), -torch.inf, dtype=torch.float32).triu(1), ", causal"),
    "lowest": (lambda at: torch.where(at[None] > at[:, None], torch.finfo(BF16).min, 0.0), ", causal"),
    "packed": (packed, ", causal"),
    "whole": (lambda at: at[None] < at[:, None] + len(at), "a tile"),
    "two_packed": (lambda at: packed(at % 24), ", masked"),
    "shifted": (lambda at: at[None] <= at[:, None] + 1, ", masked"),
    "window": (lambda at: (at[None] <= at[:, None]) & (at[None] > at[:, None] - 8), ", masked"),
    "mild": (lambda at: torch.where(at[None] > at[:, None], -2.0, 0.0), ", masked"),
}


def spelt_out(name):
    def fn(q, k, v):
        mask = SPELT_OUT[name][0](torch.arange(k.size(2), device=k.device))
        return attention()(q, k, v, mask if mask.dtype == torch.bool else mask.to(q.dtype))

    return fn


class TestWhatIsBuilt:
    @pytest.mark.parametrize("name", SPELT_OUT)
    def test_masks_that_positions_settle(self, name):
        tensors = heads(1, 48, 48, 64, device="cpu")
        for tensor in tensors if name == "packed" else ():
            torch._dynamo.maybe_mark_dynamic(tensor, 2)
        *makers, found = schedules(spelt_out(name), *tensors, target="sm_90")
        assert found.endswith(SPELT_OUT[name][1])
        assert bool(makers) == found.endswith("masked")

    def test_the_lowest_float16_hides_a_key_only_for_cudnn(self):
        def schedule(attend):
            def fn(q, k, v):
                return [attend(q, k, v, torch.full((1, 1, 48, 48), -65504, dtype=F16).triu(1))]

            tensors = heads(1, 48, 48, 64, device="cpu", dtype=F16)
            return compile_graph(make_fx(fn, tracing_mode="fake")(*tensors), tensors, Options(), "sm_90").launches()[
                -1
            ][2]

        assert schedule(attention()).endswith("masked")
        assert schedule(lambda *operands: torch._scaled_dot_product_cudnn_attention(*operands, False)[0]).endswith(
            "causal"
        )

    def test_a_large_causal_mask_takes_the_template_by_default(self):
        (found,) = schedules(
            spelt_out("packed"), *heads(8, 512, 512, 64, 8, 8, device="cpu"), target="sm_90", options=DEFAULT
        )
        assert found == "attention, wgmma, 128 queries a tile, causal"

    def test_causal_attention(self):
        (found,) = schedules(attention(is_causal=True), *heads(1, 40, 40, 64, device="cpu"), target="sm_90")
        assert found.startswith("attention, wgmma")

    @pytest.mark.parametrize(
        ("name", "words"), [("alibi", "score_mod, mask_mod, listed blocks"), ("soft_cap", "score_mod")]
    )
    def test_flex_attention_is_one_kernel(self, name, words):
        tensors = heads(1, 40, 40, 128, device="cpu")
        (found,) = schedules(flex(name, tensors), *tensors, target="sm_90", options=DEFAULT)
        assert found.endswith(words)

    def test_tables_that_are_ignored_get_a_warning(self):
        counts, entries = torch.ones(1, 1, 4, dtype=torch.int32), torch.zeros(1, 1, 4, 4, dtype=torch.int32)
        mask = BlockMask.from_kv_blocks(counts, entries, BLOCK_SIZE=64)
        fn = lambda q, k, v: flex_attention(q, k, v, block_mask=mask)
        with pytest.warns(match="ignores a BlockMask's tables"):
            (found,) = schedules(fn, *heads(1, 256, 256, 64, device="cpu"), target="sm_90")
        assert "listed" not in found

    def test_flex_attention_elsewhere_is_left_to_pytorch(self):
        tensors = heads(1, 40, 40, 16, device="cpu", dtype=torch.float32)
        fn = flex("alibi", tensors)
        assert_near(torch.compile(fn, backend="flyback")(*tensors), in_float64(fn, *tensors), ulps=0.01)
        (fallback,) = flyback.explain(fn, *tensors).fallbacks
        assert "only Hopper" in fallback.reason


@needs_hopper
class TestValuesCUDA:
    @pytest.mark.parametrize("is_causal", [False, True])
    @pytest.mark.parametrize("depth", [64, 128])
    @pytest.mark.parametrize(
        ("batch", "length", "dtype"), [(1, 17, F16), (2, 129, BF16), (9, 1000, F16), (150, 384, BF16)]
    )
    def test_lengths(self, batch, length, dtype, depth, is_causal):
        check(attention(is_causal=is_causal), heads(batch, length, length, depth, dtype=dtype), launches=1, ulps=ULPS)

    @pytest.mark.parametrize("depth", [40, 96])
    def test_grouped_queries_and_other_heads(self, depth):
        query, key, value = heads(3, 200, 777, depth, 6, 2)
        side_by_side = query.transpose(1, 2).contiguous().transpose(1, 2)
        check(attention(enable_gqa=True, scale=0.3), [side_by_side, key, value], ulps=ULPS)

    def test_masks_and_rows_that_are_wholly_masked(self):
        tensors = heads(2, 300, 264, 64)
        kept = torch.rand(2, 1, 300, 264, device="cuda") < 0.3
        kept[0, 0, 7] = False
        with sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):  # for cuDNN, PyTorch masks by -65504
            assert not check(attention(), [*tensors, kept], words="masked", ulps=ULPS)[0, :, 7].any()
        added = randn((300, 264))[0].masked_fill(kept[1, 0], torch.finfo(BF16).min)
        check(attention(), [*tensors, added], words="masked", ulps=ULPS)

    @pytest.mark.parametrize("name", SPELT_OUT)
    def test_masks_that_positions_settle(self, name):
        check(spelt_out(name), heads(2, 264, 264, 64), words=SPELT_OUT[name][1], ulps=ULPS)

    def test_huge_scores(self):
        query, key, value = heads(1, 130, 300, 64)
        check(attention(), [query * 2.0**17, key * 2.0**17, value], ulps=ULPS)

    def test_sizes_that_change(self):
        calls = [heads(batch, length, length, 64) for batch, length in [(3, 700), (2, 2), (5, 128), (2, 1300)]]
        for tensor in calls[0]:
            torch._dynamo.mark_dynamic(tensor, [0, 2])
        check(attention(is_causal=True), *calls, dynamic=None, ulps=ULPS)

    @pytest.mark.parametrize("is_causal", [False, True])
    def test_the_librarys_backward_follows_it(self, is_causal):
        tensors = [tensor.requires_grad_() for tensor in heads(2, 320, 320, 64)]
        assert any(
            "wgmma" in kernel.schedule
            for kernel in flyback.explain(attention(is_causal=is_causal), *tensors, options=ALWAYS).kernels
        )
        assert_compiles(attention(is_causal=is_causal), *tensors, grad=True, options=ALWAYS)

    @pytest.mark.parametrize("name", variants(1, "cpu"))
    @pytest.mark.parametrize("sizes", [(2, 700, 700, 64, 4, 2), (1, 512, 1024, 128)])
    def test_flex_attention(self, name, sizes):
        tensors = heads(*sizes)
        check(flex(name, tensors, return_lse=True), tensors, ulps=ULPS)

    @pytest.mark.parametrize("block", [64, 256])
    def test_other_sizes_of_block(self, block):
        tensors = heads(2, 900, 900, 64)
        check(flex("window", tensors, block), tensors, ulps=ULPS)

    def test_the_gradients_of_flex_attention(self):
        tensors = [tensor.requires_grad_() for tensor in heads(2, 300, 300, 64)]
        fn = flex("alibi", tensors)
        gradients = lambda fn, *tensors: torch.autograd.grad(fn(*tensors).square().sum(), tensors)
        exact = in_float64(lambda *tensors: gradients(fn, *tensors), *tensors)
        assert_near(gradients(torch.compile(fn, backend="flyback", options=DEFAULT), *tensors), exact, ulps=16)

    def test_a_bundle(self, tmp_path):
        tensors = heads(8, 1024, 1024, 64)
        alibi = flex("alibi", tensors)

        class Model(torch.nn.Module):
            def forward(self, *tensors):
                return attention(is_causal=True)(*tensors), alibi(*tensors)

        flyback.export(Model(), tuple(tensors), tmp_path / "m.flyback", options=DEFAULT)
        assert_near(flyback.load(tmp_path / "m.flyback")(*tensors), in_float64(Model(), *tensors), ULPS)
