"""Attention as a bundle runs it. The op that export keeps whole is lowered the same way under torch.compile."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flyback
from flyback._whole_attention import keep_attention_whole
from flyback.testing import assert_close, assert_compiles, dtypes, instantiate_device_type_tests, parametrize

HALVES = (torch.float16, torch.bfloat16)


def attend(query, key, value, mask=None, is_causal=False, scale=None, enable_gqa=False):
    return torch.ops.flyback.attention(query, key, value, mask, is_causal, scale, enable_gqa)


def randn(device, dtype, *shapes):
    return tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)


def encoder(packed, padding):
    """Heads that lie side by side in one projection, and a mask that is the same for every query."""
    batch, length, _ = packed.shape
    query, key, value = (part.view(batch, length, -1, 64).transpose(1, 2) for part in packed.chunk(3, -1))
    mask = (padding != 0)[:, None, None, :].expand(batch, 1, length, length)
    return attend(query, key, value, mask).transpose(1, 2).reshape(batch, length, -1)


def encoder_inputs(device, dtype, batch, length):
    padding = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return *randn(device, dtype, (batch, length, 3 * 2 * 64)), padding.long().to(device)


def decoder(query, new, keys, values, positions):
    """Writes to a static cache, and groups its queries by repeating the cache's heads."""
    torch._check(positions.shape[0] == new.shape[2])
    keys.index_copy_(2, positions, new)
    values.index_copy_(2, positions, -new)
    mask = torch.arange(keys.shape[2], device=keys.device) <= positions[:, None]
    key, value = (x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (keys, values))
    return attend(query, key, value, mask).transpose(1, 2).flatten(2)


def decoder_inputs(device, dtype, start, tokens, capacity=300):
    cache = (1, 2, capacity, 64)
    tensors = randn(device, dtype, (1, 4, tokens, 64), (1, 2, tokens, 64), cache, cache)
    return *tensors, torch.arange(start, start + tokens, device=device)


class TestAttention:
    def test_masks_of_any_shape(self, device):
        def fn(q, k, v, allowed, bias):
            masks = allowed, allowed[0, 0, :, :1], bias, bias[:1].expand(5, 7)
            return [attend(q, k, v, mask) for mask in masks]

        *tensors, bias = randn(device, torch.float32, (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 8), (5, 7))
        allowed = torch.rand(2, 1, 5, 7, device=device) < 0.6
        allowed[0, 0, 1], bias[2], bias[3] = False, -math.inf, torch.finfo().min
        with sdpa_kernel(SDPBackend.MATH):  # eager's fused kernel on a GPU fails on a mask that broadcasts over keys
            assert_compiles(fn, *tensors, allowed, bias)

    def test_a_mask_does_not_hide_a_nan(self, device):
        q, k, v = randn(device, torch.bfloat16, (1, 2, 3, 8), (1, 2, 5, 8), (1, 2, 5, 8))
        k[0, 0, 4] = math.nan
        mask = (torch.arange(5, device=device) < 4).repeat(3, 1)
        with sdpa_kernel(SDPBackend.MATH):
            assert attend(q, k, v, mask).isnan().any()
            assert_compiles(attend, q, k, v, mask)

    @dtypes(torch.float64, torch.bfloat16)
    def test_leading_dims_broadcast_and_heads_group(self, device, dtype):
        def fn(q, k, v):
            grouped = attend(q, k, v, is_causal=True, scale=0.7, enable_gqa=True)
            return grouped, attend(q[0, 0, 0, :1], k, v[0, 0, :1]), attend(q[0, 0, 0], k[0, 0, 0, :0], v[0, 0, 0, :0])

        assert_compiles(fn, *randn(device, dtype, (2, 3, 4, 5, 6), (1, 3, 2, 7, 6), (2, 1, 2, 7, 3)))

    def test_changing_sizes(self, device):
        first, second = (encoder_inputs(device, torch.float32, *sizes) for sizes in [(2, 9), (3, 20)])
        assert_compiles(encoder, *first, then=[second], dynamic=True)

    def test_one_token_over_a_cache(self, device):
        assert_compiles(decoder, *decoder_inputs(device, torch.float32, 11, 1, capacity=40))


