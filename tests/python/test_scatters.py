import math

import pytest
import torch

import flyback
from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests, parametrize

aten = torch.ops.aten


def small(shape, device, dtype=torch.float32):
    """Whole numbers whose sums and products are exact in any order."""
    return torch.randint(-2, 3, shape, device=device).to(dtype)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


class TestScatters:
    @dtypes(torch.float32, torch.bfloat16, torch.int8)
    def test_scatter_reduce(self, device, dtype):
        def fn(x, index, source):
            ways = [("sum", False), ("prod", True), ("mean", True), ("mean", False), ("amax", False), ("amin", True)]
            return [x.scatter_reduce(1, index, source, how, include_self=keeps) for how, keeps in ways]

        index = torch.randint(6, (3, 11), device=device)
        assert_compiles(fn, small((4, 7), device, dtype), index, small((4, 12), device, dtype))

    @dtypes(torch.float64, torch.int64)
    def test_index_reduce(self, device, dtype):
        def fn(x, index, source):
            ways = [("prod", False), ("mean", False), ("amax", True), ("amin", False)]
            return [x.index_reduce(0, index, source, how, include_self=keeps) for how, keeps in ways]

        index = torch.tensor([3, 0, 3, 3, 1, 0], device=device)
        assert_compiles(fn, small((5, 21), device, dtype), index, small((6, 21), device, dtype))

    def test_crowded_places_and_nans(self, device):
        def fn(x, index, source):
            extremes = [x.scatter_reduce(0, index, source, how) for how in ("amax", "amin")]
            return extremes, x.scatter(0, index, source.sign(), reduce="multiply"), x.scatter(0, index, 2, reduce="add")

        x, source = torch.randn(9, device=device), torch.randn(5000, device=device)
        x[1], source[77], source[78] = math.nan, math.nan, math.inf
        assert_compiles(fn, x, torch.randint(8, (5000,), device=device), source, exact=True)

    @dtypes(torch.float32, torch.bool)
    def test_masks(self, device, dtype):
        def fn(x, rows, mask, source):
            by_rows = aten.index_put(x, [rows], source[:2]), aten.index_put(x, [rows], source[0], True)
            inner = aten.index_put(x, [None, mask], source.flatten()[:7], True)
            return by_rows, inner, x.masked_scatter(mask, source)

        rows = torch.tensor([True, False, True], device=device)
        mask = (torch.arange(20, device=device) % 3 == 1).view(4, 5)
        assert_compiles(fn, small((3, 4, 5), device, dtype), rows, mask, small((2, 4, 5), device, dtype))

    def test_flat_and_strided_places(self, device):
        def fn(x, index, source):
            flat = x.take(index), x.put(index, source[0, :4]), x.put(index // 8, source[1, :4], accumulate=True)
            diagonals = x.diagonal_scatter(source[0, :3], 2), x.diagonal_scatter(source[0, :3], 1, 1, 0)
            return flat, diagonals, (x + 1).as_strided_scatter(source[:, :3], (2, 3), (1, 5), 2)

        index = torch.tensor([[0, -1], [7, 12]], device=device)
        assert_compiles(fn, small((5, 4), device).t(), index, small((2, 5), device), exact=True)

    def test_masked_indices_may_be_out_of_range(self, device):
        def fn(x, index, values):
            mask = ((index >= 0) & (index < 4))[:, None]
            read = aten._unsafe_masked_index(x, mask, [index], 7)
            return read, aten._unsafe_masked_index_put_accumulate(x, mask, [index], values)

        index = torch.tensor([-9, 0, 3, 3, 50], device=device)
        assert_compiles(fn, small((4, 3), device), index, small((5, 3), device))

    def test_gradients_with_changing_sizes(self, device):
        def fn(x, source, index):
            embedded = torch.nn.functional.embedding(index, x, scale_grad_by_freq=True)
            return embedded, x.masked_scatter(x > 0, source), x.take(index)

        def arguments(rows, columns):
            x, source = (torch.randn(n, columns, device=device, requires_grad=True) for n in (rows, rows + 5))
            return x, source, torch.randint(rows, (rows + 5,), device=device)

        assert_compiles(fn, *arguments(3, 4), then=[arguments(5, 7)], grad=True, dynamic=True)


instantiate_device_type_tests(TestScatters, globals())


class TestBadPlaces:
    @parametrize("op", ["scatter_reduce", "put", "masked_scatter", "index_put"])
    def test_raise(self, device, op):
        fn = {
            "scatter_reduce": lambda x, index: x.scatter_reduce(0, index, x, "amax"),
            "put": lambda x, index: x.put(index, x),
            "masked_scatter": lambda x, index: x.masked_scatter(index > 0, x[:2]),
            "index_put": lambda x, index: x.index_put((index > 0,), x[:2]),
        }[op]
        with pytest.raises(IndexError):
            torch.compile(fn, backend="flyback", fullgraph=True)(torch.ones(4), torch.tensor([0, 1, 2, 4]))

    @parametrize(
        "fn,shape,dynamic",
        [
            (lambda x, index, source: x.index_add(0, index, source), (4, 1), False),
            (lambda x, index, source: x.index_copy(0, index, source), (1, 7), False),
            (lambda x, index, source: x.index_copy(0, index, source), (2, 7), True),
            (lambda x, index, source: x.index_put((index,), source), (2, 7), True),
            (lambda x, index, source: x.index_put((x[:, 0] > 0,), source), (5, 3), True),
            (lambda x, index, source: x.put(index, source), (2,), True),
        ],
    )
    def test_a_source_of_the_wrong_shape_raises(self, device, fn, shape, dynamic):
        compiled = torch.compile(fn, backend="flyback", fullgraph=True, dynamic=dynamic)
        with pytest.raises((RuntimeError, IndexError), match=r"shape|umber of"):
            compiled(torch.ones(5, 7), torch.arange(4), torch.ones(shape))

    def test_a_search_that_eager_rejects_raises(self, device):
        x = torch.ones(2, 3)
        with pytest.raises(RuntimeError, match="side can only be"):
            torch.compile(lambda x: torch.searchsorted(x, x, side="up"), backend="flyback")(x)
        with pytest.raises(RuntimeError, match="must be 1 dimension"):
            torch.compile(lambda x: torch.bucketize(x, x), backend="flyback")(x)


# On a GPU a bad index trips an assertion, after which the process cannot use the device.
instantiate_device_type_tests(TestBadPlaces, globals(), only_for="cpu")


def test_deterministic_mode_keeps_only_what_no_order_changes(deterministic):
    def fn(x, index):
        whole = x.long()
        kept = x.scatter_reduce(0, index, x, "amax"), whole.scatter_reduce(0, index, whole, "mean")
        return kept, x.scatter_reduce(0, index, x, "mean"), x.scatter_reduce(0, index, x, "prod")

    report = flyback.explain(fn, torch.randn(8), torch.randint(3, (8,)), target="sm_90")
    assert [fallback.reason for fallback in report.fallbacks] == [
        "its result would depend on the order of threads",
        "PyTorch has no deterministic kernel for it",
    ]
