"""Cases where compilers tend to part from eager PyTorch. Each builds a function and the calls to make with it."""

import pytest
import torch
import torch.nn.functional as F

from flyback.testing import assert_close, assert_compiles, instantiate_device_type_tests, parametrize, subtest

NAN, INF = float("nan"), float("inf")
CASES, CASES_WITH_BAD_CALLS = [], []


def case(*, raises=False, name=None, **flags):
    """With `raises`, eager rejects some of the calls. The others but `cpu_fallbacks` are assert_compiles's."""

    def register(build):
        group = CASES_WITH_BAD_CALLS if raises else CASES
        group.append(subtest((build, flags), name=name or build.__name__))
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


@case(cpu_fallbacks=2)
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


# Other members of the same kinds, in the same order.


@case(dynamic=True, exact=True)
def updates_from_shifted_and_transposed_self(device):
    def fn(square, line, other, order):
        before = line[1:] * 1
        square.copy_(square.t() + square.roll(1, 0))
        square[0] += square.sum(0)
        line[1:] = line[:-1] + 1
        line[order] = line * 2
        kept = other.clone()
        other.copy_(line)
        line.copy_(kept)
        return before, square.diagonal()

    def call(n):
        square, lines = torch.randint(9, (n, n), device=device), torch.randn(2, 3 * n, device=device)
        return square, lines[0].clone(), lines[1].clone(), torch.randperm(3 * n, device=device)

    return fn, [call(19), call(70)]


@case(exact=True)
def neutral_rearrangements_give_fresh_tensors(device):
    def fn(x, flags):
        y = x + 1
        copies = x.clone(), x.repeat(1, 1), torch.cat([x]), F.pad(x, (0, 0)), x.roll(0), x.flip(0), x.sum(0, True)
        neutral = x / 1, x**1, x.neg().neg(), flags & flags, ~~flags, flags.long().round()
        return *copies, *neutral, y, x + 1, y.view(-1), y.clone(), x.contiguous(), x.float()

    return fn, [(torch.randn(1, 5, device=device), torch.rand(7, device=device) < 0.5)]


@case(dynamic=True)
def other_ops_keep_layout(device):
    def fn(image, bias):
        pooled = F.max_pool2d(image, 2), F.avg_pool2d(image, 2), F.pad(image, (1, 0)), torch.cat([image, image], 1)
        alike = image.half(), torch.zeros_like(image), bias + image, image.flip(2), image.cumsum(1), image.softmax(1)
        return *pooled, *alike, torch.where(bias > 0, image, 0.0)

    def call(size):
        return torch.randn(2, size, 6, 3, device=device).movedim(-1, 1), torch.randn(3, 1, 1, device=device)

    return fn, [call(4), call(9)]


