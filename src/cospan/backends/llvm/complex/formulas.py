"""Each elementwise primitive on complex numbers, in real arithmetic on wires.

A formula takes the real and the imaginary part of each operand, and gives those of its result.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from cospan.types.tensors import float_limits

Real = Any
Pair = tuple[Real, Real]

_LARGEST_WHOLE_POWER = 99
"""NumPy multiplies up to here, so that `1j ** 2` is exactly -1."""


def _chosen(flag: Real, yes: Pair, no: Pair) -> Pair:
    return np.where(flag, yes[0], no[0]), np.where(flag, yes[1], no[1])


def _times(factor: Real, other: Real) -> Real:
    """A factor of 0 wins over an infinity."""
    return np.where(factor == 0, factor * np.where(other < 0, -1, 1).astype(factor.dtype), factor * other)


def multiply(a: Real, b: Real, c: Real, d: Real) -> Pair:
    return a * c - b * d, a * d + b * c


def divide(a: Real, b: Real, c: Real, d: Real) -> Pair:
    """Smith's algorithm, as in NumPy: the square of the divisor could overflow or vanish."""
    is_wide = abs(c) >= abs(d)
    (large, small), (p, q) = _chosen(is_wide, (c, d), (d, c)), _chosen(is_wide, (a, b), (b, a))
    ratio = small / large
    scale = 1 / (large + small * ratio)
    quotient = (p + q * ratio) * scale, np.where(is_wide, b - a * ratio, b * ratio - a) * scale
    return _chosen((c == 0) & (d == 0), (a / abs(c), b / abs(c)), quotient)


def sign(x: Real, y: Real) -> Pair:
    size = np.hypot(x, y)
    along_an_axis = _chosen(np.isinf(x), (np.sign(x), 0), (0, np.sign(y)))
    return _chosen(
        size == 0, (size, size), _chosen(np.isinf(x) ^ np.isinf(y), along_an_axis, (x / size, y / size))
    )


def sqrt(x: Real, y: Real) -> Pair:
    scale = np.where(np.maximum(abs(x), abs(y)) > 1, 0.25, 4.0).astype(x.dtype)  # The sum may not overflow.
    large = np.sqrt((abs(x * scale) + np.hypot(x * scale, y * scale)) / 2) / np.sqrt(scale)
    large = np.where(np.isinf(y), math.inf, large)
    small = np.where((large == 0) | np.isinf(y), large, abs(y) / (2 * large))
    real, imag = _chosen(x < 0, (small, large), (large, small))
    return real, np.copysign(imag, y)


def exp(x: Real, y: Real) -> Pair:
    """Where `exp(x)` overflows, its product with a sine may not, so there it is taken in two halves."""
    is_large = x > int(math.log(float_limits(x.type.dtype).max))
    size = np.exp(np.where(is_large, x / 2, x))
    again, y = np.where(is_large, size, 1), np.where((x == -math.inf) & ~np.isfinite(y), 0, y)
    return size * np.cos(y) * again, np.where(y == 0, y, size * np.sin(y) * again)


def expm1(x: Real, y: Real) -> Pair:
    half = np.sin(y / 2)
    return np.expm1(x) * np.cos(y) - 2 * half * half, np.exp(x) * np.sin(y)


def log(x: Real, y: Real) -> Pair:
    size, large, small = np.hypot(x, y), np.maximum(abs(x), abs(y)), np.minimum(abs(x), abs(y))
    near_one = np.log1p((large - 1) * (large + 1) + small * small) / 2
    return np.where((size > 0.71) & (size < 1.73), near_one, np.log(size)), np.arctan2(y, x)


def sin(x: Real, y: Real) -> Pair:
    return _times(np.sin(x), np.cosh(y)), np.cos(x) * np.sinh(y)


def cos(x: Real, y: Real) -> Pair:
    return np.cos(x) * np.cosh(y), -_times(np.sin(x), np.sinh(y))


def tanh(x: Real, y: Real) -> Pair:
    """Kahan's formula. Far from the imaginary axis its squares would overflow."""
    tangent, s = np.tan(y), np.sinh(x)
    secant = 1 + tangent * tangent
    divisor = 1 + secant * s * s
    far = np.sign(x), 4 * np.sin(y) * np.cos(y) * np.exp(-2 * abs(x))
    is_far = abs(x) > -math.log(float_limits(x.type.dtype).eps) / 2 + 1
    return _chosen(is_far, far, (secant * np.sqrt(1 + s * s) * s / divisor, tangent / divisor))


def _whole_power(count: int, x: Real, y: Real, *_: Real) -> Pair:
    one = np.ones_like(x), np.zeros_like(x)
    result = (x, y) if count else one
    for bit in bin(abs(count))[3:]:
        result = multiply(*result, *result)
        result = multiply(*result, x, y) if bit == "1" else result
    return divide(*one, *result) if count < 0 else result


def power(x: Real, y: Real, a: Real, b: Real) -> Pair:
    is_whole = (b == 0) & (np.rint(a) == a) & (abs(a) <= _LARGEST_WHOLE_POWER)
    count, square = np.where(is_whole, abs(a), 0).astype(np.int32), (x, y)
    product = one = np.ones_like(x), np.zeros_like(x)
    for place in range(_LARGEST_WHOLE_POWER.bit_length()):
        product = _chosen(count & (1 << place) != 0, multiply(*product, *square), product)
        square = multiply(*square, *square)
    result = _chosen(
        is_whole, _chosen(a < 0, divide(*one, *product), product), exp(*multiply(a, b, *log(x, y)))
    )
    at_zero = np.where(a > 0, 0, math.nan).astype(x.dtype)
    return _chosen((x == 0) & (y == 0) & ((a != 0) | (b != 0)), (at_zero, at_zero), result)


WHOLE_POWERS: dict[complex, Callable[..., Pair]] = {
    count: partial(_whole_power, count) for count in range(-_LARGEST_WHOLE_POWER, _LARGEST_WHOLE_POWER + 1)
}
"""For an exponent that is a constant."""

FORMULAS: dict[str, Callable[..., Pair | Real]] = {
    **{
        each.__name__: each for each in (multiply, divide, sign, sqrt, exp, expm1, log, sin, cos, tanh, power)
    },
    "log1p": lambda x, y: (np.log(np.hypot(1 + x, y)), np.arctan2(y, 1 + x)),
    "absolute": lambda x, y: np.hypot(x, y),
    "equal": lambda a, b, c, d: (a == c) & (b == d),
    "not_equal": lambda a, b, c, d: (a != c) | (b != d),
}
