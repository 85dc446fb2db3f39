"""Attention gives the same values whether it reads a mask or has worked out what the mask holds."""

import pytest
from simulated import check
from test_attention_template import SPELT_OUT, ULPS, heads, spelt_out


@pytest.mark.parametrize(
    "name", [it if it == "packed" else pytest.param(it, marks=pytest.mark.slow) for it in SPELT_OUT]
)
def test_masks_that_positions_settle(name):
    check(spelt_out(name), heads(1, 136, 136, 64, 1, 1, device="cpu"), words=SPELT_OUT[name][1], ulps=ULPS, seeds=1)
