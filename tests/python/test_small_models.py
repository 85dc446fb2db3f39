"""Attention, convolution and products at the sizes of a model at batch 1, which stay out of PyTorch on a GPU."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import flyback
from flyback.testing import assert_close, dtypes, instantiate_device_type_tests, parametrize

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
}
attend = F.scaled_dot_product_attention


def randn(device, dtype, *shapes):
    return tuple(torch.randn(shape, device=device, dtype=dtype) for shape in shapes)


def repeat_heads(x, times):
    return x[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


def decode(query, new, keys, values):
    keys, values = torch.cat([keys, new], 2), torch.cat([values, -new], 2)
    return attend(query, repeat_heads(keys, 4), repeat_heads(values, 4)).transpose(1, 2).flatten(2)


def decode_inputs(device, dtype, past, depth=64):
    return randn(device, dtype, (1, 8, 1, depth), (1, 2, 1, depth), (1, 2, past, depth), (1, 2, past, depth))


def convolutions(picture, stem, patch, bias, features, wide):
    return (
        F.conv2d(picture, stem, None, stride=2, padding=3),
        F.conv2d(picture, patch, bias, stride=14),
        F.conv2d(features.relu(), wide, None, stride=(1, 2), padding=(2, 1), dilation=(2, 1)),
    )


def convolution_inputs(device, dtype):
    return randn(device, dtype, (2, 3, 30, 43), (8, 3, 7, 7), (16, 3, 14, 14), (16,), (1, 16, 5, 6), (32, 16, 3, 3))


def products(row, rows, vocabulary, bias, wide):
    return F.linear(row, vocabulary), row.relu() @ wide, F.linear(rows, vocabulary), F.linear(rows, vocabulary, bias)


def product_inputs(device, dtype, rows):
    return randn(device, dtype, (1, 256), (rows, 256), (16411, 256), (16411,), (256, 300))


NO_TEMPLATES = {"codegen": "cuda", "templates": "never"}


def library_ops(fn, *args, **options):
    report = flyback.explain(fn, *args, **options)
    assert not report.fallbacks
    return [(call.op.split(".")[1], call.library) for call in report.library_calls]


def assert_matches_float64(fn, *args, compiled=None):
    """Also that the strides are eager's, and that the bits repeat."""
    compiled = compiled or torch.compile(fn, backend="flyback", fullgraph=True, dynamic=False)
    found, again, eager = compiled(*args), compiled(*args), fn(*args)
    with sdpa_kernel(SDPBackend.MATH):
        expected = fn(*(x.double() if x.is_floating_point() else x for x in args))
    results = [[x] if isinstance(x, torch.Tensor) else x for x in (found, again, eager, expected)]
    for ours, repeated, like, exact in zip(*results, strict=True):
        bound = 2 * torch.finfo(ours.dtype).eps * max(exact.abs().max().item(), 1)
        assert_close(ours.double().contiguous(), exact.contiguous(), rtol=0, atol=bound)
        assert torch.equal(ours, repeated)
        assert all(a == b for a, b, size in zip(ours.stride(), like.stride(), ours.shape, strict=True) if size > 1)


