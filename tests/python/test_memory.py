"""Input mutation, aliasing, strides and the lifetime of tensors."""

import gc
import re
import weakref

import pytest
import torch
import torch.nn.functional as F
from counts import SOME
from torch.fx.experimental.proxy_tensor import make_fx

import flyback
from flyback import _core
from flyback._compile import compile_graph
from flyback._options import Options
from flyback.testing import assert_close, assert_compiles, dtypes, instantiate_device_type_tests, parametrize


class TestMemory:
    def test_inputs_are_updated_in_place(self, device):
        def fn(x, y, count):
            old = x * 1
            x.add_(y)
            y[1:3, ::2] = 0
            count += 1
            return old, x.sum(1)

        assert_compiles(
            fn,
            torch.randn(5, 18, device=device),
            torch.randn(5, 18, device=device),
            torch.tensor(4, device=device),
            kernels=SOME,
        )

    def test_update_reads_the_old_values(self, device):
        def fn(a, b, square):
            held = a.clone()
            a.copy_(b)
            b.copy_(held)
            square.copy_(square.t() + square.roll(1, 0))

        assert_compiles(
            fn, *[torch.randn(shape, device=device) for shape in [(70,), (70,), (33, 33)]], kernels=SOME, exact=True
        )

    def test_update_of_a_view_leaves_its_gaps_alone(self, device):
        assert_compiles(lambda x: x.mul_(3), torch.randn(9, 40, device=device)[1:8, 3:36:2], kernels=SOME, exact=True)

    def test_inputs_that_share_memory(self, device):
        def fn(a, b):
            a.add_(1)
            return b * 2

        base = torch.randn(50, device=device)
        assert_compiles(fn, base[:20], base[30:], exact=True, fallbacks=None)
        torch.compiler.reset()

        # Copies of views have no base, which PyTorch needs in order to merge overlapping inputs.
        eager = base.clone()
        got = torch.compile(fn, backend="flyback")(base[:30], base[10:40])
        assert_close((got, base), (fn(eager[:30], eager[10:40]), eager), rtol=0, atol=0)

    def test_outputs_alias_as_in_eager(self, device):
        def fn(x):
            y = x + 1
            return x, x[2:], y, y, y.t(), y[1, 3:], x + 1, x.clone(), x.view(torch.int32)

        assert_compiles(fn, torch.randn(4, 9, device=device), exact=True, fallbacks=None)

    def test_outputs_have_eagers_strides(self, device):
        def fn(image, matrix, row):
            return (
                image.relu(),
                F.max_pool2d(image, 2),
                image.contiguous(),
                matrix * 2,
                (row + 1).expand(4, -1),
                matrix + row,
            )

        image = torch.randn(2, 5, 6, 8, device=device).contiguous(memory_format=torch.channels_last)
        assert_compiles(
            fn, image, torch.randn(7, 12, device=device).t(), torch.randn(7, device=device), kernels=SOME, exact=True
        )

    def test_broadcast_and_overlapping_inputs(self, device):
        line = torch.randn(30, device=device)
        assert_compiles(lambda a, b: (a * b).sum(1), line[:5].expand(13, 5), line.unfold(0, 5, 2), kernels=SOME)

    def test_outputs_survive_later_calls(self, device):
        compiled = torch.compile(lambda x: (x.softmax(0) + 1).softmax(1), backend="flyback")
        inputs = [torch.randn(20, 30, device=device) for _ in range(4)]
        outputs = [compiled(x) for x in inputs]
        assert_close(outputs, [(x.softmax(0) + 1).softmax(1) for x in inputs])

    def test_constants_are_never_handed_out(self, device):
        compiled = torch.compile(lambda x: (torch.tensor([1.0, 2.0], device=x.device), x + 1), backend="flyback")
        x = torch.zeros(2, device=device)
        compiled(x)[0].zero_()
        assert compiled(x)[0].tolist() == [1.0, 2.0]

    def test_compiled_graph_is_boxed_and_keeps_nothing_alive(self, device):
        x = torch.randn(6, device=device)
        gm = make_fx(lambda x: [x.sin() + 1, None, 3, 2.5, True], tracing_mode="fake")(x)
        compiled = compile_graph(gm, [x], Options())
        assert type(compiled) is _core.CompiledGraph
        assert vars(compiled)["_boxed_call"] is True
        assert next(iter(compiled.timings)) == "import"
        assert "build" in compiled.timings

        inputs = [x.clone()]
        watched = [weakref.ref(item) for item in (inputs[0], gm, next(iter(gm.graph.nodes)).meta["val"])]
        del gm
        result, *constants = compiled(inputs)
        gc.collect()
        assert_close(result, x.sin() + 1)
        assert [(type(value), value) for value in constants] == [
            (type(None), None),
            (int, 3),
            (float, 2.5),
            (bool, True),
        ]
        assert inputs == []
        assert [reference() for reference in watched] == [None] * 3

    @dtypes(torch.float32, torch.bfloat16)
    def test_dropout_draws_as_eager_does_and_its_buffer_is_reused(self, device, dtype):
        def residual(x, y):
            return F.dropout(x, 0.25) + y

        x = torch.randn(40, 56, device=device, dtype=dtype)
        draws = int(device == "cpu")
        assert_compiles(residual, x, x.flip(0), then=[(x.t(), x.t().flip(0))], kernels=1, fallbacks=draws)
        [kernel] = flyback.explain(residual, x, x.flip(0)).kernels
        # Its result takes the place of what was drawn, so it has no buffer of its own. A GPU stores no draw.
        assert len(set(re.findall(r"\b[bp]\d\b", kernel.source))) == 3

    @parametrize("dynamic", [False, True])
    @parametrize("grad", [False, True])
    def test_views_of_a_written_input_keep_its_offset(self, device, dynamic, grad):
        def fn(scale, x):
            x[1:3] = 2
            x.mul_(3)
            return scale * x, x.view(-1), x.chunk(2)[1], x.t()

        def arguments(rows):
            base = torch.arange(100.0, device=device, requires_grad=grad) + 0
            return torch.ones((), device=device), base[3 : 3 + 4 * rows].view(rows, 4)

        compiled = torch.compile(fn, backend="flyback", fullgraph=True, dynamic=dynamic)
        for rows in (6, 8):
            ours, theirs = arguments(rows), arguments(rows)
            got, expected = compiled(*ours), fn(*theirs)
            assert_close((got, ours), (expected, theirs), rtol=0, atol=0)
            assert [view.storage_offset() for view in got] == [view.storage_offset() for view in expected]

    def test_inputs_that_overlap_only_on_a_later_call(self, device):
        def mirror(out, x):
            out.copy_(x.flip(0) + 1)

        compiled = torch.compile(mirror, backend="flyback", fullgraph=True)
        compiled(torch.rand(64, device=device), torch.rand(64, device=device))
        shared = torch.arange(64.0, device=device)
        with pytest.warns(match="may share memory"):
            compiled(shared, shared[:])
        assert shared.tolist() == list(range(64, 0, -1))

    def test_written_inputs_that_overlap_only_on_a_later_call_are_refused(self, device):
        compiled = torch.compile(lambda a, b: (a.add_(1).sum(), b.mul_(2).sum()), backend="flyback", fullgraph=True)
        compiled(torch.ones(8, device=device), torch.ones(8, device=device))
        shared = torch.ones(12, device=device)
        with pytest.raises(flyback.InputError, match="share memory"):
            compiled(shared[:8], shared[4:])
        assert shared.tolist() == [1] * 12

    def test_autograd_sees_a_write_through_an_aliased_output(self, device):
        def whole_and_row(x):
            y = x * 2
            return y, y[1]

        whole, row = torch.compile(whole_and_row, backend="flyback")(torch.ones(3, 4, device=device))
        loss = (row * torch.ones(4, device=device, requires_grad=True)).sum()
        whole.zero_()
        with pytest.raises(RuntimeError, match="modified"):
            loss.backward()

    def test_lazily_negated_tensors(self, device):
        z = torch.randn(5, dtype=torch.cfloat, device=device)
        assert_close(torch.compile(lambda z: z.conj().imag * 2 + 1, backend="flyback")(z), 1 - 2 * z.imag)
        assert_close(torch.compile(lambda x: x * 2 + 1, backend="flyback")(z.conj().imag), 1 - 2 * z.imag)


instantiate_device_type_tests(TestMemory, globals())
