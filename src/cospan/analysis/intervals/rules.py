"""The range of each primitive's result, from the ranges of its operands.

The rules hold on every back end: they allow for sums in any order, fused multiply-adds, and elementary
functions that are a few units in the last place off.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np

from cospan.analysis.intervals.arithmetic import (
    INF,
    End,
    Interval,
    everything,
    exact,
    fit,
    float_limits,
    hull,
    infinite,
    loosen,
    magnitude,
    of_array,
    plus,
    times,
)
from cospan.ir.context import NodeContext
from cospan.ir.evaluate import RuleTable
from cospan.types.dims import Size, bounds, product
from cospan.types.tensors import DType, f32, integer_limits

_FUNCTION_ULPS = 16
_LARGEST_EXPONENT = 4096


class RuleContext(NodeContext):
    @property
    def is_float(self) -> bool:
        return self.dtype.is_float

    def fit(self, ends: Sequence[End], nan: bool = False) -> Interval:
        return fit(min(ends), max(ends), self.dtype, nan)

    def approximate(self, ends: list[float], nan: bool, limit: float = INF) -> Interval:
        """The result of an elementary function, whose magnitude never passes `limit`."""
        precision, tiny, _ = float_limits(self.dtype)
        error = Fraction(_FUNCTION_ULPS if self.dtype.bits > 16 else 1, 2 ** (precision - 1))
        # A vector unit may flush what is not normal to zero, or round it up to the least normal.
        low, high = loosen(exact(min(ends)), exact(max(ends)), error, tiny * 2**precision)
        low = min(low, float_limits(self.dtype)[2] * (1 - error))
        if max(ends) == 0 == min(ends):
            high = tiny * 2**precision
        return fit(max(low, -limit), min(high, limit), self.dtype, nan)

    def reduced(self) -> Size:
        """How many elements a reduction or a running total takes in."""
        return product(self.operand().shape[axis] for axis in self.axes)


RULES: RuleTable[Interval] = RuleTable()


def span(size: Size) -> tuple[End, End]:
    low, high = bounds(size)
    return -INF if low is None else low, INF if high is None else high


def _count(size: Size) -> tuple[End, End]:
    low, high = span(size)
    return max(low, 0), high


@RULES.rule("add")
def _add(use: RuleContext, a: Interval, b: Interval) -> Interval:
    clash = (a.high == INF and b.low == -INF) or (a.low == -INF and b.high == INF)
    ends = plus(a.ends[0], b.ends[0], -INF), plus(a.ends[1], b.ends[1], INF)
    return use.fit(ends, a.nan or b.nan or clash)


@RULES.rule("subtract")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    return _add(use, a, Interval(-b.high, -b.low, b.nan))


def _products(a: Interval, b: Interval) -> tuple[list[End], bool]:
    nan = a.nan or b.nan or (a.has_zero and b.unbounded) or (b.has_zero and a.unbounded)
    return [times(x, y) for x in a.ends for y in b.ends], nan


@RULES.rule("multiply")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    if use.node.inputs[0] == use.node.inputs[1]:
        return use.fit([times(end, end) for end in _magnitudes(a)], a.nan)
    return use.fit(*_products(a, b))


def _quotients(a: Interval, b: Interval) -> list[End]:
    """For a divisor that is never zero."""
    return [times(x, 0 if infinite(y) else 1 / Fraction(y)) for x in a.ends for y in b.ends]


@RULES.rule("divide")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    nan = a.nan or b.nan or (a.unbounded and b.unbounded) or (a.has_zero and b.has_zero)
    if b.has_zero or (a.unbounded and b.unbounded):
        return Interval(-INF, INF, nan)
    return use.fit(_quotients(a, b), nan)


@RULES.rule("floor_divide")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    if use.is_float:
        if b.has_zero or a.unbounded or b.unbounded:
            return everything(use.dtype)
        ends = _quotients(a, b)
        rough = use.approximate([min(ends) - 1, max(ends) + 1], a.nan or b.nan)  # type: ignore[list-item]
        return everything(use.dtype) if rough.unbounded else rough
    divisors = [y for y in (b.low, b.high, -1, 1) if y != 0 and b.low <= y <= b.high]
    return use.fit([x // y for x in (a.low, a.high) for y in divisors] + [0] * b.has_zero)


@RULES.rule("remainder")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    if use.is_float:
        return use.fit([0, *b.ends], a.nan or b.nan or a.unbounded or b.has_zero)
    if 0 <= a.low <= a.high < b.low:
        return Interval(a.low, a.high)
    return use.fit([min(0, b.low + 1), max(0, b.high - 1)])


@RULES.rule("power")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    if not use.is_float:
        if b.high > _LARGEST_EXPONENT:
            return use.fit([-1, 1] if max(_magnitudes(a)) <= 1 else [-INF, INF])
        exponents = {max(0, e) for e in (b.low, b.low + 1, b.high - 1, b.high) if b.low <= e <= b.high}
        return use.fit([x**e for x in (a.low, a.high, *[0] * a.has_zero) for e in exponents])
    whole = b.low == b.high and float(b.low).is_integer()
    if (a.low < 0 and not whole) or (a.has_zero and b.low < 0):
        return everything(use.dtype)
    with np.errstate(all="ignore"):
        bases = (a.low, a.high, *[0.0] * a.has_zero)
        ends = [float(np.power(float(x), float(y))) for x in bases for y in (b.low, b.high)]
    return use.approximate(ends + [1.0] * (a.nan or b.nan), a.nan or b.nan)


@RULES.rule("maximum")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    return Interval(max(a.low, b.low), max(a.high, b.high), a.nan or b.nan)


@RULES.rule("minimum")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    return Interval(min(a.low, b.low), min(a.high, b.high), a.nan or b.nan)


@RULES.rule("arctan2")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    return use.approximate([-math.pi, math.pi], a.nan or b.nan)


@RULES.rule("bitwise_and", "bitwise_or", "bitwise_xor")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    masks = [x.high for x in (a, b) if x.low >= 0]
    if use.kind == "bitwise_and" and masks:
        return Interval(0, min(masks))
    top = 1 << max(int(end if end >= 0 else -end - 1).bit_length() for x in (a, b) for end in (x.low, x.high))
    return Interval(0 if len(masks) == 2 else -top, top - 1)


@RULES.rule("left_shift", "right_shift")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    width = use.dtype.bits  # A shift by less than 0, or by this or more, moves every bit out.
    shifts = [int(min(max(end, 0), width)) for end in (b.low, b.high)] + [width] * (b.low < 0)
    if use.kind == "right_shift":
        return use.fit([int(x) >> shift for x in (a.low, a.high) for shift in shifts])
    return use.fit([int(x) << shift for x in (a.low, a.high) for shift in shifts])


@RULES.rule("multiply_high")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    return Interval(int(a.low * b.low) >> 64, int(a.high * b.high) >> 64)


def _truth(always: bool, never: bool, a: Interval, b: Interval) -> Interval:
    """The range of a comparison, which is false of NaN."""
    return Interval(int(always and not a.nan and not b.nan), int(not never))


@RULES.rule("equal")
def _equal(use: RuleContext, a: Interval, b: Interval) -> Interval:
    return _truth(a.low == a.high == b.low == b.high, a.high < b.low or b.high < a.low, a, b)


RULES["not_equal"] = lambda use, a, b: RULES["invert"](use, _equal(use, a, b))
RULES["less"] = lambda use, a, b: _truth(a.high < b.low, a.low >= b.high, a, b)
RULES["less_equal"] = lambda use, a, b: _truth(a.high <= b.low, a.low > b.high, a, b)
RULES["greater"] = lambda use, a, b: RULES["less"](use, b, a)
RULES["greater_equal"] = lambda use, a, b: RULES["less_equal"](use, b, a)
RULES["negative"] = lambda use, a: use.fit([-end for end in a.ends], a.nan)
RULES["absolute"] = lambda use, a: use.fit(_magnitudes(a), a.nan)
RULES["sign"] = lambda use, a: use.fit([(end > 0) - (end < 0) for end in a.ends], a.nan)


def _magnitudes(a: Interval) -> list[End]:
    ends = [magnitude(end) for end in a.ends]
    return [0 if a.has_zero else min(ends), max(ends)]


@RULES.rule("invert")
def _(use: RuleContext, a: Interval) -> Interval:
    mirror = sum(integer_limits(use.dtype))
    return Interval(mirror - a.high, mirror - a.low)


_ROUNDINGS: dict[str, Callable[[End], int]] = {
    "floor": math.floor, "ceil": math.ceil, "rint": round, "trunc": math.trunc,
}  # fmt: skip


@RULES.rule(*_ROUNDINGS)
def _(use: RuleContext, a: Interval) -> Interval:
    return use.fit([end if infinite(end) else _ROUNDINGS[use.kind](end) for end in a.ends], a.nan)


# Each increasing function, with the least argument at which it is defined and its greatest magnitude.
_INCREASING: dict[str, tuple[Callable[[float], float], float, float]] = {
    "sqrt": (np.sqrt, 0, INF),
    "exp": (np.exp, -INF, INF),
    "expm1": (np.expm1, -INF, INF),
    "log": (np.log, 0, INF),
    "log1p": (np.log1p, -1, INF),
    "tanh": (np.tanh, -INF, 1),
    "erf": (math.erf, -INF, 1),
}


@RULES.rule(*_INCREASING)
def _(use: RuleContext, a: Interval) -> Interval:
    function, start, limit = _INCREASING[use.kind]
    with np.errstate(all="ignore"):
        ends = [float(function(float(max(end, start)))) for end in (a.low, a.high)]
    return use.approximate(ends, a.nan or a.low < start, limit)


RULES["sin"] = RULES["cos"] = lambda use, a: use.fit([-1, 1], a.nan or a.unbounded)


@RULES.rule("where")
def _(use: RuleContext, test: Interval, a: Interval, b: Interval) -> Interval:
    return hull([a] * (test.high > 0) + [b] * (test.low < 1))


@RULES.rule("cast")
def _(use: RuleContext, a: Interval) -> Interval:
    if use.dtype.is_bool:
        return Interval(int(not a.has_zero), int(a.nan or a.low != 0 or a.high != 0))
    if not use.is_float:
        ends = [-INF, INF] if a.nan else [end if infinite(end) else math.trunc(end) for end in a.ends]
        return use.fit(ends)
    result = use.fit(a.ends, a.nan)
    if a.known is None or result.unbounded:
        return result
    return of_array(a.known.astype(use.dtype.numpy))


RULES["bitcast"] = lambda use, a: everything(use.dtype)
RULES["constant"] = lambda use: of_array(use["value"].array)
RULES["size"] = lambda use: _clamped(*span(use["value"]), use.dtype)
RULES["arange"] = RULES["argsort"] = RULES["argmax"] = RULES["argmin"] = lambda use, *operand: _clamped(
    0, max(0, span(use.reduced() if operand else use["size"])[1] - 1), use.dtype
)


def _clamped(low: End, high: End, dtype: DType) -> Interval:
    least, most = integer_limits(dtype)
    return fit(max(low, least), min(high, most), dtype)


@RULES.rule("reshape", "broadcast_to", "slice", "gather", "guard", "max", "min")
def _(use: RuleContext, a: Interval, *indices: Interval) -> Interval:
    return hull([a])


@RULES.rule("transpose")
def _(use: RuleContext, a: Interval) -> Interval:
    return Interval(a.low, a.high, a.nan, known=None if a.known is None else a.known.transpose(use["axes"]))


RULES["concatenate"] = lambda use, *parts: hull(parts)
RULES["update_slice"] = lambda use, a, update, start: hull([a, update])


def drift(count: End, dtype: DType) -> End:
    """A bound on the relative error that so many roundings add up to."""
    if not dtype.is_float:
        return 0
    growth = times(count, Fraction(1, 2 ** float_limits(dtype)[0]))
    return INF if growth > 64 else Fraction(math.expm1(growth)) * (1 + Fraction(1, 2**40))


def _accumulator(dtype: DType) -> DType:
    return f32 if dtype.is_float and dtype.bits < 32 else dtype


def _total(term: Interval, counts: tuple[End, End], accumulator: DType, dtype: DType) -> Interval:
    """A sum of any number of terms between the two counts. Rounding is monotone, so the ends bound it."""
    totals = [times(count, end) for count in counts for end in term.ends]
    low, high = min(totals), max(totals)
    if not dtype.is_float:
        return fit(low, high, dtype)
    digits = max((abs(Fraction(end).numerator) for end in term.ends if not infinite(end)), default=0)
    if times(counts[1], digits) > 2 ** float_limits(accumulator)[0]:  # Or else every partial sum is exact.
        low, high = loosen(low, high, drift(counts[1], accumulator))
    result = fit(low, high, accumulator)
    return fit(*result.ends, dtype, term.nan or (result.low == -INF and result.high == INF))


@RULES.rule("sum")
def _(use: RuleContext, a: Interval) -> Interval:
    return _total(a, _count(use.reduced()), _accumulator(use.dtype), use.dtype)


@RULES.rule("cumsum")
def _(use: RuleContext, a: Interval) -> Interval:
    return _total(a, (1, _count(use.reduced())[1]), use.dtype, use.dtype)


@RULES.rule("scatter")
def _(use: RuleContext, a: Interval, indices: Interval, updates: Interval) -> Interval:
    if use["mode"] == "set":
        return hull([a, updates])
    count = _count(product(use.operand(1).shape[use["batch"] :]))[1]
    gains = [times(count, end) for end in updates.ends]
    low, high = plus(a.ends[0], min(0, *gains), -INF), plus(a.ends[1], max(0, *gains), INF)
    slack = times(max(magnitude(low), magnitude(high)), drift(count, use.dtype))
    result = use.fit([plus(low, -slack, -INF), plus(high, slack, INF)])
    return result if not use.is_float else use.fit(result.ends, a.nan or updates.nan or result.unbounded)


@RULES.rule("prod", "cumprod")
def _(use: RuleContext, a: Interval) -> Interval:
    count, largest = _count(use.reduced())[1], max(1, _magnitudes(a)[1])
    top: End = 1
    if largest > 1:
        top = INF if count > _LARGEST_EXPONENT or infinite(largest) else largest ** int(count)
        top = times(top, 1 + drift(count, use.dtype))
    result = use.fit([0 if a.low >= 0 else -top, top])
    return use.fit(result.ends, a.nan or result.unbounded) if use.is_float else result


@RULES.rule("matmul")
def _(use: RuleContext, a: Interval, b: Interval) -> Interval:
    counts, accumulator = _count(use.operand(0).shape[-1]), _accumulator(use.dtype)
    ends, nan = _products(a, b)
    # The terms of an integer product are left unwrapped, so that the total tells how many bits it needs.
    term = fit(min(ends), max(ends), accumulator, nan) if use.is_float else Interval(min(ends), max(ends))  # type: ignore[arg-type]
    rough = _total(term, counts, accumulator, use.dtype)
    weights, other, axis = (b, a, -2) if b.known is not None else (a, b, -1)
    if weights.known is None or not weights.known.size or weights.nan or rough.unbounded:
        return rough
    # Known weights pull each way only as far as their own signs allow.
    values = weights.known.astype(np.float64 if use.is_float else object)
    up, down = (side(values, 0).sum(axis=axis) for side in (np.maximum, np.minimum))
    low, high = (up * other.low + down * other.high).min(), (up * other.high + down * other.low).max()
    if not use.is_float:
        return use.fit([int(low), int(high)])
    reach = times(exact(float((up - down).max())), _magnitudes(other)[1])
    slack = times(reach, 2 * drift(counts[1] + 2, accumulator)) + counts[1] * float_limits(accumulator)[1]
    tight = use.fit([plus(exact(float(low)), -slack, -INF), plus(exact(float(high)), slack, INF)])
    return Interval(max(tight.low, rough.low), min(tight.high, rough.high), rough.nan)
