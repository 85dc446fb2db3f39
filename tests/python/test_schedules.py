"""Each way of dealing a kernel to threads, with the edges at which it could go wrong."""

import torch
import torch.nn.functional as F
from counts import SOME

import flyback
from flyback.testing import assert_compiles, instantiate_device_type_tests, instantiate_parametrized_tests, parametrize

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def extremes(dim):
    return lambda x: (x.amax(dim), x.argmax(dim), x.argmin(dim))


def rope(q, cos):
    a, b = q.chunk(2, -1)
    return q * cos + torch.cat((-b, a), -1)


def two_layouts(x):
    y = x * 2
    return y, y.t().contiguous()


def masked_softmax(x):
    return x.masked_fill(x < 1, -torch.inf).softmax(-1), x.masked_fill(x[:, :1] < 0, -torch.inf).log_softmax(-1)


# name: (function, shapes, dtype, words of the first kernel's schedule on an H100)
CASES = {
    "one_point": (lambda x: x * 2 + 1, [()], F32, "pointwise, 1 x 1"),
    "ragged_end": (lambda x, y: x * y, [(100_003,)] * 2, BF16, "pointwise, 1 x 8"),
    "unrolled": (lambda x: x + 1, [(9_000_001,)], F16, "pointwise, 2 x 8"),
    "doubles": (lambda x: x.exp(), [(1001,)], F64, "pointwise, 1 x 2"),
    "bytes": (lambda x: (x > 0, x.to(torch.int8) * 50, x.to(torch.int16), x.long()), [(37, 41)], F32, "pointwise"),
    "odd_rows": (lambda x, b: x + b, [(301, 77), (77,)], BF16, "pointwise, 1 x 8"),
    "column_operand": (lambda x, b: x * b, [(301, 80), (301, 1)], BF16, "pointwise, 1 x 8"),
    "narrow_pieces": (lambda x: x[:, 2:66] + x[:, 4:68], [(50, 72)], BF16, "pointwise"),
    "guarded_vectors": (rope, [(2, 3, 17, 64), (17, 64)], BF16, "pointwise, 1 x 8"),
    "guarded_lanes": (rope, [(2, 3, 17, 24), (17, 24)], F16, "pointwise"),
    "tiles": (lambda x, y: x + y.t(), [(136, 200), (200, 136)], BF16, "tiles, 8 x 8"),
    "uneven_tiles": (lambda x, y: x + y.mT, [(3, 196, 50), (3, 50, 196)], F32, "tiles, 4 x 2"),
    "odd_tiles": (lambda x: x.t().contiguous(), [(197, 33)], BF16, "tiles, 1 x 1"),
    "transposed_write": (two_layouts, [(64, 72)], BF16, "tiles"),
    "unaligned_operand": (lambda x: x[:, 3:2051] * x[:, 6:2054], [(37, 2064)], BF16, "pointwise, 1 x 8"),
    "shifted_points": (lambda x, g, m: x * g - m, [(37, 2051), (2051,), (37, 1)], BF16, "8 elements a thread, shifted"),
    "shifted_pieces": (lambda x, y: torch.cat((x * 2, y + 1), 1), [(9, 1003), (9, 2001)], F32, "pointwise"),
    "long_padding": (lambda x: F.pad(x, (8, 11))[:, :-8] * 2, [(1, 5001)], F16, "pointwise, 1 x 8"),
    "staged_rows": (
        lambda x, g: (x * g).softmax(-1),
        [(160_003, 7), (7,)],
        BF16,
        "1 threads a result, resident, staged",
    ),
    "staged_warp_rows": (lambda x: (F.layer_norm(x, (333,)), x.argmax(1), x > 0), [(3401, 333)], F32, "staged"),
    "tiny_rows": (lambda x: x.softmax(-1), [(1001, 7)], F32, "rows"),
    "warp_rows": (lambda x, g: F.layer_norm(x, (768,), g, g), [(3001, 768), (768,)], BF16, "32 threads a result"),
    "few_rows": (lambda x, g: F.layer_norm(x, (768,), g, g), [(5, 768), (768,)], BF16, "96 threads a result"),
    "block_rows": (lambda x: x.softmax(-1), [(300, 8200)], F16, "resident"),
    "odd_block_rows": (lambda x: x.log_softmax(-1), [(33, 4099)], BF16, "resident, shifted"),
    "ragged_row": (lambda x: x.softmax(0), [(4099,)], BF16, "rows, 1 x 8"),
    "shifted_rows_and_weights": (lambda x, g: F.layer_norm(x, (1003,), g), [(41, 1003), (1003,)], BF16, "shifted"),
    "cluster_rows": (masked_softmax, [(9, 40_000)], BF16, "resident, clusters"),
    "odd_cluster_rows": (masked_softmax, [(9, 50_257)], F32, "clusters of 16, shifted"),
    "cluster_extremes": (extremes(1), [(9, 50_257)], BF16, "clusters"),
    "looped_rows": (masked_softmax, [(17, 300_001)], BF16, "looped, clusters of 16, shifted"),
    "rows_of_two_axes": (lambda x: torch.var_mean(x, (0, 2)), [(6, 5, 56)], F32, "rows"),
    "row_extremes": (extremes(1), [(70, 1500)], BF16, "rows"),
    "split_rows": (lambda x: x.square().sum(), [(1 << 20,)], BF16, "rows"),
    "ragged_split_rows": (lambda x: (x.sum(1), x.softmax(1)), [(3, 530_011)], F32, "rows"),
    "split_rows_and_weights": (lambda x, g: (x * g).softmax(1), [(3, 530_011), (530_011,)], BF16, "rows"),
    "split_extremes": (extremes(0), [(600_011,)], BF16, "rows"),
    "columns": (lambda x: x.softmax(0), [(40, 1000)], BF16, "columns"),
    "odd_columns": (lambda x: x.sum(1), [(3, 300, 37)], F32, "columns"),
    "one_ragged_column_vector": (lambda x: x[:, :1001].sum(0), [(100, 1008)], BF16, "columns"),
    "wide_columns": (lambda x: x.sum(0), [(5, 1_200_000)], F32, "1 threads a result"),
    "column_extremes": (extremes(0), [(400, 72)], F64, "columns"),
    "split_columns": (lambda x: x.sum(0), [(4099, 264)], BF16, "columns"),
    "split_narrow_columns": (lambda x: (x.sum(0), x.amax(0)), [(40_001, 7)], BF16, " x 8 elements"),
    "unaligned_columns": (lambda x: x.sum(0), [(21, 5003)], F16, "x 8 elements"),
    "split_column_extremes": (extremes(0), [(40_001, 7)], F16, "columns"),
    "short_scan": (lambda x: (x > 0).cumsum(1), [(300, 5)], F32, "rows"),
    "long_scan": (lambda x: ((x > 0).cumsum(1), x.abs().cumsum(1)), [(3, 5000)], F32, "looped"),
    "scan_in_pieces": (lambda x: ((x > 0).cumsum(1), x.abs().cumsum(1)), [(2, 70_001, 3)], F32, "looped"),
    "column_scan": (lambda x: (x > 0).cumsum(0), [(70, 9)], F32, "rows"),
}


