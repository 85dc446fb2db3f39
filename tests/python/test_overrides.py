"""flyback.overrides with no GPU: what the shipped bundle covers, and the router on the CPU's dispatch key."""

import contextlib
import functools
import gc
import threading
import warnings
import weakref

import pytest
import torch
from processes import run_script
from torch._subclasses import FakeTensorMode

import flyback
import flyback.triton as ft
from flyback import overrides
from flyback.overrides import _bmm
from flyback.overrides._dispatcher import find_operator
from flyback.overrides._override import Override

pytest.importorskip("triton")

LARGEST = 2**31 - 1


def meta(*sizes, dtype=torch.float32):
    return torch.empty(sizes, dtype=dtype, device="meta")


def operands(batch, rows, columns, depth=1, make=meta, **options):
    return make(batch, rows, depth, **options), make(batch, depth, columns, **options)


random_operands = functools.partial(operands, make=torch.randn)


def covers(*args, **kwargs):
    return overrides.covers("bmm", *args, **{"target": "sm_90"} | kwargs)


@pytest.mark.parametrize("target", [*_bmm.TARGETS, None])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_every_outer_product_from_128_columns_is_covered(target, dtype):
    if target is None and torch.cuda.is_available():
        pytest.skip("the answer depends on this machine's GPU")
    for rows in (1, 2, 31, 96, 97, 1000):
        for columns in (128, 129, 200, 255, 384):
            found = covers(*operands(3, rows, columns, dtype=dtype), target=target)
            assert (bool(found), found.reason) == (True, None)
    assert covers(meta(3, 1, 7, dtype=dtype).mT, meta(3, 130, 1, dtype=dtype).mT, target=target)
    assert covers(*operands(3, 7, 130, dtype=dtype), out=meta(3, 7, 133, dtype=dtype)[..., :130], target=target)
    assert covers(*operands(1, 1, LARGEST, dtype=dtype), target=target)


@pytest.mark.parametrize(
    ("args", "out", "reason"),
    [
        (operands(2, 4, 128, dtype=torch.float16), None, "float16"),
        (operands(2, 4, 128, dtype=torch.float64), None, "float64"),
        ((meta(2, 4, 1), meta(2, 1, 128, dtype=torch.bfloat16)), None, "bfloat16"),
        (operands(2, 4, 127), None, "N >= 128"),
        (operands(2, 4, 128, depth=2), None, "K == 1"),
        (operands(0, 4, 128), None, "B >= 1"),
        (operands(2, 0, 128), None, "M >= 1"),
        ((meta(2, 8, 1)[:, ::2], meta(2, 1, 128)), None, "a_row"),
        ((meta(2, 4, 1), meta(2, 1, 256)[..., ::2]), None, "b_column"),
        ((meta(9)[1:].view(2, 4, 1), meta(2, 1, 128)), None, "align"),
        (operands(2, 4, 128), meta(1025)[1:].view(2, 4, 128), "align"),
        (operands(1, 1, 2**31), None, str(LARGEST)),
        (operands(2**12, 2**12, 128), None, str(LARGEST)),
        ((meta(3, 2**30, 1)[:, :4], meta(3, 1, 128)), None, str(LARGEST)),
        (operands(3, 4, 128), meta(3, 4, 2**28)[..., :128], str(LARGEST)),
        (operands(2, 4, 128), meta(2, 1, 128).expand(2, 4, 128), "stride 1 of 'out'"),
        (operands(2, 4, 128), meta(1024).as_strided((2, 4, 128), (256, 128, 1)), "overlaps itself"),
        (operands(2, 4, 128), meta(2, 4, 129), "129"),
        (operands(2, 4, 128), meta(2, 4, 128, dtype=torch.bfloat16), "bfloat16"),
        ((meta(2, 4, 1), torch.empty(2, 1, 128)), None, "several devices"),
    ],
)
def test_covers_says_why_it_declines(args, out, reason):
    found = covers(*args, out=out)
    assert not found
    assert reason in found.reason


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_covers_sees_where_tensors_lie(device):
    memory, a = torch.empty(2048, device=device), torch.empty(2, 4, 1, device=device)
    b = memory[:256].view(2, 1, 128)
    assert covers(a, b, out=memory[256:1280].view(2, 4, 128))
    assert "overlaps another" in covers(a, b, out=memory[252:1276].view(2, 4, 128)).reason
    assert not covers(a, memory[1:257].view(2, 1, 128))
    assert device == "meta" or not covers(a, b, target=None)
    assert "sm_80" in covers(a, b, target="sm_80").reason


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_covers_never_raises_on_odd_arguments():
    a, b = operands(2, 4, 128, make=torch.empty)
    odd = [torch.empty(()), torch.empty(4), a[0], a[None], a.to_sparse(), a.to(torch.complex64), a.to_mkldnn()]
    odd += [torch.nested.nested_tensor(list(a)), FakeTensorMode().from_tensor(a), None, 1, 2**70, 1.5, "a", [a]]
    calls = [(), (a,), (a, b, b), (a,) * 40, *((it, b) for it in odd), *((a, it) for it in odd)]
    calls += [(meta(1, 1, 1).expand(2**30, 2**30, 1), meta(1, 1, 1).expand(2**30, 1, 2**30))]
    for found in [*(covers(*args) for args in calls), *(covers(a, b, out=it) for it in odd if it is not None)]:
        assert not found
        assert found.reason


