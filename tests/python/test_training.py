"""What a training job asks of a backend, beyond right gradients."""

import copy
import gc
import itertools
import json
import os
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from counts import SOME
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

import flyback
from flyback.testing import assert_compiles, instantiate_device_type_tests, parametrize
from flyback.testing._assert_compiles import counting


def compiled(fn, **settings):
    return torch.compile(fn, backend="flyback", **settings)


def leaves(device, *shapes, dtype=torch.float32):
    return [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in shapes]


class Doubled(torch.autograd.Function):
    """Its gradient is not the true one, so a backend that differentiated the forward would be found out."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0].cos()


class Writer(nn.Module):
    """With tied weights, a checkpoint, dropout and a function of its own."""

    def __init__(self, width=64, words=1100):
        super().__init__()
        self.table, self.norm, self.last = nn.Embedding(words, width), nn.LayerNorm(width), nn.RMSNorm(width)
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)
        nn.init.normal_(self.table.weight, std=0.1)

    def block(self, x):
        return self.down(F.gelu(self.up(self.norm(x))))

    def forward(self, tokens):
        x = F.dropout(self.table(tokens), 0.1)
        x = x + Doubled.apply(checkpoint(self.block, x, use_reentrant=False))
        return F.cross_entropy(F.linear(self.last(x), self.table.weight).flatten(0, 1), tokens.roll(1, 1).flatten())


def train(model, run, device, steps, dtype=None):
    """With accumulation, clipping, a scaler and lengths that change. Gives the losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler, losses = torch.amp.GradScaler(device, init_scale=64.0), []
    torch.manual_seed(1)
    for step in range(steps):
        for part in range(2):
            with torch.autocast(device, dtype, enabled=dtype is not None):
                loss = run(torch.randint(1100, (4, 9 + 3 * step + part), device=device))
            scaler.scale(loss).backward()
            losses.append(loss.detach())
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    return torch.stack(losses)


def layer_norm(x, gain, bias):
    return F.dropout(F.layer_norm(x, gain.shape, gain, bias), 0.1) + x


def spelt_out_rms_norm(x, gain, bias):
    return gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6)) + bias


def gelu(x):
    return F.gelu(x)


def spelt_out_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x.pow(3))))


def gated(x):
    gate, value = x.chunk(2, -1)
    return F.silu(gate) * value


def relu(x):
    return x.relu()


