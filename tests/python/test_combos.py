"""Independent kernels share a launch."""

import copy

import pytest
import torch
from counts import SOME

import flyback
from flyback.testing import assert_compiles, instantiate_device_type_tests, parametrize


def tensors(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]


def unlike(a, b, c, d):
    return a + 1, b.sum(1), c.t().contiguous(), d.softmax(0)


def scaled(*xs):
    return [x * 3 for x in xs]


UNLIKE_SHAPES = [(70001,), (7, 300), (64, 40), (50, 33)]


def gpu_kernels(fn, *args):
    return flyback.explain(fn, *args, target=None if args[0].is_cuda else "sm_90").kernels


class TestCombos:
    def test_unlike_kernels(self, device):
        assert_compiles(unlike, *tensors(device, *UNLIKE_SHAPES), kernels=1)

    def test_parts_that_differ_in_sizes_and_strides(self, device):
        def fn(*xs):
            return [(x[1:, 2:] * 2, x.t().contiguous()) for x in xs[:5]], [x.amax(1) for x in xs[5:]]

        shapes = [(8 * k, 16 * k + 8) for k in range(1, 6)] + [(3 * k, 24 * k) for k in range(1, 6)]
        assert_compiles(fn, *tensors(device, *shapes), kernels=1, exact=True)

    @parametrize("lengths", [(8192, 8000, 7000, 8191), (1, 0, 2, 300001, 17, 4096)], name_fn=lambda sizes: sizes[0])
    def test_ones_empty_parts_and_mixed_alignment(self, device, lengths):
        def call(shifted):
            whole = tensors(device, *[length + 1 for length in lengths], dtype=torch.bfloat16)
            return [x[1:] if k in shifted else x[:-1] for k, x in enumerate(whole)]

        assert_compiles(scaled, *call({2}), then=[call({0, 3}), call(set())], kernels=1, exact=True)

    def test_dynamic_sizes_that_reach_one_and_zero(self, device):
        def fn(a, b, c):
            return a[2:] * 3, b[2:] * 3, c[2:].sum(1)

        sizes = [(50, 34, 18), (3, 70001, 9), (2, 40, 3), (9000, 2, 2), (21, 3, 2)]
        first, *later = [tensors(device, a, b, (c, 12)) for a, b, c in sizes]
        assert_compiles(fn, *first, then=later, kernels=1, dynamic=True)

    def test_more_parts_than_one_launch_has_parameters_for(self, device):
        def fn(x):
            return torch._foreach_neg(x.split(list(range(2, 182))))

        (x,) = tensors(device, sum(range(2, 182)))
        assert len(gpu_kernels(fn, x)) == 2
        assert_compiles(fn, x, kernels=1 if device == "cpu" else 2, exact=True)

    def test_no_part_overwrites_what_another_reads(self, device):
        def fn(x, w, y):
            product = x @ w
            first_row = product[0] + 1
            flipped = y.flip(0) * 2
            y.add_(1)
            return first_row, product.relu(), flipped

        x, w, y = (t.round() for t in tensors(device, (300, 8), (8, 300), 90000))
        assert_compiles(fn, x, w, y, kernels=2)

    def test_the_pieces_of_a_long_cat(self, device):
        assert_compiles(lambda *xs: torch.cat(xs), *tensors(device, *range(1, 41)), kernels=1, exact=True)

    def test_foreach_functions(self, device):
        names = (
            "expm1 log1p log2 log10 sin cos tan asin acos atan sinh cosh erf erfc lgamma ceil floor round trunc frac"
        )

        def fn(x, y):
            return [getattr(torch, f"_foreach_{name}")([x, y]) for name in names.split()]

        assert_compiles(fn, torch.rand(9, device=device), torch.rand(3, 7, device=device), kernels=SOME)

    @parametrize("foreach", [True, False])
    def test_an_optimizer_step_updates_in_place(self, device, foreach):
        ours = [torch.nn.Parameter(x) for x in tensors(device, (64, 33), 7, (300, 300))]
        theirs = copy.deepcopy(ours)
        for mine, other in zip(ours, theirs, strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        optimizer, reference = (torch.optim.AdamW(group, foreach=foreach) for group in (ours, theirs))
        step = torch.compile(optimizer.step, backend="flyback")
        for _ in range(2):
            before = flyback.stats()["kernel_launches"]
            step()
            reference.step()
            assert flyback.stats()["kernel_launches"] - before == 2  # the step counts, and then the tensors
        torch.testing.assert_close(ours, theirs)


instantiate_device_type_tests(TestCombos, globals())


def test_a_bad_index_in_one_part_is_reported():
    def fn(x, index, y):
        return y + 1, x[index]

    x, y = tensors("cpu", 5, 9)
    assert len(flyback.explain(fn, x, torch.tensor([0, 4]), y).kernels) == 1
    with pytest.raises(IndexError, match="out of range"):
        torch.compile(fn, backend="flyback")(x, torch.tensor([0, 5]), y)


def test_explain_shows_one_entry_with_each_part():
    (kernel,) = gpu_kernels(unlike, *tensors("cpu", *UNLIKE_SHAPES))
    assert kernel.schedule.startswith("4 parts dealt by ranges")
    assert all(form in kernel.schedule for form in ("pointwise", "rows", "tiles", "columns"))
    assert {"aten.add.Tensor", "aten.sum.dim_IntList"} <= set(kernel.ops)
    assert "wait_for_earlier_kernels" in kernel.source
    assert "__restrict__" not in kernel.source


def test_parts_of_many_lengths_share_one_function_of_full_width():
    (kernel,) = gpu_kernels(scaled, *tensors("cpu", *range(1001, 1033), dtype=torch.bfloat16))
    assert kernel.schedule == "32 parts dealt round-robin: 32 of pointwise, 1 x 8 elements a thread"


def test_a_combo_is_built_once_for_all_layers():
    def layers(x, w):
        for _ in range(3):
            a, b = x @ w, x[:8] @ w
            x = a.relu() @ b.tanh().t() @ w[:8]
        return x

    kernels = gpu_kernels(layers, *tensors("cpu", (24, 16), (16, 16)))
    assert (len(kernels), len({kernel.source for kernel in kernels})) == (3, 1)


def test_refusals_name_their_cost():
    def one_at_a_time(x, a, b):
        return x @ a.t().contiguous().relu() @ b.t().contiguous().relu()

    def refusals(fn, *shapes):
        kernels = gpu_kernels(fn, *tensors("cpu", *shapes))
        assert len(kernels) == 2
        return kernels[1].refusals

    assert refusals(one_at_a_time, (2, 512), (512, 512), (512, 512)) == ["sharing a launch would raise peak memory"]
    assert "occupancy" in refusals(lambda x, y: (x + 1, y.sum(1)), 1 << 21, (9, 40))[0]
