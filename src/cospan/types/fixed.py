"""Fixed-point dtypes: signed integers in a ring of 64 or 128 bits, read as multiples of a power of two."""

from __future__ import annotations

import re
from dataclasses import dataclass

import numpy as np

from cospan.support.errors import CheckError
from cospan.types.tensors import FAMILIES, DType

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


def _read(name: str) -> Fixed:
    found = _NAME.fullmatch(name)
    if found is None:
        raise CheckError(f"{name!r:.80} is not a dtype: write it as fixed64(24, 16)")
    return _fixed(*map(int, found.groups()))


FAMILIES.update(fixed64=_read, fixed128=_read)
