"""The elementwise rules. They settle, as NumPy does, each case that the Array API leaves open."""

import operator
from collections.abc import Callable
from typing import Any

from cospan.backends.array_api.context import Rule, RuleContext
from cospan.backends.array_api.library import Array
from cospan.ops.assertions import ERRORS
from cospan.types.tensors import bool_, f32, f64, i8, i64

_RENAMED = {"rint": "round", "arctan2": "atan2"}


def _standard(ctx: RuleContext, *args: Array) -> Array:
    return getattr(ctx.xp, _RENAMED.get(ctx.kind, ctx.kind))(*args)


def _operator(function: Callable[..., Array]) -> Rule:
    return lambda ctx, *args: function(*args)


def numeric(rule: Rule) -> Rule:
    """The standard has no arithmetic or order on bools, so they go through integers."""

    def run(ctx: RuleContext, *args: Array) -> Array:
        if ctx.operand().dtype is not bool_:
            return rule(ctx, *args)
        result = rule(ctx, *(ctx.library.cast(arg, i8) for arg in args))
        return ctx.library.cast(result, ctx.dtype)

    return run


def widened(rule: Rule) -> Rule:
    """Computes halves in f32, and rounds once."""

    def run(ctx: RuleContext, *args: Array) -> Array:
        if not ctx.dtype.is_float or ctx.dtype.bits != 16:
            return rule(ctx, *args)
        return ctx.library.cast(rule(ctx, *(ctx.library.cast(arg, f32) for arg in args)), ctx.dtype)

    return run


def _in_order(ctx: RuleContext, x: Array) -> Array:
    """Flipping the top bit of disguised integers makes their signed order the right one, and back."""
    return x ^ -(1 << (ctx.operand().dtype.bits - 1)) if ctx.is_disguised() else x


def ordering(rule: Rule) -> Rule:
    """For a rule that compares its operands, and gives flags or positions."""
    return numeric(lambda ctx, *args: rule(ctx, *(_in_order(ctx, arg) for arg in args)))


def selecting(rule: Rule) -> Rule:
    """For a rule that compares its operands, and gives some of them."""
    return ordering(lambda ctx, *args: _in_order(ctx, rule(ctx, *args)))


def _bits(ctx: RuleContext, x: Array) -> int:
    return int(ctx.xp.iinfo(x.dtype).bits)


def _logical_shift(ctx: RuleContext, x: Array, count: Any) -> Array:
    """Shifts right by 1 to all but one of the bits, with zeros coming in."""
    if not ctx.is_disguised():
        return x >> count
    return ((x >> 1) & ctx.xp.iinfo(x.dtype).max) >> (count - 1)


def _shift(ctx: RuleContext, x: Array, count: Array) -> Array:
    """A count that is negative, or the whole width or more, shifts every bit out."""
    xp, bits, known = ctx.xp, _bits(ctx, x), ctx.constant(1)
    is_left = ctx.kind == "left_shift"
    if known is not None and 0 < known < bits:
        return x << known if is_left else _logical_shift(ctx, x, known)
    fits = (count >= 0) & (count < bits)
    count = xp.where(fits, count, bits - 1)
    if is_left:
        return xp.where(fits, x << count, 0)
    if ctx.dtype.is_signed:
        return x >> count
    shifted = _logical_shift(ctx, x, xp.where(count == 0, 1, count))
    return xp.where(fits, xp.where(count == 0, x, shifted), 0)