def peak_bytes(call, device):
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        call()
    events = sorted(trace.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = [it.nbytes() for it in events if it.name() == "[memory]" and it.device_type().name.lower() == device]
    return max(itertools.accumulate(changes))


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * 4096


class TestTraining:
    @parametrize("dtype", [None, torch.bfloat16])
    def test_a_job_follows_eager(self, device, dtype):
        theirs = Writer().to(device)
        ours = copy.deepcopy(theirs)
        expected = train(theirs, theirs, device, 4, dtype)
        with counting() as counts:
            losses = train(ours, compiled(ours, fullgraph=True), device, 4, dtype)
        tolerance = {"rtol": 1e-4, "atol": 1e-5} if dtype is None else {"rtol": 2e-2, "atol": 2e-3}
        torch.testing.assert_close(losses, expected, **tolerance)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), **tolerance)
        assert counts.kernel_launches > 0
        assert counts.fallback_calls == (8 if device == "cpu" else 0)  # the CPU's draws

    @parametrize("norm", [layer_norm, spelt_out_rms_norm], name_fn=lambda norm: norm.__name__)
    @parametrize("width", [72, 768, 5000])
    def test_a_norm_takes_all_its_gradients_in_one_pass(self, device, norm, width):
        rows = 512 if device == "cpu" else 4400 if width < 1000 else 300
        arguments = leaves(device, (2, rows // 2, width), (width,), (width,))
        assert_compiles(norm, *arguments, grad=True, kernels=SOME, fallbacks=None)
        kernels = flyback.explain(norm, *arguments).backward.kernels
        assert sum(kernel.bytes_moved >= arguments[0].nbytes for kernel in kernels) == 1, kernels

    def test_column_sums_at_changing_lengths(self, device):
        lengths = [20, 7, 33] if device == "cpu" else [300, 2, 451]
        calls = [leaves(device, (16, length, 256), (256,), (256,)) for length in lengths]
        fn = lambda x, gain, bias: F.layer_norm(x, [256], gain, bias).sin()
        assert_compiles(fn, *calls[0], then=calls[1:], grad=True, dynamic=None)

    @parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_loss_keeps_its_logits_and_nothing_as_large(self, device, dtype):
        fn = lambda logits, labels: F.cross_entropy(logits.float(), labels)
        (logits,), labels = leaves(device, (40, 3001), dtype=dtype), torch.randint(3001, (40,), device=device)
        labels[3] = -100
        assert_compiles(fn, logits, labels, grad=True)
        report = flyback.explain(fn, logits, labels)
        assert max(kernel.bytes_moved for kernel in report.kernels) < 1.1 * logits.nbytes
        assert sum(kernel.bytes_moved for kernel in report.backward.kernels) < 2.1 * logits.nbytes

    @parametrize("layout", [torch.contiguous_format, torch.channels_last], name_fn=str)
    @parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_convolutions_and_running_statistics(self, device, layout, dtype):
        model = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU(), nn.MaxPool2d(3, 2, 1)),
            *(nn.Conv2d(16, 24, 1), nn.BatchNorm2d(24), nn.SiLU(), nn.AvgPool2d(2), nn.Conv2d(24, 8, 3, 2, 1)),
        ).to(device, dtype, memory_format=layout)
        if dtype != torch.float32:  # where rounding would change which element is a window's largest
            model[3] = nn.AvgPool2d(3, 2, 1)
        for convolution in model[0], model[4]:  # a batch norm leaves these gradients only rounding errors
            convolution.bias.requires_grad_(False)
        calls = [[x.detach().to(memory_format=layout)] for x in leaves(device, *[(4, 3, 20, 24)] * 2, dtype=dtype)]
        assert_compiles(model, *calls[0], then=calls[1:], grad=True, kernels=SOME)

    @parametrize("width", [24, 23])
    def test_a_relu_before_a_max_pool_is_not_saved(self, device, width):
        fn = lambda x: F.max_pool2d(x.relu(), 3, 2, 1).square()
        x = torch.randint(-4, 2, (2, 8, 20, width), device=device).float()
        x[0, 0, 3, 3] = torch.nan
        assert_compiles(fn, x.requires_grad_(), grad=True, exact=True)
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()) or t, lambda t: t):
            compiled(fn)(x)
        assert 0 < max(saved) < x.numel()

    @parametrize("activation", [gelu, spelt_out_gelu, gated, relu], name_fn=lambda it: it.__name__)
    @parametrize("dynamic", [False, True])
    def test_an_activations_input_or_result_is_saved_but_not_both(self, device, activation, dynamic):
        fn = lambda x, up, down: activation(x @ up) @ down
        wide = 2048 if activation is gated else 1024
        arguments = leaves(device, (2, 600, 8), (8, wide), (1024, 8))
        assert_compiles(fn, *arguments, grad=True, dynamic=dynamic)
        saved = {}
        note = lambda t: saved.update({t.untyped_storage().data_ptr(): t.untyped_storage().nbytes()}) or t
        with torch.autograd.graph.saved_tensors_hooks(note, lambda t: t):
            compiled(fn, dynamic=dynamic)(*arguments)
        assert sum(saved.values()) == pytest.approx(1200 * wide * 4, rel=0.1)

    def test_an_activation_and_its_gradient_come_from_one_kernel(self, device):
        fn = lambda x, gate, up, down: F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)
        arguments = leaves(device, (1200, 8), (1024, 8), (1024, 8), (8, 1024))
        assert_compiles(fn, *arguments, grad=True)
        kernels = flyback.explain(fn, *arguments).backward.kernels
        assert sum(kernel.bytes_moved > 4 << 20 for kernel in kernels) == 1

    def test_an_activation_beside_a_checkpoint_that_draws(self, device):
        fn = lambda x, up, down: checkpoint(F.dropout, F.gelu(x @ up) @ down, use_reentrant=False).square().mean()
        arguments, gradients = leaves(device, (1200, 8), (8, 1024), (1024, 8)), []
        for run in fn, compiled(fn):
            torch.manual_seed(0)
            gradients.append(torch.autograd.grad(run(*arguments), arguments))
        torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-3)

    def test_a_checkpoint_draws_as_in_eager(self, device):
        def block(x, w):
            heads = (F.dropout(x, 0.3) @ w).view(2, 2, 16, 32)
            return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.2) * torch.rand_like(heads)

        fn = lambda x, w: F.dropout(checkpoint(block, F.dropout(x), w / 8, use_reentrant=False)).square().sum()
        arguments, outcomes = leaves(device, (64, 32), (32, 32)), []
        for run in fn, compiled(fn, fullgraph=True):
            torch.manual_seed(3)
            steps = [torch.autograd.grad(run(*arguments), arguments) for _ in range(3)]
            outcomes.append((steps, torch.rand(4, device=device)))
        torch.testing.assert_close(*outcomes, rtol=1e-3, atol=1e-2)

    def test_an_activation_is_not_recomputed_from_what_the_caller_may_write_to(self, device):
        def fn(x, up, down):
            hidden = x @ up
            return F.gelu(hidden) @ down, hidden[0]

        x, up, down = leaves(device, (2, 600, 8), (8, 1024), (1024, 8))
        (expected,) = torch.autograd.grad(fn(x, up, down)[0].sum(), down)
        result, part = compiled(fn)(x, up, down)
        part.detach().mul_(2)
        torch.testing.assert_close(torch.autograd.grad(result.sum(), down)[0], expected, rtol=1e-3, atol=1e-2)

    def test_weights_gradients_come_last_where_that_lowers_the_peak(self, device):
        def fn(u, v, *weights):
            x = (u @ v).sin().view(8, -1, 1024).mean(1)
            for weight in weights:
                x = (x @ weight / 32).sin()
            return x.sum()

        arguments = leaves(device, (2048, 8), (8, 1024), *[(1024, 1024)] * 4)
        assert_compiles(fn, *arguments, grad=True)
        run = compiled(fn)
        peaks = [peak_bytes(lambda: torch.autograd.grad(run(*arguments), arguments), device) for _ in range(4)]
        assert 16 << 20 < peaks[-1] < 18 << 20  # with no room for the first product's 8 MiB

    def test_a_saved_tensor_is_written_over_unless_the_graph_is_kept(self, device):
        fn = lambda x, w: (x @ w).sin()
        x, w = leaves(device, (1024, 32), (32, 512))
        gradient = torch.randn(1024, 512, device=device)
        expected = torch.autograd.grad(fn(x, w), [x, w], gradient)
        run, tolerance = compiled(fn), {"rtol": 1e-3, "atol": 1e-2}

        def copies(y, **options):
            with profile(activities=[ProfilerActivity.CPU]) as trace:
                torch.testing.assert_close(torch.autograd.grad(y, [x, w], gradient, **options), expected, **tolerance)
            return sum(event.name == "aten::new_empty_strided" for event in trace.events())

        assert copies(run(x, w)) == 0
        y = run(x, w)
        assert [copies(y, retain_graph=True), copies(y, retain_graph=True), copies(y)] == [1, 1, 0]

        held = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: held.append((t, t.clone())) or t, lambda t: t.detach()):
            assert copies(run(x, w)) == 1
        assert all(torch.equal(now, before) for now, before in held)

        pack = lambda t: (t.untyped_storage(), t.storage_offset(), t.shape, t.stride())
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda it: torch.empty(0, device=device).set_(*it)):
            y = run(x, w)
        assert [copies(y, retain_graph=True), copies(y)] == [1, 0]

    @parametrize("graph_cache", ["0", "1"])
    def test_the_first_calls_inputs_are_let_go(self, device, graph_cache):
        (w,) = leaves(device, (8,))
        run, x = compiled(lambda x: (x * w).sin().sum()), w * 2
        first = weakref.ref(x)
        with mock.patch.dict(os.environ, FLYBACK_GRAPH_CACHE=graph_cache):
            run(x).backward()
        del x
        gc.collect()
        assert first() is None

    def test_a_gradient_does_not_inherit_a_slice(self, device):
        x, w, b = leaves(device, (1024, 8), (8, 1024), (512, 1024))
        compiled(lambda: ((x.detach() @ w.detach())[512:] * b).sum(1))().sum().backward()
        assert b.grad.untyped_storage().nbytes() == b.nbytes

    def test_the_backward_sees_an_input_as_it_was_before_the_forward_wrote_to_it(self, device):
        def fn(w, a, b, c, d):
            results = w * a.clone().detach(), w * F.pad(b[:, 1:], (0, 1)), w * c.log_softmax(-1), w * (d[0] * 2)
            for buffer in a, b, c, d:
                buffer.mul_(3)
            return results

        assert_compiles(
            fn, *leaves(device, (4, 1024)), *(torch.randn(4, 1024, device=device) for _ in range(4)), grad=True
        )

    def test_log_softmax_still_refuses_integers(self, device):
        with pytest.raises((RuntimeError, NotImplementedError)):
            compiled(lambda x, w: x.log_softmax(1) * w)(
                torch.ones(2, 1024, device=device).long(), *leaves(device, (1,))
            )

    @parametrize("foreach", [False, True])
    @parametrize("kind", [torch.optim.AdamW, torch.optim.SGD], name_fn=lambda kind: kind.__name__)
    def test_an_optimizer_is_a_few_launches_under_a_schedule(self, device, kind, foreach):
        count = 24 if device == "cpu" else 200
        theirs = leaves(device, *[(5 + k % 7, 16 + k) for k in range(count)])
        ours = copy.deepcopy(theirs)
        options = {"momentum": 0.9} if kind is torch.optim.SGD else {"capturable": device == "cuda"}
        if foreach and kind is torch.optim.AdamW and device == "cpu":
            pytest.skip("PyTorch refuses a tensor for the rate")
        optimizers = [kind(it, torch.tensor(0.1, device=device), foreach=foreach, **options) for it in (theirs, ours)]
        schedules = [torch.optim.lr_scheduler.ExponentialLR(it, 0.5) for it in optimizers]
        step = compiled(optimizers[1].step)
        for turn in range(4):
            for a, b in zip(theirs, ours, strict=True):
                a.grad = b.grad = torch.randn_like(a)
            optimizers[0].step()
            with counting() as counts, torch.compiler.set_stance("fail_on_recompile" if turn > 1 else "default"):
                step()
            for schedule in schedules:
                schedule.step()
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)
        assert counts.fallback_calls == 0
        assert 0 < counts.kernel_launches <= (2 if device == "cpu" else 10)

    def test_deterministic_runs_agree_bit_for_bit(self, device):
        def fn(table, tokens, gain):
            rows = F.layer_norm(F.embedding(tokens, table), [256], gain)
            return (table.index_add(0, tokens, rows).gather(0, tokens[:, None].expand_as(rows)) * rows).sum()

        (table, gain), tokens = leaves(device, (7, 256), (256,)), torch.randint(7, (8192,), device=device)
        torch.use_deterministic_algorithms(True)
        try:
            run = compiled(fn)
            first, *others = (torch.autograd.grad(run(table, tokens, gain), [table, gain]) for _ in range(6))
        finally:
            torch.use_deterministic_algorithms(False)
        torch.testing.assert_close(others, [first] * 5, rtol=0, atol=0)

    @parametrize("bad", [float("nan"), float("inf")])
    def test_the_scaler_sees_gradients_that_are_not_finite(self, device, bad):
        model = nn.Sequential(nn.Linear(8, 64), nn.LayerNorm(64), nn.GELU(), nn.Linear(64, 2)).to(device)
        x, outcomes = torch.randn(4400, 8, device=device), []
        for run in model, compiled(model):
            optimizer, scaler = torch.optim.SGD(model.parameters(), lr=1.0), torch.amp.GradScaler(device, 8.0)
            before = copy.deepcopy(model.state_dict())
            weights = torch.ones(4400, 2, device=device)
            weights[77, 1] = bad
            scaler.scale((run(x) * weights).sum()).backward()
            outcomes.append([parameter.grad.isfinite() for parameter in model.parameters()])
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 4
            torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
            optimizer.zero_grad()
        torch.testing.assert_close(*outcomes)

    def test_a_double_backward_says_that_it_is_not_supported(self, device):
        (x,) = leaves(device, (5,))
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(compiled(lambda x: x.sin().square())(x).sum(), x, create_graph=True)[0].sum().backward()

    def test_memory_stays_flat(self, device):
        model = Writer(width=16).to(device)
        optimizer = torch.optim.AdamW(model.parameters())
        run, step = compiled(model, dynamic=True), compiled(optimizer.step)

        def used_after(steps):
            for k in range(steps):
                run(torch.randint(1100, (2, 4 + k % 20), device=device)).backward()
                step()
                optimizer.zero_grad()
            gc.collect()
            return resident_bytes(), torch.cuda.memory_allocated() if device == "cuda" else 0

        host, gpu = used_after(300)
        later_host, later_gpu = used_after(2000)
        assert later_host - host < 4 << 20
        assert later_gpu == gpu

    def test_kernels_are_in_the_profile_by_their_ops(self, device, tmp_path):
        (x,) = leaves(device, (64, 100))
        run = compiled(lambda x: x.sin().softmax(-1))
        run(x).square().sum().backward()
        with profile() as trace:
            run(x).square().sum().backward()
        trace.export_chrome_trace(str(tmp_path / "trace.json"))
        names = {event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
        assert "fused_sin_softmax" in names
        assert any(name.startswith("fused_") and "softmax_backward" in name for name in names)


def test_narrowed_indices_come_back_with_their_strides():
    fn = lambda x: F.max_pool2d(x, 2, return_indices=True)[0].sum()
    run = compiled(fn)
    for layout in torch.contiguous_format, torch.channels_last:
        x = torch.randn(2, 3, 200, 180).to(memory_format=layout).requires_grad_()
        assert torch.equal(*(torch.autograd.grad(it(x), x)[0] for it in (run, fn)))


def odd_vocabulary(device):
    return leaves(device, (256, 2048), (4099, 2048), dtype=torch.bfloat16)


@pytest.mark.parametrize("fn", [F.linear, lambda x, w: F.linear(x[None], w).mul(2)])
def test_an_odd_vocabularys_gradient_is_padded_once_for_both_products(fn):
    report = flyback.explain(fn, *odd_vocabulary("cpu"), target="sm_90", options={"templates": "always"})
    assert not report.backward.library_calls
    copied = sum(kernel.bytes_moved for kernel in report.backward.kernels if "wgmma" not in kernel.schedule)
    gradient, weights = (2 * 2 * 4104 * rows for rows in (256, 2048))  # each is read and written
    assert copied <= gradient + 2 * weights  # the weights are padded, and their gradient is cut back


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_an_odd_vocabularys_gradients_on_cuda():
    assert_compiles(F.linear, *odd_vocabulary("cuda"), grad=True)


instantiate_device_type_tests(TestTraining, globals())
