"""The derivatives of elementwise primitives. Their Jacobians are diagonal, so one rule serves both modes."""

from collections.abc import Callable

import numpy as np

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.library.basics import cos, differs, dtype_of, equals, exp, greatest, least, log, power, sin, where
from cospan.library.elementary import has_infinities
from cospan.passes.derivatives.rules import RULES, Rule, RuleContext, Tangents, summed
from cospan.types.dtypes import float_limits

Partial = Callable[[RuleContext, Wire], Wire | None]
"""A tangent or a cotangent, times the slope with respect to one operand."""

POINTWISE: set[str] = set()
"""The operations that have a rule of this sort."""


def tamed(value: Wire, d: Wire) -> Wire:
    """The value, but 0 where it is NaN and `d` is 0.

    Selecting on `d == 0` alone would be shorter, and would make second derivatives wrong at those places.
    """
    if not dtype_of(value).is_float:
        return value
    return where(equals(d, 0) & differs(value, value), 0, value)


@definition(name="chain_product")
def times(d: Wire, slope: Wire) -> Wire:
    """`d * slope`, in which a zero `d` wins over an infinite or NaN slope."""
    return tamed(d * slope, d)


@definition(name="chain_quotient")
def over(d: Wire, divisor: Wire) -> Wire:
    """`d / divisor`, in which a zero `d` wins over a zero or NaN divisor."""
    return tamed(d / divisor, d)


def within(x: Wire, bound: float) -> Wire:
    """Keeps an infinity from meeting a factor that has vanished."""
    return least(greatest(x, -bound), bound) if has_infinities(x) else x


def finite(x: Wire) -> Wire:
    return within(x, float(float_limits(dtype_of(x)).max)) if has_infinities(x) else x


def pointwise(kind: str, *partials: Partial | None) -> None:
    """Registers one partial derivative for each operand."""

    def pull(ctx: RuleContext, d: Wire) -> list[Wire | None]:
        return [rule(ctx, d) if rule and wanted else None for rule, wanted in zip(partials, ctx.wanted)]

    def push(ctx: RuleContext, tangents: Tangents) -> Wire | None:
        return summed(rule(ctx, d) for rule, d in zip(partials, tangents) if rule and d is not None)

    RULES[kind] = Rule(pull, push)
    POINTWISE.add(kind)


def slope(kind: str, formula: Callable[[Wire, Wire], Wire]) -> None:
    """Registers the slope of a function of one operand, in terms of that operand and the result."""
    pointwise(kind, lambda ctx, d: times(d, formula(ctx.x, ctx.y)))


def _same(ctx: RuleContext, d: Wire) -> Wire:
    return d


def _times_operand(port: int) -> Partial:
    def partial(ctx: RuleContext, d: Wire) -> Wire:
        known = ctx.constant(port)
        if known is not None and np.isfinite(known).all():
            return d * ctx.inputs[port]
        return times(d, ctx.inputs[port])

    return partial


def _by_dividend(ctx: RuleContext, d: Wire) -> Wire:
    known = ctx.constant(1)
    return d / ctx.inputs[1] if known is not None and (abs(known) > 0).all() else over(d, ctx.inputs[1])


def _by_base(ctx: RuleContext, d: Wire) -> Wire | None:
    (base, exponent), known = ctx.inputs, ctx.constant(1)
    if known is None or known.ndim:
        # 0 ** 0 is 1 on both sides, so its slope is 0 and not 0 times infinity.
        lowered = where(equals(base, 0) & equals(exponent, 0), 1, exponent - 1)
        return times(d, exponent * power(base, lowered))
    if known == 0 or known == 1:
        return d if known else None
    return times(d, exponent * (base if known == 2 else power(base, float(known) - 1)))


def _by_exponent(ctx: RuleContext, d: Wire) -> Wire:
    return times(d, ctx.y * log(where(equals(ctx.x, 0), 1, finite(ctx.x))))


def _unless_beaten(port: int, beaten: str) -> Partial:
    """The winner takes all, and a tie is shared."""

    def partial(ctx: RuleContext, d: Wire) -> Wire:
        own, other = ctx.inputs[port], ctx.inputs[1 - port]
        return where(emit(beaten, own, other), 0, where(equals(own, other), d * 0.5, d))

    return partial


def _by_coordinate(port: int) -> Partial:
    def partial(ctx: RuleContext, d: Wire) -> Wire:
        rise, run = ctx.inputs
        length = emit("hypot", rise, run)  # Its square could overflow or vanish.
        length = where(equals(length, 0), 1, length)
        return times(d, finite(-rise if port else run) / length / length)

    return partial


pointwise("add", _same, _same)
pointwise("subtract", _same, lambda ctx, d: -d)
pointwise("negative", lambda ctx, d: -d)
pointwise("multiply", _times_operand(1), _times_operand(0))
pointwise("divide", _by_dividend, lambda ctx, d: times(d, -ctx.y / ctx.inputs[1]))
pointwise("remainder", _same, lambda ctx, d: times(d, -(ctx.x // ctx.inputs[1])))
pointwise("power", _by_base, _by_exponent)
pointwise("maximum", _unless_beaten(0, "less"), _unless_beaten(1, "less"))
pointwise("minimum", _unless_beaten(0, "greater"), _unless_beaten(1, "greater"))
pointwise("arctan2", _by_coordinate(0), _by_coordinate(1))
pointwise("where", None, lambda ctx, d: where(ctx.x, d, 0), lambda ctx, d: where(ctx.x, 0, d))
pointwise("cast", _same)
pointwise("bitcast", lambda ctx, d: d if dtype_of(ctx.x) == dtype_of(ctx.y) else None)
pointwise("sqrt", lambda ctx, d: over(d, 2 * ctx.y))
pointwise("log", lambda ctx, d: over(d, ctx.x))
pointwise("log1p", lambda ctx, d: over(d, 1 + ctx.x))
slope("absolute", lambda x, y: emit("sign", x))
slope("exp", lambda x, y: y)
slope("expm1", lambda x, y: exp(x))
slope("sin", lambda x, y: cos(x))
slope("cos", lambda x, y: -sin(x))