def _integer_quotient(ctx: RuleContext, a: Array, b: Array) -> Array:
    """Dividing by 0 gives 0, and the least integer divided by -1 wraps, where hardware would trap."""
    xp = ctx.xp
    if ctx.is_disguised():
        quotient = xp.where(b > 0, (_logical_shift(ctx, a, 1) // xp.where(b > 0, b, 1)) << 1, 0)
        is_short = _in_order(ctx, a - quotient * b) >= _in_order(ctx, b)
        quotient = quotient + ctx.library.cast(is_short, ctx.dtype)
    elif ctx.dtype.is_unsigned:
        quotient = a // xp.where(b == 0, 1, b)
    else:
        quotient = xp.where(b == -1, -a, a // xp.where((b == 0) | (b == -1), 1, b))
    return xp.where(b == 0, 0, quotient)


def _floor_divide(ctx: RuleContext, a: Array, b: Array) -> Array:
    xp = ctx.xp
    if not ctx.dtype.is_float:
        return _integer_quotient(ctx, a, b)
    plain, quotient = a / b, a // b
    quotient = xp.where(quotient == 0, xp.copysign(xp.zeros_like(plain), plain), quotient)
    return xp.where(b == 0, plain, quotient)


def _remainder(ctx: RuleContext, a: Array, b: Array) -> Array:
    xp = ctx.xp
    if not ctx.dtype.is_float:
        return xp.where(b == 0, 0, a - _integer_quotient(ctx, a, b) * b)
    rest = a % b
    return xp.where((rest == 0) & (xp.signbit(rest) != xp.signbit(b)), -rest, rest)


def _complex_power(ctx: RuleContext, base: Array, exponent: Array) -> Array:
    """Small whole powers are products, as in NumPy. Libraries disagree at a base of 0."""
    xp, known, one = ctx.xp, ctx.constant(1), ctx.library.full(ctx.shape, 1, ctx.dtype)
    if known is not None and known in range(-99, 100):
        result = one
        for bit in bin(abs(int(known.real)))[2:]:
            result = result * result * base if bit == "1" else result * result
        return one / result if known.real < 0 else result
    vanishes = (base == 0) & (xp.real(exponent) > 0)
    return xp.where(exponent == 0, one, xp.where(vanishes, xp.zeros_like(one), base**exponent))


def _rint(ctx: RuleContext, x: Array) -> Array:
    if ctx.dtype.is_complex:
        return ctx.library.complex(ctx.xp.round(ctx.xp.real(x)), ctx.xp.round(ctx.xp.imag(x)))
    return _standard(ctx, x)


def _power(ctx: RuleContext, base: Array, exponent: Array) -> Array:
    """Integers are raised by squaring, since libraries disagree once the result wraps."""
    xp, known = ctx.xp, ctx.constant(1)
    if ctx.dtype.is_complex:
        return _complex_power(ctx, base, exponent)
    if ctx.dtype.is_float:
        return xp.sqrt(base) if known == 0.5 and ctx.dtype.bits > 16 else base**exponent
    result = ctx.library.full(ctx.shape, 1, ctx.dtype)
    if known is not None and known >= 0:
        for bit in bin(known)[2:]:
            result = result * result * base if bit == "1" else result * result
        return result
    if ctx.dtype.is_signed:
        is_fine = xp.all(xp.broadcast_to(exponent >= 0, ctx.shape))
        ctx.require(is_fine, ValueError, "Integers to negative integer powers are not allowed.")
    for place in range(_bits(ctx, base)):
        result, base = xp.where((exponent >> place) & 1 == 1, result * base, result), base * base
    return result


def _absolute(ctx: RuleContext, x: Array) -> Array:
    return x if ctx.dtype.is_bool or ctx.dtype.is_unsigned else ctx.xp.abs(x)


def _sign(ctx: RuleContext, x: Array) -> Array:
    if ctx.dtype.is_complex:
        return x / ctx.xp.where(x == 0, 1.0, ctx.xp.abs(x))
    if ctx.dtype.is_unsigned:
        return ctx.library.cast(x != 0, ctx.dtype)
    return ctx.xp.where(x == 0, 0, ctx.xp.where(x != x, x, ctx.xp.sign(x)))


def _cast(ctx: RuleContext, x: Array) -> Array:
    xp, cast, source, target = ctx.xp, ctx.library.cast, ctx.operand().dtype, ctx.dtype
    if source.is_complex and not target.is_complex:
        if target.is_bool:
            return x != 0
        x, source = xp.real(x), source.part
    if ctx.is_disguised() and source.bits < 64:
        return cast(cast(x, i64) & ((1 << source.bits) - 1), target)
    if ctx.is_disguised() and target.is_inexact:
        # The lowest bit is kept, so that the halved number rounds as the whole one would.
        halved = cast(_logical_shift(ctx, x, 1) | (x & 1), target)
        return xp.where(x < 0, halved * 2, cast(x, target))
    if source.is_float and ctx.library.carrier(target) is not target:
        x = cast(x, f64)
        return cast(cast(xp.where(x >= 2.0**63, x - 2.0**64, x), i64), target)
    return cast(x, target)


def _guard(ctx: RuleContext, x: Array, fits: Array) -> Array:
    ctx.require(ctx.xp.all(fits), ERRORS[ctx["error"]], ctx["message"])
    return x


_ELEMENTARY = ("sqrt", "exp", "expm1", "log", "log1p", "tanh", "sin", "cos", "arctan2")

RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENTARY, widened(_standard)),
    **dict.fromkeys(
        ("floor", "ceil", "trunc"), lambda ctx, x: _standard(ctx, x) if ctx.dtype.is_float else x
    ),
    **dict.fromkeys(("maximum", "minimum"), selecting(_standard)),
    "add": numeric(_operator(operator.add)),
    "subtract": _operator(operator.sub),
    "multiply": numeric(_operator(operator.mul)),
    "divide": _operator(operator.truediv),
    "negative": _operator(operator.neg),
    "floor_divide": widened(_floor_divide),
    "remainder": widened(_remainder),
    "power": widened(_power),
    "absolute": _absolute,
    "sign": _sign,
    "erf": widened(lambda ctx, x: ctx.library.erf(x)),
    "bitwise_and": _operator(operator.and_),
    "bitwise_or": _operator(operator.or_),
    "bitwise_xor": _operator(operator.xor),
    "invert": _operator(operator.invert),
    "left_shift": _shift,
    "right_shift": _shift,
    "equal": _operator(operator.eq),
    "not_equal": _operator(operator.ne),
    "less": ordering(_operator(operator.lt)),
    "less_equal": ordering(_operator(operator.le)),
    "greater": ordering(_operator(operator.gt)),
    "greater_equal": ordering(_operator(operator.ge)),
    "rint": widened(_rint),
    "complex": lambda ctx, real, imag: ctx.library.complex(real, imag),
    "real_part": lambda ctx, z: ctx.xp.real(z),
    "imag_part": lambda ctx, z: ctx.xp.imag(z),
    "where": _standard,
    "cast": _cast,
    "bitcast": lambda ctx, x: ctx.library.bitcast(x, ctx.dtype),
    "guard": _guard,
}
