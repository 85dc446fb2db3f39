"""A GPU's kernels draw eager's random numbers, bit for bit, and leave the generator where eager leaves it."""

import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from bundles import target_of
from safetensors.torch import load_file, save_file
from torch.utils.checkpoint import checkpoint

import flyback
from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests
from flyback.testing._assert_compiles import counting

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
SEED = 2**63 + 12345  # the high bits count too
LARGE = 3_000_000  # more than eight elements for each thread of eager's grid


def differences(got, want):
    def describe(a, b):
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{a.dtype} {a.shape} for {b.dtype} {b.shape}"
        wrong = (a != b).flatten().nonzero().flatten()
        if len(wrong) == 0:
            return None
        at = int(wrong[0])
        return f"{len(wrong)} of {a.numel()}, first at {at}: {a.flatten()[at].item()} for {b.flatten()[at].item()}"

    assert list(got) == list(want)
    return [f"{name}: {found}" for name in want if (found := describe(got[name], want[name]))]


def two_calls(fn, *args):
    """Their results by name, and where they leave the generator."""
    torch.manual_seed(SEED)
    results = {f"{name}, call {call}": value for call in (1, 2) for name, value in fn(*args).items()}
    return results | {"offset": torch.tensor(torch.cuda.default_generators[torch.cuda.current_device()].get_offset())}


def assert_draws_as_eager(fn, *args, compiled=None, fallbacks=0):
    with counting() as counts:
        got = two_calls(compiled or compile_whole(fn), *args)
    wrong = differences(got, two_calls(fn, *args))
    assert not wrong, "\n".join([f"for sizes {[tuple(x.shape) for x in args]}", *wrong])
    assert counts.kernel_launches > 0
    assert fallbacks is None or counts.fallback_calls == 2 * fallbacks


def compile_whole(fn, dynamic=False):
    return torch.compile(fn, backend="flyback", fullgraph=True, dynamic=dynamic)


def every_draw(x):
    return {
        "rand_like": torch.rand_like(x) * x,
        "randn_like": torch.randn_like(x),
        "dropout": F.dropout(x, 0.1),
        "uniform": torch.empty_like(x).uniform_(-0.3, 1.7),
        "normal": torch.empty_like(x).normal_(0.3, 1.7),
        "bernoulli of a number": torch.bernoulli(x, 0.3),
        "bernoulli of a tensor": torch.bernoulli(x),
        "randint_like": torch.randint_like(x, -5, 100),
    }


def by_size(fn):
    return lambda *xs: {f"{name} {k}": value for k, x in enumerate(xs) for name, value in fn(x).items()}


def export_every_draw(path, target):
    class Model(torch.nn.Module):
        def forward(self, x):
            return every_draw(x)

    flyback.export(Model(), (torch.rand(64),), path, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), target=target)


