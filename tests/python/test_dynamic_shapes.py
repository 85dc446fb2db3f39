import math

import pytest
import torch
import torch.nn.functional as F
from counts import SOME
from torch.fx.experimental.proxy_tensor import make_fx

from flyback._compile import compile_graph
from flyback._options import Options
from flyback.testing import assert_close, assert_compiles, instantiate_device_type_tests, parametrize, subtest
from flyback.testing._assert_compiles import Comparison, counting


def kernels_loaded(fn, calls):
    """Compares each call with eager, and says how many kernels it built or took from the cache."""
    comparison = Comparison(fn, dynamic=True)
    all_counts = [comparison.run(*args) for args in calls]
    assert all(counts.kernel_launches > 0 and counts.fallback_calls == 0 for counts in all_counts)
    return [counts.kernels_built + counts.cache_hits for counts in all_counts]


class TestDynamicShapes:
    def test_one_build_serves_many_sizes(self, device):
        fn = lambda x, w: F.layer_norm(x * w, x.shape[-1:]).softmax(0)
        calls = [
            [torch.randn(m, n, device=device), torch.randn(n, device=device)] for m, n in [(5, 37), (9, 130), (3, 7)]
        ]
        assert kernels_loaded(fn, calls)[1:] == [0, 0]

    def test_sizes_stop_being_multiples_of_16(self, device):
        shapes = [(32, 64), (48, 128), (32, 67), (21, 64), (32, 64), (19, 35)]
        loaded = kernels_loaded(lambda x: (x.exp(), x.sum(1)), [[torch.randn(s, device=device)] for s in shapes])
        assert [loaded[1], loaded[4], loaded[5]] == [0, 0, 0]

    @parametrize("dynamic", [False, True])
    @parametrize("offsets", [subtest((0, 1, 3, 16), name="aligned_first"), subtest((3, 0, 5), name="misaligned_first")])
    def test_inputs_at_any_address(self, device, dynamic, offsets):
        def fn(x, y):
            y.mul_(2)
            return x[1:] + y[:-1], x.sum(1), x[2:, 8:]

        def at(offset):
            return torch.randn(600, device=device)[offset : offset + 512].view(8, 64)

        first, *later = ([at(offset), at(offset)] for offset in offsets)
        assert_compiles(fn, *first, then=later, kernels=SOME, dynamic=dynamic)

    def test_size_arithmetic(self, device):
        def fn(x, n):
            rows, columns = x.shape
            return (
                x.reshape(-1)[: rows * columns // 3] + n,
                x[::2, 1::3] * (rows % 4),
                x.new_ones(torch.sym_max(rows, n), torch.sym_min(columns, 6)),
                torch.arange(0, rows**2, 3, device=x.device),
                torch.cat([x, x[:2]]),
                rows * 2 + n,
            )

        calls = [(torch.randn(m, k, device=device), n) for m, k, n in [(5, 8, 3), (7, 11, 9), (12, 5, 4)]]
        assert_compiles(fn, *calls[0], then=calls[1:], kernels=SOME, dynamic=True, exact=True)

    def test_sizes_that_pass_through_floats(self, device):
        def fn(x):
            n = x.shape[0]
            return x[: int(n * 0.7)] * 2, x[math.ceil(n / 3) :] + 1, x / math.sqrt(n), n / 4, n > x.shape[1]

        first, *later = ([torch.randn(n, 6, device=device)] for n in (10, 17, 4))
        assert_compiles(fn, *first, then=later, dynamic=True, fallbacks=None)

    def test_strides_are_dynamic_too(self, device):
        calls = [[torch.randn(m, wide, device=device)[:, :n]] for m, n, wide in [(4, 6, 9), (7, 5, 32), (3, 16, 17)]]
        assert_compiles(lambda x: (x.t() * 2, x.amax(1)), *calls[0], then=calls[1:], kernels=SOME, dynamic=True)

    def test_float_argument_changes(self, device):
        comparison = Comparison(lambda x, scale: x * scale + 1, dynamic=None)
        for scale in (0.5, 1.25, -3.0):
            assert comparison.run(torch.randn(40, device=device), scale).kernel_launches > 0

    def test_empty_and_single_sizes(self, device):
        calls = [[torch.randn(n, 5, device=device)] for n in (4, 1, 0, 9)]
        assert_compiles(lambda x: (x.sum(0) + 1, x.cos()), *calls[0], then=calls[1:], kernels=SOME, dynamic=True)

    @parametrize(
        "grow,lengths",
        [
            subtest((lambda a, b: torch.cat([a, a, a[:1]]), (9, 15)), name="sum"),
            subtest((lambda a, b: torch.outer(a, b).flatten(), (12, 35)), name="product"),
        ],
    )
    def test_input_sized_by_symbols_that_no_input_gives(self, device, grow, lengths):
        """A backward graph may have such an input. Here a traced graph loses the placeholders of its symbols."""

        def fn(a, b):
            grown = grow(a, b).clone()
            return [grown.repeat(3).sin(), grown[1:] * 2]

        def from_the_clone_on(gm):
            cut = next(node for node in reversed(gm.graph.nodes) if node.target is torch.ops.aten.clone.default)
            graph = torch.fx.Graph()
            copies = {cut: graph.placeholder("grown")}
            copies[cut].meta = cut.meta
            nodes = list(gm.graph.nodes)
            for node in nodes[nodes.index(cut) + 1 :]:
                copies[node] = graph.node_copy(node, copies.__getitem__)
            return torch.fx.GraphModule(gm, graph), [cut.meta["val"]]

        examples = torch.randn(4, device=device), torch.randn(3, device=device)
        traced = make_fx(fn, tracing_mode="symbolic")(*examples)
        compiled = compile_graph(*from_the_clone_on(traced), Options())
        for length in lengths:
            x = torch.randn(length, device=device)
            with counting() as counts:
                assert_close(compiled([x]), [x.repeat(3).sin(), x[1:] * 2])
            assert counts.fallback_calls == 0


instantiate_device_type_tests(TestDynamicShapes, globals())


class TestGpuOnly:
    def test_a_size_that_outgrows_32_bits(self, device):
        if torch.cuda.mem_get_info()[0] < 12 << 30:
            pytest.skip("needs 12 GiB on the GPU")
        compiled = torch.compile(lambda x: (x + 1, x.amax(1), x.view(-1).argmax()), backend="flyback", dynamic=True)
        for rows in (48, 2**21 + 48):
            x = torch.zeros(rows, 1024, dtype=torch.int8, device=device)
            x[-1, -3] = 7
            plus_one, greatest, place = compiled(x)
            assert torch.equal(plus_one, x + 1)
            assert torch.equal(greatest, x.amax(1))
            assert place == rows * 1024 - 3


instantiate_device_type_tests(TestGpuOnly, globals(), only_for="cuda")
