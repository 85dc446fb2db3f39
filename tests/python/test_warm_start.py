"""The graph cache: a hit traces nothing and behaves as the compile did, and any change that matters is a miss."""

import contextlib
import functools
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import flyback
from flyback import _core, _torch
from flyback._warm_start import key


@pytest.fixture(autouse=True)
def graph_cache(monkeypatch, empty_cache):
    monkeypatch.setenv("FLYBACK_GRAPH_CACHE", "1")


def afresh(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="flyback", **settings)


@contextlib.contextmanager
def expecting(*, hits, traces):
    before = flyback.stats()["graph_cache_hits"]
    with mock.patch.object(_torch, "through_aot_autograd", wraps=_torch.through_aot_autograd) as trace:
        yield
    assert (flyback.stats()["graph_cache_hits"] - before, trace.call_count) == (hits, traces)


miss = functools.partial(expecting, hits=0, traces=1)
hit = functools.partial(expecting, hits=1, traces=0)


def test_autograd_learns_of_a_write_to_an_input():
    fn = lambda y, x: x.add_(y) * 2
    for outcome in miss, hit:
        x, y, weight = torch.ones(4), torch.ones(4), torch.ones(4, requires_grad=True)
        from_x, from_y = ((weight * saved).sum() for saved in (x, y))
        with outcome():
            assert afresh(fn)(y, x).tolist() == [4] * 4
        from_y.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            from_x.backward()


def test_another_process_hits_and_builds_nothing():
    script = """
import torch, flyback
def f(x):
    return (x.sin() * torch.tensor([1.0, 2.0])).sum(0)
x = torch.ones(5, 2, requires_grad=True)
torch._dynamo.mark_dynamic(x, 0)
torch.compile(f, backend="flyback")(x).sum().backward()
torch.testing.assert_close(x.grad, x.cos() * torch.tensor([1.0, 2.0]))
stats = flyback.stats()
print(stats["graph_cache_hits"], min(1, stats["kernels_built"]))
"""

    def run():
        done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        return done.stdout.split()

    assert run() == ["0", "1"]
    assert run() == ["1", "0"]


def test_flybacks_identity_follows_its_python_and_its_extension(tmp_path):
    (tmp_path / "_sizes.py").write_text("x = 1")
    with mock.patch.object(key, "_PACKAGE", tmp_path):
        identities = [key._own_identity()]
        (tmp_path / "_sizes.py").write_text("x = 2")
        identities.append(key._own_identity())
        with mock.patch.object(_core, "__file__", os.devnull):
            identities.append(key._own_identity())
    assert len(set(identities)) == 3


def test_every_change_that_matters_misses():
    def run(x=None, y=None, scale=2.0, table=(1.0, 2.0), **settings):
        fn = lambda x, y: ((x @ y) * scale + torch.tensor(table),)
        x = torch.ones(2, 2) if x is None else x
        y = torch.ones(2, 2, dtype=x.dtype) if y is None else y
        assert_close(afresh(fn, **settings)(x, y), fn(x, y))

    def under(context):
        with context:
            run()

    def with_setting(change, value, usual):
        change(value)
        try:
            run(torch.ones(2, 2, dtype=torch.float32))
        finally:
            change(usual)

    shared, plans_einsum = torch.ones(2, 2), torch.backends.opt_einsum.is_available()
    set_precision = functools.partial(setattr, torch.backends.cuda.matmul, "fp32_precision")
    changes = {
        "none": run,
        "scalar constant": lambda: run(scale=3.0),
        "type of a constant": lambda: run(scale=2),
        "tensor constant": lambda: run(table=(1.0, 3.0)),
        "dtype": lambda: run(torch.ones(2, 2, dtype=torch.float64)),
        "size": lambda: run(torch.ones(3, 2)),
        "stride": lambda: run(torch.ones(2, 2).t().detach()),
        "aligned": lambda: run(torch.frombuffer(torch.ones(8).numpy(), dtype=torch.float32, count=4).view(2, 2)),
        "unaligned": lambda: run(
            torch.frombuffer(torch.ones(8).numpy(), dtype=torch.float32, count=4, offset=4).view(2, 2)
        ),
        "requires_grad": lambda: run(torch.ones(2, 2, requires_grad=True)),
        "aliasing": lambda: run(shared, shared.detach()),
        "autocast": lambda: under(torch.autocast("cpu")),
        "autocast's dtype": lambda: under(torch.autocast("cpu", torch.float16)),
        "gradient mode": lambda: under(torch.no_grad()),
        "attention kernels": lambda: under(sdpa_kernel(SDPBackend.MATH)),
        "TF32": lambda: with_setting(set_precision, "tf32", torch.backends.cuda.matmul.fp32_precision),
        "deterministic": lambda: with_setting(torch.use_deterministic_algorithms, True, False),
        "default dtype": lambda: with_setting(torch.set_default_dtype, torch.float64, torch.float32),
        "einsum's planner": lambda: under(
            mock.patch.object(torch.backends.opt_einsum, "is_available", return_value=not plans_einsum)
        ),
        "option": lambda: run(options={"fallback": "error"}),
        "flyback's version": lambda: under(mock.patch.object(flyback, "__version__", "99")),
        "flyback's code": lambda: under(mock.patch("flyback._warm_start.key._IDENTITY", "other")),
        "PyTorch's version": lambda: under(mock.patch.object(torch.version, "git_version", "other")),
        "the partitioner's settings": lambda: under(torch._functorch.config.patch(cse=False)),
    }
    for name, change in changes.items():
        print(name)
        with miss():
            change()
        with hit():  # so the change was undone, and cannot be the cause of the next miss
            run()


