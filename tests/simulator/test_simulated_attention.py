"""The attention kernels give float64's values."""

import pytest
import torch
from ptx_simulator import KernelFault
from simulated import Simulated, check, randn
from templates import BF16, DEFAULT, F16
from test_attention_template import ULPS, attention, flex, variants
from test_attention_template import heads as heads_on
from torch.nn.attention.flex_attention import flex_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
slow = pytest.mark.slow


def heads(*sizes, **options):
    return heads_on(*sizes, device="cpu", **options)


@pytest.mark.parametrize(
    ("length", "depth", "dtype", "is_causal"),
    [
        (300, 128, BF16, True),
        (129, 64, F16, False),
        pytest.param(17, 64, F16, True, marks=slow),
        pytest.param(1000, 64, BF16, True, marks=slow),
        pytest.param(640, 128, F16, False, marks=slow),
    ],
)
def test_lengths(length, depth, dtype, is_causal):
    tensors = heads(1, length, length, depth, 2, 2, dtype=dtype)
    check(attention(is_causal=is_causal), tensors, launches=1, ulps=ULPS, most_clusters=2)


def test_grouped_queries_and_other_heads():
    query, key, value = heads(2, 40, 200, 40, 4, 2)
    side_by_side = query.transpose(1, 2).contiguous().transpose(1, 2)
    check(attention(enable_gqa=True, scale=0.3), [side_by_side, key, value], ulps=ULPS, most_clusters=3)


def test_three_warpgroups_take_turns():
    large, small = randn((3, 132, 1, 184, 64), (3, 2, 1, 300, 64))
    torch._dynamo.mark_dynamic(large, [1, 3])
    fn = lambda stacked: attention()(*stacked)
    check(fn, [small], words="192 queries", ulps=ULPS, compiled_for=[large], dynamic=None, most_clusters=2)


def test_a_mask_and_a_row_that_is_wholly_masked():
    tensors, kept = heads(2, 70, 136, 64, 1, 1), torch.rand(2, 1, 70, 136) < 0.3
    kept[0, 0, 7] = False
    simulated = check(attention(), [*tensors, kept], words="wgmma, 128 queries a tile, masked", ulps=ULPS)
    assert not simulated(*tensors, kept)[0, :, 7].any()


@slow
def test_huge_scores():
    query, key, value = heads(1, 130, 300, 64)
    check(attention(), [query * 2.0**17, key * 2.0**17, value], ulps=ULPS)


@pytest.mark.parametrize(
    "name", [it if it in ("alibi", "empty_rows") else pytest.param(it, marks=slow) for it in variants(1, "cpu")]
)
def test_flex_attention(name):
    tensors = heads(1, 260, 260, 64, 2, 1)
    check(flex(name, tensors, return_lse=True), tensors, ulps=ULPS, most_clusters=2)


@slow
def test_flex_attention_traps_on_an_index_out_of_range():
    (bias,) = randn((39,))
    fn = lambda *tensors: flex_attention(*tensors, lambda score, b, h, q, k: score + bias[k])
    with pytest.raises(KernelFault, match="trapped"):
        Simulated(fn)(*heads(1, 40, 40, 64, 1, 1))


@pytest.mark.parametrize(("queries", "keys", "words"), [(17, 17, "keys over 2 warps"), (1, 900, "of 8 blocks")])
def test_short_attention(queries, keys, words):
    tensors = heads(1, queries, keys, 64, 2, 2)
    check(attention(is_causal=queries > 1), tensors, words=words, ulps=ULPS, options=DEFAULT)


def test_streaming_attention():
    shifted = [x.new_empty(x.numel() + 1)[1:].view_as(x).copy_(x) for x in heads(1, 100, 100, 40, 2, 2)]
    check(attention(is_causal=True), shifted, words="queries a block", ulps=ULPS, options=DEFAULT)
