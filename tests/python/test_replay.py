"""Replay as CUDA graphs. Replayed calls must give the very bits of plain ones."""

import contextlib
import copy
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from processes import run_python
from torch import nn

import flyback
from flyback.testing import assert_close, instantiate_device_type_tests

WIDTH = 64
WARM_CALLS = 12


class Layers(nn.Module):
    def __init__(self, count=6, dropout=0.0):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(count))
        self.dropout = dropout

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = F.layer_norm(x + F.dropout(layer(x).tanh(), self.dropout), (WIDTH,))
        return self.layers[-1](x)


def frozen(device, **settings):
    return Layers(**settings).to(device).requires_grad_(False)


def compiled(function, **settings):
    return torch.compile(function, backend="flyback", fullgraph=True, **settings)


def warmed(function, *args):
    for _ in range(WARM_CALLS):
        function(*args)
    return function


def close(actual, expected):
    assert_close(actual, expected, rtol=1e-3, atol=1e-3)


@contextlib.contextmanager
def counting():
    counts, before = {}, flyback.stats()
    yield counts
    counts.update({name: count - before[name] for name, count in flyback.stats().items()})


def test_explain_says_what_can_be_replayed():
    def replays(model, **settings):
        report = flyback.explain(model, torch.randn(8, WIDTH), **settings)
        assert all(replay.description in str(report) for replay in report.replays)
        return [replay.description for replay in report.replays]

    model, short = frozen("cpu", count=4), frozen("cpu", count=1)
    (stretch,) = replays(model, target="sm_90")
    assert stretch.startswith("GPU steps 1 to 7 of 7")
    assert replays(short, target="sm_90") == ["none: it has fewer than 6 GPU steps in a row"]
    off = {"mode": "max-autotune-no-cudagraphs"}
    assert replays(short, target="sm_90", options=off) == ["none: the mode turns it off"]
    assert replays(short) == []


