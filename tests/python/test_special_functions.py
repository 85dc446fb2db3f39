import math

import torch
from torch import special

import flyback
from flyback.testing import assert_compiles, dtypes, instantiate_device_type_tests, parametrize
from flyback.testing._contract import assert_accurate

EDGES = [0.0, -0.0, 1, -1, 2, -2, 0.5, -0.5, 8, 1e-30, -1e-30, 90, -90, 1e30, math.inf, -math.inf, math.nan]
BANDS = [(1e-4, 1e-3), (0.01, 0.99), (0.999, 0.9999), (1.1, 2), (2, 4), (4, 8), (8, 9), (9, 30), (30, 80)]

IN_ANY_FLOAT = [
    *(torch.sinc, special.entr, torch.logit, lambda x: x.logit(0.125), lambda x: x.logaddexp2(x.flip(0))),
    *(torch.i0, special.i0e, special.i1, special.i1e),
]
IN_FLOAT32 = {
    "gamma": [torch.digamma, *(lambda x, n=n: x.polygamma(n) for n in (1, 2, 5)), lambda x: x.mvlgamma(3)],
    "bessel_k": [
        special.modified_bessel_k0,
        special.modified_bessel_k1,
        special.scaled_modified_bessel_k0,
        special.scaled_modified_bessel_k1,
    ],
    "others": [torch.erfinv, special.erfcx, special.spherical_bessel_j0, special.modified_bessel_i1],
}
OSCILLATING = [special.bessel_j0, special.bessel_j1, special.bessel_y0, special.bessel_y1, special.airy_ai]
CHEBYSHEV = [getattr(special, f"{shift}chebyshev_polynomial_{kind}") for shift in ("", "shifted_") for kind in "tuvw"]
RECURRED = [
    special.hermite_polynomial_h,
    special.hermite_polynomial_he,
    special.laguerre_polynomial_l,
    special.legendre_polynomial_p,
]


def rows(device, dtype):
    """A row for each band of either sign, and one for each edge."""
    bands = torch.stack([torch.empty(40, dtype=torch.float64).uniform_(*band) for band in BANDS])
    return torch.cat([bands, -bands, torch.tensor(EDGES, dtype=torch.float64)[:, None].expand(-1, 40)]).to(
        device, dtype
    )


def assert_each_row_compiles(functions, *args):
    """Rows are judged apart, since one huge value would hide the others' errors in an RMS."""
    fn = torch.compile(
        lambda *args: [function(*args) for function in functions],
        backend="flyback",
        fullgraph=True,
        options={"fallback": "error"},
    )
    for function, got in zip(functions, fn(*args), strict=True):
        eager, precise = function(*args), function(*(arg.double() for arg in args))
        assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
        for row in range(len(got)):
            assert_accurate(got[row], eager[row], precise[row], f"{function.__name__}, row {row}")


class TestSpecialFunctions:
    @dtypes(torch.float64, torch.float32, torch.bfloat16)
    def test_in_any_float(self, device, dtype):
        assert_each_row_compiles(IN_ANY_FLOAT, rows(device, dtype))

    @dtypes(torch.float64, torch.float32)
    def test_normal_distribution(self, device, dtype):
        tails = torch.finfo(dtype).tiny ** torch.linspace(0.01, 1, 400, dtype=dtype, device=device).view(10, 40)
        assert_each_row_compiles([special.log_ndtr, special.ndtri], torch.cat([rows(device, dtype), tails]))

    @parametrize("family", list(IN_FLOAT32))
    def test_in_float32(self, device, family):
        assert_each_row_compiles(IN_FLOAT32[family], rows(device, torch.float32))

    def test_oscillating_functions(self, device):
        x = rows(device, torch.float32)
        # Eager loses the phase of a huge value, and PyTorch 2.11 is up to 3e-6 off where its asymptotic forms begin.
        size = x.abs()
        is_off = (size == 1e30) | ((size > 2) & (size < 3.5)) | ((size > 5) & (size < 8))
        assert_each_row_compiles(OSCILLATING, x.where(~is_off, x.sign() * 4.5))

    def test_zeta(self, device):
        orders = torch.tensor([0.5, 1, 1.01, 2, 2.5, 3, 11, math.nan], device=device)[:, None, None]
        q = rows(device, torch.float32)
        assert_each_row_compiles([lambda x, q: special.zeta(x, q).flatten(0, 1)], orders, q[q[:, 0].abs() != 1e30])

    def test_chebyshev_polynomials_of_any_degree(self, device):
        x = torch.tensor([0, 1, -1, 0.3, -0.7, 0.97, 1.5, -3, 1e20, -math.inf, math.nan], device=device)[:, None]
        degrees = torch.tensor([-1, -0.5, 0, 1, 2.5, 5, 7, 8, 9, 10, 15], device=device)
        assert_each_row_compiles(CHEBYSHEV, x, degrees)

    @dtypes(torch.float64, torch.int64)
    def test_polynomials_of_constant_degree(self, device, dtype):
        functions = [*RECURRED, special.chebyshev_polynomial_v]
        x = torch.linspace(-4, 4, 33, device=device).to(dtype)
        assert_compiles(lambda x: [function(x, n) for function in functions for n in (-1, 0, 1, 7)], x)

    def test_gradients(self, device):
        def fn(x):
            return x.logit(), x.logit(0.25), x.erfinv(), x.lgamma(), x.digamma(), x.i0()

        assert_compiles(fn, (torch.rand(50, device=device) * 0.9 + 0.05).requires_grad_(), grad=True)

    def test_float64_is_left_to_pytorch_where_roundings_would_differ(self, device):
        x = torch.rand(9, device=device, dtype=torch.float64)
        assert_compiles(lambda x: (x.digamma(), special.bessel_j0(x)), x, fallbacks=2, exact=True)


instantiate_device_type_tests(TestSpecialFunctions, globals())


def test_the_gpu_has_the_functions_that_only_these_use():
    def fn(x):
        return [function(x) for function in OSCILLATING], x.logcumsumexp(0)

    report = flyback.explain(fn, torch.rand(40), target="sm_90")
    assert not report.fallbacks
    assert all(kernel.binary for kernel in report.kernels)
