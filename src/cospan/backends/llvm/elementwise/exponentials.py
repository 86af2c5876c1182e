"""Branch-free exp, expm1, tanh, erf and logarithms, for f32 and f64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from cospan.backends.llvm.elementwise import coefficients
from cospan.backends.llvm.elementwise.lanes import Lanes, Operand
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import lanes_of
from cospan.backends.llvm.runtime.ir import I32

_LOGS_OF_E_AND_TWO = {  # Each is the nearest double, and what that leaves.
    2: ((1.4426950408889634, 2.0355273740931033e-17), (1.0, 0.0)),
    10: ((0.4342944819032518, 1.098319650216765e-17), (0.3010299956639812, -2.8037281277851704e-18)),
}


class Format(NamedTuple):
    """An IEEE format, and ln(2) split so that any exponent times its first part is exact."""

    mantissa: int
    bias: int
    ln2_high: float
    ln2_low: float
    sqrt_half_bits: int
    tanh_saturates: float
    erf_saturates: float

    @property
    def shifter(self) -> float:
        """Adding this rounds a number to an integer, and leaves that integer in the low bits."""
        return 1.5 * 2.0**self.mantissa


FORMATS = {
    32: Format(23, 127, 0.693145751953125, 1.4286068203094173e-06, 0x3F3504F3, 10.0, 4.0),
    64: Format(52, 1023, 0.6931471803691238, 1.9082149292705877e-10, 0x3FE6A09E667F3BCD, 20.0, 6.0),
}
LN2 = math.log(2)
_LOG_LIMITS = 0x03530422
"""For `fixupimm`, a digit for each class of x: NaN stays, 0 gives -inf, inf stays, and below 0 is NaN."""


def _split(x: Lanes, offset: int) -> tuple[Lanes, Lanes, Lanes]:
    """x = n ln2_high + r. Gives an integer whose low bits are n + offset, then n and r."""
    form = FORMATS[x.bits]
    shifted = x.times_plus(1 / LN2, form.shifter + offset)
    n = shifted - (form.shifter + offset)
    return shifted.as_bits(), n, n.times_plus(-form.ln2_high, x)


def _corrected(n: Lanes, r: Lanes) -> Lanes:
    return n.times_plus(-FORMATS[n.bits].ln2_low, r)


def _power_of_two(biased: Lanes) -> Lanes:
    return (biased << FORMATS[biased.bits].mantissa).as_float()


def _fills_avx512(x: Lanes) -> bool:
    return x.b.target.has("avx512f") and (lanes_of(x.value) or 0) * x.bits >= 512


def _avx512(instruction: str, x: Lanes, *others: Lanes | int) -> Lanes:
    """One of AVX-512's instructions on the parts of floats, one register at a time."""
    b, lanes = x.b, 512 // x.bits
    name = f"llvm.x86.avx512.mask.{instruction}.{'ps' if x.bits == 32 else 'pd'}.512"
    parts = []
    for first in range(0, x.value.type.count, lanes):
        own = range(first, first + lanes)
        args = [I32(each) if isinstance(each, int) else b.shuffle(each.value, own) for each in (x, *others)]
        every_lane, current_rounding = ir.integer(lanes)(-1), I32(4)
        parts.append(b.intrinsic(name, args[0].type, [*args, every_lane, current_rounding]))
    return Lanes(b, b.joined(parts))


def exp(x: Lanes, precision: int | None = None, times: Lanes | None = None) -> Lanes:
    """A factor `times` comes before the result can underflow."""

    def series(n: Lanes, r: Lanes) -> Lanes:
        near_one = _corrected(n, r).polynomial((1, 1, *coefficients.EXP[precision or x.bits]))
        return near_one if times is None else near_one * times

    return times_exp(x, series)


