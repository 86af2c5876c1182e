"""How large a size can get while some of its symbols range from 0 to a limit."""

from collections.abc import Mapping

from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, Size, fold, maximum, minimum, power, symbols

_Range = tuple[Size, Size]


def largest(size: Size, limits: Mapping[str, Size]) -> Size:
    """A size, free of the limited symbols, that `size` never exceeds while each is between 0 and its limit.

    Putting the limits in is not enough: `5 - min(j, 5)` is largest when `j` is 0.
    """
    if not any(symbol.name in limits for symbol in symbols(size)):
        return size

    def of_symbol(symbol: Dim) -> _Range:
        return (0, limits[str(symbol)]) if symbol.name in limits else (symbol, symbol)

    return fold(
        size,
        const=lambda value: (value, value),
        symbol=of_symbol,
        add=lambda a, b: (a[0] + b[0], a[1] + b[1]),
        mul=_times,
        floordiv=_quotient,
        mod=lambda _, b: (minimum(b[0] + 1, 0), maximum(b[1] - 1, 0)),
        min=lambda a, b: (minimum(a[0], b[0]), minimum(a[1], b[1])),
        max=lambda a, b: (maximum(a[0], b[0]), maximum(a[1], b[1])),
        power=_power,
    )[1]


def _times(a: _Range, b: _Range) -> _Range:
    if decide_at_most(0, a[0]) and decide_at_most(0, b[0]):
        return a[0] * b[0], a[1] * b[1]
    lo = hi = a[0] * b[0]
    for corner in (a[0] * b[1], a[1] * b[0], a[1] * b[1]):
        lo, hi = minimum(lo, corner), maximum(hi, corner)
    return lo, hi


def _quotient(a: _Range, b: _Range) -> _Range:
    if b[0] == b[1] and decide_at_most(1, b[0]):
        return a[0] // b[0], a[1] // b[0]
    reach = maximum(a[1], -a[0])
    return -reach, reach


def _power(a: _Range, b: _Range) -> _Range:
    reach = power(maximum(maximum(a[1], -a[0]), 1), b[1])
    return 0 if decide_at_most(0, a[0]) else -reach, reach
