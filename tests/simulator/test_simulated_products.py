"""Hopper's matrix product gives float64's values, in each of its forms."""

import pytest
import torch
import torch.nn.functional as F
from simulated import check, randn
from templates import BF16, E4M3, E5M2, F16, F32
from test_product_template import by_groups, ends_of, exactly_scaled, fused, scaled, swiglu

slow = pytest.mark.slow


def transposed(*matrices):
    a, at, b, bt = (matrices[k::4] for k in range(4))
    return a[0] @ b[0], a[1] @ bt[0].t(), at[0].t() @ b[1], at[1].t() @ bt[1].t()


def empty(*shapes):
    return [torch.empty(shape, dtype=BF16) for shape in shapes]


@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [
        ((136, 200, 264), BF16),
        pytest.param((8, 8, 8), F16, marks=slow),
        pytest.param((24, 1032, 1032), F16, marks=slow),
        pytest.param((1000, 1512, 200), F16, marks=slow),
    ],
)
def test_either_operand_transposed(sizes, dtype):
    m, n, k = sizes
    check(transposed, randn(*[(m, k), (k, m), (k, n), (n, k)] * 2, dtype=dtype), launches=4, most_clusters=2)


@pytest.mark.parametrize(
    "sizes", [(150, 136, 136), *(pytest.param(it, marks=slow) for it in [(3, 48, 32), (61, 1032, 1024)])]
)
@pytest.mark.parametrize("name", fused(0, 0, 0))
def test_fused_neighbours(name, sizes):
    fn, shapes, launches, words = fused(*sizes)[name]
    arguments = [x / sizes[2] ** 0.25 for x in randn(*shapes)]
    check(fn, arguments, words=words, launches=launches, ulps=4, most_clusters=2)


def test_few_rows_split_the_depth():
    check(F.linear, randn((5, 2056), (48, 2056), (48,), dtype=F16), words="depth split")


def test_batches():
    fn = lambda a, b, one: (a @ b.mT, torch.bmm(one.expand(len(b), -1, -1), b.mT))
    check(fn, randn((3, 72, 72), (3, 40, 72), (1, 17, 72)), most_clusters=2)


def test_each_range_of_rows_runs_its_own_kernel():
    calls = [randn((m, k), (n, k), (n,)) for m, n, k in [(65, 48, 80), (2, 16, 16), (64, 32, 512), (769, 32, 32)]]
    simulated = check(lambda x, w, b: F.linear(x, w, b).relu(), *calls, launches=1, dynamic=True, most_clusters=3)
    assert len(set(simulated.schedules)) == 3


@pytest.mark.parametrize(("fn", "weights"), [(F.linear, 1), pytest.param(swiglu, 2, marks=slow)])
def test_a_cluster_shares_b(fn, weights):
    large = empty((2048, 4096), *[(8192, 4096)] * weights)
    small = [x / 4 for x in randn((784, 336), *[(272, 336)] * weights)]
    check(fn, small, words="B shared by 2", ulps=4, compiled_for=large, dynamic=True, most_clusters=2)


def test_infinities_and_nans_stay_in_their_rows_and_columns():
    x, w = randn((20, 200), (72, 200))
    x[3, 199], w[71, 0] = torch.nan, torch.inf
    check(F.linear, [x, w])


@pytest.mark.parametrize("fast", [False, True])
def test_float8(fast):
    (a, b), (bias,) = randn((70, 272), (80, 272), dtype=E4M3), randn((80,))
    rows, columns, one = randn((70, 1), (1, 80), (), dtype=F32)
    arguments = [a.float().to(E5M2), b, one, one + 2] if fast else [a, b, rows, columns, bias]
    check(scaled(fast), arguments, exact=exactly_scaled, words="float8", launches=1, most_clusters=2)


def test_groups_some_of_which_are_empty():
    calls = [[*randn((150, 80), (6, 80, 72)), ends_of(rows)] for rows in ([0, 5, 0, 144, 1, 0], [150, 0, 0, 0, 0, 0])]
    check(torch._grouped_mm, *calls, exact=by_groups, words="grouped", most_clusters=3)


def test_groups_in_float8():
    (a, b), scales = randn((140, 144), (3, 48, 144), dtype=E4M3), randn((140,), (3, 48), dtype=F32)
    check(
        lambda a, b, x, y, ends: torch._scaled_grouped_mm(a, b.mT, x, y, ends, out_dtype=BF16),
        [a, b, *scales, ends_of([131, 0, 9])],
        exact=lambda a, b, x, y, ends: by_groups(a * x[:, None], b.mT * y[:, None], ends),
        words="grouped",
        most_clusters=2,
    )
