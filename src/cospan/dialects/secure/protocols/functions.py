"""Elementary functions of secret numbers: reduce the argument, evaluate a series, and scale back.

Inside they carry more fractional bits than the dtype has. Results may come with more too.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction

from cospan.dialects.fixed.formats import EXP_CEILING, SPARE_BITS, headroom
from cospan.dialects.secure.protocols import bits
from cospan.dialects.secure.protocols.numbers import Number, Real, scaled
from cospan.dialects.secure.protocols.polynomials import ERF_REACH, approximate, constant
from cospan.dialects.secure.protocols.shares import Secret
from cospan.types.fixed import Fixed

_GUARD_BITS = 8
_TWO = Fraction(2)
_EXP_MARGIN = Fraction("0.0645385")  # -log(EXP_CEILING), which must be the same on every machine.


def working_bits(dtype: Fixed) -> int:
    """A product of two numbers below 8 with so many fractional bits still fits the ring."""
    return min(dtype.fractional + _GUARD_BITS, dtype.bits // 2 - 4)


def _series(name: str, t: Number, dtype: Fixed, first: int | None = None) -> Number:
    return approximate(name, t.at(working_bits(dtype)), dtype.fractional + 4, first)


def _power_of_root_two(exponent: int) -> Fraction:
    return Fraction(math.isqrt(2 << 200), 1 << 100) ** (exponent % 2) * _TWO ** (exponent // 2)


class Normalised:
    """A number from 0 up, as `m * 2**e` with m in [1/2, 1). At 0 every function of e is 0."""

    def __init__(self, x: Number, magnitude_bits: int, dtype: Fixed) -> None:
        self.dtype = dtype
        self.exponents = range(1 - x.fraction, magnitude_bits + 1 - x.fraction)
        self.one_hot = bits.as_number(bits.leading_one(x.secret, magnitude_bits), dtype.bits)
        top = self.exponents[-1]
        mantissa = (x * self.of_exponent(lambda e: 2 ** (top - e), 0)).doubled(-top)
        self.centred = mantissa.at(magnitude_bits).doubled(2) - self.of_exponent(lambda e: 3, 0)
        """4m - 3, which is in [-1, 1)."""

    def of_exponent(self, function: Callable[[int], Real], fraction: int) -> Number:
        table = [scaled(function(e), fraction) for e in self.exponents]
        return Number(bits.weighted(self.one_hot, table), fraction)

    def times_power(self, name: str, factor: Callable[[int], Real], largest_bits: int) -> Number:
        """A function of m times one of e, for a product below `2**largest_bits`."""
        room = self.dtype.bits - SPARE_BITS - largest_bits
        inner = _series(name, self.centred, self.dtype).at(min(working_bits(self.dtype), room // 2))
        return inner * self.of_exponent(factor, min(room - inner.fraction, inner.fraction + 2))


def _normalised(x: Number, dtype: Fixed) -> Normalised:
    return Normalised(x.shared(), dtype.magnitude_bits, dtype)


def sqrt(x: Number, dtype: Fixed) -> Number:
    return _normalised(x, dtype).times_power("square root", _power_of_root_two, dtype.integral // 2 + 2)


def inverse_sqrt(x: Number, dtype: Fixed) -> Number:
    largest = min(dtype.integral, dtype.fractional // 2 + 2)
    return _normalised(x, dtype).times_power("inverse square root", lambda e: _power_of_root_two(-e), largest)


def log(x: Number, dtype: Fixed) -> Number:
    """At 0 it gives a little less than the log of the last place."""
    parts, ln2, working = _normalised(x, dtype), constant("ln2"), working_bits(dtype)
    lowest = -dtype.fractional
    whole = parts.of_exponent(lambda e: (e - lowest) * ln2, working) + lowest * ln2
    return _series("log", parts.centred, dtype).at(working) + whole


def divide(x: Number, y: Number, dtype: Fixed) -> Number:
    """The scale of y is taken out in stages, so that a large divisor loses no precision."""
    negative = bits.is_negative(y.secret, dtype.magnitude_bits)
    parts = _normalised(y.negated_if(negative), dtype)
    room = max(headroom(dtype), 1)
    inverse = _series("half reciprocal", parts.centred, dtype).at(min(working_bits(dtype), room))
    done = min(room - inverse.fraction, dtype.integral)
    scale = parts.of_exponent(lambda e: _TWO ** max(1 - e, -done), done).negated_if(negative)
    quotient = x * (inverse * scale)
    while done < dtype.integral - 1:
        step = min(room, dtype.integral - 1 - done)
        factors = {e: _TWO ** -min(max(e - 1 - done, 0), step) for e in parts.exponents}
        quotient = quotient.at(dtype.fractional) * parts.of_exponent(factors.__getitem__, step)
        done += step
    return quotient


def _is_below(x: Number, bound: Real, dtype: Fixed) -> Secret:
    """For a bound below 128 in size, and an x that may be the difference of two values."""
    return bits.is_negative((x.shared() - bound).secret, max(dtype.magnitude_bits + 1, x.fraction + 7) + 1)


def _exp(
    x: Number, dtype: Fixed, largest_bits: int, fraction: int, too_large: Secret | None = None
) -> Number:
    """For results below `2**largest_bits`. Those that are `too_large`, or below `2**-fraction`, become 0."""
    ring, working, ln2 = dtype.bits - SPARE_BITS, working_bits(dtype), constant("ln2")
    x = x.shared()
    counts = bits.flipped(_is_below(x, -fraction * ln2, dtype))
    counts = counts if too_large is None else counts + too_large
    # Where x is so large in size that this overflows, `counts` is 0.
    exponent = x.times(1 / ln2, min(ring - 8 - x.fraction, working + 8)).at(working)
    whole = exponent.at(0)
    mantissa = _series("power of root two", (exponent - whole).doubled(), dtype)
    shift = fraction + 1
    index, ring_size = (whole + shift).secret, 1 << dtype.bits
    digit, low = bits.looked_up(index, [range(8), [1 << k for k in range(8)]])
    size = 1 << ((largest_bits + shift) // 8).bit_length()
    (high,) = bits.looked_up(index - digit, [[(1 << 8 * k) % ring_size for k in range(size)]], shift=3)
    power = Number(bits.gated(counts, low) * high, shift)
    return mantissa.at(min(working, ring - largest_bits - shift)) * power


def largest_exponent(dtype: Fixed) -> Fraction:
    return dtype.integral * constant("ln2") - _EXP_MARGIN


def exp(x: Number, dtype: Fixed) -> Number:
    """It stops growing just short of the dtype's limit, so that even untested it does not wrap."""
    too_large = bits.flipped(_is_below(x, largest_exponent(dtype), dtype))
    ceiling = Number(bits.as_number(too_large, dtype.bits), 0).times(
        EXP_CEILING * 2**dtype.integral, dtype.fractional
    )
    return _exp(x, dtype, dtype.integral, dtype.fractional, too_large) + ceiling


