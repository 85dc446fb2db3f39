import math
import threading

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.backends.common import aot_autograd

import flyback
from flyback._upsampling import upsampling_kept_whole
from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests


def image(device, *shape, dtype=torch.float32, channels_last=False, grad=False):
    x = (torch.rand(shape, device=device) * 200).to(dtype)
    if channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.requires_grad_(grad)


def with_infinities(x):
    x.view(-1)[3::29] = math.inf
    x.view(-1)[7::61] = -math.inf
    x.view(-1)[11::97] = math.nan
    return x


def resized(x, mode, *requests, **options):
    """An int in a request is a size, and a float is a scale."""
    results = []
    for request in requests:
        first = request[0] if isinstance(request, tuple) else request
        key = "scale_factor" if isinstance(first, float) else "size"
        results.append(F.interpolate(x, mode=mode, **{key: request}, **options))
    return results


class TestUpsampling:
    @dtypes(torch.float64, torch.uint8)
    def test_nearest_picks_eagers_pixels(self, device, dtype):
        # Scales that give 1 or 2 times the size, ratios that round, and images on both sides of the CPU's thresholds.
        def fn(line, plane, volume):
            return [
                resized(line, mode, 1.04, 82)
                + resized(plane, mode, (1.1, 2.1), (1.1, 9.4))
                + resized(volume, mode, 1.1)
                for mode in ("nearest", "nearest-exact")
            ]

        line, plane = image(device, 1, 2, 2, dtype=dtype), image(device, 1, 2, 7, 14, dtype=dtype)
        assert_compiles(fn, line, plane, image(device, 1, 4, 3, 5, 9, dtype=dtype, channels_last=True), exact=True)

    def test_doubling_fuses_with_its_neighbours(self, device):
        up = torch.nn.Upsample(scale_factor=2)
        x, skip = image(device, 2, 3, 5, 6, channels_last=True), image(device, 2, 3, 10, 12, channels_last=True)
        assert_compiles(lambda x, skip: up(x + 1) * skip, x, skip, kernels=1, exact=True)

    def test_infinities_spread_as_in_eager(self, device):
        def fn(x):
            return (
                resized(x, "bilinear", 2.0, (6, 13), (6, 9)),
                resized(x, "bilinear", (11, 1), align_corners=True),
                resized(x, "bicubic", (1.5, 0.7)),
            )

        assert_compiles(fn, with_infinities(image(device, 2, 3, 6, 9)))

    def test_gradients(self, device):
        def fn(line, plane, volume):
            return (
                resized(line, "nearest", 1.7) + resized(line, "nearest-exact", 4) + resized(line, "linear", 1.5),
                resized(plane, "bicubic", (6, 4)),
                resized(volume, "nearest", (8.0, 2.0, 1.5)),
            )

        shapes = [(2, 3, 7), (1, 2, 4, 5), (1, 2, 3, 4, 5)]
        assert_compiles(fn, *(image(device, *shape, grad=True) for shape in shapes), grad=True)

    def test_one_plan_serves_every_size(self, device):
        def fn(x, like):
            size = like.shape[2:]
            return F.interpolate(x, size), F.interpolate(x, scale_factor=1.5, mode="bilinear", align_corners=True)

        calls = [
            (image(device, 2, 3, *source, grad=True), image(device, 2, 3, *target))
            for source, target in [((5, 7), (9, 4)), ((6, 8), (6, 8)), ((14, 4), (46, 90))]
        ]
        with torch._dynamo.config.patch(error_on_recompile=True):
            assert_compiles(fn, *calls[0], then=calls[1:], grad=True, dynamic=True)

    def test_direct_calls_and_inference_mode(self, device):
        def fn(x):
            aten = torch.ops.aten
            return aten.upsample_bilinear2d.vec(x, [7, 8], False, None), aten.upsample_nearest2d(x, [5, 6], 1.1, 1.1)

        with torch.inference_mode():
            assert_compiles(fn, with_infinities(image(device, 1, 2, 5, 6)))

    def test_function_transforms(self, device):
        def fn(x):
            return torch.vmap(torch.func.grad(lambda y: F.interpolate(y, scale_factor=2.0).square().sum()))(x)

        assert_compiles(fn, image(device, 2, 1, 2, 3, 4))

    def test_empty_batch(self, device):
        assert_compiles(lambda x: resized(x, "bilinear", 2.0) + resized(x, "nearest", 3), image(device, 0, 2, 4, 4))

    def test_antialiasing_stays_whole(self, device):
        x = image(device, 1, 3, 8, 9)
        assert_compiles(lambda x: resized(x, "bilinear", 4, antialias=True), x, fallbacks=1, exact=True)

    def test_grid_sample(self, device):
        def fn(x, grid, volume, cloud):
            return (
                F.grid_sample(x, grid, "bilinear", "zeros", align_corners=False),
                F.grid_sample(x, grid, "nearest", "reflection", align_corners=True),
                F.grid_sample(x, grid, "bicubic", "reflection", align_corners=False),
                F.grid_sample(volume, cloud, "bilinear", "border", align_corners=False),
            )

        grid, cloud = torch.randn(2, 4, 6, 2, device=device), torch.randn(1, 3, 4, 5, 3, device=device)
        grid[0] = (grid[0] * 4).round() / 4  # on pixels, and halfway between them
        assert_compiles(fn, image(device, 2, 3, 5, 9), grid, image(device, 1, 2, 3, 1, 5), cloud)

    def test_affine_grid(self, device):
        def fn(plane, volume):
            return F.affine_grid(plane, (2, 1, 5, 7), True), F.affine_grid(volume, (2, 1, 3, 1, 4), False)

        assert_compiles(fn, torch.randn(2, 2, 3, device=device), torch.randn(2, 3, 4, device=device))


instantiate_device_type_tests(TestUpsampling, globals())


def test_fixed_point_interpolation_stays_whole():
    x = image("cpu", 1, 3, 8, 9, dtype=torch.uint8)
    assert_compiles(lambda x: resized(x, "bilinear", 1.7) + resized(x, "bicubic", 5), x, fallbacks=2)


@pytest.mark.parametrize(
    ("dtype", "scale", "message"), [(torch.int64, 2.0, "not implemented for"), (torch.float32, 0.1, "greater than 0")]
)
def test_what_eager_refuses_is_refused(dtype, scale, message):
    compiled = torch.compile(lambda x: F.interpolate(x, scale_factor=scale, mode="bilinear"), backend="flyback")
    with pytest.raises(RuntimeError, match=message):
        compiled(image("cpu", 1, 1, 4, 4, dtype=dtype))


def test_other_backends_still_get_the_decomposition():
    ops = []

    def record(gm, example_inputs):
        ops.extend(str(node.target) for node in gm.graph.nodes)
        return gm

    compiled = torch.compile(lambda x: F.interpolate(x, scale_factor=2.0), backend=aot_autograd(fw_compiler=record))
    with upsampling_kept_whole():
        thread = threading.Thread(target=compiled, args=(image("cpu", 1, 1, 4, 4),))
        thread.start()
        thread.join()
    assert "aten._unsafe_index.Tensor" in ops


def test_gpu_forms_build():
    def fn(x, gradient):
        backward = torch.ops.aten._upsample_nearest_exact2d_backward(gradient, [9, 4], x.shape)
        return resized(x, "nearest", (9, 4)), resized(x, "bilinear", 2.0), backward

    report = flyback.explain(fn, image("cpu", 2, 3, 5, 7), image("cpu", 2, 3, 9, 4), target="sm_90")
    assert not report.fallbacks
    assert all(kernel.binary for kernel in report.kernels)