@case(exact=True)
def nan_in_pointwise_extremes_and_long_rows(device):
    def fn(x, y):
        pointwise = x.maximum(y), y.minimum(x), x.fmax(y), x.clamp(-1, 1), y.clamp(min=x), x.relu(), ~(x < y), x * 0
        return *pointwise, *x.aminmax(dim=1), *x.min(1), x.argmax(), x.t().argmin(0), F.max_pool1d(x, 3)

    def call(length, dtype):
        x, y = torch.randn(2, 4, length, device=device).to(dtype)
        x[0, -1] = x[1, 2] = x[1, length // 2] = y[2, 0] = NAN
        x[2, 1], x[3] = INF, -INF
        return x, y

    return fn, [call(70001, torch.float32), call(19, torch.bfloat16)]


@case(grad=True)
def gradients_at_ties_and_kinks(device):
    def fn(x, y):
        return x.amax(1), x.max(), x.maximum(y), x.abs(), x.relu(), x.clamp(-1, 1), x.prod(1), (x * y).norm(dim=0)

    x, y = (torch.randint(-1, 2, (5, 9), device=device).float() for _ in range(2))
    x[:, 0] = 0
    return fn, [(x.requires_grad_(), y.requires_grad_())]


@case(exact=True)
def other_ops_on_signed_zeros(device):
    def fn(x):
        arithmetic = 0 - x, -x, x - 0.0, x * 0, x * -0.0, x - x, -(x - x), x + -0.0, x.abs(), x.sqrt().nan_to_num() * 0
        rounding = x.ceil(), x.round(), x.fmod(1), x.float() // 1, x.sign(), torch.ones_like(x).copysign(x)
        return *arithmetic, *rounding, torch.where(x > 0, 0.0, -0.0), F.pad(x, (1, 0), value=-0.0), x[:, None].sum(1)

    x = torch.tensor([-0.0, 0.0, -0.25, 0.25, -2.0, 2.0, -0.5] * 3, device=device)
    return fn, [(x,), (x.bfloat16(),)]


@case(dynamic=True, exact=True)
def division_at_the_limits_and_of_sizes(device):
    def fn(a, b):
        offset = 3 - a.shape[1]
        by_constants = a // 4, a // -8, a % 8, a.div(-4, rounding_mode="trunc"), a.fmod(-3)
        return (
            a // b,
            a % b,
            *by_constants,
            a + offset // 4,
            a + offset % 5,
            torch.arange(offset, 3, device=a.device) // 3,
        )

    def call(dtype, repeats):
        info = torch.iinfo(dtype) if not dtype.is_floating_point else torch.iinfo(torch.int16)
        a = torch.tensor([info.min + 1, info.max, -9, 9, 0, -8] * repeats, dtype=dtype, device=device)
        return a.expand(4, -1), torch.tensor([[-1], [2], [-7], [info.max]], dtype=dtype, device=device)

    return fn, [call(torch.int64, 2), call(torch.int64, 3), call(torch.int8, 3), call(torch.float32, 2)]


@case(exact=True)
def promotion_in_comparisons_and_among_tensors(device):
    def fn(big, u, s, flags, half):
        compared = big == 16777216.0, big > big.float(), u > s, u == -1, u < 300, half == 0.1, half.float() == 0.1
        mixed = u + s, flags + flags, flags * 2, flags + 0.5, u / 2, half + half.bfloat16(), torch.cat([u, s, flags])
        return *compared, *mixed, u.sum(), flags.sum(), s.maximum(u), u.clone().add_(big)

    steps = torch.arange(-5, 6, device=device)
    return fn, [(steps + 2**24, steps.to(torch.uint8), steps.to(torch.int8), steps > 0, (steps / 10).half())]


@case(exact=True)
def wider_integers_wrap_too(device):
    def fn(short, word, byte):
        grown = (short * 300).long(), (word * word).double(), word + 1 > word, (word << 3) >> 3, word.abs() < 0
        reduced = byte.sum(dtype=torch.uint8).long(), byte.cumsum(0, dtype=torch.int8) > 0, word.sum(), word.prod()
        return *grown, *reduced, word.short().long(), (byte**3).float(), (~byte).int(), (byte * 2).argmax()

    word = torch.tensor([2**31 - 1, -(2**31), 70000, -3] * 5, dtype=torch.int32, device=device)
    return fn, [
        (torch.arange(-200, 200, 21, device=device).short(), word, torch.arange(90, 255, 9, device=device).byte())
    ]


@case(exact=True)
def narrowing_before_other_readers(device):
    def fn(x, wide, store):
        store.copy_(x)
        narrowed = store.float() - x, x.half().isinf(), x.bfloat16() == x, x.bfloat16().argmax(1), x.bfloat16().long()
        return *narrowed, wide - wide.float(), x.long().float(), x.bool().float(), x.bfloat16().half().float()

    x = torch.randn(3, 21, device=device) * 4e4
    x[0] = 1000 + torch.arange(21) / 32
    return fn, [(x, x.double() / 3, torch.zeros_like(x, dtype=torch.bfloat16))]


@case(grad=True)
def empty_operands_forward_and_backward(device):
    def fn(none, weight, rows, picks):
        products = none.t() @ none, none @ weight, weight.index_add(0, picks, none[:, :4]), rows[picks].sum(0)
        scanned = (
            none.softmax(0),
            none.cumsum(0),
            none.logsumexp(0),
            F.layer_norm(none, (6,)),
            F.pad(none, (0, 0, 1, 1)),
        )
        return *products, *scanned, (none > 0).all(0), (none > 0).any(), (rows[:, None] * none).sum(1)

    floats = [torch.randn(s, device=device, requires_grad=True) for s in [(0, 6), (6, 4), (2, 6)]]
    return fn, [(*floats, torch.zeros(0, dtype=torch.int64, device=device))]


@case(dynamic=True)
def other_reductions_in_a_tail(device):
    """Each op before a reduction would turn an unused lane's zero into something that counts."""

    def fn(x, whole):
        floats = (x + 1).sum(1), x.exp().mean(0), (1 / x).amin(1), x.log().neg().sum(1), (x + 1).var(1), x.softmax(1)
        return *floats, (x != 0).all(1), (x == 0).any(1), (7 // whole).sum(1), whole.prod(1), whole.amax(0)

    def call(n):
        return torch.rand(3, n, device=device) + 0.5, torch.randint(-3, 0, (3, n), device=device).short()

    return fn, [call(5), call(17), call(67)]


def indexed_case(name, fn):
    @case(raises=True, name=f"{name}_bounds")
    def build(device):
        def call(index):
            return torch.randn(7, 3, device=device), torch.tensor([0, index, 2], device=device)

        return fn, [call(6), call(7), call(-8), call(2**32 + 1), call(-1), call(5)]


indexed_case("gather", lambda x, i: x.gather(0, i[:, None]).sum())
indexed_case("embedding", lambda x, i: F.embedding(i, x) * 2)
indexed_case("scatter_add", lambda x, i: x.scatter_add(0, i[:, None], x))
indexed_case("index_add", lambda x, i: x.index_add(0, i, x[:3]))
indexed_case("index_put", lambda x, i: x.index_put((i,), x[0]))
indexed_case("nll_loss", lambda x, i: F.nll_loss(x.t(), i))


@case(grad=True)
def norms_far_from_zero(device):
    def fn(x):
        norms = F.layer_norm(x, x.shape[-1:]), F.group_norm(x, 2), F.batch_norm(x, None, None, training=True)
        return *norms, *torch.var_mean(x, (0, 2)), x.logsumexp(2), x.log_softmax(2)

    return fn, [((torch.randn(3, 4, 301, device=device) + 3000).requires_grad_(),)]


@case()
def long_sums_keep_their_accuracy(device):
    def fn(x, half):
        return x.var(), x.mean(), x.view(-1, 3).var(0), half.sum(), half.mean(), half[:3000].cumsum(0)

    return fn, [(torch.randn(600000, device=device) + 300, torch.ones(70001, dtype=torch.bfloat16, device=device))]


@case(exact=True)
def other_scan_result_types(device):
    def fn(byte, flags, lone):
        sums = byte.cumsum(0), byte[:1].expand(9).cumsum(0), (byte / 64).cumsum(0, dtype=torch.int32)
        return *sums, flags.cumprod(0), byte[:9].cumprod(0), flags.cumsum(0, dtype=torch.float64), lone.cumprod(0)

    byte = torch.arange(100, 250, device=device).byte()
    return fn, [(byte, byte < 200, torch.tensor(3, dtype=torch.int8, device=device))]


@case(dynamic=True, grad=True)
def other_scatters_with_duplicates_read_back(device):
    def fn(values, group):
        zeros, spread = torch.zeros_like(values), group[:, None].expand_as(values)
        largest = zeros.scatter_reduce(0, spread, values, "amax", include_self=False)
        totals = zeros.index_put((group,), values, accumulate=True)
        twice = totals.scatter_add(0, spread, totals.flip(0))
        return values - largest[group], twice.sum(1), values[group] * totals, F.embedding(group, values)

    def call(rows, groups):
        return torch.rand(rows, 5, device=device, requires_grad=True), torch.randint(groups, (rows,), device=device)

    return fn, [call(45, 1), call(700, 4)]


@case(dynamic=True, grad=True, fallbacks=None)
def other_pad_edges(device):
    def fn(x):
        modes = [F.pad(x, (2, -1), mode) for mode in ("reflect", "replicate")] + [F.pad(x, (2, 1), "circular")]
        twice = F.pad(F.pad(x, (2, -2), value=1.0), (-1, 3), value=5.0)
        return *modes, twice, F.pad(x.exp(), (1, 1)).sum(1), F.pad(x, (1, -3)).cos(), F.pad(x, (-2, 0)) @ x[:, 2:].t()

    return fn, [(torch.randn(3, n, device=device, requires_grad=True),) for n in (5, 18)]


@case(dynamic=True, grad=True)
def other_overwritten_gradients(device):
    def fn(canvas, patch, rows):
        edited = canvas * 2
        edited[:, 1::2] = patch[0]
        edited[0].mul_(patch[1])
        edited.diagonal().zero_()
        replaced = canvas.index_copy(0, rows, canvas[:2] * 3), canvas.index_fill(0, rows, 1.0)
        return edited.sum(), *(x.sum(1) for x in replaced), canvas.masked_fill(canvas > 0, 0).mean(0)

    def call(n):
        floats = (torch.randn(s, device=device, requires_grad=True) for s in [(4, n), (3,)])
        return *floats, torch.tensor([3, 1], device=device)

    return fn, [call(7), call(12)]


@case(dynamic=None, exact=True)
def other_index_arithmetic_as_sizes_change(device):
    def fn(x):
        n = x.shape[1]
        halves = torch.cat([x[:, n // 2 :], x[:, : n // 2] + 1], 1)
        return halves.t().flatten()[-5::2], x.tile(2, 2)[1::3, -n:].triu(n - 4), x.roll(n + 2, 1)[:, 3:50] * n

    return fn, [(torch.randn(s, device=device),) for s in [(3, 3), (3, 8), (3, 2), (3, 61), (3, 1), (0, 5)]]


@case(grad=True, fallbacks=None)
def random_draws_broadcast_and_backward(device):
    """Under one seed the draws are eager's, so the values can be compared."""

    def fn(x):
        row, mask = torch.randn(x.shape[1], device=x.device), torch.randint_like(x, 2)
        return F.dropout(x, 0.5) - F.dropout(x, 0.5), x * row + row.sum(), x * mask + mask.flip(0)

    return fn, [(torch.randn(9, 33, device=device, requires_grad=True),)]


@case(dynamic=True, exact=True)
def unrelated_outputs_of_sizes_that_part(device):
    """The sizes are equal at first, which must not tie the kernels together."""

    def fn(a, b, lone):
        return a.amax(1), b.sum(1), a.argmin(), b > 2, a * 2, lone + 1, b.any(0), a.amin(0) + lone

    def call(*shapes):
        return *(torch.randint(5, s, device=device) for s in shapes), torch.tensor(1.5, device=device)

    return fn, [call((6, 6), (6, 6)), call((6, 9), (4, 35)), call((40, 2), (2, 3))]


def rejects(fn, args):
    """Asked on the CPU, where an error leaves the process usable."""
    try:
        fn(*(arg.cpu() for arg in args))
    except (IndexError, RuntimeError):
        return True
    return False


class TestHardCases:
    @parametrize("build, flags", CASES)
    def test_matches_eager(self, device, build, flags):
        fn, (first, *later) = build(device)
        flags = dict(flags)
        cpu_fallbacks = flags.pop("cpu_fallbacks", 0)
        flags.setdefault("fallbacks", cpu_fallbacks if device == "cpu" else 0)
        assert_compiles(fn, *first, then=later, **flags)

    @parametrize("build, flags", CASES_WITH_BAD_CALLS)
    def test_rejects_what_eager_does(self, device, build, flags):
        fn, calls = build(device)
        first, *later = [args for args in calls if not rejects(fn, args)]
        assert_compiles(fn, *first, then=later, **flags)
        bad = [args for args in calls if rejects(fn, args)]
        assert bad
        if device == "cpu":  # test_bad_input.py trips the GPU's assertion, in a process of its own.
            compiled = torch.compile(fn, backend="flyback", fullgraph=True)
            for args in bad:
                with pytest.raises(IndexError):
                    compiled(*args)
            assert_close(compiled(*first), fn(*first))


instantiate_device_type_tests(TestHardCases, globals())
