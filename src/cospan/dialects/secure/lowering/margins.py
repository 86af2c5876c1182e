"""The tests on shares that a result is in its range, given that the operands are.

A wrapped result may look like any other. So a sum or a product is also made from operands with fewer
fractional bits, where it cannot wrap, and is then known to be too small to have wrapped.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from cospan.dialects.secure.checking import MOST_TERMS
from cospan.dialects.secure.lowering.context import RuleContext
from cospan.dialects.secure.lowering.values import Held
from cospan.dialects.secure.protocols import bits, functions
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Bilinear, Secret
from cospan.support.errors import CheckError
from cospan.types.dims import Size, bounds
from cospan.types.fixed import Fixed

_TWO = Fraction(2)


def _most(count: Size) -> int:
    most = bounds(count)[1]
    return MOST_TERMS if most is None else most


def _untestable(ctx: RuleContext, count: int) -> Exception:
    cause = f"of {count:,} terms cannot be tested on shares in {ctx.format}"
    return ctx.refusal(f"{cause}: use fewer bits, or give protect ranges= or check=False", CheckError)


def require_within(ctx: RuleContext, x: Number, bound: Fraction | float) -> None:
    """`abs(x) <= bound`, for any element of the ring, if the bound is at most a quarter of it."""
    x, steps = x.shared(), math.floor(Fraction(bound) * _TWO**x.fraction)
    ctx.require_sign(x.secret.plus(steps))
    ctx.require_sign((-x.secret).plus(steps))


def require_in_range(ctx: RuleContext, x: Number, format: Fixed) -> None:
    require_within(ctx, x, Fraction(format.limit) - Fraction(format.last_place))


def require_small_sum(
    ctx: RuleContext, args: Sequence[Held], count: Size, add: Callable[..., Any], total: Number
) -> None:
    format, terms = ctx.format, max(_most(count), 1)
    size, ring = 1 << format.magnitude_bits, 1 << format.bits
    if (terms + 1) * size <= ring:
        require_in_range(ctx, total, format)
        return
    dropped = (((terms + 1) * size - 1) // ring).bit_length() + 1

    def shortened(port: int, x: Held) -> Held:
        """A term, rounded down by less than one step."""
        if not isinstance(x, Number) or (ctx.node.op.kind, port) == ("scatter", 1):
            return x
        return Number(bits.field(x.secret, dropped, format.bits, format.bits), x.fraction)

    rough = add(*(shortened(port, x) for port, x in enumerate(args)))
    if 4 * size <= ring and terms << dropped <= size:
        require_within(ctx, Number(rough.secret, 0), (size >> dropped) + terms)
        require_in_range(ctx, total, format)
    elif terms << dropped + 8 <= size:
        require_within(ctx, Number(rough.secret, 0), (size >> dropped) - terms - 1)
    else:
        raise _untestable(ctx, terms)


def _stages(
    format: Fixed, ring: int, terms: int, finest: int, enough: Fraction
) -> list[tuple[int, Fraction]] | None:
    """Fractional bits for the operands and a bound to test, until the product is at most `enough`."""
    limit, stages = Fraction(format.limit), []
    known = terms * limit * limit
    while known > enough:
        for kept in range(finest, -format.integral - 1, -1):
            step, span = _TWO**-kept, _TWO ** (ring - 2 * kept)
            error = 0 if kept == finest else terms * step * (2 * limit + step)
            if known + limit + 2 * error < span and 4 * (limit + error) <= span:
                break
        else:
            return None
        if limit + 2 * error > max(known / 2, enough):
            return None
        stages.append((kept, limit + error))
        known = limit + 2 * error
    return stages


def require_small_product(ctx: RuleContext, x: Number, y: Number, count: Size, times: Bilinear) -> None:
    """That a product is too small to wrap around into its range."""
    format, terms, finest = ctx.format, max(_most(count), 1), max(x.fraction, y.fraction)
    enough = _TWO ** (format.bits - x.fraction - y.fraction) - Fraction(format.limit)
    stages = _stages(format, format.bits, terms, finest, enough)
    if stages is None and format.bits < 128:
        stages = _stages(format, 128, terms, finest, enough)
        x, y = (Number(bits.field(z.secret, 0, 64, 128), z.fraction) for z in (x, y))
    if stages is None:
        raise _untestable(ctx, terms)
    for kept, bound in stages:
        require_within(ctx, x.near(kept).product(y.near(kept), times), bound)


def require_small_quotient(ctx: RuleContext, x: Number, y: Number) -> None:
    """`abs(x) / limit < abs(y)`, so the divisor is not 0 either."""
    format, ring = ctx.format, x.secret.bits
    top, bottom = (z.negated_if(ctx.is_negative(z)).secret for z in (x, y))
    ctx.require_sign((bottom - bits.field(top, format.integral, ring, ring)).plus(-1))


def require_at_least(ctx: RuleContext, x: Number, steps: int) -> None:
    """So many last places."""
    ctx.require_sign(x.secret.plus(-steps))


def require_invertible_root(ctx: RuleContext, x: Number) -> None:
    format = ctx.format
    require_at_least(ctx, x, (1 << format.fractional >> 2 * format.integral) + 1)


def require_small_exponent(ctx: RuleContext, x: Number) -> None:
    ctx.require_sign((-x + functions.largest_exponent(ctx.format)).secret)


def verdict(ctx: RuleContext, reduce: Callable[[Secret], Secret]) -> Held:
    """Which elements pass all the tests. The signs of each ring are found at once."""
    assert ctx.tests is not None
    groups: dict[int, Secret] = {}
    for secret in ctx.tests:
        groups[secret.bits] = (
            bits.joined(groups[secret.bits], secret, -1) if secret.bits in groups else secret
        )
    failed = [x if x.boolean else bits.bit_at(x, x.bits - 1) for x in groups.values()]
    while len(failed) > 1:
        failed.append(bits.joined(failed.pop(), failed.pop(), -1))
    return bits.flipped(reduce(failed[0]))
