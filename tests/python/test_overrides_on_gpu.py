"""The shipped bmm override, and a user's own, on a GPU that the bundle has code for."""

import contextlib
import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from processes import run_script

import flyback
import flyback.triton as ft
from flyback import overrides

triton = pytest.importorskip("triton")
tl = pytest.importorskip("triton.language")

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() not in [(9, 0), (10, 0), (12, 0)],
    reason="needs a Hopper or Blackwell GPU",
)
DTYPES = [torch.float32, torch.bfloat16]
DEVICE = "cuda"


@pytest.fixture(autouse=True)
def enabled():
    overrides.enable("bmm")
    yield
    overrides.disable()


def randn(*sizes, dtype=torch.float32, **options):
    return torch.randn(sizes, dtype=dtype, device=DEVICE, **options)


def operands(batch, rows, columns, depth=1, **options):
    return randn(batch, rows, depth, **options), randn(batch, depth, columns, **options)


def off_by_4_bytes(tensor):
    skipped = 4 // tensor.element_size()
    return tensor.new_empty(skipped + tensor.numel())[skipped:].view(tensor.shape).copy_(tensor)


def aten(*args, **kwargs):
    with overrides.disabled():
        return torch.bmm(*args, **kwargs)


@contextlib.contextmanager
def takes(op="bmm", **routes):
    """Within the block, so many calls take each route. Only the first route goes through flyback's launcher."""
    before, launches = overrides.counts(op), flyback.stats()["kernel_launches"]
    yield
    taken = {route: count - before[route] for route, count in overrides.counts(op).items()}
    assert taken == {"aot": 0, "jit": 0, "aten": 0} | routes
    assert flyback.stats()["kernel_launches"] - launches == taken["aot"]


def check(route, a, b):
    with takes(**{route: 1}):
        result = torch.bmm(a, b)
    expected = aten(a, b)
    assert bool(overrides.covers("bmm", a, b)) == (route == "aot")
    assert (result.dtype, result.stride()) == (expected.dtype, expected.stride())
    assert torch.equal(result, expected), (a.shape, b.shape)


@pytest.mark.parametrize("dtype", DTYPES)
def test_covered_shapes_equal_aten(dtype):
    for rows in (1, 2, 31, 32, 33, 96, 97, 128, 250):
        for columns in (128, 129, 200, 255, 384, 1016):
            check("aot", *operands(1, rows, columns, dtype=dtype))
            check("aot", *operands(5, rows, columns, dtype=dtype))
    check("aot", *operands(70000, 1, 129, dtype=dtype))
    check("aot", randn(3, 1, 50, dtype=dtype).mT, randn(3, 200, 1, dtype=dtype).mT)
    check("aot", randn(1, 64, 1, dtype=dtype).expand(3, -1, -1), randn(3, 1, 259, dtype=dtype)[..., :256])


