"""A fixed slice of the random programs, and the faults that long runs of run_random_programs.py have found."""

import pytest
import run_random_programs
import torch
from random_programs import random_program
from random_verdicts import judge

import flyback
from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests, parametrize

SEEDS = range(32)


class TestRandomPrograms:
    @parametrize("seed", SEEDS)
    def test_matches_eager(self, device, seed):
        result = judge(seed, device)
        repeat = run_random_programs.how_to_repeat(seed, torch.device(device).type)
        assert result["verdict"] == "passed", f"{result['detail']}\n{random_program(seed)}\nTo repeat: {repeat}"

    def test_a_running_sum_through_a_reshape(self, device):
        assert_compiles(lambda x: x.t().reshape(-1).cumsum(0), torch.randn(6, 35, device=device))

    def test_a_filled_tensor_keeps_its_order_in_memory(self, device):
        def fn(x, index):
            return x.index_fill(1, index, 3), x.index_fill_(0, index, x[0, 0].clone()).abs()

        assert_compiles(fn, torch.randn(6, 16, device=device)[:, ::2].t(), torch.tensor([0, 2], device=device))

    def test_a_long_chain_of_reshapes_and_transposes(self, device):
        def shuffle(x):
            for rows in (6, 10, 14) * 10:
                x = (x.reshape(rows, -1).t() + 1).reshape(-1)
            return x

        assert_compiles(shuffle, torch.randn(210, device=device), exact=True)

    def test_an_empty_reduction_checks_no_divisor(self, device):
        def remainders(x):
            kept = x[x > 3]
            return (kept % kept.numel()).sum()

        x = torch.arange(9, device=device)
        with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
            assert_compiles(remainders, x, then=[(x - 20,)], fallbacks=None)

    def test_several_elements_of_a_cpu_tensor_as_scalars(self, device):
        assert_compiles(lambda x, c: x * c[1] + c[3], torch.randn(9, device=device), torch.randn(4))

    @dtypes(torch.bfloat16, torch.float16)
    def test_no_half_precision_value_exceeds_its_maximum(self, device, dtype):
        def shifted(x):
            y = x * 1.37 + 3
            return y - y.amax(-1, keepdim=True), y.min(-1, keepdim=True)[0] - y.view(8, 5, 8).flatten(1)

        x = (torch.randn(8, 40, device=device) * 8000).to(dtype)
        for result in torch.compile(shifted, backend="flyback")(x):
            assert (result.amax(-1) == 0).all()


instantiate_device_type_tests(TestRandomPrograms, globals())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(1000, 1100))
def test_random_programs_build_for_a_gpu(seed):
    program = random_program(seed)
    print(program)
    with torch._dynamo.config.patch(capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True):
        report = flyback.explain(program.function(), *program.inputs(program.calls[0], "cpu"), target="sm_90")
    assert all(kernel.binary for kernel in report.kernels)


def test_the_slice_has_every_kind_of_input():
    programs = [random_program(seed) for seed in SEEDS]
    inputs = [x for program in programs for call in program.calls for x in program.inputs(call, "cpu")]
    assert {program.dynamic for program in programs} == {False, True, None}
    assert {x.dtype for x in inputs} >= {torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool}
    assert {size for x in inputs for size in x.shape} >= {0, 1, 17}
    assert any(x.storage_offset() % 2 for x in inputs)
    assert any(x.isnan().any() for x in inputs)
    assert any(x.isinf().any() for x in inputs)


def test_a_wrong_backend_is_not_excused():
    def off_by_one(gm, example_inputs):
        return lambda *args: [~x if x.dtype == torch.bool else x + 1 for x in gm(*args)]

    result = judge(0, "cpu", backend=off_by_one)
    assert result["verdict"] == "failed"
    assert "call 0, values" in result["detail"]
