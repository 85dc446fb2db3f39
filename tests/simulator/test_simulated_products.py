"""Hopper's matrix product gives float64's values, in each of its forms."""

import pytest
from simulated import check
from templates import BF16
from templates import randn as randn_on
from test_product_template import fused


def randn(*shapes, dtype=BF16):
    return randn_on(*shapes, dtype=dtype, device="cpu")


def test_either_operand_transposed():
    def fn(*matrices):
        a, at, b, bt = (matrices[k::4] for k in range(4))
        return a[0] @ b[0], a[1] @ bt[0].t(), at[0].t() @ b[1], at[1].t() @ bt[1].t()

    m, n, k = 136, 200, 264
    check(fn, randn(*[(m, k), (k, m), (k, n), (n, k)] * 2), launches=4, most_clusters=2)


@pytest.mark.parametrize("name", fused(0, 0, 0))
def test_fused_neighbours(name):
    fn, shapes, launches, words = fused(150, 136, 136)[name]
    check(fn, [x / 136**0.25 for x in randn(*shapes)], words=words, launches=launches, ulps=4, most_clusters=2)
