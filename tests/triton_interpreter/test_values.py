"""Generated Triton gives eager's values, and is in the form that was meant."""

import ast

import pytest
import torch
import torch.fx.experimental._config as shapes_config
import torch.nn.functional as F
from generated_cases import BF16, CASES, F16, F32, F64, PRODUCTS, Draws

import flyback
from flyback import _triton
from flyback.testing._assert_compiles import Comparison

TRITON = {"codegen": "triton", "fallback": "error"}


def checked(fn, *calls, **settings):
    """The kernels, which must all be in Triton."""
    comparison = Comparison(fn, options=TRITON, **settings)
    for arguments in calls:
        comparison.run(*arguments)
    kernels = comparison.report.kernels
    assert {kernel.language for kernel in kernels} == {"Triton"}
    return kernels


def explained(fn, *arguments, target="sm_90"):
    return flyback.explain(fn, *arguments, target=target, options=TRITON)


@pytest.mark.parametrize("name", CASES | PRODUCTS)
def test_each_form_gives_eagers_values(name, device):
    case = (CASES | PRODUCTS)[name]
    kernels = checked(case.fn, case.arguments(device), exact=case.exact)
    texts = [kernel.source.partition("import triton")[2] for kernel in kernels]  # the heading quotes the case itself
    assert any(case.words in text for text in texts), texts


def test_sizes_that_change(device):
    def fn(x, w, g):
        return F.layer_norm(x, g.shape, g), (x @ w).relu(), x.t().contiguous(), x.view(-1)[3:] * x.shape[0]

    def call(m, k, n):
        return [torch.randn(shape, device=device, dtype=BF16) for shape in ((m, k), (k, n), (k,))]

    kernels = checked(fn, call(19, 48, 32), call(70, 208, 80), call(3, 16, 16), dynamic=True)
    assert any("TMA" in kernel.schedule for kernel in kernels) == (_triton.descriptor_api() is not None)


def test_a_combos_parts_shrink_to_one_element_and_to_none(device):
    def call(a, b, c):
        return torch.randn(a, device=device), torch.randn(b + 1, device=device)[1:], torch.randn(c, 12, device=device)

    calls = [call(*sizes) for sizes in [(50, 34, 18), (1, 701, 9), (0, 40, 1), (900, 0, 0)]]
    with shapes_config.patch(backed_size_oblivious=True):  # or Dynamo would compile anew for sizes 0 and 1
        kernels = checked(lambda a, b, c: (a * 3, b * 3, c.sum(1)), *calls, dynamic=True)
    assert [kernel.schedule[:7] for kernel in kernels] == ["3 parts"]


def test_parts_whose_sizes_equal_one(device):
    def fn(a, b, c):
        return a + 1, b + 1, c.sum(1)

    arguments = [torch.randn(1, 48, device=device)[:, :n] for n in (30, 20, 40)]
    for x in arguments:
        torch._dynamo.mark_dynamic(x, 0)
    with shapes_config.patch(backed_size_oblivious=True):
        got = torch.compile(fn, backend="flyback", options=TRITON)(*arguments)
    torch.testing.assert_close(got, fn(*arguments))


def test_indices_of_64_bits(device):
    def fn(x, at):
        return x + 1, x.sum(1), x.sum(0), x[at], x.t().cumsum(1)

    x = torch.empty_strided((3, 40), (2**30 + 5, 1), dtype=torch.int8, device=device)
    x.copy_(torch.randint(-99, 99, x.shape))
    at = torch.tensor([2, -1, 0], device=device)
    for dynamic in (False, True):
        got = torch.compile(fn, backend="flyback", options=TRITON, dynamic=dynamic)(x, at)
        torch.testing.assert_close(got, fn(x, at))


def test_a_product_whose_rows_depend_on_data(device):
    x, w = (torch.randn(shape, device=device, dtype=F16) for shape in ((70, 64), (64, 72)))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        comparison = Comparison(lambda x, w, kept: (x[kept] @ w).relu(), options={"codegen": "triton"})
        for kept in (x[:, 0] > 0, x[:, 0] > 9):
            comparison.run(x, w, kept)
    assert any("matmul" in kernel.schedule for kernel in comparison.report.kernels)


