"""Smooth functions on [-1, 1] as Chebyshev series, and their evaluation on a secret in few rounds."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from cospan.dialects.secure.protocols.numbers import Number

_SMALL_DEGREE = 4
"""Series shorter than this are plain sums. Longer ones are split in two by a product."""

ERF_REACH = 6
"""From here on erf is 1 to 55 bits."""

_SHAPES: dict[str, Callable[[Any, Any], Any]] = {
    # A mantissa m in [1/2, 1] is given as t = 4m - 3.
    "half reciprocal": lambda mp, t: 2 / (t + 3),
    "log": lambda mp, t: mp.log((t + 3) / 4),
    "square root": lambda mp, t: mp.sqrt((t + 3) / 4),
    "inverse square root": lambda mp, t: 1 / mp.sqrt((t + 3) / 4),
    "power of root two": lambda mp, t: mp.mpf(2) ** (t / 2),
    "sin of half turns": lambda mp, t: mp.sinpi(t),
    "cos of half turns": lambda mp, t: mp.cospi(t),
    "erf to 4": lambda mp, t: mp.erf(4 * t),
    "erf to 6": lambda mp, t: mp.erf(ERF_REACH * t),
}


@cache
def _arithmetic() -> Any:
    """Software floats, since every party must get the very same coefficients."""
    import mpmath

    context = mpmath.MPContext()
    context.prec = 96
    return context


def _exact(number: Any) -> Fraction:
    return Fraction(int(_arithmetic().nint(number * 2**90)), 2**90)


@cache
def constant(name: str) -> Fraction:
    """`ln2` or `pi`, to 90 bits."""
    return _exact(+getattr(_arithmetic(), name))


@cache
def series(name: str, precision: int) -> tuple[Fraction, ...]:
    """Chebyshev coefficients, without those that add up to less than `2**-precision`."""
    mp, count = _arithmetic(), 96 if name.startswith("erf") else 40
    cosines = [_exact(mp.cospi(mp.mpf(k) / (2 * count))) * 2**90 for k in range(4 * count)]
    values = [
        _exact(_SHAPES[name](mp, mp.cospi(mp.mpf(2 * k + 1) / (2 * count)))) * 2**90 for k in range(count)
    ]
    sums = (
        sum(int(y) * int(cosines[j * (2 * k + 1) % (4 * count)]) for k, y in enumerate(values))
        for j in range(count)
    )
    found = [Fraction(total * (2 if j else 1), count << 180) for j, total in enumerate(sums)]
    dropped = Fraction(0)
    while (dropped := dropped + abs(found[-1])) < Fraction(1, 2**precision) and len(found) > 2:
        found.pop()
    return tuple(c if abs(c) > Fraction(1, 2**80) else Fraction(0) for c in found)


def _pinned(coefficients: Sequence[Fraction], first: int, working: int) -> list[Fraction]:
    """The series in `working` fractional bits, moved so that it is exactly `first` at -1."""
    rest = [Fraction(round(c * 2**working), 2**working) for c in coefficients[1:]]
    return [first + sum(rest[::2], Fraction(0)) - sum(rest[1::2]), *rest]


def approximate(name: str, t: Number, precision: int, first: int | None = None) -> Number:
    """A function of t in [-1, 1], with twice t's fractional bits. Rounds grow as the log of the degree.

    `first` is its value at -1, if that must come out exactly.
    """
    working = t.fraction

    @cache
    def basis(degree: int) -> Number:
        if degree == 1:
            return t.shared()
        twice = (basis(degree - degree // 2) * basis(degree // 2)).doubled().at(working)
        return twice - (basis(1) if degree % 2 else 1)

    def total(coefficients: Sequence[Fraction]) -> Number | Fraction:
        degree = max((j for j, c in enumerate(coefficients) if c), default=0)
        if degree < _SMALL_DEGREE:
            terms = [
                basis(j).times(coefficients[j], working) for j in range(1, degree + 1) if coefficients[j]
            ]
            return sum(terms[1:], terms[0]) + coefficients[0] if terms else coefficients[0]
        # T(k + j) = 2 T(k) T(j) - T(k - j)
        k = 1 << degree.bit_length() - 1
        lower, upper = list(coefficients[:k]), [coefficients[k]]
        for j, c in enumerate(coefficients[k + 1 : degree + 1], 1):
            upper.append(2 * c)
            lower[k - j] -= c
        factor = total(upper)
        leading = (
            basis(k) * factor.at(working) if isinstance(factor, Number) else basis(k).times(factor, working)
        )
        return leading + total(lower)

    terms = series(name, min(precision, working))
    result = total(terms if first is None else _pinned(terms, first, working))
    assert isinstance(result, Number)
    return result