@pytest.mark.parametrize("dtype", DTYPES)
def test_padding_stays_untouched(dtype):
    for rows, columns, padding in [(64, 256, 8), (7, 200, 8), (100, 129, 7), (100, 128, 1), (1, 255, 2), (9, 131, 0)]:
        a, b = operands(3, rows, columns, dtype=dtype)
        memory = randn(4, rows, columns + padding, dtype=dtype)
        expected, out = memory.clone(), memory[:3, :, :columns]
        expected[:3, :, :columns] = aten(a, b)
        with takes(aot=1):
            assert torch.bmm(a, b, out=out) is out
        assert torch.equal(memory, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_special_values_equal_atens(dtype):
    limits = torch.finfo(dtype)
    values = [0.0, -0.0, 1.0, -1.5, limits.tiny, limits.tiny / 4, limits.max, torch.inf, -torch.inf, torch.nan]
    values = torch.tensor(values, dtype=dtype, device=DEVICE)
    a, b = values.repeat(8).view(2, 40, 1), values.repeat(32).view(2, 1, 160)
    with takes(aot=1):
        result = torch.bmm(a, b)
    expected = aten(a, b)
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(result[expected == 0].signbit(), expected[expected == 0].signbit())


def test_what_declines_gives_atens_result():
    a, b = operands(2, 40, 256)
    check("jit", a.half(), b.half())
    check("jit", a.double(), b.double())
    check("jit", a[:, ::2], b)
    check("jit", a, b[..., ::2])
    check("jit", off_by_4_bytes(a), b)
    check("jit", a.bfloat16(), off_by_4_bytes(b.bfloat16()))
    for sizes in [(2, 40, 127), (2, 40, 128, 2), (2, 40, 128, 0), (0, 40, 128), (2, 0, 128)]:
        check("aten", *operands(*sizes))
    out, resized = off_by_4_bytes(randn(2, 40, 256)), randn(0)
    with takes(jit=1, aten=1):
        torch.bmm(a, b, out=out)
        torch.bmm(a, b, out=resized)
    assert torch.equal(out, aten(a, b))
    assert torch.equal(resized, out)


def test_errors_are_atens_own():
    a, b = operands(2, 4, 128)
    for call in [
        lambda: torch.bmm(a, b.bfloat16()),
        lambda: torch.bmm(a, b.cpu()),
        lambda: torch.bmm(a, b, out=randn(2, 4, 128, dtype=torch.bfloat16)),
        lambda: torch.bmm(a, b, out=randn(2, 1, 128).expand(2, 4, 128)),
    ]:
        overrides.disable("bmm")
        with pytest.raises(RuntimeError) as expected:
            call()
        overrides.enable("bmm")
        with takes(aten=1), pytest.raises(RuntimeError) as raised:
            call()
        assert (raised.type, str(raised.value)) == (expected.type, str(expected.value))


def test_the_longest_row_is_run():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB")
    a = torch.full((1, 1, 1), 1.5, dtype=torch.bfloat16, device=DEVICE)
    b = torch.empty(1, 1, 2**31, dtype=torch.bfloat16, device=DEVICE)
    for part in b.split(2**28, dim=2):
        part.normal_()
    assert not overrides.covers("bmm", a, b)
    b = torch.empty(1, 1, 2**31 - 1, dtype=torch.bfloat16, device=DEVICE).copy_(b[..., 1:])
    with takes(aot=1):
        result = torch.bmm(a, b)
    for got, factor in zip(result.split(2**28, dim=2), b.split(2**28, dim=2), strict=True):
        assert torch.equal(got, a * factor)


def test_covers_is_true_exactly_when_the_kernel_is_launched():
    choose = random.Random(0).choice

    def tensor(sizes, dtype):
        step, padding, offset = choose([1] * 9 + [2]), choose([0, 0, 0, 3, 8]), choose([0] * 8 + [2, 8])
        wide = (*sizes[:2], sizes[2] * step + padding * (sizes[2] > 1))
        memory = randn(offset + wide[0] * wide[1] * wide[2], dtype=dtype)[offset:].view(wide)
        return memory[..., : sizes[2] * step : step]

    launched = []
    for _ in range(400):
        batch, rows, depth = choose([0, *[1, 2, 5] * 4]), choose([1, 3, 32, 96, 97, 130]), choose([1] * 9 + [2])
        columns, dtype = choose([127, 128, 129, 200, 255, 384]), choose([*DTYPES * 5, torch.float16])
        a, b = tensor((batch, rows, depth), dtype), tensor((batch, depth, columns), dtype)
        out = choose([None, tensor((batch, rows, columns), dtype)])
        covered = overrides.covers("bmm", a, b, out=out)
        with overrides.disabled(jit_only=True), takes(**{"aot" if covered else "aten": 1}):
            result = torch.bmm(a, b, out=out)
        assert depth > 1 or torch.equal(result, aten(a, b))
        launched.append(bool(covered))
    assert 80 < sum(launched) < 320


def test_disabled_holds_off_one_route_or_both():
    a, b = operands(2, 4, 128)
    with overrides.disabled(jit_only=True), takes(aot=1, aten=1):
        torch.bmm(a, b)
        torch.bmm(a.half(), b.half())
    with overrides.disabled(), takes(aten=2):
        torch.bmm(a, b)
        torch.bmm(a.half(), b.half())
    overrides.disable("bmm")
    with takes():
        torch.bmm(a, b)


def test_autograd_and_autocast():
    a, b = operands(2, 40, 128, requires_grad=True)
    gradient = randn(2, 40, 128)
    with takes(aot=1, aten=2):
        gradients = torch.autograd.grad(torch.bmm(a, b), (a, b), gradient)
    torch.testing.assert_close(gradients, torch.autograd.grad(aten(a, b), (a, b), gradient))
    for dtype, route in [(torch.bfloat16, "aot"), (torch.float16, "jit")]:
        with torch.autocast(DEVICE, dtype):
            with takes(**{route: 1}):
                result = torch.bmm(a, b)
            assert result.dtype == dtype
            assert torch.equal(result, aten(a, b))

    # The gradient of a matrix in a product with a vector is an outer product, made on autograd's thread.
    matrix, vector = randn(2, 40, 128, requires_grad=True), randn(2, 128, 1)
    with takes(aot=1, aten=1):
        (found,) = torch.autograd.grad(torch.bmm(matrix, vector), matrix, a.detach())
    assert torch.equal(found, a * vector.mT)


def test_it_runs_on_the_current_stream():
    a, b = operands(2, 40, 128)
    expected = aten(a * 2, b)
    torch.bmm(a, b)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), takes(aot=1):
        torch.cuda._sleep(50_000_000)
        assert torch.equal(torch.bmm(a.mul_(2), b), expected)


