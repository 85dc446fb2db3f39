"""Random programs against eager. To repeat one: pytest -m "" -k "random_programs and seed123-"."""

import pytest
import torch
from contract import aliasing, assert_no_stray_writes, check, significant_strides
from random_programs import random_program

import flyback

pytestmark = pytest.mark.usefixtures("data_dependent_sizes")


def compare(program, device, backend):
    torch.compiler.reset()
    eager = program.function()
    compiled = torch.compile(program.function(), backend=backend, fullgraph=True, dynamic=program.dynamic)
    for call in program.calls:
        eager_inputs, inputs = program.inputs(call, device), program.inputs(call, device)
        expected, got = eager_inputs + eager(*eager_inputs), inputs + compiled(*inputs)
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
        assert list(map(significant_strides, got)) == list(map(significant_strides, expected))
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


def test_a_running_sum_through_a_reshape(device):
    check(lambda x: x.t().reshape(-1).cumsum(0), (torch.randn(6, 35, device=device),))


def test_a_long_chain_of_reshapes_and_transposes(device):
    def shuffle(x):
        for rows in (6, 10, 14) * 10:
            x = (x.reshape(rows, -1).t() + 1).reshape(-1)
        return x

    check(shuffle, (torch.randn(210, device=device),), exact=True)


def test_an_empty_reduction_checks_no_divisor(device):
    def remainders(x):
        kept = x[x > 3]
        return (kept % kept.numel()).sum()

    calls = [(torch.arange(9, device=device) - shift,) for shift in (0, 20)]
    check(remainders, *calls, fallbacks=None)


def test_several_elements_of_a_cpu_tensor_as_scalars(device):
    check(lambda x, c: x * c[1] + c[3], (torch.randn(9, device=device), torch.randn(4)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_no_half_precision_value_exceeds_its_maximum(dtype, device):
    def shifted(x):
        y = x * 1.37 + 3
        return y - y.amax(-1, keepdim=True), y.min(-1, keepdim=True)[0] - y.view(8, 5, 8).flatten(1)

    x = (torch.randn(8, 40, device=device) * 8000).to(dtype)
    for result in torch.compile(shifted, backend="flyback")(x):
        assert (result.amax(-1) == 0).all()
