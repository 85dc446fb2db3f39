"""Writes src/ops/special_fits.h to standard output. Run clang-format on the result. Needs mpmath.

Each function of t in [-1, 1] is interpolated at Chebyshev points. Its series is cut where the rest is well below the
last place of float32 or float64, and is then written in powers of t.
"""

from collections.abc import Callable
from typing import Any

import mpmath as mp

Real = Any
POINTS = 72

HEAD = """\
// Written by tools/fit_special_functions.py. Polynomials in t, for t in [-1, 1], with the lowest power first.
#pragma once

#include <array>

namespace flyback {

template <std::size_t kShort, std::size_t kLong>
struct Fit {
  std::array<double, kShort> float32;
  std::array<double, kLong> float64;
};
"""


def chebyshev_series(function: Callable[[Real], Real]) -> list[Real]:
    angles = [mp.pi * (2 * k + 1) / (2 * POINTS) for k in range(POINTS)]
    samples = [(angle, function(mp.cos(angle))) for angle in angles]
    series = [2 * mp.fsum(value * mp.cos(n * angle) for angle, value in samples) / POINTS for n in range(POINTS)]
    return [series[0] / 2, *series[1:]]


def in_powers(series: list[Real], digits: int) -> list[float]:
    terms = next(n for n in range(POINTS) if mp.fsum(series[n:], absolute=True) < series[0] / 2 ** (digits + 1))
    powers = [mp.mpf(0)] * terms
    this, following = [1], [0, 1]
    for coefficient in series[:terms]:
        for power, count in enumerate(this):
            powers[power] += coefficient * count
        this, following = following, [2 * a - b for a, b in zip([0, *following], [*this, 0, 0], strict=True)]
    return [float(power) for power in powers]


def fit(name: str, meaning: str, function: Callable[[Real], Real]) -> None:
    series = chebyshev_series(function)
    short = [f"{power:.9g}" for power in in_powers(series, 24)]
    long = [repr(power) for power in in_powers(series, 53)]
    print(f"// {meaning}\ninline constexpr Fit<{len(short)}, {len(long)}> {name}{{")
    print(f"{{{', '.join(short)}}},\n{{{', '.join(long)}}}}};\n")


def scaled_erfc(t: Real) -> Real:
    x = 8 / (1 - t) - 4
    return (x + 0.5) * mp.exp(x * x) * mp.erfc(x)


def erfinv_ratio(w: Real) -> Real:
    y = mp.sqrt(-mp.expm1(-w))
    return mp.findroot(lambda z: mp.log(mp.erfc(z) * (1 + y)) + w, mp.sqrt(w)) / y


def erfinv_tail(log_w: Real) -> Real:
    w = mp.exp(log_w)
    return erfinv_ratio(w) / mp.sqrt(w)


def scaled_bessel_i(order: int, t: Real) -> Real:
    x = 16 / (t + 1)
    return mp.sqrt(x) * mp.exp(-x) * mp.besseli(order, x)


def main() -> None:
    mp.mp.dps = 40
    print(HEAD)
    fit("kScaledErfc", "(x + 1/2) erfcx(x), with t = 1 - 8 / (x + 4).", scaled_erfc)
    fit("kErfinvCentre", "erfinv(y) / y, with w = -log(1 - y^2) and t = w / 3 - 1.", lambda t: erfinv_ratio(3 * t + 3))
    fit("kErfinvTail", "The same over sqrt(w), with t = log(w) - 2.75.", lambda t: erfinv_tail(t + 2.75))
    fit("kErfinvFarTail", "The same, with t = (log(w) - 5.25) / 1.5.", lambda t: erfinv_tail(1.5 * t + 5.25))
    fit("kBesselI0Tail", "sqrt(x) exp(-x) I0(x), with t = 16 / x - 1.", lambda t: scaled_bessel_i(0, t))
    fit("kBesselI1Tail", "The same of I1.", lambda t: scaled_bessel_i(1, t))
    print("}  // namespace flyback")


if __name__ == "__main__":
    main()