def test_an_operator_has_several_names():
    for name in ("bmm", "aten::bmm", "bmm.default", torch.ops.aten.bmm, torch.ops.aten.bmm.default):
        assert overrides.covers(name, *operands(2, 4, 128), target="sm_90")


def test_bad_requests_name_their_cause():
    for request, cause in [
        (lambda: overrides.enable("bmmm"), "not an ATen operator"),
        (lambda: overrides.enable(torch.bmm), "a name such as"),
        (lambda: overrides.counts("mm"), "has no override"),
        (lambda: overrides.enable("bmm.out"), "bmm.default"),
        (lambda: covers(*operands(2, 4, 128), target="hopper"), "hopper"),
        (lambda: overrides.register("bmm", _bmm.DECLARATION), "a bundle, a kernel or both"),
        (lambda: overrides.register("mul_", _bmm.DECLARATION, kernel=object), "new tensors"),
        (lambda: overrides.register("outer", _bmm.DECLARATION, kernel=object), "through other operators"),
        (lambda: overrides.register("sin", _bmm.DECLARATION, kernel=object), "cannot serve aten::sin"),
        (lambda: overrides.register("bmm", _bmm.DECLARATION, bundle=__file__), "bundle"),
    ]:
        with pytest.raises(flyback.InputError, match=cause):
            request()


class StandIn:
    """Takes the place of Triton's launch, and marks its results by adding 1000."""

    def __init__(self, compute):
        self.compute = compute
        self.error = None
        self.attempts = 0

    def __getitem__(self, grid):
        raise AssertionError("only launch() is called")

    def launch(self, declaration, arguments):
        self.attempts += 1
        if self.error is not None:
            raise self.error
        count = len(declaration.inputs)
        result = self.compute(*arguments[:count]) + 1000
        return [arguments[count].copy_(result) if arguments[count:] else result]


@pytest.fixture
def on_cpu(monkeypatch):
    """Enables an override on the CPU's key."""
    monkeypatch.setattr(ft._jit, "launch", lambda kernel, declaration, _, args: kernel.launch(declaration, args))
    with contextlib.ExitStack() as stack:

        def enable(op="bmm", declaration=_bmm.DECLARATION, kernel=None):
            override = Override(find_operator(op), declaration, None, kernel or StandIn(torch.mul), (), on_cpu=True)
            stack.callback(override.disable)
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                override.enable()
            return override

        yield enable


@pytest.fixture(params=["native", "python"])
def bmm(request, on_cpu):
    """Behind another's Python kernel, the router is in Python too."""
    with contextlib.ExitStack() as stack:
        if request.param == "python":
            for op in (torch.ops.aten.bmm.default, torch.ops.aten.bmm.out):
                stack.callback(in_front_of(op, lambda *args, **kwargs: NotImplemented))
        override = on_cpu()
        stack.callback(override.disable)
        assert bool(override._undo) == (request.param == "python")
        yield override


def in_front_of(op, kernel):
    with overrides._dispatcher.quietly():
        return overrides._dispatcher.put_in_front(op, "CPU", kernel)


def test_calls_are_routed_and_counted(bmm):
    a, b = random_operands(2, 4, 128)
    out = torch.empty(2, 4, 130)[..., :128]
    assert torch.equal(torch.bmm(a, b), a * b + 1000)
    assert torch.bmm(a, b, out=out) is out
    assert torch.equal(out, a * b + 1000)
    assert out._version == 1
    assert torch.equal(a @ b, out)
    assert torch.equal(torch.bmm(a, b[..., :127]), a * b[..., :127])
    assert torch.equal(torch.bmm(a.double(), b.double()), a.double() * b.double())
    resized = torch.empty(0)
    assert torch.bmm(a, b, out=resized) is resized
    assert torch.equal(resized, a * b)
    assert bmm.counts() == {"aot": 0, "jit": 3, "aten": 3}


