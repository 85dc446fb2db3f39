"""Runs the samples on a Hopper GPU: those that each Triton left in --kept-bundles, or else newly exported ones."""

import pytest

import flyback

torch = pytest.importorskip("torch")
tree_map = torch.utils._pytree.tree_map
assert_same_values = pytest.importorskip("flyback.testing._contract").assert_same_values
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="needs a Hopper GPU"
)
DEVICE = "cuda"


def launched(kernel, *args, **kwargs):
    before = flyback.stats()["kernel_launches"]
    result = kernel(*args, **kwargs)
    torch.cuda.synchronize()
    assert flyback.stats()["kernel_launches"] == before + 1
    return result


def assert_declined(kernel, *args, **kwargs):
    before = flyback.stats()["kernel_launches"]
    with pytest.raises(flyback.InputError):
        kernel(*args, **kwargs)
    assert flyback.stats()["kernel_launches"] == before


def assert_equal(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def integers(*sizes, dtype=torch.float32, low=1, high=100):
    """Small enough that every type holds them, and that their sums are exact in any order."""
    return torch.randint(low, high, sizes, device=DEVICE).to(dtype)


def padded(tensor, sizes, value=0):
    result = tensor.new_full(sizes, value)
    result[tuple(slice(size) for size in tensor.shape)] = tensor
    return result


def check_doubling(kernel):
    for x in (integers(4096), integers(5001), integers(3000)[::3]):
        assert_equal(launched(kernel, x), 2 * x)


def check_specialised(kernel):
    check_doubling(kernel)
    unaligned = integers(4097)[1:]
    assert_equal(launched(kernel, unaligned), 2 * unaligned)


def check_scalars(kernel):
    out = torch.zeros(7, dtype=torch.float64, device=DEVICE)
    for flag in (1, 0):
        launched(kernel, out, flag, -1.5, -7, 2**40 + 1, 0.1, -(2**35) - 1, 0.1)
        assert out.tolist() == [10 if flag else 20, -1.5, -7, 2**40 + 1, torch.tensor(0.1).item(), -(2**35) - 1, 0.1]


def check_rare_types(kernel):
    fp8 = [integers(512, high=8, dtype=dtype) for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
    u8, u16, u32 = (torch.randint(2 ** (bits - 1), 2**bits, (512,)) for bits in (8, 16, 32))
    unsigned = [u8.to(torch.uint8), u16.to(torch.uint16), u32.to(torch.uint32)]
    keep = integers(512) > 30
    total = fp8[0].float() + fp8[1].float() + (u8 + u16 + (u32 >> 24)).float().to(DEVICE)
    assert_equal(launched(kernel, *fp8, *(each.to(DEVICE) for each in unsigned), keep), total * keep)


def check_tuples(kernel):
    x, y = integers(100), integers(300)[::3]
    assert_equal(launched(kernel, x, y), x + y)


def check_counting(*sizes):
    def check(kernel):
        x = integers(*sizes, dtype=torch.int32)
        assert_equal(launched(kernel, x), x + torch.arange(x.numel(), dtype=torch.int32, device=DEVICE).view(sizes))

    return check


def check_shared_memory(kernel):
    a, b = integers(128, 512, dtype=torch.float16, high=5), integers(512, 128, dtype=torch.float16, high=5)
    assert_equal(launched(kernel, a, b), (a.double() @ b.double()).float())


def check_tiles(**whole_sizes):
    def check(kernel):
        for name, sizes in whole_sizes.items():
            x = integers(70, 160, dtype=getattr(torch, name))[:, :137]
            assert_equal(launched(kernel, x), padded(x, sizes))

    return check


def check_line(kernel):
    x = integers(300)
    assert_equal(launched(kernel, x), padded(x, (384,)))


def check_box(kernel):
    x = integers(2, 9, 24)[:, :5, :20]
    assert_equal(launched(kernel, x), padded(x, (2, 8, 32), torch.nan))


def check_device_descriptors(kernel):
    for x in (integers(70, 100), integers(1000, 516)):
        assert_equal(launched(kernel, x), x + 1)


def check_outer_product(kernel):
    for dtype, m in [(torch.float32, 33), (torch.bfloat16, 128)]:
        for n in (129, 200, 384):
            a, b = integers(3, m, 1, dtype=dtype, high=16), integers(3, 1, n, dtype=dtype, high=16)
            assert_equal(launched(kernel, a, b), a * b)


def check_product(dtype, b_is_transposed):
    def matrix(rows, columns):
        """Its rows are aligned, and what lies between them is not zero."""
        return integers(rows, columns + -columns % 8 + 8, dtype=dtype, low=-2, high=3)[:, :columns]

    def operands(m, n, k):
        a, b = matrix(m, k), matrix(n, k) if b_is_transposed else matrix(k, n)
        return a, b, (a.double() @ (b.T if b_is_transposed else b).double()).to(dtype)

    def check(kernel):
        # Small tiles, then large ones, and then more of those than the GPU has multiprocessors.
        for sizes in [(1, 8, 1), (200, 136, 77), (1000, 1512, 200), (2048, 2048, 512), (3001, 4104, 333)]:
            a, b, expected = operands(*sizes)
            assert_equal(launched(kernel, a, b), expected)

        a, b, expected = operands(200, 136, 77)
        wider = torch.full((210, 160), 7, dtype=dtype, device=DEVICE)
        launched(kernel, a, b, out=wider[:200, :136])
        assert_equal(wider, padded(expected, wider.shape, 7))

        assert_declined(kernel, matrix(200, 78)[:, 1:], b)
        assert_declined(kernel, a.contiguous(), b)
        assert_declined(kernel, *operands(200, 131, 77)[:2], out=wider[:200, :131])

    return check


def check_generated(name):
    def check(bundle):
        model = pytest.importorskip("generated_cases").BUNDLES[name]
        arguments = model.arguments(DEVICE)
        references = model(*tree_map(torch.Tensor.double, arguments))
        for case, got, eager, precise in zip(
            model.cases, bundle(*arguments), model(*arguments), references, strict=True
        ):
            assert_same_values(got, eager, precise, case, exact=model.cases[case].exact)

    return check


def check_generated_draws(bundle):
    model = pytest.importorskip("generated_cases").BUNDLES["generated_draws"]
    bundle.seed(5)
    got = bundle(*model.arguments(DEVICE))
    torch.manual_seed(5)
    assert_equal(got, model(*model.arguments(DEVICE)))


CHECKS = {
    "specialised": check_specialised,
    **dict.fromkeys(["ampere", "clusters", "cooperative", "early_start"], check_doubling),
    "scalars": check_scalars,
    "rare_types": check_rare_types,
    "tuples": check_tuples,
    "grid": check_counting(3, 5, 7),
    "gluon": check_counting(128),
    "shared_memory": check_shared_memory,
    "tiles": check_tiles(bfloat16=(96, 256), float16=(80, 192), float32=(80, 144), uint8=(96, 160)),
    "tiles_without_tma": check_tiles(float32=(80, 144)),
    "line": check_line,
    "box": check_box,
    "box_without_tma": check_box,
    "device_descriptors": check_device_descriptors,
    "outer_product": check_outer_product,
    "matmul": check_product(torch.float16, b_is_transposed=False),
    "linear": check_product(torch.bfloat16, b_is_transposed=True),
    **{name: check_generated(name) for name in ("generated_kernels", "generated_products")},
    "generated_draws": check_generated_draws,
}


def pytest_generate_tests(metafunc):
    if (folder := metafunc.config.getoption("kept_bundles")) is None:
        cases = [pytest.param(name, None, id=name) for name in CHECKS]
    else:
        paths = sorted(folder.rglob("*.flyback"))
        assert paths, f"{folder} holds no bundles"
        cases = [pytest.param(path.stem, path, id=f"{path.parent.name}-{path.stem}") for path in paths]
    metafunc.parametrize(("name", "path"), cases)


def test_a_bundle_gives_pytorchs_values(name, path, tmp_path):
    if path is None:
        path = tmp_path / f"{name}.flyback"
        if model := pytest.importorskip("generated_cases").BUNDLES.get(name):
            flyback.export(model, model.arguments(DEVICE), path, options={"codegen": "triton"})
        else:
            pytest.importorskip("samples").SAMPLES[name].export(path)
    torch.manual_seed(0)
    CHECKS[name](flyback.load(path))
