import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from counts import SOME
from torch.fx.experimental.proxy_tensor import make_fx

from flyback._compile import compile_graph
from flyback._options import Options
from flyback.testing import assert_close, assert_compiles, instantiate_device_type_tests
from flyback.testing._assert_compiles import counting

THREADS = 4


def fn(x):
    return [(x @ x.t()).tanh().sort().values.softmax(-1)]


def in_step(work):
    """Runs work(0), work(1), ... on threads that start together."""
    barrier = threading.Barrier(THREADS)

    def start(index):
        barrier.wait()
        return work(index)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(start, range(THREADS)))


class TestThreads:
    def test_threads_share_a_graph_even_while_it_is_generalised(self, device):
        example = torch.randn(32, 16, device=device)
        compiled = compile_graph(make_fx(fn, tracing_mode="symbolic")(example), [example], Options())
        inputs = [torch.randn(32 + index, 16 + index, device=device) / 4 for index in range(THREADS)]
        with counting() as counts:
            results = in_step(lambda index: [compiled([inputs[index]]) for _ in range(25)])
        for x, outputs in zip(inputs, results, strict=True):
            assert_close(outputs, [fn(x)] * 25)
        assert (counts.kernel_launches, counts.fallback_calls) == (THREADS * 25 * 2, THREADS * 25)

    def test_threads_compile_into_one_cache(self, device, empty_cache):
        x = torch.randn(9, 5, device=device)
        graphs = [make_fx(fn, tracing_mode="fake")(x) for _ in range(THREADS + 1)]
        for compiled in in_step(lambda index: compile_graph(graphs[index], [x], Options())):
            assert_close(compiled([x]), fn(x))
        with counting() as counts:
            compile_graph(graphs[-1], [x], Options())
        assert (counts.kernels_built, counts.cache_hits) == (0, 2)


instantiate_device_type_tests(TestThreads, globals())


class TestGpuOnly:
    def test_runs_on_the_current_stream(self, device):
        compiled = torch.compile(lambda x: (x * 2) @ x, backend="flyback")
        x = torch.zeros(64, 64, device=device)
        compiled(x)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(200_000_000)  # Work on any other stream would overtake the fill.
            result = compiled(x.fill_(1))
        torch.cuda.synchronize()
        assert result.unique().tolist() == [128.0]


instantiate_device_type_tests(TestGpuOnly, globals(), only_for="cuda")


def test_any_number_of_cpu_threads():
    x, threads = torch.randn(301, 1003), torch.get_num_threads()
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            assert_compiles(lambda x: (x.sum(), x.amax(0), x.softmax(1)), x, kernels=SOME)
    finally:
        torch.set_num_threads(threads)