def _exp_of_negative(x: Number, dtype: Fixed) -> Number:
    return _exp(x, dtype, 1, working_bits(dtype)).at(working_bits(dtype))


def sigmoid(x: Number, dtype: Fixed) -> Number:
    negative = bits.is_negative(x.secret, dtype.magnitude_bits)
    small = _exp_of_negative(-x.negated_if(negative), dtype)
    # With t = 2e - 1, 1 / (1 + e) is 2 / (t + 3). The tails are exact, since large values get gated by them.
    upper = _series("half reciprocal", small.doubled() - 1, dtype, first=1).at(working_bits(dtype))
    return (upper - 0.5).negated_if(negative) + 0.5


def tanh(x: Number, dtype: Fixed) -> Number:
    return sigmoid(x.doubled(), dtype).doubled() - 1


def softmax_of_shifted(
    x: Number, axes: tuple[int, ...], count: int, dtype: Fixed, kept: Secret | None
) -> Number:
    """For an x whose greatest element along the axes, which have `count` elements, is 0.

    What is not `kept` gets no weight.
    """
    working = working_bits(dtype)
    terms = _exp_of_negative(x, dtype)
    terms = terms if kept is None else terms.gated(kept).shared()
    total = Normalised(terms.map(lambda word: word.sum(axes, True)), working + count.bit_length() + 1, dtype)
    return terms * total.times_power("half reciprocal", lambda e: _TWO ** min(1 - e, 1), 2).at(working)


def clipped(x: Number, reach: int, dtype: Fixed) -> Number:
    x = x.shared()
    too_high, too_low = bits.flipped(_is_below(x, reach, dtype)), _is_below(x, -reach, dtype)
    return x - (x - reach).gated(too_high) - (x + reach).gated(too_low)


def erf(x: Number, dtype: Fixed) -> Number:
    reach = 4 if dtype.fractional <= 22 else ERF_REACH
    t = clipped(x, reach, dtype).times(
        Fraction(1, reach), min(working_bits(dtype), dtype.bits - 3 - x.fraction)
    )
    return _series(f"erf to {reach}", t, dtype)


def _periodic(name: str, x: Number, dtype: Fixed) -> Number:
    turns = x.times(1 / (2 * constant("pi")), headroom(dtype) + 2)
    return _series(name, (turns - turns.at(0)).doubled(), dtype)


def sin(x: Number, dtype: Fixed) -> Number:
    return _periodic("sin of half turns", x, dtype)


def cos(x: Number, dtype: Fixed) -> Number:
    return _periodic("cos of half turns", x, dtype)