CHANGING = [
    "odd_rows",
    "shifted_points",
    "tiles",
    "warp_rows",
    "block_rows",
    "cluster_rows",
    "columns",
    "split_columns",
]


def arguments(shapes, dtype, device):
    return tuple(torch.randn(shape, device=device).to(dtype) for shape in shapes)


class TestSchedules:
    @parametrize("name", CASES, name_fn=str)
    def test_matches_eager(self, device, name):
        fn, shapes, dtype, _ = CASES[name]
        assert_compiles(fn, *arguments(shapes, dtype, device), kernels=SOME)

    @parametrize("name", CHANGING, name_fn=str)
    def test_matches_eager_at_changing_sizes(self, device, name):
        fn, shapes, dtype, _ = CASES[name]

        def resized(change):
            return [tuple(size if size in (1, 768) else change(size) for size in shape) for shape in shapes]

        sizes = [resized(lambda n: n // 16 * 16 + 16), resized(lambda n: n + 1), resized(lambda n: n // 3)]
        if device != "cpu":  # longer than the registers that were set aside for the first
            sizes.append(resized(lambda n: 2 * n + 5))
        first, *later = (arguments(shapes, dtype, device) for shapes in sizes)
        assert_compiles(fn, *first, then=later, kernels=SOME, dynamic=True)


instantiate_device_type_tests(TestSchedules, globals())


class TestGpuOnly:
    @parametrize("columns", [5001, 5002, 5004, 5007])
    def test_product_with_misaligned_rows(self, device, columns):
        x, weight = arguments([(403, 64), (columns, 64)], BF16, device)
        assert_compiles(lambda x: F.linear(x, weight.to(x.dtype)), x, kernels=0)


instantiate_device_type_tests(TestGpuOnly, globals(), only_for="cuda")


@instantiate_parametrized_tests
class TestBuilds:
    @parametrize("name", CASES, name_fn=str)
    def test_h100_schedule_builds(self, name):
        fn, shapes, dtype, words = CASES[name]
        kernels = flyback.explain(fn, *arguments(shapes, dtype, "cpu"), target="sm_90").kernels
        assert any(words in kernel.schedule for kernel in kernels), [kernel.schedule for kernel in kernels]
        assert all(kernel.binary.startswith(b"\x7fELF") for kernel in kernels)
