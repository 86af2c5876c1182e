"""Powers, as exp(y log(x)) with more bits in between than the operands have, and cube roots."""

from __future__ import annotations

import math

from cospan.backends.llvm.elementwise.exponentials import (
    FORMATS,
    exp,
    log_of_parts,
    parts_of,
    parts_of_normal,
    times_exp,
    with_log_limits,
)
from cospan.backends.llvm.elementwise.lanes import Lanes, Operand
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import lanes_of
from cospan.backends.llvm.runtime.ir import F32, F64, I32

_Pair = tuple[Lanes, Lanes]
"""A double, and what it leaves of a number."""

_TWO_THIRDS_LOW = 2.0**-53 / 3
_INVERSE_ROOT = (1 / 3, 2 / 9, 14 / 81, 35 / 243)
"""(1 - t)^(-1/3) = 1 + t P(t)."""


def _fma(x: Lanes, y: Operand, z: Operand) -> Lanes:
    return x.call("fma", y, z)


def _sum(large: Lanes, small: Lanes) -> _Pair:
    high = large + small
    return high, (large - high) + small


def _product(x: _Pair, y: _Pair) -> _Pair:
    high = x[0] * y[0]
    return high, _fma(x[1], y[0], _fma(x[0], y[1], _fma(x[0], y[0], -high)))


def _long_log(x: Lanes) -> _Pair:
    """With s = f / (2 + f), log(1 + f) is 2s + s^3 (2/3 + 2/5 s^2 + ...)."""
    form, (f, k) = FORMATS[64], parts_of(x)
    divisor, divisor_low = _sum(f.like(2), f)
    inverse = f.like(1) / divisor
    high = f * inverse
    s = high, _fma(-high, divisor_low, _fma(-high, divisor, f)) * inverse
    square = _product(s, s)
    rest = square[0].polynomial([2 / n for n in range(5, 29, 2)])
    series = _fma(square[0], rest, 2 / 3)
    series_low = _fma(square[1], rest, _fma(square[0], rest, 2 / 3 - series) + _TWO_THIRDS_LOW)
    tail = _product(_product(square, s), (series, series_low))
    first, first_low = _sum(k * form.ln2_high, s[0] * 2)
    total, total_low = _sum(first, tail[0])
    return _sum(total, _fma(k, form.ln2_low, _fma(s[1], 2, tail[1]) + first_low + total_low))


def _long_exp(x: Lanes, low: Lanes) -> Lanes:
    """Only the last addition rounds much, so a power that is a double comes out exact."""

    def series(n: Lanes, r: Lanes) -> Lanes:
        high, rest = _sum(r, _fma(n, -FORMATS[64].ln2_low, low))
        curve = _fma(high * high, high.polynomial([1 / math.factorial(k) for k in range(2, 15)]), rest)
        one, one_low = _sum(high.like(1), high)
        return one + (_fma(rest, high, curve) + one_low)

    return times_exp(x, series)


def _of_size(size: Lanes, y: Lanes) -> Lanes:
    if size.bits == 32:
        wide = size.convert("fpext", F64)
        logarithm = with_log_limits(wide, log_of_parts(*parts_of_normal(wide)))
        return exp(logarithm * y.convert("fpext", F64), precision=32).convert("fptrunc", F32)
    high, low = _long_log(size)
    exponent = with_log_limits(size, high) * y
    return _long_exp(exponent, (abs(exponent) < 800).choose(_fma(y, low, _fma(y, high, -exponent)), 0))


def power(x: Lanes, y: Lanes) -> Lanes:
    if y.known == 2:
        return x * x
    if y.known == 3:
        return x * x * x
    if y.known == -1:
        return x.like(1) / x
    if x.bits == 64 and not (lanes_of(x.value) and x.b.target.has_fma):
        return x.call("pow", y)  # The C library's.

    result = (abs(x).equals(1) & abs(y).equals(math.inf)).choose(1, _of_size(abs(x), y))
    is_whole = y.call("trunc").equals(y)
    is_odd = is_whole & (y * 0.5).call("trunc").differs(y * 0.5)
    result = is_odd.choose(result.call("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_whole).choose(math.nan, result)
    return (x.equals(1) | y.equals(0)).choose(1, result)


def cbrt(x: Lanes) -> Lanes:
    """It corrects a root so short that its cube is exact, so only the last addition rounds much."""
    form, size, low_bits = FORMATS[x.bits], abs(x), x.bits - 32
    is_tiny = size < 2.0 ** (form.mantissa - form.bias)
    size = is_tiny.choose(size * 2.0 ** (3 * form.mantissa), size)
    # The leading bits are nearly a logarithm, which gives size^(-1/3) within 4%.
    leading = (size.as_bits() >> low_bits).convert("trunc", I32).convert("sitofp", F32)
    guess = leading.times_plus(-1 / 3, (4 / 3 * form.bias - 0.066) * 2 ** (form.mantissa - low_bits))
    inverse = (guess.convert("fptosi", I32).convert("zext", ir.integer(x.bits)) << low_bits).as_float()
    miss = (size * inverse).times_plus(-inverse * inverse, 1)
    inverse = (inverse * miss).times_plus(miss.polynomial(_INVERSE_ROOT[:3]), inverse)
    dropped = form.mantissa + 1 - (form.mantissa + 1) // 3
    short = ((size * inverse * inverse).as_bits() & -(1 << dropped)).as_float()
    miss = (short * short).times_plus(-short, size) / size
    root = (short * miss).times_plus(miss.polynomial(_INVERSE_ROOT), short)
    root = is_tiny.choose(root * 2.0**-form.mantissa, root).call("copysign", x)
    return root.is_nan().choose(x, root)  # Zeros and infinities divide by themselves above.
