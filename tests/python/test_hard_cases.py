"""Cases where compilers tend to part from eager PyTorch. Each builds a function and the calls to make with it."""

import pytest
import torch
import torch.nn.functional as F
from contract import Comparison

NAN, INF = float("nan"), float("inf")
CASES = []


def case(**flags):
    def register(build):
        CASES.append(pytest.param(build, flags, id=build.__name__))
        return build

    return register


@case()
def update_from_own_mirror(device):
    """Mutation: an in-place update reads other positions of the tensor it writes."""

    def fn(grid, rows, fresh):
        grid[rows] = fresh
        grid.sub_(grid.flip(1) * 0.5)
        return grid[1:, ::2]

    rows = torch.tensor([4, 0, 2], device=device)
    return fn, [(torch.randn(6, 37, device=device), rows, torch.randn(3, 37, device=device))]


@case(exact=True)
def neutral_op_gives_fresh_tensor(device):
    """Aliasing: arithmetic that changes no value must still return new storage."""

    def fn(a, b, gain):
        return a * gain, b - 0, a.t()

    return fn, [(torch.randn(3, 5, device=device), torch.arange(9, device=device), 1.0)]


@case()
def upsample_keeps_layout(device):
    """Output strides: results follow the memory layout of permuted inputs."""

    def fn(volume, image):
        return F.interpolate(volume, scale_factor=2.0, mode="nearest"), image.tanh() + 1

    volume = torch.randn(2, 3, 4, 2, 5, device=device).movedim(-1, 1)
    return fn, [(volume, torch.randn(4, 6, 7, device=device).permute(2, 0, 1))]


@case(exact=True)
def extremes_with_nan(device):
    """NaN and inf: the first NaN wins in max, min, argmax and argmin."""

    def fn(x):
        return x.argmax(1), x.argmin(1), x.amax(1), x.amin(0), x.max(0).indices

    x = torch.randn(5, 43, device=device)
    x[0, 0] = x[1, 42] = x[2, 9] = x[2, 25] = NAN
    x[2, 3], x[3] = INF, -INF
    return fn, [(x,)]


@case(exact=True)
def adding_zero_clears_sign(device):
    """Signed zero: -0.0 plus 0.0 is +0.0, so the addition cannot be dropped."""

    def fn(x):
        whole = x.trunc()
        return whole, 3.0 / (whole + torch.zeros_like(x)), torch.signbit(whole + 0)

    return fn, [(torch.linspace(-1.75, 1.75, 29, device=device),)]


@case(exact=True)
def integer_divmod_signs(device):
    """Integer division: every sign pairing, on rows that do not fill a vector."""

    def fn(a, b):
        return a // b, a % b, torch.fmod(a, b), torch.div(a, b, rounding_mode="trunc"), a % -4

    a = torch.arange(-17, 18, device=device).view(5, 7)
    b = torch.tensor([3, -3, 5, -1, 1, -7, 2], device=device)
    return fn, [(a, b), (a.int(), b.int())]


@case()
def scalar_promotion(device):
    """Type promotion: Python scalars and 0-d tensors rank below tensors with dims."""

    def fn(counts, half, wide, step):
        return (
            counts.clamp(min=1.5),
            counts * step,
            counts + wide,
            half * wide,
            wide.sub(3, alpha=4),
            torch.where(counts > 2, counts, 0.25),
        )

    counts = torch.arange(-3, 8, dtype=torch.int16, device=device)
    wide = torch.tensor(0.3, dtype=torch.float64, device=device)
    return fn, [(counts, counts.half(), wide, torch.tensor(9000, device=device))]


@case(exact=True)
def bytes_wrap_before_widening(device):
    """Integer overflow: 8-bit intermediates wrap before a cast or comparison sees them."""

    def fn(u, s):
        return (u * 3 + 77).int(), (u - 200) > 100, -u // 2, (s * s).float(), s.abs().long()

    u = torch.arange(0, 256, 5, device=device).to(torch.uint8)
    return fn, [(u, torch.arange(-128, 128, 7, device=device).to(torch.int8))]


@case(exact=True)
def explicit_narrowing_rounds(device):
    """bf16/fp16 rounding: a cast down and up again must round and overflow."""

    def fn(x):
        return x - x.bfloat16().float(), x.half().float() * 2

    return fn, [(torch.randn(3, 21, device=device) * 4e4,)]


@case()
def empty_batch(device):
    """Empty tensors: reductions, reshapes and concatenation with no elements."""

    def fn(none, stub, rows):
        return (
            none.argmax(1).reshape(2, 0),
            none.sum(0),
            none.mean(0),
            none.prod(0),
            torch.cat([stub, none, rows], dim=-2) + 1,
        )

    return fn, [tuple(torch.randn(s, device=device) for s in [(0, 6), (0,), (2, 6)])]


@case(exact=True)
def byte_extremes_in_tail(device):
    """Masked vector tails: unused lanes must not take part in a reduction."""

    def fn(high, low):
        return high.amin(-1), high.argmin(-1), low.amax(-1), low.argmax(-1)

    def row(n):
        steps = torch.randperm(n, device=device)
        return (steps + 60).to(torch.uint8), (-steps - 9).to(torch.int8)

    return fn, [row(23), row(75)]


