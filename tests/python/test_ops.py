"""Each family of lowerings against eager. Many ops share one compiled function, and a failure names every wrong one."""

import inspect
import math

import pytest
import torch
import torch.nn.functional as F
from counts import SOME
from torch.utils._pytree import tree_leaves

from flyback.testing import assert_close, assert_compiles, dtypes, instantiate_device_type_tests
from flyback.testing._assert_compiles import counting
from flyback.testing._contract import assert_same_strides, assert_same_types, assert_same_values, in_float64

aten = torch.ops.aten

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8]
EVERY = [*FLOATS, *INTEGERS, torch.bool]


def special_values(dtype):
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        positive = [0.0, 0.1, 0.5, 1.0, 2.5, 3.0, math.inf]
        return torch.tensor([*positive, *(-value for value in positive), math.nan, info.max], dtype=dtype)
    info = torch.iinfo(torch.uint8 if dtype == torch.bool else dtype)
    return torch.tensor([0, 1, 2, 3, 7, 8, 31, 64, 100, -1, -2, -7, -100, info.max, info.min, info.min + 1]).to(dtype)


def special_pairs(dtype, device, other=None):
    """Every pair. There are 256, so eager's CPU kernels leave none to their scalar tails, which can disagree."""
    x, y = special_values(dtype), special_values(other or dtype)
    return x.repeat_interleave(len(y)).to(device), y.repeat(len(x)).to(device)


def sample(dtype, device, *shape):
    if dtype.is_floating_point:
        return (2 * torch.randn(shape, dtype=torch.float64)).to(device, dtype)
    return torch.randint(*((0, 2) if dtype == torch.bool else (-120, 120)), shape).to(device, dtype)


def sample_pairs(dtype, device):
    return sample(dtype, device, 256), sample(dtype, device, 256)


def assert_matches(got, eager, precise):
    assert_same_types(got, eager, "result")
    assert_same_strides(got, eager, "result")
    assert_same_values(got, eager, precise, "result", exact=precise is None)


def identical(case, args, got, eager):
    assert_matches(got, eager, None)


def accurate(case, args, got, eager):
    assert_matches(got, eager, case(*in_float64(args)))


def close(case, args, got, eager):
    """Element by element, since one huge value would hide the others' errors in an RMS."""
    assert_close(got, eager, equal_nan=True)
    for ours, theirs in zip(tree_leaves(got), tree_leaves(eager), strict=True):
        assert ((ours.signbit() == theirs.signbit()) | (ours != 0) | (theirs != 0)).all(), "a zero has the other sign"


def eager_takes(case, args):
    try:
        case(*args)
    except RuntimeError:
        if args[0].dtype == torch.float32:
            raise
        return False
    return True


def check_ops(cases, *calls, dynamic=False):
    """Each call is a judge, then arguments. Cases that eager refuses for a dtype other than float32 are left out."""
    cases = [case for case in cases if eager_takes(case, calls[0][1:])]
    compiled = torch.compile(
        lambda *args: [case(*args) for case in cases],
        backend="flyback",
        fullgraph=True,
        dynamic=dynamic,
        options={"fallback": "error"},
    )
    faults = []
    for number, (judge, *args) in enumerate(calls):
        with counting() as counts:
            results = compiled(*args)
        assert counts.kernel_launches > 0
        assert counts.fallback_calls == 0
        for case, got in zip(cases, results, strict=True):
            try:
                judge(case, args, got, case(*args))
            except AssertionError as error:
                name = inspect.getsource(case).strip() if case.__name__ == "<lambda>" else case.__name__
                faults.append(f"{name} in call {number}: {' '.join(str(error).split())}")
    assert not faults, "\n".join(faults)


def named(module, names):
    return [getattr(module, name) for name in names.split()]


