"""Groups of columns and of the depth, and the float8 ops that take recipes."""

import pytest
import torch
import torch.nn.functional as F
from ptx_simulator import KernelFault
from simulated import Simulated, check, randn
from templates import E4M3, F32
from test_product_template import (
    GROUPED_FORMS,
    by_columns,
    by_depth,
    by_groups,
    ends_of,
    exactly_scaled,
    grouped_forms,
    with_recipe,
)

QUICK_FORMS = ["columns", "columns_in_float8", "accumulated_gradient", "along_depth_in_float8"]
slow = pytest.mark.slow


@pytest.mark.parametrize("name", [it if it in QUICK_FORMS else pytest.param(it, marks=slow) for it in GROUPED_FORMS])
def test_each_form(name):
    fn, arguments, exact, words = grouped_forms([0, 16, 0, 144, 80, 0], 72, 48, "cpu")[name]
    check(fn, arguments, exact=exact, words=words, ulps=4, most_clusters=3)


@slow
@pytest.mark.parametrize("name", GROUPED_FORMS)
def test_each_form_in_large_tiles(name):
    fn, arguments, exact, _ = grouped_forms([2064, 0, 2320], 1416, 1008, "cpu")[name]
    check(fn, arguments, exact=exact, words="tiles of 128 x", ulps=4, most_clusters=3, seeds=1)


@slow
def test_changing_sizes_in_clusters():
    large = [*randn((8192, 4096), (8192, 2048)), ends_of([1024] * 8)]
    torch._dynamo.mark_dynamic(large[0], 0)
    torch._dynamo.mark_dynamic(large[1], 0)

    def gradient(a, b, ends):
        return torch._grouped_mm(a.t(), b, ends) if len(a) == len(b) else None  # which gives both one symbol

    check(
        gradient,
        [*randn((80, 4096), (80, 2048)), ends_of([0, 3, 0, 66, 1, 0, 5, 0])],
        exact=lambda a, b, ends: by_depth(a.t(), b, ends),
        words="shared by 2 blocks, grouped by depth",
        compiled_for=large,
        dynamic=None,
        seeds=1,
    )
    large = [*randn((8, 4096, 2048), (1024, 8, 2048)), ends_of([1024] * 8)]
    torch._dynamo.mark_dynamic(large[1], 0)
    check(
        lambda a, b, ends: torch._grouped_mm(a, b.flatten(0, 1).t(), ends),
        [large[0], *randn((48, 8, 2048)), ends_of([0, 8, 0, 264, 0, 0, 112, 0])],
        exact=lambda a, b, ends: by_columns(a, b.flatten(0, 1).t(), ends),
        words="shared by 2 blocks, grouped by columns",
        compiled_for=large,
        dynamic=None,
        seeds=1,
    )


def test_a_group_of_the_depth_has_any_length_and_sees_nothing_of_its_neighbours():
    fn, arguments, exact, words = grouped_forms([0, 5, 131, 1, 0, 64], 24, 72, "cpu")["gradient"]
    arguments[0][5, 0] = arguments[1][135, 1] = arguments[1][201, 2] = torch.nan
    assert exact(*arguments).isnan().flatten(1).any(1).tolist() == [False, False, True, False, False, False]
    check(fn, arguments, exact=exact, words=words, most_clusters=2)


def test_the_last_group_of_columns_ends_anywhere():
    fn, arguments, exact, words = grouped_forms([8, 0, 75], 24, 16, "cpu")["columns"]
    check(fn, arguments, exact=exact, words=words)


@pytest.mark.parametrize(
    ("name", "ends"), [("columns", [4, 32]), ("along_depth", [8, 28]), ("gradient", [9, 8]), ("gradient", [8, 38])]
)
def test_bad_offsets_are_reported(name, ends):
    fn, arguments, _, _ = grouped_forms([8, 24], 16, 16, "cpu")[name]
    with pytest.raises(KernelFault, match="index out of range"):
        Simulated(fn)(*arguments[:-1], torch.tensor(ends, dtype=torch.int32))


def test_float8_with_recipes():
    (a, b), (bias,) = randn((24, 144), (48, 144), dtype=E4M3), randn((48,))
    rows, columns, one = randn((24, 1), (1, 48), (1,), dtype=F32)
    check(with_recipe(F.ScalingType.RowWise), [a, b, rows, columns, bias], exact=exactly_scaled, launches=1)
    by_tensor = with_recipe(F.ScalingType.TensorWise, use_fast_accum=True)
    check(by_tensor, [a, b, one, one + 2], exact=exactly_scaled, launches=1)


@pytest.mark.skipif(torch.__version__ < "2.16", reason="PyTorch cannot trace it")
def test_groups_with_recipes():
    (a, b), scales = randn((24, 32), (2, 48, 32), dtype=E4M3), randn((24,), (2, 48), dtype=F32)
    by_row = F.ScalingType.RowWise
    check(
        lambda a, b, x, y, ends: F.scaled_grouped_mm(a, b.mT, x, by_row, y, by_row, offs=ends),
        [a, b, *scales, torch.tensor([5, 24], dtype=torch.int32)],
        exact=lambda a, b, x, y, ends: by_groups(a * x[:, None], b.mT * y[:, None], ends),
        words="float8, grouped by rows",
    )