def test_threads_with_no_context():
    a, b = operands(2, 40, 129)
    outs = list(torch.zeros(8, 2, 40, 129, device=DEVICE))
    torch.cuda.synchronize()

    def call(out):
        assert ctypes.CDLL("libcuda.so.1").cuCtxSetCurrent(None) == 0
        torch.bmm(a, b, out=out)
        return torch.bmm(a, b)

    with takes(aot=16), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, outs))
    assert all(torch.equal(result, aten(a, b)) for result in results + outs)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_another_device_stays_current():
    a, b = (tensor.to("cuda:1") for tensor in operands(2, 40, 128))
    check("aot", a, b)
    check("jit", a.half(), b.half())
    assert torch.cuda.current_device() == 0


PRELUDE = """
        import torch
        from flyback import overrides
        a, b = torch.randn(2, 40, 1, device="cuda"), torch.randn(2, 1, 129, device="cuda")
"""


def test_a_first_call_inside_a_capture_leaves_the_jit_cold(tmp_path):
    script = """
        from flyback import _triton
        overrides.enable("bmm")
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = torch.bmm(a, b)
        a.normal_()
        graph.replay()
        assert torch.equal(result, a * b)
        print(overrides.counts("bmm"), _triton.jit_cache_size(overrides._load_bmm_kernel()))
    """
    assert run_script(PRELUDE + script, TRITON_CACHE_DIR=str(tmp_path)) == "{'aot': 1, 'jit': 0, 'aten': 0} 0"
    assert not list(tmp_path.rglob("*.cubin"))


def test_the_jit_route_can_be_captured():
    a, b = operands(2, 40, 256, dtype=torch.float16)
    torch.bmm(a, b)
    graph = torch.cuda.CUDAGraph()
    with takes(jit=1), torch.cuda.graph(graph):
        result = torch.bmm(a, b)
    a.normal_()
    graph.replay()
    assert torch.equal(result, aten(a, b))


def test_with_no_triton_and_no_memory():
    script = """
        overrides.enable("bmm")
        assert torch.equal(torch.bmm(a, b), a * b)
        assert torch.equal(torch.bmm(a.half(), b.half()), a.half() * b.half())
        torch.cuda.set_per_process_memory_fraction(0.01)
        try:
            torch.bmm(a.new_ones(1, 2**15, 1), b.new_ones(1, 1, 2**15))
        except torch.OutOfMemoryError:
            print(overrides.counts("bmm"))
    """
    blocked = "\n        import sys; sys.modules['triton'] = None"
    assert run_script(blocked + PRELUDE + script) == "{'aot': 1, 'jit': 0, 'aten': 2}"


def test_with_the_bundle_missing_the_jit_serves(monkeypatch, tmp_path):
    overrides.disable()
    with monkeypatch.context() as patch:
        patch.setattr(overrides, "_overrides", {})
        patch.setattr(overrides, "_SHIPPED_BUNDLES", tmp_path)
        overrides.enable("bmm")
        try:
            check("jit", *operands(2, 40, 256))
            assert "missing" in overrides.covers("bmm", *operands(2, 40, 256)).reason
        finally:
            overrides.disable()


@triton.jit
def scaled_sum(x, y, out, alpha, size, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + at, mask=at < size) + alpha * tl.load(y + at, mask=at < size)
    tl.store(out + at, total, mask=at < size)


def test_a_users_override_of_another_operator(tmp_path, monkeypatch):
    size, block = ft.symbols("size BLOCK")
    x, y, out = (ft.Tensor(name, [size]) for name in ("x", "y", "out"))
    alpha = ft.Float("alpha")
    declaration = ft.Declaration(
        inputs=[x, y, alpha],
        outputs=[out],
        arguments={"x": x, "y": y, "out": out, "alpha": alpha, "size": size},
        grid=[ft.cdiv(size, block)],
        variants=[ft.Variant("float32", {"BLOCK": 256})],
    )
    bundle = tmp_path / "add.flyback"
    ft.export(scaled_sum, declaration, bundle)
    monkeypatch.setattr(overrides, "_overrides", dict(overrides._overrides))
    overrides.register("add", declaration, bundle=bundle, kernel=lambda: scaled_sum, jit_dtypes=[torch.float64])

    p, q, into = randn(1000), randn(1000), randn(1000)
    calls = [
        lambda: p + q,
        lambda: torch.add(p, q, alpha=0.5, out=into).clone(),
        lambda: torch.add(p.double(), q.double(), alpha=2),
        lambda: p[:, None] + q,
        lambda: p + 1.5,
    ]
    expected = [call() for call in calls]
    into.zero_()
    overrides.enable("add")
    try:
        with takes("add", aot=2, jit=1, aten=2):
            results = [call() for call in calls]
    finally:
        overrides.disable("add")
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
