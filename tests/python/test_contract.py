"""The comparison with eager must itself be able to fail."""

import pytest
import torch
from contract import Comparison


def write_past_the_end(x):
    x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
    return x * 1


@pytest.mark.parametrize(
    ("wrong", "complaint"),
    [
        (lambda x: x * 1.00001, "RMS error"),
        (lambda x: x / (x != x[0, 0]), "NaN or infinity"),
        (lambda x: x.t().contiguous().t(), "strides"),
        (lambda x: x, "alias"),
        (lambda x: x.neg_().neg(), "input 0"),
        (write_past_the_end, "around an input"),
    ],
)
def test_wrong_results_are_caught(wrong, complaint):
    comparison = Comparison(lambda x: x * 1)
    comparison.compiled = wrong
    with pytest.raises(AssertionError, match=complaint):
        comparison.run(torch.randn(5, 6)[:4])