def test_errors_are_atens_own(bmm):
    a, b = random_operands(2, 4, 128)
    for call in [
        lambda: torch.bmm(a, b.double()),
        lambda: torch.bmm(a[0], b),
        lambda: torch.bmm(a[:1], b),
        lambda: torch.bmm(a, b, out=torch.empty(2, 4, 128, dtype=torch.int32)),
        lambda: torch.bmm(a.bool(), b.bool()),
    ]:
        bmm.disable()
        with pytest.raises(RuntimeError) as expected:
            call()
        bmm.enable()
        with pytest.raises(RuntimeError) as raised:
            call()
        assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))
    assert bmm.counts() == {"aot": 0, "jit": 0, "aten": 5}


def test_an_overlapping_out_is_left_to_aten(bmm):
    a, b = random_operands(2, 4, 128)
    memory = torch.zeros(2, 4, 128)
    for args, out in [((a, b), torch.empty(2, 1, 128).expand(2, 4, 128)), ((a, memory[:, :1]), memory)]:
        with contextlib.suppress(RuntimeError):
            torch.bmm(*args, out=out)
    assert bmm.counts() == {"aot": 0, "jit": 0, "aten": 2}


@pytest.mark.parametrize("columns", [127, 128])
def test_no_reference_is_kept_or_lost(bmm, columns):
    a, b = random_operands(2, 4, columns)
    out = torch.bmm(a, b)
    torch.bmm(a, b, out=out)
    with contextlib.suppress(RuntimeError):
        torch.bmm(a, b.double(), out=out)
    assert [tensor._use_count() for tensor in (a, b, out)] == [1, 1, 1]
    references = list(map(weakref.ref, (a, b, out)))
    del a, b, out
    gc.collect(1)
    assert [reference() for reference in references] == [None] * 3


def test_autograd_and_autocast_come_first(bmm):
    a, b = random_operands(2, 4, 128, requires_grad=True)
    torch.bmm(a, b).sum().backward()
    torch.testing.assert_close(a.grad, b.sum(2, keepdim=True).expand_as(a))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.bmm(a, b).dtype == torch.bfloat16
    assert bmm.counts() == {"aot": 0, "jit": 2, "aten": 2}