class TestOnGpu:
    @parametrize("backend", list(BACKENDS))
    def test_attention_from_each_of_pytorchs_ops(self, device, backend):
        def fn(packed, allowed, bias):
            q, k, v = (part.unflatten(-1, (3, 64)).transpose(1, 2) for part in packed.chunk(3, -1))
            results = [attend(q, k, v), attend(q, k, v, is_causal=True, scale=0.2)]
            if backend != "flash":
                results += [attend(q, k, v, allowed), attend(q, k, v, bias.to(q.dtype))]
                results.append(attend(q[:, :, :40], k, v, is_causal=True))
            if backend != "efficient":
                results.append(attend(q, k[:, :1], v[:, :1], is_causal=True, enable_gqa=True))
            return results

        packed, bias = randn(device, torch.bfloat16, (2, 197, 9 * 64), (1, 3, 197, 197))
        args = packed, torch.rand(2, 1, 197, 197, device=device) < 0.6, bias
        with sdpa_kernel(BACKENDS[backend]):
            assert library_ops(fn, *args) == []
            assert_matches_float64(fn, *args)

    @parametrize("depth", [24, 64, 80, 128])
    @dtypes(torch.float16, torch.bfloat16)
    def test_one_token_over_a_growing_cache(self, device, dtype, depth):
        assert library_ops(decode, *decode_inputs(device, dtype, 512, depth)) == []
        compiled = torch.compile(decode, backend="flyback", fullgraph=True)
        for past in 512, 3, 16, 1023, 2500:
            assert_matches_float64(decode, *decode_inputs(device, dtype, past, depth), compiled=compiled)

    def test_a_growing_cache_keeps_the_kernel(self, device):
        args = decode_inputs(device, torch.float16, 100)
        for cache in args[2:]:
            torch._dynamo.maybe_mark_dynamic(cache, 2)
        assert library_ops(decode, *args) == []

    @parametrize("queries,keys", [(3, 700), (50, 40)])
    def test_rows_that_are_wholly_masked_are_zero(self, device, queries, keys):
        args = randn(device, torch.float16, (1, 2, queries, 32), (1, 2, keys, 32), (1, 2, keys, 32))
        allowed = torch.rand(queries, keys, device=device) < 0.5
        allowed[1], allowed[2, :-1], allowed[2, -1] = False, False, True
        with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
            assert_matches_float64(lambda q, k, v, mask: attend(q, k, v, attn_mask=mask), *args, allowed)

    def test_attention_that_stays_with_the_library(self, device):
        (small, large) = randn(device, torch.float16, (1, 2, 64, 64), (8, 8, 1024, 80))
        flash = torch.ops.aten._scaled_dot_product_flash_attention
        assert len(library_ops(lambda x: attend(x, x, x), large)) == 1
        assert len(library_ops(lambda x: attend(x, x, x, dropout_p=0.5), small)) == 1
        assert len(library_ops(lambda x: flash(x, x, x)[:2], small)) == 1
        assert len(library_ops(lambda x: flash(x[:, :, :8], x, x, is_causal=True)[0], small)) == 1

    @dtypes(torch.float16, torch.bfloat16)
    def test_convolutions_as_products(self, device, dtype):
        args = convolution_inputs(device, dtype)
        assert library_ops(convolutions, *args, options=NO_TEMPLATES) == [("convolution", "cuBLASLt")] * 3
        assert_matches_float64(convolutions, *args)

    def test_convolutions_go_straight_to_cudnn_unless_pytorch_is_told_otherwise(self, device):
        def fn(x, weight, bias, depthwise):
            return F.conv2d(x, weight, bias, padding=1), F.conv2d(x, depthwise, stride=2, groups=16)

        args = randn(device, torch.float16, (1, 16, 20, 21), (24, 16, 3, 3), (24,), (16, 1, 3, 3))
        assert library_ops(fn, *args) == [("convolution", "cuDNN")] * 2
        assert_matches_float64(fn, *args)
        for setting in {"enabled": False}, {"enabled": True, "deterministic": True}:
            with torch.backends.cudnn.flags(**setting):
                assert library_ops(fn, *args) == [("convolution", "PyTorch")] * 2

    @parametrize("rows", [3, 300])
    def test_one_row_and_an_odd_vocabulary(self, device, rows):
        assert_matches_float64(products, *product_inputs(device, torch.bfloat16, rows))


instantiate_device_type_tests(TestOnGpu, globals(), only_for="cuda")


@pytest.mark.parametrize(("target", "schedule"), [("sm_90", "5 warps of 8 blocks"), ("sm_80", "7 warps")])
def test_decoding_spreads_the_keys_and_repeats_no_heads(target, schedule):
    report = flyback.explain(decode, *decode_inputs("cpu", torch.bfloat16, 512), target=target)
    assert not report.library_calls
    assert report.kernels[-1].schedule == f"attention, keys over {schedule}"
    assert "attention.x.key_heads = 2;" in report.kernels[-1].source


def test_a_mask_is_read_as_it_was_before_pytorch_converted_and_padded_it():
    def fn(x, allowed):
        bias = torch.where(allowed, 0.0, torch.scalar_tensor(-math.inf, dtype=x.dtype))
        return attend(x, x, x, allowed), attend(x, x, x, F.pad(bias, (0, 3))[:, :21])

    x, allowed = torch.randn(1, 2, 21, 64, dtype=torch.bfloat16), torch.rand(21, 21) < 0.5
    report = flyback.explain(fn, x, allowed, target="sm_90")
    assert {kernel.name for kernel in report.kernels} == {"fused_attention"}


def test_small_convolutions_and_odd_products_become_aligned_products():
    def fn(images, matrices):
        return convolutions(*images), products(*matrices)

    args = convolution_inputs("cpu", torch.bfloat16), product_inputs("cpu", torch.bfloat16, 3)
    expected = ["convolution"] * 3 + ["mm"] * 2 + ["addmm"] * 2
    assert library_ops(fn, *args, target="sm_90", options=NO_TEMPLATES) == [(op, "cuBLASLt") for op in expected]
