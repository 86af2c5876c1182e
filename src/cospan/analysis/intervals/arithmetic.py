"""Intervals with exact ends, rounded outwards to a dtype."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from cospan.types.tensors import DType, integer_limits

End = int | float | Fraction
"""An exact number, or a float that is infinite."""

INF = math.inf


@dataclass(frozen=True)
class Interval:
    """Every element of a tensor is between `low` and `high`, or else is NaN, which `nan` must allow."""

    low: float
    high: float
    nan: bool = False
    unwrapped: tuple[float, float] | None = None
    """Where an integer result may wrap around, the range that it would have with enough bits."""
    known: NDArray[Any] | None = field(default=None, compare=False)
    """The tensor itself, when it is a constant or a parameter."""

    @property
    def overflows(self) -> bool:
        return self.unwrapped is not None

    @property
    def bits(self) -> int | None:
        """The width of the least integer that holds every value, with a sign bit if one may be negative.

        For floats that is the whole part. It is None when there is no bound.
        """
        low, high = self.unwrapped or (self.low, self.high)
        if infinite(low) or infinite(high):
            return None
        low, high = math.floor(low), math.floor(high)
        if low >= 0:
            return max(1, high.bit_length())
        return 1 + max((~low).bit_length(), max(high, 0).bit_length())

    @property
    def ends(self) -> tuple[End, End]:
        return exact(self.low), exact(self.high)

    @property
    def has_zero(self) -> bool:
        return self.low <= 0 <= self.high

    @property
    def unbounded(self) -> bool:
        return infinite(self.low) or infinite(self.high)

    def holds(self, values: Any) -> bool:
        """Whether all these values are in the interval."""
        if np.size(values) == 0:
            return True
        other = of_array(np.asarray(values))
        only_nan = other.nan and bool(np.isnan(values).all())
        return (self.nan or not other.nan) and (only_nan or self.low <= other.low <= other.high <= self.high)

    def __repr__(self) -> str:
        rest = ", nan=True" * self.nan + f", unwrapped={self.unwrapped}" * self.overflows
        return f"Interval({self.low}, {self.high}{rest})"

    def __str__(self) -> str:
        ends = (f"{end:.6g}" if isinstance(end, float) else str(end) for end in (self.low, self.high))
        return f"[{', '.join(ends)}]" + (" or NaN" if self.nan else "")


def infinite(end: End) -> bool:
    return isinstance(end, float) and math.isinf(end)


def exact(end: End) -> End:
    return Fraction(end) if isinstance(end, float) and not math.isinf(end) else end


def magnitude(end: End) -> End:
    return -end if end < 0 else end


def plus(a: End, b: End, clash: float) -> End:
    """A sum, which is `clash` for opposite infinities."""
    if infinite(a) and infinite(b):
        return a if a == b else clash
    return a if infinite(a) else b if infinite(b) else a + b


def times(a: End, b: End) -> End:
    """A product in which zero wins over infinity."""
    if a == 0 or b == 0:
        return 0
    if infinite(a) or infinite(b):
        return INF if (a > 0) == (b > 0) else -INF
    return a * b


@cache
def float_limits(dtype: DType) -> tuple[int, Fraction, Fraction]:
    """The bits of precision, the least positive value and the greatest finite one."""
    info = ml_dtypes.finfo(dtype.numpy)  # type: ignore[no-untyped-call]
    return info.nmant + 1, Fraction(float(info.smallest_subnormal)), Fraction(float(info.max))


def everything(dtype: DType) -> Interval:
    return Interval(-INF, INF, True) if dtype.is_float else Interval(*integer_limits(dtype))


def _round_up(end: End, dtype: DType) -> float:
    """The least value of a float dtype that is not below `end`."""
    precision, tiny, largest = float_limits(dtype)
    if end > largest or end == -INF:
        return INF if end > 0 else -INF
    end = max(Fraction(end), -largest)
    spacing = max(Fraction(2) ** (math.frexp(end)[1] - precision), tiny)
    if abs(end) < spacing * 2 ** (precision - 1) and spacing > tiny:  # frexp rounded up to a power of two.
        spacing /= 2
    return float(math.ceil(end / spacing) * spacing)


def fit(low: End, high: End, dtype: DType, nan: bool = False) -> Interval:
    """The values that results between the exact ends can take in a dtype."""
    if dtype.is_float:
        return Interval(0.0 - _round_up(-low, dtype), _round_up(high, dtype), nan)
    if dtype.is_bool:  # Sums and products of bools saturate.
        return Interval(int(low >= 1), int(high > 0))
    ends = (-INF if infinite(low) else math.floor(low), INF if infinite(high) else math.ceil(high))
    least, most = integer_limits(dtype)
    return Interval(*ends) if least <= ends[0] and ends[1] <= most else Interval(least, most, False, ends)


def loosen(low: End, high: End, error: End, floor: End = 0) -> tuple[End, End]:
    """Ends moved outwards by the fraction `error` of themselves, and by `floor`, but not across zero."""
    lower = plus(plus(low, -times(magnitude(low), error), -INF), -floor, -INF)
    higher = plus(plus(high, times(magnitude(high), error), INF), floor, INF)
    return (max(lower, 0) if low >= 0 else lower), (min(higher, 0) if high <= 0 else higher)


def hull(intervals: Iterable[Interval]) -> Interval:
    parts = list(intervals)
    return Interval(min(p.low for p in parts), max(p.high for p in parts), any(p.nan for p in parts))


def of_array(array: NDArray[Any]) -> Interval:
    if array.size == 0:
        return Interval(0, 0, known=array)
    if array.dtype.kind in "biu":
        return Interval(int(array.min()), int(array.max()), known=array)
    missing = np.isnan(array)
    numbers = array[~missing] if missing.any() else array
    low, high = (float(numbers.min()), float(numbers.max())) if numbers.size else (0.0, 0.0)
    return Interval(low, high, numbers is not array, known=array)
