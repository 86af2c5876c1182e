"""Checking the numbers that users give as settings: counts, rates and limits."""

import math
from numbers import Integral, Real

from cospan.support.errors import CheckError


def amount(name: str, value: object, *, below: float = math.inf, zero: bool = True) -> float:
    """A finite number from 0 up, or above 0 if `zero` is not allowed."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Real)
        or not 0 <= float(value) < below
        or not (zero or value)
    ):
        bounds = ("from 0 up" if zero else "above 0") + (f", below {below}" if below < math.inf else "")
        raise CheckError(f"{name} is a number {bounds}, not {value!r:.80}")
    return float(value)


def whole(name: str, value: object, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise CheckError(f"{name} is an integer from {least} up, not {value!r:.80}")
    return int(value)
