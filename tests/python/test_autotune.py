"""mode="max-autotune", and the CPU's own draw for dropout."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import flyback
from flyback import _bernoulli
from flyback.testing import instantiate_device_type_tests

TUNE = {"mode": "max-autotune"}


def schedules(fn, *arguments, **options):
    return [kernel.schedule for kernel in flyback.explain(fn, *arguments, options=TUNE, **options).kernels]


def scaled_softmax(x, gain):
    return (x * gain).softmax(-1)


class TestAutotune:
    def test_times_once_and_then_remembers(self, device, empty_cache):
        x, gain = torch.randn(4096, 333, device=device), torch.randn(333, device=device)
        before = x.clone(), torch.get_rng_state(), flyback.stats()["kernel_launches"]
        (first,) = schedules(scaled_softmax, x, gain)
        assert re.search(r"; tuned: best of [2-6], ", first)
        assert torch.equal(x, before[0])
        assert torch.equal(torch.get_rng_state(), before[1])
        assert flyback.stats()["kernel_launches"] == before[2] + 1

        built = flyback.stats()["kernels_built"]
        assert schedules(scaled_softmax, x, gain) == [first.replace("; tuned", "; remembered")]
        compiled = torch.compile(scaled_softmax, backend="flyback", mode="max-autotune-no-cudagraphs")
        torch.testing.assert_close(compiled(x, gain), scaled_softmax(x, gain))
        assert flyback.stats()["kernels_built"] == built

    def test_times_a_gather_only_where_ones_are_safe(self, device):
        table, rows = torch.randn(600, 1024, device=device), torch.randint(5, 600, (2000,), device=device)
        (safe,) = schedules(lambda table, rows: table[rows].softmax(-1), table, rows)
        assert "; tuned: " in safe
        (shifted,) = schedules(lambda table, rows: F.embedding(rows - 5, table).softmax(-1), table, rows)
        assert shifted.endswith("; not tuned: its indices need real data")

    def test_leaves_small_kernels_alone(self, device):
        (schedule,) = schedules(scaled_softmax, torch.randn(8, 33, device=device), torch.randn(33, device=device))
        assert schedule.endswith("; not tuned: it is too small to matter")


instantiate_device_type_tests(TestAutotune, globals())


def test_times_nothing_for_another_machine():
    (schedule,) = schedules(scaled_softmax, torch.randn(2048, 333), torch.randn(333), target="sm_90")
    assert "tuned" not in schedule


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.int32], ids=str)
def test_draws_on_the_cpu_as_pytorch_does(dtype):
    ours, theirs = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    # The first ends with one of the generator's blocks, and a single word in between makes pairs straddle them.
    for count, p in ((312 * 16, 0.5), (4097, 0.9), (20_003, 1e-3), (5000, 0.0), (5000, 1.0), (7, 0.5)):
        like = torch.empty(count, dtype=dtype)
        expected = torch.empty_like(like).bernoulli_(p, generator=theirs)
        assert torch.equal(_bernoulli.bernoulli(like, p, generator=ours), expected)
        assert torch.equal(ours.get_state(), theirs.get_state())
        assert torch.rand((), generator=ours) == torch.rand((), generator=theirs)
    with pytest.raises(RuntimeError, match=r"in \[0, 1\]"):
        _bernoulli.bernoulli(torch.empty(5000, dtype=dtype), 1.5)


def test_dropout_on_the_cpu_leaves_the_draw_to_pytorch_only_if_it_must(monkeypatch):
    draws = []
    draw = _bernoulli.draw_bernoulli
    is_reproduced = _bernoulli._draws_as_pytorch(torch.float32)
    monkeypatch.setattr(_bernoulli, "draw_bernoulli", lambda *arguments: draws.append(1) or draw(*arguments))
    x = torch.randn(100, 333)
    results = []
    for dropout in (F.dropout, torch.compile(lambda x, p: F.dropout(x, p) + 0, backend="flyback")):
        torch.manual_seed(1)
        results.append((dropout(x, 0.25), torch.get_rng_state()))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert len(draws) == is_reproduced


def test_threads_never_draw_the_same_numbers():
    like, turns = torch.empty(5000), 300
    ours, theirs = torch.Generator().manual_seed(5), torch.Generator().manual_seed(5)
    draws = [_bernoulli.bernoulli, _bernoulli.bernoulli, torch.bernoulli]
    with ThreadPoolExecutor(len(draws)) as threads:
        drawn = list(threads.map(lambda draw: [draw(like, 0.5, generator=ours) for _ in range(turns)], draws))
    expected = [torch.bernoulli(like, 0.5, generator=theirs) for _ in range(turns * len(draws))]
    contents = lambda masks: sorted(mask.numpy().tobytes() for mask in masks)
    assert contents(mask for masks in drawn for mask in masks) == contents(expected)
    assert torch.equal(ours.get_state(), theirs.get_state())
