"""Fixed-point dtypes: signed integers in a ring of 64 or 128 bits, read as multiples of a power of two."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from cospan.support.errors import CheckError
from cospan.types.dtypes import FAMILIES, DType

SPARE_BITS = 2
"""What a product leaves free in its ring: the sign, and the bit that makes a secret truncation never fail."""

EXP_CEILING = 15 / 16
"""The part of the range that `exp` can reach, on shares."""

_NAME = re.compile(r"fixed(64|128)\(\s*(\d{1,3})\s*,\s*(\d{1,3})\s*\)")


class OutOfRange(CheckError, ValueError):
    """A value does not fit its fixed-point dtype, a function's domain, an axis or its declared range."""


@dataclass(frozen=True, eq=False, repr=False)
class Fixed(DType):
    """Multiples of `2**-fractional` that are smaller in size than `2**integral`. Outside they are f64."""

    integral: int
    fractional: int

    @property
    def magnitude_bits(self) -> int:
        """The bits of a value without its sign, which takes the top one if the two parts fill the ring."""
        return min(self.integral + self.fractional, self.bits - 1)

    @property
    def limit(self) -> float:
        """Every value is smaller in size than this."""
        return 2.0 ** (self.magnitude_bits - self.fractional)

    @property
    def last_place(self) -> float:
        return 2.0**-self.fractional

    @property
    def largest(self) -> float:
        """The greatest value that is also an f64."""
        return self.limit - max(self.last_place, self.limit * 2.0**-53)

    @property
    def safe(self) -> float:
        """A result that is no larger than this when computed in f64 is in range."""
        return min(self.largest, self.limit * (1 - 2.0**-48))

    def widened(self, integral: int | None = None) -> Fixed:
        """With so many integral bits and room for products, or else with all that leave 16 fractional."""
        room = 128 - SPARE_BITS
        most = room - 2 * min(self.fractional, 16)
        integral = max(min(most if integral is None else integral, most), min(self.integral + 1, room))
        fractional = min(self.fractional, (room - integral) // 2)
        fits = self.bits == 64 and integral + 2 * fractional + SPARE_BITS <= 64
        return _fixed(64 if fits else 128, integral, fractional)

    def out_of_range(self, wider: Fixed) -> str:
        """The rest of a sentence about a value that does not fit."""
        cause = f"is out of range for {self}, which holds finite numbers smaller than {self.limit:g}"
        return f"{cause}; {wider} holds up to {wider.limit:.3g}" if wider.limit > self.limit else cause

    @property
    def function_error(self) -> float:
        """On shares, an elementary function or a quotient `y` is off by at most this times `1 + abs(y)`."""
        return 4 * 2.0 ** -min(self.fractional, 3 * self.bits // 8)

    @property
    def headroom(self) -> int:
        """How many more fractional bits a value can carry before it is truncated."""
        return self.bits - SPARE_BITS - self.integral - self.fractional

    @property
    def missing_bits(self) -> int:
        """How many bits the ring lacks for a product."""
        return max(0, self.fractional - self.headroom)

    def no_room(self) -> str:
        """Why this dtype cannot be multiplied, as the rest of a sentence about a box."""
        count = self.missing_bits
        fewer = self.fractional - (count + 1) // 2
        remedies = [f"fixed{self.bits}({self.integral}, {fewer})"] * (fewer >= 0)
        remedies += [f"fixed128({self.integral}, {self.fractional})"] * (self.bits == 64 and count <= 64)
        return (
            f"has no room for a product in {self}: it needs {self.integral} + 2*{self.fractional} + "
            f"{SPARE_BITS} = {self.bits + count} bits and the ring has {self.bits}, so "
            f"{'1 bit is' if count == 1 else f'{count} bits are'} missing; "
            f"use {' or '.join(remedies) or 'fewer bits'}"
        )

    def promote_with(self, other: DType) -> DType:
        """Anything else is encoded. Two fixed-point dtypes meet in the least one that holds both."""
        if not isinstance(other, Fixed):
            return self
        integral, fractional = max(self.integral, other.integral), max(self.fractional, other.fractional)
        ring = max(self.bits, other.bits)
        if integral + fractional > ring:
            raise CheckError(f"no dtype of {ring} bits holds both {self} and {other}: cast one")
        return _fixed(ring, integral, fractional)


def _fixed(ring: int, integral: int, fractional: int) -> Fixed:
    for count in (integral, fractional):
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise CheckError(f"fixed{ring} needs two counts of bits, but gets {count!r:.80}")
    name = f"fixed{ring}({integral}, {fractional})"
    if not 0 < integral + fractional <= ring:
        raise CheckError(f"{name} has {integral + fractional} bits, but its ring holds 1 to {ring}")
    return Fixed(name, np.dtype(np.float64), "x", ring, int(integral), int(fractional))


def fixed64(integral: int, fractional: int) -> Fixed:
    """Fixed point in 64 bits. A product needs `integral + 2*fractional <= 62`."""
    return _fixed(64, integral, fractional)


def fixed128(integral: int, fractional: int) -> Fixed:
    """Fixed point in 128 bits. A product needs `integral + 2*fractional <= 126`."""
    return _fixed(128, integral, fractional)


DEFAULT_FORMAT = fixed128(24, 40)
"""What secret floats are computed in, unless the diagram names another dtype."""


def _read(name: str) -> Fixed:
    found = _NAME.fullmatch(name)
    if found is None:
        raise CheckError(f"{name!r:.80} is not a dtype: write it as fixed64(24, 16)")
    return _fixed(*map(int, found.groups()))


FAMILIES.update(fixed64=_read, fixed128=_read)
