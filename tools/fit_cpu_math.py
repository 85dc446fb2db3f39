"""Fits the polynomials in src/codegen/cpu/include/flyback/math.h, and prints them lowest power first.

Each is a weighted minimax fit by Lawson's iteration. Coefficients are rounded to float32 one at a time, and the
rest are fitted again to make up for it. Needs numpy.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

erf = np.vectorize(math.erf)
erfc = np.vectorize(math.erfc)


def minimax(basis: Array, values: Array) -> Array:
    emphasis = np.ones(len(values))
    for _ in range(200):
        root = np.sqrt(emphasis)
        solution = np.linalg.lstsq(basis * root[:, None], values * root, rcond=None)[0]
        emphasis *= np.abs(basis @ solution - values) + 1e-30
        emphasis /= emphasis.sum()
    return np.asarray(solution, dtype=np.float64)


def fit(name: str, terms: int, low: float, high: float, problem: Callable[[Array], tuple[Array, Array, Array]]) -> None:
    """`problem` gives the polynomial's variable, its wanted value, and what an error in that value is scaled by."""
    variable, wanted, weight = problem(low + (high - low) * (1 - np.cos(np.linspace(0.01, np.pi, 600))) / 2)
    basis = np.vander(variable, terms, increasing=True) * weight[:, None]
    rest = wanted * weight
    coefficients = []
    for power in range(terms):
        coefficient = np.float32(minimax(basis[:, power:], rest)[0])
        rest = rest - float(coefficient) * basis[:, power]
        coefficients.append(f"{coefficient:.9g}F")
    print(f"{name}: error {np.abs(rest).max() * 2**24:.2f} * 2^-24\n  {', '.join(coefficients)}")


def main() -> None:
    reach = math.log(2) / 2 + 1e-4
    fit("exp(x) = 1 + x + x^2 P(x)", 5, -reach, reach, lambda x: (x, (np.expm1(x) - x) / x**2, x**2 / np.exp(x)))
    fit("tanh(x) = x + x^3 P(x^2)", 5, 0, 0.625, lambda x: (x**2, (np.tanh(x) - x) / x**3, x**3 / np.tanh(x)))
    fit("erf(x) = x + x P(x^2)", 7, 0, 1, lambda x: (x**2, erf(x) / x - 1, x / erf(x)))
    fit("erf(x) = 1 - P(x - 1)^4", 8, 1, 4, lambda x: (x - 1, erfc(x) ** 0.25, 4 * erfc(x) ** 0.75))


if __name__ == "__main__":
    main()