def test_numbers_in_cpu_tensors_are_passed_by_value(device):
    if device == "cpu":
        pytest.skip("with no GPU, every tensor is taken to be on it")
    dtypes = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, F16, BF16, F32, F64]
    numbers = [torch.tensor(-(2**40) - 3 if dtype == torch.int64 else -1.7).to(dtype) for dtype in dtypes]
    x = torch.randn(9, dtype=F64, device=device)
    checked(lambda x, *numbers: [x + number for number in numbers], [x, *numbers], exact=True)


def test_a_combo_is_split_at_the_limit_on_parameters(device):
    x = torch.randn(sum(range(2, 182)), device=device)
    assert len(checked(lambda x: torch._foreach_neg(x.split(list(range(2, 182)))), [x], exact=True)) == 2


def test_a_tensor_is_read_before_it_is_overwritten(device):
    def fn(x, y):
        total = x + y.t()
        x.mul_(2)
        return total

    (kernel,) = checked(fn, [torch.randn(70, 50, device=device), torch.randn(50, 70, device=device)], exact=True)
    assert "tl.debug_barrier()" in kernel.source


def test_gradients(device):
    model = torch.nn.Sequential(
        torch.nn.Embedding(30, 16), torch.nn.Linear(16, 24), torch.nn.GELU(), torch.nn.LayerNorm(24)
    ).to(device)
    checked(model, [torch.randint(30, (3, 11), device=device)], grad=True)


def test_a_bad_index_is_refused(device):
    if device == "cuda":
        pytest.skip("the assertion would end all work on the GPU")
    with pytest.raises(Exception, match="index out of range"):
        torch.compile(lambda x, at: x[at], backend="flyback", options=TRITON)(torch.ones(9), torch.tensor([0, 9]))


def test_draws_have_their_distributions_and_offsets_of_their_own(device):
    """That they have eager's very bits shows only on a GPU, where the tests of random numbers take --codegen."""

    def fn(x):
        return torch.rand_like(x), torch.rand_like(x[1:]), *Draws()(x)

    first, second, dropped, normal, _, small, large = torch.compile(fn, backend="flyback", options=TRITON)(
        torch.ones(40, 33, device=device)
    )
    assert len(torch.cat([first, second]).unique()) > 0.99 * 79 * 33
    found = [first.mean(), second.var(), (dropped == 0).float().mean(), normal.std(), large.double().mean() / 2**40]
    assert [float(x) for x in found] == pytest.approx([0.5, 1 / 12, 0.25, 1, 0.5], rel=0.15)
    assert small.unique().tolist() == list(range(9))


def test_the_text_names_its_ops_and_lines_and_imports_its_helpers():
    def normalise(x):
        return (x - x.amax(1, keepdim=True)).exp()

    (kernel,) = explained(normalise, torch.ones(5, 9)).kernels
    assert kernel.name == "fused_amax_sub_exp"
    assert "return (x - x.amax(1, keepdim=True)).exp()" in kernel.source
    assert "from flyback.triton import helpers as fb" in kernel.source
    assert [node.name for node in ast.parse(kernel.source).body if isinstance(node, ast.FunctionDef)] == [kernel.name]


def test_what_triton_cannot_express_goes_to_cuda_with_its_reason():
    def fn(x, at):
        return x.scatter_reduce(0, at, x, "prod"), x.scatter_reduce(0, at, x, "amax").sum()

    report = explained(fn, torch.ones(9), torch.zeros(9, dtype=torch.long))
    assert {kernel.language for kernel in report.kernels} == {"CUDA", "Triton"}
    assert "in CUDA, since Triton has no atomic product" in str(report)
    assert "Triton's atomic extremes lose a NaN" in str(report)


def test_products_that_stay_with_the_library():
    def products(dtype, fn):
        report = explained(fn, torch.ones(16, 16, dtype=dtype))
        return len(report.library_calls), sum("matmul" in kernel.schedule for kernel in report.kernels)

    assert products(BF16, lambda x: (x @ x).relu()) == (0, 1)
    for dtype, fn in [
        (torch.float32, lambda x: (x @ x).relu()),
        (BF16, lambda x: (x @ x).softmax(1)),
        (BF16, lambda x: (x @ x)[1:] + 1),
        (BF16, lambda x: x.copy_((x @ x).relu())),
    ]:
        assert products(dtype, fn) == (1, 0)


def test_a_gpu_with_no_tma_gets_plain_loads():
    case = PRODUCTS["linear"]
    (kernel,) = explained(case.fn, *case.arguments(), target="sm_86").kernels
    assert kernel.schedule.endswith("plain loads")
