import pytest
import torch
import torch.nn.functional as F

import flyback
from flyback.testing import assert_close, instantiate_device_type_tests, instantiate_parametrized_tests, parametrize
from flyback.testing._assert_compiles import counting

ELF_MAGIC = b"\x7fELF"
ELF_MACHINE_CUDA = 190


def mixed(x, w):
    hidden = (x @ w + 1).relu()
    ordered = hidden.sort().values
    return ordered.softmax(-1)


class TestExplain:
    def test_lists_kernels_library_calls_and_fallbacks(self, device):
        report = flyback.explain(mixed, torch.randn(4, 8, device=device), torch.randn(8, 16, device=device))
        first, second = report.kernels
        assert {"aten.add.Tensor", "aten.relu.default"} <= set(first.ops)
        assert "aten._softmax.default" in second.ops
        assert [call.op for call in report.library_calls] == ["aten.mm.default"]
        (fallback,) = report.fallbacks
        assert (fallback.op, fallback.reason) == ("aten.sort.default", "it has no lowering")
        text = str(report)
        for kernel in report.kernels:
            assert kernel.name in kernel.source
            assert kernel.binary.startswith(ELF_MAGIC)
            assert f"{kernel.name}: {kernel.schedule}" in text
        assert "test_explain.py" in text
        assert "ordered = hidden.sort().values" in text

    def test_says_why_kernels_were_not_fused(self, device):
        report = flyback.explain(lambda x: x.softmax(0).softmax(1), torch.randn(300, 200, device=device))
        refusals = [refusal for kernel in report.kernels for refusal in kernel.refusals]
        assert refusals
        assert refusals[0] in str(report)

    def test_runs_once_over_every_graph(self, device):
        def fn(x, *, scale):
            x.add_(1)
            torch._dynamo.graph_break()
            return x.sum() * scale

        x = torch.zeros(5, device=device)
        report = flyback.explain(fn, x, scale=2)
        assert (report.graphs, len(report.kernels)) == (2, 2)
        assert x.tolist() == [1.0] * 5


instantiate_device_type_tests(TestExplain, globals())


@instantiate_parametrized_tests
class TestTargets:
    @parametrize("target", ["sm_80", "sm_90", "sm_100", "sm_120"])
    def test_builds_for_a_gpu_without_one(self, target):
        if torch.version.cuda is None:
            pytest.skip("this build of PyTorch brings no NVRTC")
        results = []
        x, w = torch.randn(400, 64, dtype=torch.bfloat16), torch.randn(64, 64, dtype=torch.bfloat16)
        with counting() as counts:
            report = flyback.explain(lambda: results.append(F.layer_norm(x @ w, [64]).tanh()), target=target)
        (kernel,) = report.kernels
        assert "__global__" in kernel.source
        assert kernel.binary.startswith(ELF_MAGIC)
        assert int.from_bytes(kernel.binary[18:20], "little") == ELF_MACHINE_CUDA
        assert target.encode() in kernel.binary
        assert (len(report.library_calls), report.fallbacks, counts.kernel_launches) == (1, [], 0)
        assert_close(results, [F.layer_norm(x @ w, [64]).tanh()])

    @parametrize("target", ["sm_70", "tpu", ""])
    def test_bad_target(self, target):
        with pytest.raises(flyback.InputError, match="sm_90"):
            flyback.explain(lambda: None, target=target)


def test_builds_for_each_instruction_set():
    targets = ["cpu-portable", "cpu-avx2", "cpu-avx512"]
    reports = [flyback.explain(lambda x: x.exp() + 1, torch.randn(100), target=target) for target in targets]
    assert len({report.kernels[0].binary for report in reports}) == 3


def test_takes_modules_and_compiled_callables():
    module, x = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh()), torch.randn(2, 4)
    for fn in (module, module.forward, torch.compile(module), torch.compile(lambda x: module(x) + 1)):
        report = flyback.explain(fn, x)
        assert [call.op for call in report.library_calls] == ["aten.addmm.default"]


def test_leaves_compiled_functions_alone():
    traced_inputs = []

    def users_backend(gm, example_inputs):
        traced_inputs.append(len(example_inputs))
        return gm.forward

    def fn(x):
        x = x + 1
        torch._dynamo.graph_break()
        return x * 2

    flyback.explain(fn, torch.ones(7))
    compiled = torch.compile(fn, backend=users_backend)
    compiled(torch.ones(3))
    assert traced_inputs == [1, 1], "a size that only explain saw made the graph dynamic"
    for _ in range(torch._dynamo.config.recompile_limit + 1):
        assert flyback.explain(fn, torch.ones(7)).graphs == 2
    compiled(torch.ones(3))
    assert len(traced_inputs) == 2, "the user's code was dropped"
    compiled(torch.ones(3, dtype=torch.float64))
    assert len(traced_inputs) == 4, "explain used up the recompile limit"


def test_raises_flybacks_own_errors():
    with pytest.raises(flyback.FallbackError, match=r"aten\.sort"):
        flyback.explain(mixed, torch.randn(4, 8), torch.randn(8, 16), options={"fallback": "error"})
