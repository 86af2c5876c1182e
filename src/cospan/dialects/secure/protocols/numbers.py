"""Secret fixed-point numbers that know their scale, so that a sum of products is truncated once."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction

from cospan.dialects.fixed.words import Word
from cospan.dialects.secure.protocols import bits
from cospan.dialects.secure.protocols.shares import Bilinear, Secret, Shared, product
from cospan.dialects.secure.protocols.truncation import truncate
from cospan.ir.rules import Shape

Real = Fraction | int | float


def scaled(number: Real, fraction: int) -> int:
    return round(Fraction(number) * Fraction(2) ** fraction)


@dataclass(eq=False)
class Number:
    """`secret / 2**fraction`. It is for the caller to keep the secret below a quarter of its ring."""

    secret: Secret
    fraction: int
    square: Number | None = field(default=None, repr=False)
    """What this is the square root of, if it is one: its reciprocal has a shorter protocol."""
    _rescaled: dict[int, Number] = field(default_factory=dict, repr=False)
    _shared: Number | None = field(default=None, repr=False)

    @property
    def shape(self) -> Shape:
        return self.secret.shape

    def map(self, linear: Callable[[Word], Word]) -> Number:
        return Number(self.secret.latest().map(linear), self.fraction)

    def at(self, fraction: int) -> Number:
        """With so many fractional bits."""
        extra = fraction - self.fraction
        if extra and fraction not in self._rescaled:
            secret = (
                self.map(lambda word: word << extra).secret if extra > 0 else truncate(self.secret, -extra)
            )
            self._rescaled[fraction] = Number(secret, fraction)
        return self._rescaled.get(fraction, self)

    def near(self, fraction: int) -> Number:
        """Off by less than a step, and at random: only for tests that either neighbour passes alike."""
        if fraction >= self.fraction:
            return self.at(fraction)
        return Number(truncate(self.secret, self.fraction - fraction, exact=False), fraction)

    def shared(self) -> Number:
        if isinstance(self.secret, Shared):
            return self
        if self._shared is None:
            self._shared = Number(self.secret.shared(), self.fraction)
        return self._shared

    def doubled(self, times: int = 1) -> Number:
        """Times a power of two, for nothing."""
        return Number(self.secret, self.fraction - times)

    def times(self, constant: Real, fraction: int) -> Number:
        """Times a constant that is rounded to so many fractional bits."""
        factor = scaled(constant, fraction)
        return Number(self.map(lambda word: word * factor).secret, self.fraction + fraction)

    def product(self, other: Number, times: Bilinear) -> Number:
        return Number(product(self.secret, other.secret, times), self.fraction + other.fraction)

    def gated(self, bit: Secret) -> Number:
        return Number(bits.gated(bit, self.secret), self.fraction)

    def negated_if(self, bit: Secret) -> Number:
        x = self.shared()
        return x - x.gated(bit).map(lambda word: word << 1)

    def __add__(self, other: Number | Real) -> Number:
        if not isinstance(other, Number):
            return Number(self.secret.plus(scaled(other, self.fraction)), self.fraction)
        fraction = max(self.fraction, other.fraction)
        return Number(self.at(fraction).secret + other.at(fraction).secret, fraction)

    def __sub__(self, other: Number | Real) -> Number:
        if not isinstance(other, Number):
            return self + -other
        fraction = max(self.fraction, other.fraction)
        return Number(self.at(fraction).secret - other.at(fraction).secret, fraction)

    def __neg__(self) -> Number:
        return Number(-self.secret, self.fraction)

    def __mul__(self, other: Number) -> Number:
        return self.product(other, operator.mul)