def test_disabled_nests_and_holds_for_every_thread(bmm):
    a, b = random_operands(2, 4, 128)

    def call_from_threads():
        threads = [threading.Thread(target=lambda: [torch.bmm(a, b) for _ in range(25)]) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    with pytest.raises(KeyError), overrides.disabled():
        with overrides.disabled():
            pass
        call_from_threads()
        raise KeyError
    with overrides.disabled(jit_only=True):
        torch.bmm(a, b)
    call_from_threads()
    assert bmm.counts() == {"aot": 0, "jit": 100, "aten": 101}


def test_dynamo_does_not_trace_the_routes(bmm):
    a, b = random_operands(2, 4, 128)
    graphs = []
    eager = torch.compiler.disable(lambda: torch.bmm(a, b), recursive=False)
    compiled = torch.compile(lambda: [eager()], backend=lambda graph, _: graphs.append(graph) or graph)
    assert torch.equal(compiled()[0], a * b + 1000)
    assert not graphs


def test_disable_restores_what_was_there(on_cpu):
    a, b = random_operands(2, 4, 127)
    before = torch._C._dispatch_dump("aten::bmm"), torch._C._dispatch_dump("aten::bmm.out")
    override = on_cpu()
    override.enable()
    override.disable()
    assert before == (torch._C._dispatch_dump("aten::bmm"), torch._C._dispatch_dump("aten::bmm.out"))

    with contextlib.ExitStack() as stack:
        stack.callback(in_front_of(torch.ops.aten.bmm.default, lambda a, b: torch.tensor(7)))
        stack.callback(override.disable)
        override.enable()
        assert torch.bmm(a, b) == 7
        override.disable()
        assert torch.bmm(a, b) == 7
    assert override.counts()["aten"] == 1


def test_a_failed_jit_warns_once_and_is_not_tried_again(on_cpu):
    a, b = random_operands(2, 4, 128)
    kernel = StandIn(torch.mul)
    kernel.error = ValueError("ptxas is unwell")
    override = on_cpu(kernel=lambda: kernel)
    with pytest.warns(RuntimeWarning, match="aten::bmm.*ptxas is unwell") as caught:
        results = [torch.bmm(a, b), torch.bmm(a, b), torch.bmm(a.bfloat16(), b.bfloat16())]
    assert torch.equal(results[1], a * b)
    assert (len(caught), kernel.attempts, override.counts()["aten"]) == (1, 2, 3)


def test_an_operator_with_scalars_is_routed_in_python(on_cpu):
    (size,) = ft.symbols("size")
    x, y, out = (ft.Tensor(name, [size]) for name in ("x", "y", "out"))
    declare = functools.partial(ft.Declaration, outputs=[out], arguments={}, grid=[1], variants=[ft.Variant("float32")])
    subtract = on_cpu("sub", declare(inputs=[x, y]), StandIn(lambda x, y: x + -y))
    lerp = on_cpu("lerp.Scalar", declare(inputs=[x, y, ft.Float("weight")]), StandIn(lambda x, y, weight: x * weight))
    ones, integers = torch.ones(3), torch.ones(3, dtype=torch.int32)
    assert torch.sub(ones, ones).tolist() == torch.sub(ones, ones, out=torch.empty(3)).tolist() == [1000] * 3
    assert torch.sub(ones, ones, alpha=3).tolist() == [-2] * 3
    assert subtract.counts() == {"aot": 0, "jit": 2, "aten": 1}
    assert torch.lerp(ones, ones, 0.5).tolist() == [1000.5] * 3
    assert lerp.counts()["jit"] == 1
    # Python's numbers promote less than tensors do.
    assert [(it.dtype, it.tolist()) for it in (integers - 0.5, integers[0] - 2, torch.rsub(ones[0].half(), 0.5))] == [
        (torch.float32, [0.5] * 3),
        (torch.int32, -1),
        (torch.float16, -0.5),
    ]


def test_it_needs_no_triton_and_prints_nothing():
    printed = run_script("""
        import os, sys
        os.dup2(1, 2)
        sys.modules["triton"] = None
        import torch
        before = torch._C._dispatch_dump("aten::bmm")
        from flyback import overrides
        a, b = torch.ones(2, 4, 1), torch.ones(2, 1, 128)
        assert overrides.covers("bmm", a, b, target="sm_90")
        assert torch._C._dispatch_dump("aten::bmm") == before
        overrides.enable()
        for name in ("aten::bmm", "aten::bmm.out") if torch.version.cuda else ():
            assert "CUDA: registered at flyback.overrides" in torch._C._dispatch_dump(name)
        overrides.disable()
        assert torch._C._dispatch_dump("aten::bmm") == before and "torch._dynamo" not in sys.modules
        print("done")
    """)
    assert printed == "done"


def test_the_kernel_is_exact_on_each_of_its_paths():
    """In Triton's interpreter, which does not round to bfloat16 as a GPU does."""
    run_script(
        """
        import torch
        from flyback import _triton, overrides
        from flyback.overrides import _bmm, _bmm_kernel
        from flyback.overrides._override import Override
        _triton.jit_function = lambda kernel: kernel
        # Triton 3.6 makes a loop's bounds into integers in a way that NumPy has since dropped.
        as_integer = lambda bound: bound.handle.data.item() if hasattr(bound, "handle") else bound
        _bmm_kernel.range = lambda start, end, step: (
            start + done for done in range(0, as_integer(end - start), as_integer(step))
        )
        bmm = Override(overrides.find_operator("bmm"), _bmm.DECLARATION, None, overrides._load_bmm_kernel,
                       _bmm.JIT_DTYPES, on_cpu=True)
        bmm.enable()
        cases = [  # batch, rows, columns, padding, inner stride
            (16, 30, 128, 0, 1), (1, 127, 248, 8, 1),  # tiles
            (40, 1, 128, 0, 1), (3, 7, 200, 8, 1),  # vectors
            (37, 1, 129, 0, 1), (2, 9, 131, 0, 1), (2, 3, 128, 0, 2),  # across rows
            (2, 97, 131, 0, 1), (3, 17, 263, 4, 1), (2, 33, 128, 0, 2),  # shifted tiles
            (2, 7, 129, 3, 1),  # elements
        ]
        calls = [(dtype, *case) for dtype in (torch.float32, torch.float16) for case in cases]
        for dtype, batch, rows, columns, padding, step in [*calls, (torch.float64, 3, 3, 129, 0, 1)]:
            a = torch.randn(batch, rows * step, 1, dtype=dtype)[:, ::step]
            b = torch.randn(batch, 1, columns * step, dtype=dtype)[..., ::step]
            a[0, 0] = 0
            memory = torch.full((batch + 1, rows, columns + padding), 7, dtype=dtype)
            expected = memory.clone()
            expected[:batch, :, :columns] = a * b
            torch.bmm(a, b, out=memory[:batch, :, :columns])
            assert torch.equal(memory, expected) and not memory[0, 0].signbit().any(), (memory.shape, step)
        assert bmm.counts() == {"aot": 0, "jit": 23, "aten": 0}, bmm.counts()
        """,
        TRITON_INTERPRET="1",
    )
