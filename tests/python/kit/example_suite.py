"""What test_runners.py runs in another process. `test_samples` fails on purpose, at its third sample."""

import os
import unittest

import torch

from flyback.testing import OpInfo, SampleInput, instantiate_device_type_tests, ops, parametrize, subtest


def samples(op, device, dtype, requires_grad):
    return (SampleInput(torch.rand(size, device=device, dtype=dtype)) for size in range(1, 5))


if os.environ["EXAMPLE_OP"] == "pytorchs":
    from torch.testing._internal.common_methods_invocations import op_db

    [OP] = [op for op in op_db if op.full_name == "div.floor_rounding"]
else:
    op_db = [OP] = [OpInfo("neg", dtypes=[torch.float32], sample_inputs_func=samples)]

THIRD_SHAPE = list(OP.sample_inputs("cpu", torch.float32))[2].input.shape


class TestExample(unittest.TestCase if os.environ["EXAMPLE_BASE"] == "TestCase" else object):
    @ops([OP], allowed_dtypes=[torch.float32])
    def test_samples(self, device, dtype, op):
        assert op is OP
        for sample in op.sample_inputs(device, dtype):
            with open(os.environ["EXAMPLE_LOG"], "a") as log:
                print(repr(f"{sample.input.tolist()} {sample.args} {torch.rand(3).tolist()}"), file=log)
            assert sample.input.shape != THIRD_SHAPE

    @parametrize("x", [subtest(0, decorators=[unittest.expectedFailure]), subtest(1, decorators=[unittest.skip("")])])
    def test_decorated(self, device, x):
        raise AssertionError

    def test_each_entry_gets_its_supported_dtypes(self, device):
        class TestAll:
            @ops(op_db)
            def test_entry(self, device, dtype, op):
                raise AssertionError

        scope = {}
        instantiate_device_type_tests(TestAll, scope)
        for cls in scope.values():
            made = [name for name in vars(cls) if name.startswith("test_entry_")]
            assert len(made) == sum(len(op.supported_dtypes(cls.device_type)) for op in op_db)


instantiate_device_type_tests(TestExample, globals())