class TestDraws:
    @dtypes(*FLOATS)
    def test_each_op_on_small_and_large_tensors(self, device, dtype):
        xs = [torch.rand(size, device=device, dtype=dtype) for size in (77, LARGE)]
        assert_draws_as_eager(by_size(every_draw), *xs)

    def test_factories_and_integers(self, device):
        def fn(x):
            here = {"device": x.device}
            return {
                "no dims": torch.rand((), **here),
                "empty": torch.randn(0, 3, **here),
                "rand": torch.rand(1201, 1001, **here),
                "randn": torch.randn(33, 5, **here),
                "normal": torch.normal(2.0, 0.5, (40,), **here),
                "narrow range": torch.randint(2**28 - 1, (LARGE,), **here),
                "least wide range": torch.randint(2**28, (LARGE,), dtype=torch.int32, **here),
                "wide range": torch.randint(-(2**61), 2**61 + 5, (99,), **here),
                "int8": torch.randint(-128, 128, (99,), dtype=torch.int8, **here),
                "bool": torch.randint(2, (99,), dtype=torch.bool, **here),
                "bool bernoulli": torch.empty(99, dtype=torch.bool, **here).bernoulli_(0.4),
                "broadcast probabilities": torch.empty(7, 50, **here).bernoulli_(x),
            }

        assert_draws_as_eager(fn, torch.rand(50, device=device))

    @dtypes(torch.float32, torch.bfloat16, torch.float64)
    def test_dropout_at_each_width_and_layout(self, device, dtype):
        def fn(x, grid):
            views = {f"{extra} more": x[: LARGE + extra] for extra in (1, 2, 4)}
            views |= {f"from {start}": x[start : LARGE + start] for start in (1, 2, 4)}
            views |= {"gaps": grid[:, ::2], "transposed": grid.t(), "transposed with gaps": grid[:, 1:].t()}
            views |= {"transposed and odd": x[:35].view(5, 7).t(), "computed": (x * 2)[2:1002]}
            drawn = {name: F.dropout(view, 0.3) for name, view in views.items()}
            drawn |= {"uniform": grid.t().clone().uniform_(), "normal": grid.t().clone().normal_()}
            return drawn | {"p is 1": torch.native_dropout(grid, 1.0, True)[0], "like": torch.rand_like(grid.t())}

        x = torch.randn(LARGE + 8, device=device, dtype=dtype)
        assert_draws_as_eager(fn, x, torch.randn(40, 24, device=device, dtype=dtype))

    def test_an_input_that_turns_out_misaligned_goes_to_pytorch(self, device):
        fn = lambda x: {"dropout": F.dropout(x, 0.5) * 2, "rand": torch.rand_like(x)}
        compiled, x = compile_whole(fn), torch.randn(5000, device=device)
        assert_draws_as_eager(fn, x[:4096], compiled=compiled)
        assert_draws_as_eager(fn, x[1:4097], compiled=compiled, fallbacks=1)
        assert_draws_as_eager(fn, x[4:4100], compiled=compiled)

    def test_dynamic_sizes(self, device):
        compiled = compile_whole(every_draw, dynamic=True)
        for sizes in [(32, 48), (2048, 1600), (3, 5), (1001, 2002), (1001, 3004), (7, 8)]:
            x = torch.rand(sizes, device=device, dtype=torch.bfloat16)
            assert_draws_as_eager(every_draw, x, compiled=compiled)

    def test_a_draw_has_one_value_wherever_it_is_used(self, device):
        def fn(x):
            row, whole = torch.rand(x.shape[1], device=x.device), torch.randn_like(x)
            dropped = F.dropout(x, 0.5)
            return {
                "broadcast": x * row,
                "twice": whole + whole.flip(0),
                "rows": dropped.amax(1),
                "columns": F.dropout(x, 0.2).amax(0),
                "transposed": torch.rand_like(x).t().contiguous(),
                "joined": torch.cat([torch.rand_like(x), F.dropout(x, 0.5)], 1),
                "gathered": x[torch.randint(len(x), (9,), device=x.device)],
                "channels": F.dropout2d(x.view(4, 16, 8, -1), 0.5),
            }

        assert_draws_as_eager(fn, torch.randn(64, 200, device=device))

    def test_an_unused_draw_moves_the_generator_on(self, device):
        def fn(x):
            torch.randn_like(x)
            return {"after": torch.rand_like(x)}

        assert_draws_as_eager(fn, torch.zeros(LARGE, device=device))

    def test_draws_keep_their_order_among_those_that_pytorch_makes(self, device):
        def fn(x, heads):
            return {
                "first": torch.rand_like(x),
                "exponential": torch.empty_like(x).exponential_(),
                "second": F.dropout(x, 0.5),
                "attention": F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.5) != 0,
                "third": torch.randn_like(x),
                "on the CPU": torch.rand(5),
                "fourth": torch.rand_like(x),
            }

        heads = torch.randn(1, 2, 16, 64, device=device, dtype=torch.bfloat16)
        assert_draws_as_eager(fn, torch.randn(300, device=device), heads, fallbacks=2)

    def test_training_and_checkpoints(self, device):
        def step(layer, x):
            x = x.detach().requires_grad_()
            plain, recomputed = layer(x), checkpoint(layer, x, use_reentrant=False)
            gradients = [torch.autograd.grad(y, x, x.detach())[0] for y in (plain, recomputed)]
            return {"plain": plain, "recomputed": recomputed, "gradient": gradients[0], "its gradient": gradients[1]}

        layer = lambda x: F.dropout(x * 2, 0.1)
        compiled, x = compile_whole(layer), torch.randn(300, 1000, device=device)
        assert_draws_as_eager(lambda x: step(layer, x), x, compiled=lambda x: step(compiled, x))

    def test_each_replay_of_a_users_graph_draws_afresh(self, device):
        compiled, x = compile_whole(every_draw), torch.rand(1000, device=device)
        compiled(x)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            before, captured = torch.rand_like(x), compiled(x)

        def replay(_):
            graph.replay()
            return {name: value.clone() for name, value in ({"before": before} | captured).items()}

        want = two_calls(lambda x: {"before": torch.rand_like(x)} | every_draw(x), x)
        assert not differences(two_calls(replay, x), want)

    def test_a_plan_that_runs_often_still_follows_the_seed(self, device):
        fn = lambda x: {"layers": F.dropout(F.dropout(x, 0.5).flip(0) @ torch.eye(64, device=x.device), 0.5) != 0}
        compiled, x = compile_whole(fn), torch.randn(64, 64, device=device)
        for _ in range(10):
            assert_draws_as_eager(fn, x, compiled=compiled)

    def test_many_draws_share_a_launch(self, device):
        xs = [torch.randn(100 + 37 * k, device=device) for k in range(32)]
        assert_compiles(lambda *xs: [torch.rand_like(x) * x for x in xs], *xs, kernels=1, exact=True)

    def test_a_bundle_takes_its_callers_seed(self, device, tmp_path):
        path = tmp_path / "m.flyback"
        export_every_draw(path, target_of(device))
        bundle = flyback.load(path)
        for x in (torch.rand(size, device=device) for size in (LARGE, 1002, 77)):
            bundle.seed(SEED)
            got, want = two_calls(bundle, x), two_calls(every_draw, x)
            assert got.pop("offset") == 0 < want.pop("offset")
            assert not differences(got, want), len(x)

        save_file({"x": x.cpu()}, tmp_path / "in")
        runner = Path(flyback.__file__).parent / "bin" / "flyback-run"
        files = ["--inputs", tmp_path / "in", "--outputs", tmp_path / "out"]
        subprocess.run([runner, path, *files, "--seed", str(SEED), "--repeat", "2"], check=True)
        written = load_file(tmp_path / "out").values()
        assert any(torch.equal(value, want["dropout, call 1"].cpu()) for value in written)