class TestReplay:
    def test_a_steady_call_is_one_graph(self, device):
        model, x = frozen(device), torch.randn(8, WIDTH, device=device)
        fast = compiled(model)
        with counting() as plain:
            first = fast(x)
        close(first, model(x))
        warmed(fast, x)
        with counting() as counts:
            for _ in range(10):
                assert torch.equal(fast(x), first)
        assert (counts["graph_replays"], counts["graph_captures"]) == (10, 0)
        assert counts["kernel_launches"] == 10 * plain["kernel_launches"]
        with counting() as counts:
            (replay,) = flyback.explain(model, x).replays
        assert replay.description.startswith("GPU steps 1 to")
        assert counts["graph_captures"] == 1

    def test_the_mode_turns_it_off(self, device):
        with counting() as counts:
            warmed(compiled(frozen(device), mode="max-autotune-no-cudagraphs"), torch.randn(8, WIDTH, device=device))
        assert (counts["graph_replays"], counts["graph_captures"]) == (0, 0)

    def test_inputs_move_and_outputs_are_never_overwritten(self, device):
        model, kept = frozen(device), []
        fast = compiled(model)
        with counting() as counts:
            for _ in range(200):
                x = torch.randn(8, WIDTH, device=device)
                kept.append((x, fast(x)))
        for x, y in kept:
            close(y, model(x))
        assert counts["graph_replays"] >= 170
        assert counts["graph_captures"] <= 8

    def test_mutation_and_values_that_change(self, device):
        model = frozen(device)

        def step(x, state, scale, shift):
            state.mul_(0.5).add_(model(x * scale + state + shift).tanh())
            return state.sum(1)

        fast, x = compiled(step), torch.randn(8, WIDTH, device=device)
        state = torch.zeros_like(x)
        with counting() as counts:
            for call in range(40):
                expected, scale = state.clone(), torch.tensor(1 + call / 8)
                close(fast(x, state, scale, call % 5 + 2), step(x, expected, scale, call % 5 + 2))
                close(state, expected)
        assert counts["graph_replays"] >= 20

    def test_random_numbers_follow_the_generator(self, device):
        model, x = frozen(device, dropout=0.5), torch.randn(8, WIDTH, device=device)
        fast = warmed(compiled(model), x)
        with counting() as counts:
            runs = []
            for function in (fast, model):
                torch.manual_seed(7)
                runs.append(([function(x) for _ in range(20)], torch.cuda.get_rng_state()))
        close(runs[0], runs[1])
        assert counts["graph_replays"] >= 12

    def test_training(self, device):
        model, x = Layers().to(device), torch.randn(8, WIDTH, device=device)
        eager, fast = copy.deepcopy(model), compiled(model)
        with counting() as counts:
            for function in (fast, eager):
                optimizer = torch.optim.SGD(function.parameters(), 0.01)
                for _ in range(30):
                    optimizer.zero_grad()
                    function(x).square().mean().backward()
                    optimizer.step()
        close(list(model.parameters()), list(eager.parameters()))
        assert counts["graph_replays"] >= 20

    def test_convolutions(self, device):
        layers = [layer for _ in range(6) for layer in (nn.Conv2d(16, 16, 3, padding=1), nn.Tanh())]
        model = nn.Sequential(*layers).to(device, torch.float16).requires_grad_(False)
        x = torch.randn(1, 16, 20, 20, device=device, dtype=torch.float16)
        fast = compiled(model)
        first = fast(x)
        assert_close(first, model(x), rtol=0.01, atol=0.01)
        warmed(fast, x)
        with counting() as counts:
            assert torch.equal(fast(x), first)
        assert counts["graph_replays"] >= 1

    def test_the_callers_own_capture(self, device):
        model, x = frozen(device), torch.randn(8, WIDTH, device=device)
        fast, graph = warmed(compiled(model), x), torch.cuda.CUDAGraph()
        with counting() as counts, torch.cuda.graph(graph):
            outputs = [fast(x) for _ in range(6)]
        assert (counts["graph_replays"], counts["graph_captures"]) == (0, 0)
        x.normal_()
        graph.replay()
        close(outputs, [model(x)] * 6)

    def test_it_captures_while_another_thread_does(self, device):
        model, x = frozen(device), torch.randn(8, WIDTH, device=device)
        fast, stream, graph = compiled(model), torch.cuda.Stream(), torch.cuda.CUDAGraph()
        first = fast(x)
        torch.cuda.synchronize()

        def call_often():
            with torch.cuda.stream(stream):
                return warmed(fast, x)(x)

        with ThreadPoolExecutor(1) as pool, counting() as counts:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                doubled = x * 2
                last = pool.submit(call_often).result()
            graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(last, first)
        assert torch.equal(doubled, x * 2)
        assert counts["graph_replays"] > 0

    def test_streams_do_not_wait_for_each_other(self, device):
        model, x = frozen(device), torch.randn(8, WIDTH, device=device)
        fast, (slow, quick) = compiled(model), (torch.cuda.Stream(), torch.cuda.Stream())
        first = fast(x)
        torch.cuda.synchronize()
        for stream in (slow, quick):
            with torch.cuda.stream(stream):
                late = x.clone()
                warmed(fast, late)
        with counting() as counts:
            with torch.cuda.stream(slow):
                warmed(fast, x)
                torch.cuda._sleep(2 * 10**9)
                delayed = fast(x)
            with torch.cuda.stream(quick):
                prompt = fast(late)
        quick.synchronize()
        assert not slow.query()
        slow.synchronize()
        assert torch.equal(delayed, first)
        assert torch.equal(prompt, first)
        assert counts["graph_replays"] >= 2

    def test_threads(self, device):
        model, inputs = frozen(device), torch.randn(6, 8, WIDTH, device=device).unbind()
        fast, start = compiled(model), threading.Barrier(len(inputs))
        expected = [fast(x) for x in inputs]
        torch.cuda.synchronize()

        def work(index):  # half of them share a stream
            with torch.cuda.stream(torch.cuda.Stream() if index % 2 else None):
                start.wait()
                return all(torch.equal(fast(inputs[index]), expected[index]) for _ in range(300))

        with counting() as counts, ThreadPoolExecutor(len(inputs)) as pool:
            assert all(pool.map(work, range(len(inputs))))
        assert counts["graph_replays"] >= 300

    def test_another_thread_may_wait_for_the_whole_gpu(self, device):
        model, rows = frozen(device), torch.randn(60, WIDTH, device=device)
        fast, done = compiled(model, dynamic=True), threading.Event()
        expected = {length: fast(rows[:length]) for length in range(2, 14)}

        def wait_often():
            while not done.wait(random.random() * 2e-4):
                torch.cuda.synchronize()

        with counting() as counts, ThreadPoolExecutor(1) as pool:
            waiter = pool.submit(wait_often)
            try:
                for length, result in expected.items():
                    assert all(torch.equal(fast(rows[:length]), result) for _ in range(60))
            finally:
                done.set()
            waiter.result()
        assert counts["graph_captures"] >= len(expected)

    def test_an_emptied_cache_and_a_graph_that_dies_while_queued(self, device):
        model, x = frozen(device), torch.randn(8, WIDTH, device=device)
        fast = compiled(model)
        first = fast(x)
        for _ in range(3):
            assert torch.equal(warmed(fast, x)(x), first)
            torch.cuda.empty_cache()
        warmed(fast, x)
        torch.cuda._sleep(10**9)
        last = fast(x)
        del fast
        torch.compiler.reset()
        assert torch.equal(last, first)

    def test_memory_is_flat_over_a_thousand_shapes(self, device):
        model, rows = frozen(device), torch.randn(1002, WIDTH, device=device)
        fast, lengths = compiled(model, dynamic=True), list(range(2, 1002))
        random.Random(0).shuffle(lengths)

        def sweep():
            for length in lengths:
                x = rows[:length].clone()
                for _ in range(10):
                    y = fast(x)
            close(y, model(x))
            torch.cuda.synchronize()
            return torch.cuda.memory_allocated(), torch.cuda.memory_reserved(), torch.cuda.mem_get_info()[0]

        allocated, reserved, free = sweep()
        with counting() as counts:
            after = sweep()
        assert after[0] == allocated
        assert after[1] <= reserved + (24 << 20)
        if "PYTEST_XDIST_WORKER" not in os.environ:  # The driver counts other workers' memory too.
            assert after[2] >= free - (64 << 20)
        assert counts["graph_replays"] > 0

    def test_peak_memory_is_that_of_plain_launches(self, device):
        model, head = frozen(device), torch.randn(WIDTH, 1024, device=device)
        x = torch.randn(8192, WIDTH, device=device)
        fast, peaks = compiled(lambda x: model(x) @ head), []
        with counting() as counts:
            for _ in range(WARM_CALLS):
                torch.cuda.reset_peak_memory_stats()
                before = torch.cuda.memory_allocated()
                fast(x)
                peaks.append(torch.cuda.max_memory_allocated() - before)
        assert max(peaks) <= 1.03 * peaks[0] + (2 << 20)
        assert counts["graph_replays"] > 0

    def test_running_out_of_memory_leaves_it_usable(self, device):
        model, x = frozen(device), torch.randn(2048, WIDTH, device=device)
        fast = compiled(model)
        first = fast(x)
        warmed(fast, x)
        torch.cuda.empty_cache()
        allocated, hoard = torch.cuda.memory_allocated(), []
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / torch.cuda.mem_get_info()[1])
        try:
            with pytest.raises(torch.OutOfMemoryError):
                hoard.extend(fast(x) for _ in range(20_000))
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
        hoard.clear()
        assert torch.cuda.memory_allocated() == allocated
        with counting() as counts:
            assert torch.equal(warmed(fast, x)(x), first)
        assert counts["graph_replays"] > 0

    def test_a_bundle_replays(self, device, tmp_path):
        model, x = frozen(device).eval(), torch.randn(8, WIDTH, device=device)
        flyback.export(model, (x,), tmp_path / "m.flyback")
        bundle = flyback.load(tmp_path / "m.flyback")
        inputs = torch.randn(40, 8, WIDTH, device=device)
        with counting() as counts:
            outputs = [bundle(x) for x in inputs]
        close(torch.stack(outputs), model(inputs))
        assert counts["graph_replays"] >= 25

    def test_a_process_forks_and_exits_with_graphs_queued(self, device):
        script = f"""
import os, torch, flyback
w = torch.eye(8, device="{device}")
def chain(x):
    for _ in range(6):
        x = (x @ w).sin()
    return x
fast = torch.compile(chain, backend="flyback")
for _ in range({WARM_CALLS}):
    fast(w)
assert flyback.stats()["graph_replays"] > 0
if os.fork() == 0:
    del fast
    torch.compiler.reset()
    os._exit(0)
assert os.wait()[1] == 0
torch.cuda._sleep(10**8)
fast(w)
"""
        result = run_python("-c", script)
        assert result.returncode == 0, result.stderr


instantiate_device_type_tests(TestReplay, globals(), only_for="cuda")
