"""The comparison with eager must itself be able to fail."""

import pytest
import torch

from flyback.testing import instantiate_device_type_tests, parametrize
from flyback.testing._assert_compiles import Comparison


def write_past_the_end(x):
    x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
    return x * 1


class TestContract:
    @parametrize(
        "wrong,complaint",
        [
            (lambda x: x * 1.00001, "RMS error"),
            (lambda x: x / (x != x[0, 0]), "it is -?inf"),
            (lambda x: x.t().contiguous().t(), "strides"),
            (lambda x: x, "alias"),
            (lambda x: x.neg_().neg(), "input: the RMS error"),
            (write_past_the_end, "around an input"),
        ],
    )
    def test_wrong_results_are_caught(self, device, wrong, complaint):
        comparison = Comparison(lambda x: x * 1, backend=lambda gm, inputs: lambda x: [wrong(x)])
        with pytest.raises(AssertionError, match=complaint):
            comparison.run(torch.randn(5, 6, device=device)[:4])


instantiate_device_type_tests(TestContract, globals())