def times_exp(x: Lanes, series: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
    """2^n times the series of n and r."""
    form = FORMATS[x.bits]
    # Far below the subnormals the result is an exact zero, so that masked scores meet no slow arithmetic.
    lowest, highest = -2 * form.bias * LN2, (form.bias + 2) * LN2
    if _fills_avx512(x):
        _, n, r = _split(x.at_most(highest), 0)
        return (x < lowest).choose(0, _avx512("scalef", near_one := series(n, r), n, near_one))
    biased, n, r = _split(x.at_least(lowest).at_most(highest), 2 * form.bias)
    # Scaling in two halves reaches the subnormals and infinity with one rounding.
    half = biased.apply("lshr", 1)
    return series(n, r) * _power_of_two(half) * _power_of_two(biased - half)


def expm1(x: Lanes) -> Lanes:
    form = FORMATS[x.bits]
    limited = x.at_least(-(form.mantissa + 4) * LN2).at_most((form.bias + 1.25) * LN2)
    biased, n, r = _split(limited, form.bias - 1)
    r = _corrected(n, r)
    half_scale = _power_of_two(biased)  # The whole scale would overflow before the result does.
    series = (r * r).times_plus(r.polynomial(coefficients.EXP[x.bits]), r)
    result = half_scale.times_plus(series, half_scale - 0.5) * 2
    return (abs(x) < 2.0 ** -(form.mantissa + 2)).choose(x, result)


def tanh(x: Lanes) -> Lanes:
    """t / (t + 2) with t = expm1(2x), which is accurate near 0 and reaches 1 without passing it."""
    form = FORMATS[x.bits]
    x = x.at_least(-form.tanh_saturates).at_most(form.tanh_saturates)
    shifted = x.times_plus(2 / LN2, form.shifter + form.bias)
    # One part of ln(2) is enough: where n is large, the result hardly depends on r.
    r = (shifted - (form.shifter + form.bias)).times_plus(-LN2 / 2, x)
    scale = _power_of_two(shifted.as_bits())
    doubled = [c * 2 ** (power + 1) for power, c in enumerate((1, *coefficients.EXP[x.bits]))]
    t = (scale * r).times_plus(r.polynomial(doubled), -(1 - scale))  # Subtracting keeps the sign of a zero.
    return t / (t + 2)


def erf(x: Lanes) -> Lanes:
    form = FORMATS[x.bits]
    size = abs(x).at_most(form.erf_saturates)
    near = size.times_plus((size * size).polynomial(coefficients.ERF_NEAR[x.bits]), size)
    biased, n, r = _split((size - 1).polynomial(coefficients.ERF_FAR[x.bits]), form.bias)
    r = _corrected(n, r)
    far = (-r.polynomial((1, 1, *coefficients.EXP[x.bits]))).times_plus(_power_of_two(biased), 1)
    return (size > 1).choose(far, near).call("copysign", x)


def parts_of_normal(x: Lanes, exponent_shift: Operand = 0) -> tuple[Lanes, Lanes]:
    """f and k + exponent_shift, where x = 2^k (1 + f), with 1 + f between sqrt(1/2) and sqrt(2)."""
    form = FORMATS[x.bits]
    moved = x.as_bits() + ((form.bias << form.mantissa) - form.sqrt_half_bits)
    biased = moved.apply("lshr", form.mantissa).convert("trunc", I32)
    k = (biased - form.bias).convert("sitofp", x.value.type.element) + exponent_shift
    return ((moved & (1 << form.mantissa) - 1) + form.sqrt_half_bits).as_float() - 1, k


def _log_series(f: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """h, s and t, where log(1 + f) is f - h + s t."""
    s = f / (f + 2)
    z, half_square = s * s, f * f * 0.5
    return half_square, s, z.times_plus(z.polynomial(coefficients.LOG[f.bits]), half_square)


def log_of_parts(f: Lanes, k: Lanes, correction: Operand = 0) -> Lanes:
    """log(2^k (1 + f)) + correction, for a tiny correction."""
    form, (half_square, s, tail) = FORMATS[f.bits], _log_series(f)
    small = s.times_plus(tail, k.times_plus(form.ln2_low, correction))
    return k.times_plus(form.ln2_high, f - (half_square - small))


def with_log_limits(x: Lanes, result: Lanes) -> Lanes:
    if _fills_avx512(x):
        return _avx512("fixupimm", result, x, x.as_bits().like(_LOG_LIMITS), 0)
    limit = x.equals(0).choose(-math.inf, (x < 0).choose(math.nan, x))
    return ((x > 0) & (x < math.inf)).choose(result, limit)


def parts_of(x: Lanes) -> tuple[Lanes, Lanes]:
    """The f and k of `parts_of_normal`, for subnormal numbers too."""
    form = FORMATS[x.bits]
    if _fills_avx512(x):
        mantissa, k = _avx512("getmant", x, 0, x), _avx512("getexp", x, x)
        is_large = mantissa >= math.sqrt(2)
        return is_large.choose(mantissa * 0.5, mantissa) - 1, is_large.choose(k + 1, k)
    subnormal = x < 2.0 ** (1 - form.bias)
    normal = x * subnormal.choose(x.like(2.0**form.mantissa), 1)
    return parts_of_normal(normal, subnormal.choose(x.like(-form.mantissa), 0))


def log(x: Lanes) -> Lanes:
    return with_log_limits(x, log_of_parts(*parts_of(x)))


def log_to_base(base: int, x: Lanes) -> Lanes:
    """The large terms are exact products of short numbers, so a power of the base gives a whole number."""
    half = FORMATS[x.bits].mantissa // 2

    def in_parts(nearest: float, rest: float) -> tuple[float, float]:
        short = round(nearest * 2**half) / 2**half
        return short, nearest - short + rest

    (of_e, of_e_low), (of_two, of_two_low) = (in_parts(*each) for each in _LOGS_OF_E_AND_TWO[base])
    f, k = parts_of(x)
    half_square, s, tail = _log_series(f)
    high = ((f - half_square).as_bits() & -(2 << half)).as_float()
    low = s.times_plus(tail, f - high - half_square)
    first, second = k * of_two, high * of_e
    large = first + second
    small = (low + high).times_plus(of_e_low, low * of_e)
    small = k.times_plus(of_two_low, small) if of_two_low else small
    return with_log_limits(x, small + (first - large + second) + large)


def log1p(x: Lanes) -> Lanes:
    whole = x + 1
    result = log_of_parts(*parts_of_normal(whole), correction=(x - (whole - 1)) / whole)
    return x.equals(0).choose(x, with_log_limits(whole, result))