FACTOR = 2


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * FACTOR


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_hit_trains_mutates_and_returns_views_as_eager(dynamic, monkeypatch):
    def step(x, w, count):
        count.add_(1)
        return Doubled.apply(F.gelu(x @ w)).square().sum(), x[1:], count

    def check(compiled, rows):
        results = []
        for fn in (step, compiled):
            torch.manual_seed(0)
            x, w, count = torch.randn(rows, 4), torch.randn(4, 3, requires_grad=True), torch.zeros(())
            loss, view, same = fn(x, w, count)
            loss.backward()
            assert view._base is x and same is count
            results.append((loss, view, count, w.grad))
        assert_close(*results)

    with miss():
        check(afresh(step, dynamic=dynamic), 6)
    with hit():
        compiled = afresh(step, dynamic=dynamic)
        check(compiled, 6)
        check(compiled, 9 if dynamic else 6)
        w = torch.randn(4, 3, requires_grad=True)
        loss = compiled(torch.randn(6, 4), w, torch.zeros(()))[0]
        (kept,) = torch.autograd.grad(loss, w, retain_graph=True)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_close(w.grad, kept)
    monkeypatch.setitem(globals(), "FACTOR", 3)
    with miss():
        check(afresh(step, dynamic=dynamic), 6)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_hit_on_the_gpu_draws_and_differentiates_as_eager():
    def run(wrap):
        def attend(q):
            scaled = q * torch.tensor([0.5], device="cuda")
            with torch.autocast("cuda"):
                return F.dropout(F.scaled_dot_product_attention(scaled, q, q), 0.5)

        torch.manual_seed(0)
        q = torch.randn(2, 4, 16, 64, device="cuda", requires_grad=True)
        result = wrap(attend)(q)
        result.sum().backward()
        return result, q.grad

    eager = run(lambda fn: fn)
    for outcome in (miss, hit):
        with outcome():
            assert_close(run(afresh), eager, atol=2e-2, rtol=2e-2)


def test_a_hit_steps_its_own_optimizer():
    def stepped(wrap, start):
        weights = [torch.nn.Parameter(torch.full((3,), start + n)) for n in range(2)]
        for weight in weights:
            weight.grad = weight.detach().sin()
        optimizer = torch.optim.AdamW(weights, lr=0.5)
        wrap(optimizer.step)()
        return weights, list(optimizer.state.values())

    with miss():
        stepped(afresh, 1.0)
    with hit():
        assert_close(stepped(afresh, 4.0), stepped(lambda step: step, 4.0))


def test_a_hit_keeps_the_guards_that_tracing_added():
    def lowered(x):  # Dynamo runs no decomposition, so only AOTAutograd meets this test of the size
        return x + 1 if x.size(0) % 3 == 0 else x - 1

    fn = lambda x: x.neg()[: x.size(0) // 2].repeat(2)
    table = mock.patch("flyback._backend.decompositions", lambda *_: {torch.ops.aten.neg.default: lowered})
    with table, miss():
        afresh(fn, dynamic=True)(torch.zeros(6))
    with table, hit():
        compiled = afresh(fn, dynamic=True)
        assert compiled(torch.zeros(6)).tolist() == [1] * 6
        assert compiled(torch.zeros(12)).tolist() == [1] * 12
    with table, miss():
        assert compiled(torch.zeros(8)).tolist() == [-1] * 8


def test_a_float_that_tracing_made_constant_needs_no_tracing_either():
    fn = lambda x, slope, scale: F.leaky_relu(x, slope) * scale
    x = torch.randn(5)
    afresh(fn, dynamic=True)(x, 0.25, 2.0)
    with hit():
        compiled = afresh(fn, dynamic=True)
        assert_close(compiled(x, 0.25, 2.0), fn(x, 0.25, 2.0))
        assert_close(compiled(x, 0.25, 3.0), fn(x, 0.25, 3.0))
    assert_close(compiled(x, 0.5, 2.0), fn(x, 0.5, 2.0))


@torch.library.custom_op("warm_start::copied", mutates_args=())
def copied(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


copied.register_fake(torch.empty_like)


@torch.compiler.allow_in_graph
def unseen(x):
    return x + 1


def test_what_the_key_cannot_hold_is_traced_each_time_with_a_reason():
    x = torch.ones(6)
    for fn, args, reason in [
        (lambda x: copied(x).t(), (x,), "warm_start.copied.default may run code"),
        (lambda x: unseen(x).t(), (x,), "unseen may run code"),
        (lambda x, y: x.add_(1) + y, (x[:4], x[2:]), "inputs that share memory"),
    ]:
        with mock.patch.object(_core, "log") as log, expecting(hits=0, traces=2):
            afresh(fn, dynamic=True)(*args)
            afresh(fn, dynamic=True)(*args)
        assert reason in log.call_args.args[0]


def test_a_damaged_or_cleared_entry_is_a_miss(empty_cache):
    def run():
        assert afresh(lambda x: x.t())(torch.ones(2, 3)).shape == (3, 2)

    with expecting(hits=1, traces=1):
        run()
        run()
    for path in (empty_cache / "entries").rglob("*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[:-8] + b"damaged!")
    with miss():
        run()
    _core.clear_cache()
    with miss():
        run()
