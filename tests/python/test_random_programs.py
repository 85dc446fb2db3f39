"""Random programs against eager. To repeat one: pytest -m "" -k "test_many_random_programs and seed123-"."""

import pytest
import torch
from contract import aliasing, assert_no_stray_writes
from random_programs import random_program

import flyback


def compare(program, device, backend):
    torch.compiler.reset()
    eager = program.function()
    compiled = torch.compile(program.function(), backend=backend, fullgraph=True, dynamic=program.dynamic)
    for call in program.calls:
        eager_inputs, inputs = program.inputs(call, device), program.inputs(call, device)
        expected, got = eager_inputs + eager(*eager_inputs), inputs + compiled(*inputs)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert aliasing(got) == aliasing(expected)
        assert_no_stray_writes(inputs, eager_inputs)


def check_seed(seed, device):
    program = random_program(seed)
    print(program)  # pytest shows it on a failure
    try:
        compare(program, device, "flyback")
    except Exception:
        try:
            compare(program, device, "aot_eager")
        except Exception as error:
            pytest.skip(f"PyTorch's own tracing fails on this program: {type(error).__name__}")
        raise


def seeds(*bounds):
    return pytest.mark.parametrize("seed", range(*bounds), ids="seed{}-".format)


@seeds(24)
def test_random_programs(seed, device):
    check_seed(seed, device)


@pytest.mark.slow
@seeds(24, 1000)
def test_many_random_programs(seed, device):
    check_seed(seed, device)


@pytest.mark.slow
@seeds(1000, 1100)
def test_random_programs_build_for_a_gpu(seed):
    program = random_program(seed)
    print(program)
    report = flyback.explain(program.function(), *program.inputs(program.calls[0], "cpu"), target="sm_90")
    assert all(kernel.binary for kernel in report.kernels)