class TestFusedKernel:
    @dtypes(*HALVES)
    def test_encoder(self, device, dtype):
        sizes = [(2, 128), (3, 197), (2, 16), (5, 17), (1, 64), (2, 700)]
        first, *rest = (encoder_inputs(device, dtype, *pair) for pair in sizes)
        assert_compiles(encoder, *first, then=rest, dynamic=None)

    @dtypes(*HALVES)
    def test_decoder(self, device, dtype):
        first, *rest = (decoder_inputs(device, dtype, *step) for step in [(0, 1), (299, 1), (0, 70), (130, 16), (9, 3)])
        assert_compiles(decoder, *first, then=rest, dynamic=None)

    @parametrize("depth,width", [(8, 8), (24, 40), (64, 128), (80, 80), (128, 128)])
    def test_head_sizes_and_lengths(self, device, depth, width):
        def fn(q, k, v):
            return attend(q, k, v, enable_gqa=True), attend(q, k, v, is_causal=True, scale=0.2, enable_gqa=True)

        first, *rest = (
            randn(device, torch.float16, (2, 6, queries, depth), (2, 2, keys, depth), (2, 2, keys, width))
            for queries, keys in [(130, 130), (65, 200), (200, 33), (7, 261), (16, 2)]
        )
        assert_compiles(fn, *first, then=rest, dynamic=None)

    @parametrize("queries", [5, 70])
    @dtypes(*HALVES)
    def test_masks(self, device, dtype, queries):
        def fn(q, k, v, allowed, bias):
            masks = allowed, allowed[..., :1], allowed[0, 0, :1], bias.t(), bias.t().contiguous()
            return [attend(q, k, v, mask) for mask in masks]

        *tensors, bias = randn(device, dtype, (2, 3, queries, 32), (2, 3, 150, 32), (2, 3, 150, 32), (150, queries))
        allowed = torch.rand(2, 1, queries, 150, device=device) < 0.6
        allowed[:, :, 1], allowed[:, :, 2, :140], bias[:, 3] = False, False, -math.inf
        self.assert_matches_the_definition(fn, *tensors, allowed, bias)

    @parametrize("offset,gap", [(1, 0), (0, 3)])
    def test_misaligned_rows(self, device, offset, gap):
        def inputs(offset):
            flat = randn(device, torch.bfloat16, *[(offset + 2 * 70 * (16 + gap),)] * 3)
            return tuple(x[offset:].view(1, 2, 70, 16 + gap)[..., :16] for x in flat)

        self.assert_matches_the_definition(attend, *inputs(0))
        self.assert_matches_the_definition(attend, *inputs(offset))

    def test_keys_that_no_query_sees_may_hold_anything(self, device):
        q, k, v = randn(device, torch.float16, (1, 2, 20, 16), (1, 2, 90, 16), (1, 2, 90, 16))
        k[:, :, 20:], v[:, :, 20:] = math.inf, math.nan
        found = torch.compile(
            lambda: (attend(q, k, v, is_causal=True), attend(q, k[:, :, :20], v[:, :, :20])), backend="flyback"
        )()
        expected = [attend(q, k[:, :, :20], v[:, :, :20], is_causal=is_causal) for is_causal in (True, False)]
        assert_close(list(found), expected, rtol=0, atol=4e-3)

    @staticmethod
    def assert_matches_the_definition(fn, *args):
        """PyTorch's own GPU kernels differ on rows that are wholly masked, and refuse some alignments."""
        before = flyback.stats()["fallback_calls"]
        found = torch.compile(fn, backend="flyback", fullgraph=True, dynamic=False)(*args)
        assert flyback.stats()["fallback_calls"] == before
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            expected = fn(*(x.double() if x.is_floating_point() else x for x in args))
        assert_close(found, expected, rtol=0, atol=4 * torch.finfo(args[0].dtype).eps, check_dtype=False)


instantiate_device_type_tests(TestAttention, globals())
instantiate_device_type_tests(TestFusedKernel, globals(), only_for="cuda")


@pytest.mark.parametrize(
    ("fn", "inputs", "kernels"),
    [
        (encoder, encoder_inputs("cpu", torch.bfloat16, 2, 70), 2),
        (decoder, decoder_inputs("cpu", torch.float16, 5, 1), 2),
    ],
)
def test_a_gpu_reads_heads_and_caches_where_they_lie(fn, inputs, kernels):
    report = flyback.explain(fn, *inputs, target="sm_90")
    assert not report.fallbacks
    assert not report.library_calls
    assert len(report.kernels) == kernels
    assert report.kernels[-1].schedule.startswith("attention")


@pytest.mark.parametrize("decomposes", [False, True])
def test_an_exported_graph_keeps_attention_whole_unless_it_has_dropout(decomposes):
    class Model(torch.nn.Module):
        def forward(self, x):
            kept = F.scaled_dot_product_attention(x, x[:, :2], x[:, :2], is_causal=True, scale=0.3, enable_gqa=True)
            return kept, F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)

    x = torch.randn(2, 4, 5, 8)
    program = torch.export.export(Model(), (x,))
    if decomposes:
        table = torch.export.default_decompositions()
        del table[torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default]
        program = program.run_decompositions(table)
    module = program.graph_module
    keep_attention_whole(module.graph)
    module.recompile()
    assert len(module.graph.find_nodes(op="call_function", target=torch.ops.flyback.attention.default)) == 1
    assert_close(module(x)[0], Model()(x)[0])