@case(raises=True)
def index_select_bounds(device):
    """Bad indices: plain indexing wraps negatives, index_select rejects them."""

    def fn(table, wrapping, strict):
        return table[wrapping] + table.index_select(0, strict)

    def call(*indices):
        return torch.randn(7, 3, device=device), *torch.tensor(indices, device=device)

    good = [-7, -1, 6], [0, 6, 2]
    return fn, [
        call(*good),
        call([0, 7, 1], [0, 1, 2]),
        call([0, -8, 1], [0, 1, 2]),
        call([0, 1, 2], [0, 7, 2]),
        call([0, 1, 2], [0, -3, 2]),
        call(*good),
    ]


@case()
def variance_far_from_zero(device):
    """Variance cancellation: a small spread around a large mean."""

    def fn(x):
        return x.var(1), x.std(0, correction=0), x.var()

    return fn, [(torch.randn(24, 301, device=device) + 300,)]


@case()
def cumsum_result_types(device):
    """Cumsum: the result dtype and accumulator of constant, bool and 0-d inputs."""

    def fn(flags):
        ramp = torch.full((3, 9), 2, dtype=torch.int32, device=flags.device)
        lone = torch.full((), 1.5, device=flags.device)
        return ramp.cumsum(-1, dtype=torch.float16), flags.cumsum(1), lone.cumsum(-1)

    return fn, [(torch.rand(2, 700, device=device) < 0.8,)]


@case()
def segment_totals_read_back(device):
    """Scatter with duplicates: every addition lands before the totals are read."""

    def fn(values, group, groups):
        totals = values.new_zeros(groups, values.shape[1]).index_add(0, group, values)
        return values / totals[group]

    def call(groups):
        return torch.rand(45, 5, device=device), torch.randint(groups, (45,), device=device), groups

    return fn, [call(1), call(4)]


@case()
def cropping_pad_into_matmul(device):
    """Pad edges: negative padding crops, also when a matmul consumes the result."""

    def fn(x, w):
        return F.pad(x.sigmoid(), (0, -5)) @ w, F.pad(x, (-3, 2, 1, -2), value=7.0)

    return fn, [(torch.randn(6, 13, device=device), torch.randn(8, 4, device=device))]


@case(grad=True)
def overwritten_slice_gradient(device):
    """Gradients: overwritten positions get none, even from a broadcast gradient."""

    def fn(canvas, patch):
        return canvas.slice_scatter(patch, dim=-1, start=2, end=9, step=3).sum(-1)

    return fn, [tuple(torch.randn(5, n, device=device, requires_grad=True) for n in (11, 3))]


@case(dynamic=True, exact=True)
def reversed_repeats_any_size(device):
    """Dynamic shapes: chained index arithmetic stays right as the sizes change."""

    def fn(x):
        line = (x.t() + 1).reshape(-1)
        return line.repeat_interleave(3).flip(0), line.roll(-4)

    return fn, [(torch.randn(s, device=device),) for s in [(3, 3), (5, 5), (4, 7), (9, 2), (1, 6)]]


@case()
def random_draws_stay_apart(device):
    """RNG: two alike draws are independent, and one draw used twice is the same."""

    def fn(x):
        a, b = torch.rand_like(x), torch.rand_like(x)
        return (
            ((a - b).abs().mean() - 1 / 3).abs() < 0.02,
            (a.mean() - 0.5).abs() < 0.02,
            (a.sum(0).sum() - a.t().sum(0).sum()).abs() < 0.5,
        )

    return fn, [(torch.zeros(150, 170, device=device),)]


@case(dynamic=True)
def independent_small_reductions(device):
    """Combo kernels: unrelated outputs of different sizes, some of them scalars."""

    def fn(a, b, c):
        return a.sum(), a.mean(1, keepdim=True), b.amax(), b.exp(), c.sum(0), c * 2

    shapes = [[(3, 5, 9), (130,), (1, 7)], [(2, 11, 4), (17,), (1, 33)]]
    return fn, [tuple(torch.randn(s, device=device) for s in call) for call in shapes]


def rejects(fn, args):
    """Asked on the CPU, where an error leaves the process usable."""
    try:
        fn(*(arg.cpu() for arg in args))
    except (IndexError, RuntimeError):
        return True
    return False


@pytest.mark.parametrize(("build", "flags"), CASES)
def test_matches_eager(device, build, flags):
    flags = dict(flags)
    raises = flags.pop("raises", False)
    fn, calls = build(device)
    comparison = Comparison(fn, **flags)
    rejected = [raises and rejects(fn, args) for args in calls]
    assert any(rejected) == raises
    for args, is_rejected in zip(calls, rejected, strict=True):
        if not is_rejected:
            assert comparison.run(*args).kernel_launches > 0
        elif device == "cpu":  # test_bad_input.py trips the GPU's assertion, in a process of its own.
            with pytest.raises(IndexError):
                comparison.compiled(*args)
