"""Functions that reach each form of generated Triton, at sizes that its interpreter gets through quickly."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


class Case(NamedTuple):
    fn: Any
    shapes: list
    dtype: torch.dtype
    words: str  # of some kernel's schedule or source, for an H100
    exact: bool = False

    def arguments(self, device="cpu"):
        generator = torch.Generator().manual_seed(0)
        return tuple(torch.randn(shape, generator=generator).to(device, self.dtype) for shape in self.shapes)


def places(x, count):
    """Indices from -count to count - 1."""
    return (x * 100).long() % (2 * count) - count


def special_values(x):
    x = torch.where(x > 1, torch.nan, torch.where(x < -1, -torch.inf, torch.where(x.abs() < 0.3, -0.0, x)))
    return -x, x.maximum(x.flip(0)), x.signbit(), x * 1e-42, x.bool(), x / x.roll(1)


def integers(x):
    n = (x * 1000).long()
    narrow = n.to(torch.int8) * 37
    return n * 3_000_000_019, n // -7, n % -7, narrow, narrow.to(torch.uint8) >> 1, ~n << (n % 63), ~(n > 0) ^ (n < 9)


def extremes(dim):
    def fn(x):
        x = torch.where(x > 3.2, torch.nan, x.round() + 0.0)
        return x.amax(dim), x.argmax(dim), x.argmin(dim)

    return fn


def masked_softmax(x):
    return x.masked_fill(x < 1, -torch.inf).softmax(-1), x.masked_fill(x[:, :1] < 0, -torch.inf).log_softmax(-1)


def rope(q, cos):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat((-b, a), -1)


def scatters(x, source):
    at, whole = places(source, 6), (source * 9).round()
    return x.round().index_put((at[:, 0],), whole, accumulate=True), x.int().scatter_reduce(
        0, at % 6, whole.int(), "amax"
    )


def scans(x):
    return (x > 0).cumsum(1), x.sign().cumprod(1), x.logcumsumexp(1)


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def kept_product(x, w, residual):
    product = x.t() @ w
    return product, (product.view(10, 7, 72) + residual).permute(2, 0, 1).contiguous()


def unlike_parts(a, b, c, d, empty):
    return a + 1, b.sum(1), c.t().contiguous(), d.sum(0), a[:1] * d[0, :1], empty.sum(1)


CASES = {
    "one_point": Case(lambda x: x * 2 + 1, [()], F32, "pointwise, blocks of 1,"),
    "odd_rows": Case(lambda x, b: F.gelu(x + b), [(11, 77), (77,)], BF16, "libdevice.erf"),
    "doubles": Case(lambda x: x * 0.1 + 1e-300, [(201,)], F64, "tl.float64", exact=True),
    "special_values": Case(special_values, [(300,)], F32, "fb.maximum", exact=True),
    "integers": Case(integers, [(300,)], F32, "fb.div"),
    "guarded_loads": Case(rope, [(3, 5, 64), (5, 64)], F16, "other=0.0"),
    "reflected": Case(lambda x: F.pad(x, (16, 16), "reflect").roll(-9, 1), [(2, 512)], F16, "pointwise", exact=True),
    "backwards": Case(lambda x: x[:, 1:-15].flip(1).softmax(1), [(3, 8208)], F16, "fb.minus(step)"),
    "countdown": Case(lambda x: x[4096 - torch.arange(4096, device=x.device)].cumsum(0), [(4112,)], F32, "fb.minus"),
    "tiles": Case(lambda x, y: x + y.mT, [(3, 70, 50), (3, 50, 70)], BF16, "transposed tiles", exact=True),
    "gather": Case(lambda x, at: x[places(at, 9)] * 2, [(9, 40), (13,)], F32, "check_index", exact=True),
    "scatters": Case(scatters, [(6, 5), (40, 5)], F32, "tl.atomic_add"),
    "resident_rows": Case(lambda x, g: F.layer_norm(x, (50,), g, g), [(11, 50), (50,)], F32, "resident"),
    "resident_extremes": Case(extremes(1), [(9, 300)], F32, "fb.argmax_of_rows"),
    "rows_of_two_axes": Case(lambda x: (x.sign().prod(2), x.var((0, 2))), [(6, 5, 14)], F64, "fb.prod_of_rows"),
    "looped_softmax": Case(masked_softmax, [(4, 17_001)], F32, "fb.exp_sum_step"),
    "looped_norm": Case(lambda x: F.layer_norm(x, (17_001,)), [(2, 17_001)], BF16, "fb.welford_step"),
    "looped_extremes": Case(extremes(1), [(3, 9001)], F16, "fb.first_greatest"),
    "split_rows": Case(lambda x: (x.square().sum(), x.argmax()), [(70_001,)], F32, "rows"),
    "columns": Case(lambda x: x.softmax(0), [(40, 50)], BF16, "columns"),
    "looped_columns": Case(extremes(0), [(700, 12)], F64, "looped"),
    "split_columns": Case(lambda x: x.sum(0), [(4099, 72)], BF16, "columns"),
    "short_scans": Case(scans, [(30, 5)], F32, "fb.running_logsumexp"),
    "long_scans": Case(lambda x: ((x > 0).cumsum(1), x.logcumsumexp(1)), [(2, 9001)], F32, "fb.last_of_rows"),
    "round_robin": Case(lambda *xs: [x * 3 for x in xs], [(n,) for n in (500, 384, 512, 401)], BF16, "round-robin"),
    "ranges": Case(unlike_parts, [(1500,), (9, 40), (20, 30), (6, 70), (5, 0)], F32, "by ranges"),
}

PRODUCTS = {
    "linear": Case(lambda x, w, b: F.gelu(F.linear(x, w, b)), [(100, 72), (136, 72), (136,)], BF16, "matmul"),
    "kept_product": Case(kept_product, [(64, 70), (64, 72), (10, 1, 72)], F16, "not aligned"),
    "transposed": Case(lambda x, w: (x.t() @ w).relu(), [(200, 64), (200, 24)], F16, "matmul"),
    "swiglu": Case(swiglu, [(8, 64), (128, 64), (128, 64)], BF16, "matmul"),
    "odd_depth": Case(lambda x, w: (x @ w).tanh(), [(33, 77), (77, 40)], BF16, "not aligned"),
    "odd_start": Case(lambda x, w: (x[:, 1:65] @ w) * 2, [(33, 72), (64, 40)], F16, "not aligned"),
}


class AllAtOnce(torch.nn.Module):
    """For one export, in which the cases may share launches."""

    def __init__(self, cases):
        super().__init__()
        self.cases = cases

    def arguments(self, device="cpu"):
        return tuple(case.arguments(device) for case in self.cases.values())

    def forward(self, *arguments):
        return [case.fn(*own) for case, own in zip(self.cases.values(), arguments, strict=True)]


class Draws(torch.nn.Module):
    def arguments(self, device="cpu"):
        return (torch.ones(40, 33, device=device),)

    def forward(self, x):
        wide = torch.rand(7, dtype=F64, device=x.device) + torch.randn((), dtype=F64, device=x.device)
        return (
            F.dropout(x, 0.25),
            torch.randn_like(x),
            wide,
            *(torch.randint_like(x, n, dtype=torch.long) for n in (9, 2**40)),
        )


BUNDLES = {"generated_kernels": AllAtOnce(CASES), "generated_products": AllAtOnce(PRODUCTS), "generated_draws": Draws()}
