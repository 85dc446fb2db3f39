"""The comparison with eager must itself be able to fail."""

import dataclasses

import pytest
import torch

import flyback
from flyback.testing import assert_compiles, instantiate_device_type_tests, parametrize
from flyback.testing._assert_compiles import Comparison


def write_past_the_end(x):
    x.as_strided((1,), (1,), x.storage_offset() + x.numel()).zero_()
    return x * 1


def slightly_off(gm, inputs):
    return lambda *args: [output + 0.25 for output in gm(*args)]


@dataclasses.dataclass
class Box:
    content: object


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

    @parametrize("wrap", [Box, lambda x: [Box({"x": x})], lambda x: x.cpu().numpy()])
    def test_results_in_objects_are_compared(self, device, wrap):
        x = torch.randn(8, device=device)
        assert_compiles(lambda x: wrap(x * 2), x, fallbacks=None)
        with pytest.raises(AssertionError, match="RMS error"):
            Comparison(lambda x: wrap(x * 2), backend=slightly_off).run(x)

    def test_arguments_that_share_memory_do_not_widen_the_allowance(self, device):
        def fn(a, b):
            a.add_(5)
            return b * 2

        x = torch.randn(8, device=device)
        with pytest.raises(AssertionError, match="RMS error"):
            Comparison(fn, backend=slightly_off).run(x, x[1:])

    def test_a_method_runs_on_copies_of_its_module(self, device):
        norm = torch.nn.BatchNorm1d(2, device=device)
        assert_compiles(norm.forward, torch.randn(4, 2, device=device), fallbacks=None)
        assert norm.num_batches_tracked == 0

    def test_gradients_need_something_to_be_taken_for(self, device):
        weight = torch.ones(2, device=device, requires_grad=True)
        with pytest.raises(flyback.InputError, match="no argument requires a gradient"):
            assert_compiles(lambda x: x * weight, torch.ones(2, device=device), grad=True)


instantiate_device_type_tests(TestContract, globals())