EXACT = [
    lambda x, y: (-x, x.abs(), x.floor(), x.ceil(), x.trunc(), x.round()),
    lambda x, y: (x.sign(), x.signbit(), x.isnan(), x.isinf(), x.nan_to_num()),
    lambda x, y: (x + y, x * y, x * 3),
    lambda x, y: (x - y, 3 - x),
    lambda x, y: (x == y, x != y, x < y, x <= y, x > 0.1, x >= -1),
    lambda x, y: (x.logical_and(y), x.logical_xor(y), x.logical_not()),
    lambda x, y: (torch.where(y > 0, x, y), x.masked_fill(y > 0, 1)),
    lambda x, y: (x.maximum(y) + 0, x.minimum(y) + 0),
    lambda x, y: (x.relu(), x.clamp(0, 2), x.clamp(max=0)),
    lambda x, y: (x.bool(), x.float(), x.bfloat16(), x.half(), x.double()),
]

BITWISE = [
    lambda x, y: (~x, x & y, x | y, x ^ y),
    lambda x, y: (x << y, x >> y),
    lambda x, y: (x // (y | 1), x % (y | 1), x.fmod(y | 2), x // 3, x.div(3, rounding_mode="trunc")),
    lambda x, y: (x**3, x**y, x.add(y, alpha=3), x.to(torch.int8), x.to(torch.uint8), x.long()),
]


UNARY = [
    *named(torch, "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan tanh asinh acosh atanh"),
    *named(torch, "sinh cosh erf erfc lgamma frac reciprocal deg2rad sigmoid"),
    *named(F, "silu mish elu celu selu softplus hardtanh relu6 hardsigmoid hardswish leaky_relu logsigmoid"),
    lambda x: F.gelu(x, approximate="tanh"),
    lambda x: (x**2, x**0.5, x**-0.5, x**-1, x**1.5, 2**x),
    lambda x: F.threshold(x, 0.5, 7.0),
]


BINARY = [
    *named(torch, "div atan2 hypot copysign pow xlogy logaddexp"),
    lambda x, y: x.lerp(y, 0.75),
    lambda x, y: x.addcmul(x, y, value=0.5),
    lambda x, y: x.sub(y, alpha=0.5),
    lambda x, y: (x % y.clamp(-4, 4), x.fmod(0.75)),
]


ROUNDINGS = [
    lambda x, y: (x // y, x.div(y, rounding_mode="trunc")),
    lambda x, y: (x // 0.1, x // y[7], x.div(0.3, rounding_mode="trunc")),
    lambda x, y: (x.round(decimals=1), x.round(decimals=-1)),
    lambda x, y: (x + 0.1, 0.1 - x, x - 70000, x * 0.1),
    lambda x, y: x.add(y, alpha=0.1),
]


class TestPointwise:
    @dtypes(*EVERY)
    def test_exact_pointwise(self, device, dtype):
        x, y = special_pairs(dtype, device)
        if dtype.is_floating_point:
            check_ops(EXACT, (identical, x, y), (identical, *sample_pairs(dtype, device)))
        else:
            # The lowest value over -1 traps in eager.
            y = y.masked_fill((x == x.min()) & ((y | 1) == -1), 5) if dtype.is_signed else y
            check_ops(EXACT + BITWISE, (identical, x, y))

    @dtypes(*FLOATS)
    def test_functions(self, device, dtype):
        check_ops(UNARY, (close, special_pairs(dtype, device)[0]), (accurate, sample(dtype, device, 256)))

    @dtypes(torch.float32, torch.bfloat16)
    def test_functions_of_two(self, device, dtype):
        x, y = special_pairs(dtype, device)
        check_ops(BINARY, (close, x.where(x != x.nan_to_num().max(), 9), y), (accurate, *sample_pairs(dtype, device)))

    @dtypes(torch.float32, torch.bfloat16, torch.float16)
    def test_each_rounding_is_eagers(self, device, dtype):
        x, y = sample_pairs(dtype, device)
        special = [values.where(values != torch.finfo(dtype).max, 9) for values in special_pairs(dtype, device)]
        divisions_fall_back = device == "cuda" and dtype.itemsize == 2
        cases = [case for case in ROUNDINGS if not (divisions_fall_back and "//" in inspect.getsource(case))]
        check_ops(cases, (identical, 100 * x, y), (identical, *special))

    def test_addcmul_does_not_overflow_midway(self, device):
        x = torch.full((64,), 3e38, device=device)
        check_ops([lambda x, y: x.addcmul(x, y)], (close, x, torch.full_like(x, -1.5)))

    @dtypes((torch.uint8, torch.int8), (torch.int64, torch.bfloat16), (torch.float16, torch.bfloat16))
    def test_promotion(self, device, dtypes):
        cases = [
            lambda x, y: (x + y, x * y, x < y, x == y),
            lambda x, y: (x + y[3], x < y[1], x[20] * y),
            lambda x, y: (torch.where(x > 0, x, y), torch.cat([x, y])),
            lambda x, y: (x / y, x * 0.5),
        ]
        check_ops(cases, (close, *special_pairs(dtypes[0], device, dtypes[1])))


instantiate_device_type_tests(TestPointwise, globals())


REDUCTIONS = [
    lambda x: (x.sum(), x.sum((0, 2), keepdim=True), x[..., :3].prod(-1), x.cumsum(1)),
    lambda x: (x.amax(1), x.min(), x.max(-1), x.min(0), x.any(1), x.all()),
    lambda x: (x.argmax(), x.argmin(-1)),
]

STATISTICS = [
    lambda x: (x.mean(-1), x.var(1), x.std((0, 2), correction=0), x.logsumexp(-1)),
    lambda x: (x.norm(dim=-1), x.norm(1, dim=0), x.norm(math.inf, dim=1), x.norm(3, dim=-1)),
    lambda x: (x.softmax(-1), x.log_softmax(1), aten._safe_softmax(x, -1)),
]


class TestReductions:
    @dtypes(*EVERY)
    def test_reductions(self, device, dtype):
        x = sample(dtype, device, 4, 6, 37)
        if not dtype.is_floating_point:
            check_ops(REDUCTIONS, (identical, x))
            return
        if dtype == torch.float64:
            x = x.float().double()  # Its own reference, so a sum that cancels must be exact in any order.
        special = x.round()  # Many ties.
        special[0, 0, 5] = special[0, 0, 20] = math.nan
        special[1, 1, 3], special[2, 2] = math.inf, -math.inf
        check_ops(REDUCTIONS + STATISTICS, (accurate, x), (accurate, special))

    def test_equal_values_have_no_spread(self, device):
        cases = [lambda x: (x.var(1), x.std(1)), lambda x: F.layer_norm(x, (771,))]
        check_ops(cases, (accurate, 1000 * torch.rand(9, 1, device=device).repeat(1, 771)))


instantiate_device_type_tests(TestReductions, globals())


def test_mean_beside_a_variance_survives_cancellation():
    x = torch.randn(4, 300)
    check_ops([lambda x: torch.var_mean(x, 1)], (accurate, x - x.mean(1, keepdim=True) + 1e-3))


def repeat_rows(x, counts):
    return x.repeat_interleave(counts, 0, output_size=6)


REARRANGEMENTS = [
    lambda x: (x.permute(2, 0, 1).flatten(), x[1, ::2, -3:].clone(), x.diagonal(1, 1, 2).clone()),
    lambda x: [piece.clone() for piece in (x * x).unfold(2, 3, 2).split(3)],
    lambda x: (torch.cat([x, x[:, :2]], 1), torch.stack([x[0], x[1]], -1), torch.cat(x.flatten(0, 1).unbind()[:10])),
    lambda x: (x.flip(0, 2), x.roll((1, -2), (0, 2)), x.repeat(2, 1, 2), x.tril(1), x.triu(-1)),
    lambda x: (F.pad(x, (2, -1, 0, 1), value=1), x.slice_scatter(x[:, :2], 1, 1, 5, 2), x.select_scatter(x[0], 0, -1)),
    lambda x: (F.pad(x, (2, 3), "reflect"), F.pad(x, (1, 2, 3, 0), "replicate")),
    lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x[..., 1:], 3)),
    lambda x: (torch.ones_like(x), x.new_full((3,), 1), torch.eye(3, 5, dtype=x.dtype, device=x.device)),
    lambda x: torch.arange(2, 50, 3, dtype=x.dtype, device=x.device),
]


INDEXING = [
    lambda x, i: (F.embedding(i.view(2, 2), x[0]), x.index_select(2, i.int()), x.gather(1, i.expand(3, 2, 4))),
    lambda x, i: (x[:, i - 5], x[i[:, None], :, i], x[:, i, i]),
    lambda x, i: (x.index_put((i,), x[:4].flip(0)), x.index_copy(1, i, x[:, :4]), x.index_fill(2, i, 1)),
    lambda x, i: (x.scatter(2, i.expand(2, 3, 4), x), x.scatter(0, i.view(4, 1, 1), 1)),
    lambda x, i: (x.scatter_add(2, i.expand(2, 3, 4) // 2, x), x.index_add(0, i // 2, x[:4])),
    lambda x, i: x.index_put((i // 2,), x[:4], accumulate=True),
]


class TestShapes:
    def test_ranges(self, device):
        cases = [
            lambda x: (torch.linspace(-1.1, 7.3, 37, device=x.device), torch.linspace(3, 9, 1, device=x.device)),
            lambda x: torch.linspace(0, 299, 16, dtype=torch.int64, device=x.device),
            lambda x: torch.arange(0.0, 9.0, 2.0, dtype=torch.int64, device=x.device),
        ]
        check_ops(cases, (identical, torch.zeros(1, device=device)))

    def test_repeat_interleave_with_a_known_size(self, device):
        check_ops(
            [repeat_rows], (identical, torch.randn(6, 3).to(device), torch.tensor([0, 2, 0, 3, 1, 0], device=device))
        )

    def test_empty_and_0d_tensors(self, device):
        cases = [
            lambda e, s: (e.sum(1), e.prod(1), e.mean(1), e.any(1), e.all(), e.amax(0), e.softmax(1), e.logsumexp(1)),
            lambda e, s: (e + s, torch.cat([e, s.expand(3, 1)], 1), F.pad(e, (1, 1), value=2), e.cumsum(1)),
            lambda e, s: (s.sum(0), s.max(0), s.softmax(0), s.cumsum(0), s.var(correction=0), s.flip(0), s.repeat(2)),
        ]
        check_ops(cases, (close, torch.empty(3, 0, device=device), torch.tensor(-1.5, device=device)))

    @dtypes(torch.float32, torch.bfloat16, torch.int64, torch.bool)
    def test_rearrangements(self, device, dtype):
        check_ops(REARRANGEMENTS, (identical, sample(dtype, device, 4, 7, 6).transpose(1, 2)))

    @dtypes(torch.float32, torch.float16, torch.int32, torch.uint8)
    def test_indexing(self, device, dtype):
        x = sample(torch.int8, device, 5, 6, 7).to(dtype)  # Whole numbers, so that the order of a sum does not matter.
        check_ops(INDEXING, (identical, x, torch.tensor([3, 0, 4, 1], device=device)))


instantiate_device_type_tests(TestShapes, globals())


def test_repeat_interleave_refuses_wrong_counts():
    compiled = torch.compile(repeat_rows, backend="flyback", fullgraph=True)
    for counts in ([1, 2, 2], [1, 2, 4], [4, -1, 3]):
        with pytest.raises(IndexError):
            compiled(torch.randn(3, 2), torch.tensor(counts))


def batch_norm_with_update(x, weight, bias, mean, variance):
    if x.is_cuda:  # There the op asks for a reserve that only cuDNN can fill.
        return aten.native_batch_norm(x, weight, bias, mean, variance, True, 0.1, 1e-5)[0], mean, variance
    return aten._batch_norm_with_update(x, weight, bias, mean, variance, 0.1, 1e-5)[0], mean, variance


NORMS = [
    lambda x, w, b: (F.layer_norm(x, (6,), w, b), F.layer_norm(x, (5, 6))),
    lambda x, w, b: F.rms_norm(x, (6,), w, 1e-6),
    lambda x, w, b: F.group_norm(x, 3, w, b),
    lambda x, w, b: F.batch_norm(x, b, w.abs(), w, b),
    lambda x, w, b: F.instance_norm(x),
    lambda x, w, b: batch_norm_with_update(x, w, b, b.clone(), w.abs()),
    lambda x, w, b: (F.gelu(x), F.glu(x), F.prelu(x, w), F.normalize(x)),
]


POOLS = [
    lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
    lambda x: F.max_pool2d(x, (2, 3), 2, dilation=2, ceil_mode=True),
    lambda x: (F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True, count_include_pad=False)),
    lambda x: (F.adaptive_avg_pool2d(x, (4, 7)), F.adaptive_avg_pool2d(x, 1)),
    lambda x: (F.adaptive_avg_pool2d(x, (5, 9)), F.adaptive_max_pool2d(x, (5, 3), return_indices=True)),
    lambda x: (F.max_pool2d(x, 9, 1, 4, return_indices=True), F.avg_pool2d(x, 8, 5, 2)),
    lambda x: F.max_pool3d(x, 2, return_indices=True),
    lambda x: (F.interpolate(x, scale_factor=2), F.interpolate(x, (7, 9), mode="nearest-exact")),
    lambda x: F.interpolate(x, (17, 9), mode="bilinear"),
]


LOSSES = [
    lambda x, y, t: (F.mse_loss(x, y), F.l1_loss(x, y, reduction="sum"), F.huber_loss(x, y, reduction="none")),
    lambda x, y, t: (F.smooth_l1_loss(x, y, beta=0.5), F.binary_cross_entropy_with_logits(x, y.sigmoid())),
    lambda x, y, t: (F.cross_entropy(x, t), F.cross_entropy(x, t, y[0].abs(), reduction="none")),
]


class TestLayers:
    @dtypes(torch.float32, torch.bfloat16)
    def test_norms(self, device, dtype):
        check_ops(NORMS, (accurate, sample(dtype, device, 2, 6, 5, 6) + 3, *sample(dtype, device, 2, 6).unbind()))

    @dtypes(torch.float32, torch.bfloat16)
    def test_pools_and_resampling(self, device, dtype):
        x = sample(dtype, device, 2, 3, 12, 14)
        check_ops(POOLS, (accurate, x), (accurate, x.round()))

    @dtypes(torch.float32, torch.float16)
    def test_losses(self, device, dtype):
        targets = torch.tensor([3, -100, 0, 8, 8], device=device)
        check_ops(LOSSES, (accurate, sample(dtype, device, 5, 9), sample(dtype, device, 5, 9), targets))

    def test_foreach(self, device):
        cases = [
            lambda x, y: torch._foreach_add([x, y], [y, y], alpha=2),
            lambda x, y: torch._foreach_mul([x, y], [2, 0.5]),
            lambda x, y: torch._foreach_addcdiv([x, y], [y, x], [x, y], [2, 3]),
            lambda x, y: torch._foreach_norm([x, y]),
        ]
        check_ops(cases, (accurate, *sample_pairs(torch.float32, device)))

    def test_gradients(self, device):
        def fn(x, w, t):
            y = F.gelu(F.layer_norm(F.embedding(t, x), (6,), w, w)) + F.silu(x[1:5]).softmax(-1) * F.elu(x[0]).tanh()
            return F.cross_entropy(y, t), F.mse_loss(F.group_norm(y, 2, w, w).relu(), x[:4].sigmoid())

        x, w = (sample(torch.float32, device, *shape).requires_grad_() for shape in [(7, 6), (6,)])
        assert_compiles(fn, x, w, torch.tensor([3, 0, 3, 1], device=device), kernels=SOME, grad=True)

    def test_symbolic_sizes(self, device):
        cases = [
            lambda x: (x.var(-1), x.argmax(1), x.softmax(1), x.cumsum(0), x * x.shape[1]),
            lambda x: (torch.cat([x, x[:, 1:]], 1), x.roll(2, 1), x.flip(2), F.pad(x, (1, 2), "reflect"), x.tril()),
            lambda x: (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2), torch.arange(x.shape[2], device=x.device)),
            lambda x: (F.adaptive_avg_pool2d(x, 3), torch.linspace(0, 1, x.shape[1], device=x.device)),
        ]
        shapes = [(3, 8, 10), (2, 9, 37)]
        check_ops(cases, *((accurate, sample(torch.float32, device, *shape)) for shape in shapes), dynamic=True)


instantiate_device_type_tests(TestLayers, globals())
