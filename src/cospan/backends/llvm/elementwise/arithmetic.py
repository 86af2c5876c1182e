"""The arithmetic where NumPy and the hardware differ: division, shifts, integer powers, extremes."""

from __future__ import annotations

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.ir import F32, F64, I32, I64


def _truncated_quotient(x: Lanes, y: Lanes) -> Lanes:
    if x.bits == 64 or y.known is not None:
        return x.apply("sdiv" if x.signed else "udiv", y)
    # There is no vector integer division, but a float twice as wide holds the quotient closely enough.
    real, whole = (F64, I32 if x.signed else I64) if x.bits == 32 else (F32, I32)
    to_real = "sitofp" if x.signed else "uitofp"
    quotient = x.convert(to_real, real) / y.convert(to_real, real)
    return quotient.convert("fptosi", whole).convert("trunc", x.value.type.element)


def integer_divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Rounds down. Division by zero gives zeros, and the least integer over -1 wraps."""
    if y.known is not None and y.known > 0:
        divisor, quotient = y, _truncated_quotient(x, y)
        remainder = x - quotient * y
    else:
        traps = y.equals(0) | y.equals(-1) if x.signed else y.equals(0)
        divisor = traps.choose(1, y)
        quotient = _truncated_quotient(x, divisor)
        remainder = x - quotient * divisor
        quotient = traps.choose(x * y, quotient)
    if not x.signed:
        return quotient, remainder
    overshot = remainder.differs(0) & ((remainder ^ divisor) < 0)
    return overshot.choose(quotient - 1, quotient), overshot.choose(remainder + divisor, remainder)


def gcd(x: Lanes, y: Lanes) -> Lanes:
    """Euclid's algorithm on the magnitudes, until every lane is done."""
    b = x.b
    pair = [b.variable(abs(each).value) for each in (x, y)]
    with b.repeat() as leave_unless:
        first, second = (Lanes(b, each.get(), signed=False) for each in pair)
        leave_unless(second.differs(0).any())
        pair[0].set(second.equals(0).choose(first, second).value)
        pair[1].set(integer_divmod(first, second)[1].value)
    return Lanes(b, pair[0].get())


def whole_quotient(x: Lanes, y: Lanes) -> Lanes:
    """The bits of x / y, by a reciprocal and one correction. With so short a y, no quotient is near a tie."""
    if not x.b.target.has_fma:
        return x / y
    inverse = x.like(1) / y
    guess = x * inverse
    return (-guess).call("fma", y, x).call("fma", inverse, guess)


def _truncated_remainder(x: Lanes, y: Lanes) -> Lanes:
    """C's fmod. One fused multiply-add gives it exactly, while a float can hold the whole quotient."""
    b, size = x.b, abs(y)
    if not b.target.has_fma:
        return x.apply("frem", y)
    quotient = (abs(x) / size).call("floor")
    rest = (-quotient).call("fma", size, abs(x))
    result = b.variable((rest < 0).choose(rest + size, rest).call("copysign", x).value)
    with b.if_then((~(quotient < 2.0 ** (23 if x.bits == 32 else 52)) | rest.is_nan()).any(), likely=False):
        result.set(x.apply("frem", y).value)
    return Lanes(b, result.get())


def float_divmod(x: Lanes, y: Lanes) -> tuple[Lanes, Lanes]:
    """Python's divmod, from the exact remainder, except that division by zero follows IEEE."""
    remainder = _truncated_remainder(x, y)
    quotient = (x - remainder) / y
    overshot = remainder.differs(0) & ((y < 0) ^ (remainder < 0))
    quotient = overshot.choose(quotient - 1, quotient)
    remainder = overshot.choose(remainder + y, remainder)
    whole = quotient.call("floor")
    whole = (quotient - whole > 0.5).choose(whole + 1, whole)
    whole = quotient.equals(0).choose(x.like(0).call("copysign", x / y), whole)
    remainder = remainder.equals(0).choose(remainder.call("copysign", y), remainder)
    return y.equals(0).choose(x / y, whole), remainder


def integer_power(x: Lanes, y: Lanes) -> Lanes:
    """Squares and multiplies. The caller refuses negative exponents; here they only give junk."""
    b = x.b
    result, base, exponent = b.variable(x.like(1).value), b.variable(x.value), b.variable(y.value)
    with b.repeat() as leave_unless:
        so_far, square, rest = (Lanes(b, variable.get(), False) for variable in (result, base, exponent))
        leave_unless(rest.differs(0).any())
        result.set((rest & 1).differs(0).choose(so_far * square, so_far).value)
        base.set((square * square).value)
        exponent.set((rest >> 1).value)
    return Lanes(b, result.get(), x.signed)


def _is_within_width(count: Lanes) -> Lanes:
    return Lanes(count.b, count.value, signed=False) < count.bits


def left_shift(x: Lanes, count: Lanes) -> Lanes:
    return _is_within_width(count).choose(x << count, 0)


def right_shift(x: Lanes, count: Lanes) -> Lanes:
    if x.signed:
        return x >> _is_within_width(count).choose(count, x.bits - 1)
    return _is_within_width(count).choose(x >> count, 0)


def multiply_high(x: Lanes, y: Lanes) -> Lanes:
    """The top half of a 128-bit product, from 32-bit pieces, which vector units can multiply."""
    if not x.value.type.count:
        wide = ir.integer(128)
        return ((x.convert("zext", wide) * y.convert("zext", wide)) >> 64).convert("trunc", I64)
    low = 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    carried = (x & low) * (y >> 32) + (middle & low)
    return (x >> 32) * (y >> 32) + (middle >> 32) + (carried >> 32)


def extreme(relation: str, x: Lanes, y: Lanes) -> Lanes:
    """The maximum for `>` and the minimum for `<`. A NaN wins."""
    if y.known is not None and y.known == y.known:  # Only zeros tell which of two equal ones was taken.
        return y.compare(relation if y.known else f"{relation}=", x).choose(y, x)
    result = x.compare(relation, y).choose(x, y)
    return x.is_nan().choose(x, result) if x.is_float else result


def sign(x: Lanes) -> Lanes:
    otherwise = x.equals(0).choose(0, x) if x.is_float else x
    return (x > 0).choose(1, (x < 0).choose(-1, otherwise))
