"""The rules for arithmetic, comparisons, casts and elementary functions on shares."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cospan.dialects.fixed.encoding import saturated
from cospan.dialects.fixed.formats import headroom
from cospan.dialects.fixed.products import matmul
from cospan.dialects.fixed.words import Word, choose
from cospan.dialects.secure.lowering import margins
from cospan.dialects.secure.lowering.context import ON_BOOLS, RULES, RuleContext, chosen, rule
from cospan.dialects.secure.lowering.values import Held, is_hidden, mapped, secret_of
from cospan.dialects.secure.protocols import bits, functions
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Bilinear, Secret, Shared, combine
from cospan.ir.builder import Value
from cospan.ops.assertions import guard
from cospan.types.fixed import Fixed
from cospan.types.tensors import DType, bool_, f64, i64, integer_limits

_LARGEST_EXPONENT = 64


@rule("add")
def _add(ctx: RuleContext, x: Held, y: Held) -> Held:
    return ctx.wrapped(ctx.as_it_is(x) + ctx.as_it_is(y))


@rule("subtract")
def _subtract(ctx: RuleContext, x: Held, y: Held) -> Held:
    return ctx.wrapped(ctx.as_it_is(x) - ctx.as_it_is(y))


@rule("negative")
def _negative(ctx: RuleContext, x: Number) -> Held:
    return ctx.wrapped(-x)


def multiplied(ctx: RuleContext, x: Held, y: Held, times: Bilinear = operator.mul) -> Number:
    """A product with all its fractional bits. If one side is public, nothing is exchanged for it."""
    most = ctx.roomy().fractional
    x, y = (z.at(min(z.fraction, most)) if isinstance(z, Number) else z for z in (x, y))
    is_summed = times is not operator.mul
    count = x.shape[-1] if is_summed else 1
    if isinstance(x, Number) and isinstance(y, Number):
        result, may_grow = x.product(y, times), True
    else:
        secret, public = (x, y) if isinstance(x, Number) else (y, x)
        assert isinstance(secret, Number)
        factor, fraction = ctx.factor(public, is_summed)
        scaled = secret.shared().map(lambda part: times(part, factor) if secret is x else times(factor, part))
        result = Number(scaled.secret, secret.fraction + fraction)
        known = ctx.public(public).known if ctx.is_tested else None
        may_grow = is_summed or known is None or bool(np.any(np.abs(known) > 1))
        other = Number(Shared.known_to_pair(factor, secret.secret.trio), fraction)
        x, y = (secret, other) if secret is x else (other, secret)
    if ctx.is_tested and may_grow:
        margins.require_small_product(ctx, x, y, count, times)
        margins.require_in_range(ctx, result, ctx.format)
    return ctx.wrapped(result)


RULES["multiply"] = multiplied
RULES["matmul"] = partial(multiplied, times=matmul)


@rule("divide")
def _divide(ctx: RuleContext, x: Held, y: Held) -> Held:
    if not isinstance(y, Number):
        divisor = ctx.public(y).cast(f64)
        return _times_inverse(ctx, x, divisor.like(1.0).apply("divide", divisor))
    if y.square is not None and ctx.constant(x) == 1:
        return _inverse_sqrt(ctx, y.square).map(lambda word: _spread(word, ctx))
    return _quotient(ctx, ctx.number(x), ctx.number(y))


def _times_inverse(ctx: RuleContext, x: Held, inverse: Value) -> Number:
    """One that is known only at run time takes two products, or a large divisor would leave it no digits."""
    if inverse.known is not None:
        return multiplied(ctx, x, inverse)
    scale = 2.0**ctx.factor_bits
    leading = (inverse * scale).apply("rint")
    rest = ctx.number(multiplied(replace(ctx, tests=None), x, inverse * scale - leading))
    result = multiplied(ctx, x, leading * (1 / scale)) + rest.doubled(-ctx.factor_bits)
    if ctx.is_tested:
        margins.require_in_range(ctx, ctx.number(result), ctx.format)
    return result


def _quotient(ctx: RuleContext, x: Number, y: Number) -> Number:
    result = functions.divide(x, y, ctx.roomy())
    if ctx.is_tested:
        margins.require_small_quotient(ctx, x, y)
        margins.require_in_range(ctx, ctx.number(result), ctx.format)
    return result


def _inverse_sqrt(ctx: RuleContext, x: Number) -> Number:
    if ctx.is_tested:
        margins.require_invertible_root(ctx, x)
    return functions.inverse_sqrt(x, ctx.roomy())


def _exp(ctx: RuleContext, x: Number) -> Number:
    x = ctx.number(x)
    if ctx.is_tested:
        margins.require_small_exponent(ctx, x)
    return functions.exp(x, ctx.roomy())


def _log(ctx: RuleContext, x: Number) -> Number:
    if ctx.is_tested:
        margins.require_at_least(ctx, x, 1)
    return functions.log(x, ctx.roomy())


@rule("log1p")
def _log1p(ctx: RuleContext, x: Number) -> Held:
    x = ctx.number(x) + 1
    if ctx.is_tested:
        margins.require_in_range(ctx, x, ctx.format)
    return _log(ctx, x)


RULES.update(exp=_exp, expm1=lambda ctx, x: _exp(ctx, x) - 1, log=lambda ctx, x: _log(ctx, ctx.number(x)))


def _spread(word: Word, ctx: RuleContext) -> Word:
    return word.map(lambda limb: limb.broadcast(ctx.shape))


def _sqrt(ctx: RuleContext, x: Number) -> Number:
    if ctx.is_tested:
        margins.require_at_least(ctx, ctx.number(x), 0)
    root = ctx.number(functions.sqrt(ctx.number(x), ctx.roomy())).shared()
    root.square = ctx.number(x)
    return root


RULES["sqrt"] = _sqrt


def _function(function: Callable[[Number, Fixed], Number], ctx: RuleContext, x: Number) -> Held:
    return function(ctx.number(x), ctx.roomy())


for _kind, _body in {
    "tanh": functions.tanh,
    "erf": functions.erf,
    "sin": functions.sin,
    "cos": functions.cos,
    "sigmoid": functions.sigmoid,
    "silu": lambda x, dtype: (
        x * functions.sigmoid(x, dtype).at(min(headroom(dtype), functions.working_bits(dtype)))
    ),
}.items():
    RULES[_kind] = partial(_function, _body)


@rule("power")
def _power(ctx: RuleContext, x: Held, y: Held) -> Held:
    exponent, format = ctx.constant(y), ctx.roomy()
    if isinstance(x, Number) and exponent is not None:
        if (
            exponent.is_integer()
            and (0 if ctx.is_integer else -_LARGEST_EXPONENT) <= exponent <= _LARGEST_EXPONENT
        ):
            return ctx.number(_whole_power(ctx, x, int(exponent))).map(lambda word: _spread(word, ctx))
        if abs(exponent) == 0.5:
            root: Callable[[RuleContext, Number], Number] = _sqrt if exponent > 0 else _inverse_sqrt
            return root(ctx, ctx.number(x)).map(lambda word: _spread(word, ctx))
    if ctx.is_integer:
        raise ctx.refusal(f"of secret integers needs a constant exponent from 0 to {_LARGEST_EXPONENT}")
    base, steps = ctx.number(x), ctx.number(y)
    negative, is_zero = ctx.is_negative(base), bits.is_zero(base.secret).shared()
    if ctx.is_tested:
        is_whole = bits.is_zero(steps.secret.map(lambda word: word << word.bits - steps.fraction))
        ctx.require_sign(negative * bits.flipped(is_whole) + is_zero * ctx.is_negative(steps))
    if isinstance(x, Number):
        logarithm: Held = functions.log(base.negated_if(negative), format)
    else:
        size = ctx.public(x).cast(f64).apply("absolute")
        logarithm = size.apply("equal", 0).where(size.like(1), size).apply("log")
    power = ctx.number(_exp(ctx, multiplied(ctx, logarithm, y)))
    power -= power.gated(is_zero * ctx.is_negative(-steps))
    return power.negated_if(negative * bits.bit_at(steps.secret, steps.fraction))


def _whole_power(ctx: RuleContext, x: Number, exponent: int) -> Number:
    one = ctx.number(x).map(lambda word: word & 0) + 1
    if exponent <= 0:
        return _whole_power(ctx, _quotient(ctx, one, ctx.number(x)), -exponent) if exponent else one
    if exponent == 1:
        return x
    half = _whole_power(ctx, x, exponent // 2)
    square = multiplied(ctx, half, half)
    return multiplied(ctx, square, x) if exponent % 2 else square


def _bound(ctx: RuleContext, x: Held) -> Number:
    """An operand of a comparison. A public one beyond the range stands at the limit, past every secret."""
    if not isinstance(x, Value) or not x.dtype.is_float:
        return ctx.number(x)
    format, x = ctx.format, ctx.public(x).cast(f64)
    number = ctx.number(saturated(x, format))
    if format.magnitude_bits + 1 == format.bits:
        return number
    beyond = x.apply("greater", format.largest).cast(i64) - (x < -format.largest).cast(i64)
    gap = int((format.limit - format.largest) / format.last_place)
    return Number(number.secret.plus(Word.of(beyond, format.bits) * gap), number.fraction)


def _less(ctx: RuleContext, x: Held, y: Held) -> Secret:
    if not ctx.is_integer and 0 in (ctx.constant(x), ctx.constant(y)):
        return ctx.is_negative(ctx.number(x) - ctx.number(y))
    return ctx.less(_bound(ctx, x), _bound(ctx, y))


def _equal(ctx: RuleContext, x: Held, y: Held) -> Held:
    if x is y:  # How NaN is looked for.
        return ctx.holding.circuit.scalar(True, bool_).broadcast(ctx.shape)
    return bits.is_zero((_bound(ctx, x) - _bound(ctx, y)).secret)


def _negated(bit: Any) -> Held:
    return ~bit if isinstance(bit, Value) else bits.flipped(bit)


RULES.update(
    less=_less,
    greater=lambda ctx, x, y: _less(ctx, y, x),
    less_equal=lambda ctx, x, y: _negated(_less(ctx, y, x)),
    greater_equal=lambda ctx, x, y: _negated(_less(ctx, x, y)),
    equal=_equal,
    not_equal=lambda ctx, x, y: _negated(_equal(ctx, x, y)),
)


@rule("maximum", "minimum")
def _extreme(ctx: RuleContext, x: Held, y: Held) -> Held:
    def operand(z: Held) -> Number:
        """A public one may lie beyond the range on the side where it is never chosen."""
        if isinstance(z, Value) and z.dtype.is_float:
            z, kind = z.cast(f64), ctx.node.op.kind
            z = z.apply(kind, ctx.format.largest * (-1 if kind == "maximum" else 1))
        return ctx.number(z)

    a, b = operand(x), operand(y)
    below = _less(ctx, x, y) if 0 in (ctx.constant(x), ctx.constant(y)) else ctx.less(a, b)
    return chosen(below, b, a) if ctx.node.op.kind == "maximum" else chosen(below, a, b)


@rule("absolute")
def _absolute(ctx: RuleContext, x: Number) -> Held:
    return ctx.wrapped(x.negated_if(ctx.is_negative(x)))


@rule("sign")
def _sign(ctx: RuleContext, x: Number) -> Held:
    negative = ctx.is_negative(x)
    positive = bits.flipped(bits.is_zero(x.secret)) + negative
    return Number(bits.as_number(positive, x.secret.bits) - bits.as_number(negative, x.secret.bits), 0)


@rule("where")
@ON_BOOLS.rule("where")
def _where(ctx: RuleContext, condition: Held, x: Held, y: Held) -> Held:
    if_true, if_false = (secret_of(ctx.hidden(z)) for z in (x, y))
    if isinstance(condition, Secret):
        return ctx.holding.typed(bits.select(condition, if_true, if_false), ctx.dtype)
    flags = ctx.public(condition)
    sides = [side.broadcast(ctx.shape) for side in (if_true, if_false)]
    local = combine(sides, lambda a, b: choose(flags, sides[0].total([a]), sides[1].total([b])))
    return ctx.holding.typed(local, ctx.dtype)


def _floor(x: Number) -> Number:
    ring = x.secret.bits
    return Number(bits.field(x.secret, x.fraction, ring, ring), 0) if x.fraction else x


def _towards_zero(ctx: RuleContext, x: Number) -> Number:
    offset = bits.as_number(ctx.is_negative(x), x.secret.bits).map(
        lambda word: word * ((1 << x.fraction) - 1)
    )
    return _floor(x + Number(offset, x.fraction)) if x.fraction else x


def _rint(x: Number) -> Number:
    if not x.fraction:
        return x
    ring, raised = x.secret.bits, x.secret.plus((1 << x.fraction - 1) - 1)
    return Number(bits.field(raised, x.fraction, ring, ring, to_even=True), 0)


RULES.update(
    floor=lambda ctx, x: _floor(x),
    ceil=lambda ctx, x: -_floor(-x),
    rint=lambda ctx, x: _rint(x),
    trunc=_towards_zero,
)


@rule("cast")
@ON_BOOLS.rule("cast")
def _cast(ctx: RuleContext, x: Any) -> Held:
    return cast(ctx, x, ctx.node.op["dtype"])


def cast(ctx: RuleContext, x: Number | Secret, dtype: DType) -> Number | Secret:
    if dtype is bool_:
        return x if isinstance(x, Secret) else bits.flipped(bits.is_zero(x.secret))
    target, result = ctx.holding.format(dtype), RuleContext(ctx.holding, ctx.node, dtype)
    if isinstance(x, Secret):
        return Number(bits.as_number(x, target.bits), 0)
    if result.is_integer:
        x = _towards_zero(ctx, x)
    elif x.fraction > target.fractional:
        x = _rint(x.doubled(target.fractional)).doubled(-target.fractional)
    if x.secret.bits < target.bits:
        return Number(bits.field(x.secret, 0, 64, 128, not ctx.dtype.is_unsigned), x.fraction)
    x = x.map(lambda word: word.resized(target.bits))
    if not result.is_integer:
        return x
    # A reveal shows the whole word, so it must hold no more than the dtype does.
    low, high = integer_limits(ctx.dtype) if ctx.is_integer else (-ctx.format.limit, ctx.format.limit)
    least, most = integer_limits(dtype)
    return x if least <= low and high <= most else result.wrapped(x)


@rule("guard")
@ON_BOOLS.rule("guard")
def _guard(ctx: RuleContext, x: Held, fits: Held) -> Held:
    flags = ctx.public(fits)
    return mapped(x, lambda value: guard(value, flags, **ctx.node.op.attrs))  # type: ignore[no-any-return]


@rule("bitcast")
def _bitcast(ctx: RuleContext, x: Number) -> Held:
    if not ctx.is_integer or not ctx.node.op["dtype"].is_integer:
        raise ctx.refusal("of secrets works only between integers")
    return cast(ctx, x, ctx.node.op["dtype"])


@rule("invert")
def _invert(ctx: RuleContext, x: Number) -> Held:
    return -x + (-1 if ctx.dtype.is_signed else 2**ctx.dtype.bits - 1)


def _and(ctx: RuleContext, x: Held, y: Held) -> Secret:
    if is_hidden(x) and is_hidden(y):
        return ctx.hidden(x) * ctx.hidden(y)  # type: ignore[no-any-return]
    secret, public = (x, y) if is_hidden(x) else (y, x)
    flags = Word.of(ctx.public(public), 8)
    return secret_of(ctx.hidden(secret)).shared().map(lambda word: word & flags)


def _xor(ctx: RuleContext, x: Held, y: Held) -> Secret:
    return secret_of(ctx.hidden(x)) + secret_of(ctx.hidden(y))


def _or(ctx: RuleContext, x: Held, y: Held) -> Secret:
    return _xor(ctx, x, y) + _and(ctx, x, y)


ON_BOOLS.update(
    dict.fromkeys(("bitwise_and", "multiply", "minimum"), _and),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), _or),
    **dict.fromkeys(("bitwise_xor", "not_equal"), _xor),
    equal=lambda ctx, x, y: bits.flipped(_xor(ctx, x, y)),
    invert=lambda ctx, x: bits.flipped(x),
)
