"""Fits the polynomials of the elementary functions. Its output is native/elementwise/coefficients.py.

Each is the least-squares fit at Chebyshev nodes, reweighted (Lawson's iteration) towards the smallest
largest error, where the error is weighted by its effect on the function's result.
"""

import mpmath as mp
import numpy as np

mp.mp.dps = 60


def fit(function, weight, low, high, terms):
    count = 4 * terms
    angles = [mp.pi * (i + mp.mpf(0.5)) / count for i in range(count)]
    nodes = [(low + high) / 2 + (high - low) / 2 * mp.cos(angle) for angle in angles]
    rows = [[weight(x) * x**power for power in range(terms)] for x in nodes]
    wanted = [weight(x) * function(x) for x in nodes]
    emphasis = [mp.mpf(1)] * count
    for _ in range(12):
        columns = [[e * row[j] for e, row in zip(emphasis, rows)] for j in range(terms)]
        normal = [[mp.fdot(column, [row[j] for row in rows]) for j in range(terms)] for column in columns]
        solution = mp.lu_solve(mp.matrix(normal), mp.matrix([mp.fdot(c, wanted) for c in columns]))
        errors = [abs(mp.fdot(row, solution) - y) for row, y in zip(rows, wanted)]
        emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors)]
    return list(solution)


def of_square(function):
    return lambda z: function(mp.sqrt(z))


HALF_LN2, ONE, ZERO = mp.log(2) / 2 * 1.001, mp.mpf(1), mp.mpf(0)
QUARTER_TURN_SQUARED = (mp.pi / 4 * 1.001) ** 2

# name: what P is, P itself, the weight of its error, its interval, and its terms by float width
FITS = {
    "EXP": (
        "exp(r) = 1 + r + r² P(r), for |r| <= ln(2) / 2",
        lambda r: (mp.expm1(r) - r) / r**2,
        abs,
        lambda bits: (-HALF_LN2, HALF_LN2),
        {32: 5, 64: 11},
    ),
    "LOG": (
        "log((1 + s) / (1 - s)) = 2s + s³ P(s²), for |s| <= 3 - 2 sqrt(2)",
        of_square(lambda s: (2 * mp.atanh(s) - 2 * s) / s**3),
        abs,
        lambda bits: (ZERO, mp.mpf(0.0295)),
        {32: 3, 64: 7},
    ),
    "ERF_NEAR": (
        "erf(x) = x + x P(x²), for |x| <= 1",
        of_square(lambda x: mp.erf(x) / x - 1),
        lambda z: 1,
        lambda bits: (ZERO, ONE),
        {32: 7, 64: 12},
    ),
    "ERF_FAR": (
        "erf(x) = 1 - exp(P(x - 1)), from 1 to where it rounds to 1",
        lambda t: mp.log(mp.erfc(t + 1)),
        lambda t: mp.erfc(t + 1),
        lambda bits: (ZERO, mp.mpf(3 if bits == 32 else 5)),
        {32: 7, 64: 19},
    ),
    "SIN": (
        "sin(r) = r + r³ P(r²), for |r| <= π / 4",
        of_square(lambda r: (mp.sin(r) - r) / r**3),
        abs,
        lambda bits: (ZERO, QUARTER_TURN_SQUARED),
        {32: 3, 64: 6},
    ),
    "COS": (
        "cos(r) = 1 + r² P(r²), for |r| <= π / 4",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        abs,
        lambda bits: (ZERO, QUARTER_TURN_SQUARED),
        {32: 4, 64: 7},
    ),
    "ARCTAN": (
        "arctan(x) = x + x³ P(x²), for |x| <= 1",
        of_square(lambda x: (mp.atan(x) - x) / x**3),
        abs,
        lambda bits: (ZERO, ONE),
        {32: 8, 64: 20},
    ),
}

if __name__ == "__main__":
    print('"""Polynomials by float width, constant term first. Made by fit_coefficients.py."""')
    for name, (meaning, function, weight, interval, terms) in FITS.items():
        table = {}
        for bits, count in terms.items():
            solution = fit(function, weight, *interval(bits), count)
            table[bits] = tuple(float(str(np.dtype(f"f{bits // 8}").type(float(c)))) for c in solution)
        print(f"\n# {meaning}\n{name} = {table}")