instantiate_device_type_tests(TestDraws, globals(), only_for="cuda")


class TestDrawsInPlace:
    @pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
    def test_they_follow_the_order_of_memory(self, device, mode):
        def fn(x, written):
            written[:, 1:].bernoulli_(0.3)
            return {
                "in place": x.clone().bernoulli_(0.4),
                "not in place": torch.bernoulli(x, 0.4),
                "dropout in place": F.dropout(x.clone(), 0.5, inplace=True),
                "alpha dropout": F.alpha_dropout(torch.ones_like(x), 0.5, training=True) > 0,
                "an input with gaps": written.clone(),
            }

        x = torch.randn(4, 5, 7, 6, device=device).permute(0, 3, 1, 2)
        results = []
        for run in (compile_whole(fn, dynamic=mode is torch.enable_grad), fn):
            torch.manual_seed(SEED)
            with mode():
                results.append(run(x, torch.zeros(30, 20, device=device).t()))
        assert not differences(*results)


instantiate_device_type_tests(TestDrawsInPlace, globals())


def test_draws_fuse_for_a_gpu():
    def fn(x, y):
        return F.dropout(x, 0.1) + y * torch.randn_like(y) + torch.bernoulli(y) + torch.randint_like(x, 9)

    x = torch.rand(64, 256, dtype=torch.bfloat16)
    report = flyback.explain(fn, x, x.clone(), target="sm_90")
    assert (len(report.kernels), report.fallbacks) == (1, [])
    assert "bool*" not in report.kernels[0].source  # no mask is stored


def test_an_unused_draw_is_kept_on_the_cpu_too():
    def fn(x):
        torch.randn_like(x)
        return torch.rand_like(x)

    assert_compiles(fn, torch.zeros(9), exact=True, fallbacks=2)


class TestUnusedDraws:
    def test_training_keeps_them_in_the_forward_graph_alone(self, device):
        def fn(x):
            F.dropout(x, 0.5)
            torch.rand(7, device=x.device)
            torch.randperm(7, device=x.device)
            torch.multinomial(x.detach(), 2)
            torch.empty(5, device=x.device).exponential_()
            torch.poisson(x.detach())
            return F.dropout(x * x, 0.25)

        def step(fn):
            torch.manual_seed(SEED)
            y = fn(x)
            between = torch.rand(3, device=device)
            return y != 0, between, torch.autograd.grad(y.sum(), x)[0] != 0, torch.rand(3, device=device)

        x = torch.arange(1.0, 101.0, device=device, requires_grad=True)
        assert all(map(torch.equal, step(compile_whole(fn)), step(fn)))


instantiate_device_type_tests(TestUnusedDraws, globals())


def test_explain_says_why_pytorch_draws():
    def fn(x):
        return F.dropout(x, 0.1), torch.randint(-(2**62), 2**62 + 1, (3,))

    report = flyback.explain(fn, torch.rand(65)[1:], target="sm_90")
    assert [it.reason for it in report.fallbacks] == [
        "eager's mask depends on its input's alignment, which may vary",
        "its range is empty or too wide",
    ]


def test_only_a_gpus_bundle_draws(tmp_path):
    export_every_draw(tmp_path / "m.flyback", "sm_90")
    described = flyback._core.describe_bundle(tmp_path / "m.flyback", False)
    assert b"native_dropout" in described
    with pytest.raises(flyback.FallbackError, match="it draws random numbers on the CPU"):
        export_every_draw(tmp_path / "m.flyback", "cpu")
