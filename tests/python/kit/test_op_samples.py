import unittest

import pytest
import torch
from kit_support import instantiated, names, on_cpu, run, run_to_success

from flyback.testing import OpInfo, SampleInput, instantiate_parametrized_tests, ops, parametrize


def samples(op, device, dtype, requires_grad, **kwargs):
    for size in (2, 3, 4):
        yield SampleInput(torch.rand(size, 5, device=device, dtype=dtype), torch.ones(5, dtype=torch.int8), alpha=2)


ADD = OpInfo("add", dtypes=[torch.float32], sample_inputs_func=samples)


def run_body(body, op=ADD):
    class TestFoo(unittest.TestCase):
        @ops([op])
        def test_bar(self, device, dtype, op):
            body(self, op.sample_inputs(device, dtype))

    return run(on_cpu(TestFoo))


def in_a_loop(test, samples):
    for sample in samples:
        assert len(sample.input) != 3


def from_a_list(test, samples):
    in_a_loop(test, list(samples))


def in_subtests(test, samples):
    for sample in samples:
        with test.subTest():
            assert len(sample.input) != 3


@instantiate_parametrized_tests
class TestFailure:
    @parametrize("body", [in_a_loop, from_a_list, in_subtests], name_fn=lambda body: body.__name__)
    def test_names_the_sample(self, body):
        [(_, text)] = run_body(body).failures
        assert "sample at index 1 of add: input=Tensor(shape=(3, 5), dtype=float32" in text
        assert "args=(Tensor(shape=(5,), dtype=int8, device=cpu)), kwargs={'alpha': 2}" in text
        assert "FLYBACK_TEST_SAMPLE=1 " in text


def test_a_failure_after_the_loop_blames_no_sample():
    def body(test, samples):
        for sample in samples:
            assert sample.args
        raise AssertionError

    [(_, text)] = run_body(body).failures
    assert "FLYBACK_TEST_SAMPLE" not in text


def test_a_sample_alone_has_the_same_values(monkeypatch):
    seen = []

    def body(test, samples):
        seen.extend((sample.input.tolist(), torch.rand(9).tolist()) for sample in samples)

    def borrowed(op, device, dtype, requires_grad):
        return reversed(list(ADD.sample_inputs(device, dtype)))

    for op in (ADD, OpInfo("sub", dtypes=ADD.dtypes, sample_inputs_func=borrowed)):
        seen.clear()
        for index in ("", "2"):
            monkeypatch.setenv("FLYBACK_TEST_SAMPLE", index)
            assert run_body(body, op).wasSuccessful()
        assert seen[3:] == [seen[2]]
        assert seen[0][0][0] != seen[1][0][0]


def test_a_rerun_of_no_sample_does_not_pass(monkeypatch):
    for index, complaint in [("3", "no sample at that index"), ("first", "must be a sample's index")]:
        monkeypatch.setenv("FLYBACK_TEST_SAMPLE", index)
        [(_, text)] = run_body(in_a_loop).errors
        assert complaint in text


def test_only_supported_pairs_are_made():
    relu = OpInfo(
        "nn.functional.relu",
        variant_test_name="fast",
        dtypes=[torch.float32, torch.int8],
        dtypesIfCUDA=[torch.float16],
        sample_inputs_func=samples,
        decorators=[unittest.skip("of this op")],
    )

    class TestFoo(unittest.TestCase):
        @ops([ADD, relu], allowed_dtypes=[torch.float32, torch.float16])
        def test_bar(self, device, dtype, op):
            for sample in op.sample_inputs(device, dtype):
                assert torch.equal(op(sample.input, *sample.args, **sample.kwargs), sample.input + 2)

    scope = instantiated(TestFoo)
    assert names(scope["TestFooCPU"]) == ["test_bar_add_cpu_float32", "test_bar_nn_functional_relu_fast_cpu_float32"]
    assert names(scope["TestFooCUDA"]) == ["test_bar_add_cuda_float32", "test_bar_nn_functional_relu_fast_cuda_float16"]
    assert len(run_to_success(scope["TestFooCPU"]).skipped) == 1


def test_bad_descriptions():
    with pytest.raises(ValueError, match="needs op="):
        OpInfo("no_such_op", dtypes=[torch.float32], sample_inputs_func=samples)
    with pytest.raises(ValueError, match="one or more dtypes"):
        OpInfo("add", dtypes=[], sample_inputs_func=samples)
    with pytest.raises(TypeError, match="not both"):
        SampleInput(1, 2, kwargs={"alpha": 3})
    with pytest.raises(TypeError, match="must be a tuple"):
        SampleInput(1, args=torch.ones(2))
    with pytest.raises(TypeError, match="sample 0 of add is a Tensor"):
        next(OpInfo("add", dtypes=ADD.dtypes, sample_inputs_func=lambda *_: [torch.ones(1)]).sample_inputs("cpu", None))
