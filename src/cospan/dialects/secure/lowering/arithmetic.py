"""The rules for arithmetic, comparisons, casts and elementary functions on shares."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from cospan.dialects.fixed.builder import Value
from cospan.dialects.fixed.encoding import saturated
from cospan.dialects.fixed.guards import guard
from cospan.dialects.fixed.products import matmul
from cospan.dialects.fixed.words import Word, choose
from cospan.dialects.secure.lowering import margins
from cospan.dialects.secure.lowering.context import ON_BOOLS, RULES, Site, chosen, rule
from cospan.dialects.secure.lowering.values import Held, is_hidden, mapped, secret_of
from cospan.dialects.secure.protocols import bits, functions
from cospan.dialects.secure.protocols.numbers import Number
from cospan.dialects.secure.protocols.shares import Bilinear, Secret, Shared, combine
from cospan.types.dtypes import DType, bool_, f64, i64, integer_limits
from cospan.types.fixed import Fixed

_LARGEST_EXPONENT = 64


@rule("add")
def _add(site: Site, x: Held, y: Held) -> Held:
    return site.wrapped(site.as_it_is(x) + site.as_it_is(y))


@rule("subtract")
def _subtract(site: Site, x: Held, y: Held) -> Held:
    return site.wrapped(site.as_it_is(x) - site.as_it_is(y))


@rule("negative")
def _negative(site: Site, x: Number) -> Held:
    return site.wrapped(-x)


def multiplied(site: Site, x: Held, y: Held, times: Bilinear = operator.mul) -> Number:
    """A product with all its fractional bits. If one side is public, nothing is exchanged for it."""
    most = site.roomy().fractional
    x, y = (z.at(min(z.fraction, most)) if isinstance(z, Number) else z for z in (x, y))
    is_summed = times is not operator.mul
    count = x.shape[-1] if is_summed else 1
    if isinstance(x, Number) and isinstance(y, Number):
        result, may_grow = x.product(y, times), True
    else:
        secret, public = (x, y) if isinstance(x, Number) else (y, x)
        assert isinstance(secret, Number)
        factor, fraction = site.factor(public, is_summed)
        scaled = secret.shared().map(lambda part: times(part, factor) if secret is x else times(factor, part))
        result = Number(scaled.secret, secret.fraction + fraction)
        known = site.public(public).known if site.is_tested else None
        may_grow = is_summed or known is None or bool(np.any(np.abs(known) > 1))
        other = Number(Shared.known_to_pair(factor, secret.secret.trio), fraction)
        x, y = (secret, other) if secret is x else (other, secret)
    if site.is_tested and may_grow:
        margins.require_small_product(site, x, y, count, times)
        margins.require_in_range(site, site.number(result), site.format)
    return site.wrapped(result)


RULES["multiply"] = multiplied
RULES["matmul"] = partial(multiplied, times=matmul)


@rule("divide")
def _divide(site: Site, x: Held, y: Held) -> Held:
    if not isinstance(y, Number):
        divisor = site.public(y).cast(f64)
        return _times_inverse(site, x, divisor.like(1.0).apply("divide", divisor))
    if y.square is not None and site.constant(x) == 1:
        return _inverse_sqrt(site, y.square).map(lambda word: _spread(word, site))
    return _quotient(site, site.number(x), site.number(y))


def _times_inverse(site: Site, x: Held, inverse: Value) -> Number:
    """One that is known only at run time takes two products, or a large divisor would leave it no digits."""
    if inverse.known is not None:
        return multiplied(site, x, inverse)
    scale = 2.0**site.factor_bits
    leading = (inverse * scale).apply("rint")
    rest = site.number(multiplied(replace(site, tests=None), x, inverse * scale - leading))
    result = multiplied(site, x, leading * (1 / scale)) + rest.doubled(-site.factor_bits)
    if site.is_tested:
        margins.require_in_range(site, site.number(result), site.format)
    return result


def _quotient(site: Site, x: Number, y: Number) -> Number:
    result = functions.divide(x, y, site.roomy())
    if site.is_tested:
        margins.require_small_quotient(site, x, y)
        margins.require_in_range(site, site.number(result), site.format)
    return result


def _inverse_sqrt(site: Site, x: Number) -> Number:
    if site.is_tested:
        margins.require_invertible_root(site, x)
    return functions.inverse_sqrt(x, site.roomy())


def _exp(site: Site, x: Number) -> Number:
    x = site.number(x)
    if site.is_tested:
        margins.require_small_exponent(site, x)
    return functions.exp(x, site.roomy())


def _log(site: Site, x: Number) -> Number:
    if site.is_tested:
        margins.require_at_least(site, x, 1)
    return functions.log(x, site.roomy())


@rule("log1p")
def _log1p(site: Site, x: Number) -> Held:
    x = site.number(x) + 1
    if site.is_tested:
        margins.require_in_range(site, x, site.format)
    return _log(site, x)


RULES.update(
    exp=_exp, expm1=lambda site, x: _exp(site, x) - 1, log=lambda site, x: _log(site, site.number(x))
)


def _spread(word: Word, site: Site) -> Word:
    return word.map(lambda limb: limb.broadcast(site.shape))


def _sqrt(site: Site, x: Number) -> Number:
    if site.is_tested:
        margins.require_at_least(site, site.number(x), 0)
    root = site.number(functions.sqrt(site.number(x), site.roomy())).shared()
    root.square = site.number(x)
    return root


RULES["sqrt"] = _sqrt


def _function(function: Callable[[Number, Fixed], Number], site: Site, x: Number) -> Held:
    return function(site.number(x), site.roomy())


for _kind, _body in {
    "tanh": functions.tanh,
    "erf": functions.erf,
    "sin": functions.sin,
    "cos": functions.cos,
    "sigmoid": functions.sigmoid,
    "silu": lambda x, dtype: (
        x * functions.sigmoid(x, dtype).at(min(dtype.headroom, functions.working_bits(dtype)))
    ),
}.items():
    RULES[_kind] = partial(_function, _body)


@rule("power")
def _power(site: Site, x: Held, y: Held) -> Held:
    exponent, format = site.constant(y), site.roomy()
    if isinstance(x, Number) and exponent is not None:
        if (
            exponent.is_integer()
            and (0 if site.is_integer else -_LARGEST_EXPONENT) <= exponent <= _LARGEST_EXPONENT
        ):
            return site.number(_whole_power(site, x, int(exponent))).map(lambda word: _spread(word, site))
        if abs(exponent) == 0.5:
            root: Callable[[Site, Number], Number] = _sqrt if exponent > 0 else _inverse_sqrt
            return root(site, site.number(x)).map(lambda word: _spread(word, site))
    if site.is_integer:
        raise site.refusal(f"of secret integers needs a constant exponent from 0 to {_LARGEST_EXPONENT}")
    base, steps = site.number(x), site.number(y)
    negative, is_zero = site.is_negative(base), bits.is_zero(base.secret).shared()
    if site.is_tested:
        is_whole = bits.is_zero(steps.secret.map(lambda word: word << word.bits - steps.fraction))
        site.require_sign(negative * bits.flipped(is_whole) + is_zero * site.is_negative(steps))
    if isinstance(x, Number):
        logarithm: Held = functions.log(base.negated_if(negative), format)
    else:
        size = site.public(x).cast(f64).apply("absolute")
        logarithm = size.apply("equal", 0).where(size.like(1), size).apply("log")
    power = site.number(_exp(site, multiplied(site, logarithm, y)))
    power -= power.gated(is_zero * site.is_negative(-steps))
    return power.negated_if(negative * bits.bit_at(steps.secret, steps.fraction))


def _whole_power(site: Site, x: Number, exponent: int) -> Number:
    one = site.number(x).map(lambda word: word & 0) + 1
    if exponent <= 0:
        return _whole_power(site, _quotient(site, one, site.number(x)), -exponent) if exponent else one
    if exponent == 1:
        return x
    half = _whole_power(site, x, exponent // 2)
    square = multiplied(site, half, half)
    return multiplied(site, square, x) if exponent % 2 else square


def _bound(site: Site, x: Held) -> Number:
    """An operand of a comparison. A public one beyond the range stands at the limit, past every secret."""
    if not isinstance(x, Value) or x.dtype.kind != "f":
        return site.number(x)
    format, x = site.format, site.public(x).cast(f64)
    number = site.number(saturated(x, format))
    if format.magnitude_bits + 1 == format.bits:
        return number
    beyond = x.apply("greater", format.largest).cast(i64) - (x < -format.largest).cast(i64)
    gap = int((format.limit - format.largest) / format.last_place)
    return Number(number.secret.plus(Word.of(beyond, format.bits) * gap), number.fraction)


def _less(site: Site, x: Held, y: Held) -> Secret:
    if not site.is_integer and 0 in (site.constant(x), site.constant(y)):
        return site.is_negative(site.number(x) - site.number(y))
    return site.less(_bound(site, x), _bound(site, y))


def _equal(site: Site, x: Held, y: Held) -> Held:
    if x is y:  # How NaN is looked for.
        return site.holding.circuit.scalar(True, bool_).broadcast(site.shape)
    return bits.is_zero((_bound(site, x) - _bound(site, y)).secret)


def _negated(bit: Any) -> Held:
    return ~bit if isinstance(bit, Value) else bits.flipped(bit)


RULES.update(
    less=_less,
    greater=lambda site, x, y: _less(site, y, x),
    less_equal=lambda site, x, y: _negated(_less(site, y, x)),
    greater_equal=lambda site, x, y: _negated(_less(site, x, y)),
    equal=_equal,
    not_equal=lambda site, x, y: _negated(_equal(site, x, y)),
)


@rule("maximum", "minimum")
def _extreme(site: Site, x: Held, y: Held) -> Held:
    def operand(z: Held) -> Number:
        """A public one may lie beyond the range on the side where it is never chosen."""
        if isinstance(z, Value) and z.dtype.kind == "f":
            z, kind = z.cast(f64), site.node.op.kind
            z = z.apply(kind, site.format.largest * (-1 if kind == "maximum" else 1))
        return site.number(z)

    a, b = operand(x), operand(y)
    below = _less(site, x, y) if 0 in (site.constant(x), site.constant(y)) else site.less(a, b)
    return chosen(below, b, a) if site.node.op.kind == "maximum" else chosen(below, a, b)


@rule("absolute")
def _absolute(site: Site, x: Number) -> Held:
    return site.wrapped(x.negated_if(site.is_negative(x)))


@rule("sign")
def _sign(site: Site, x: Number) -> Held:
    negative = site.is_negative(x)
    positive = bits.flipped(bits.is_zero(x.secret)) + negative
    return Number(bits.as_number(positive, x.secret.bits) - bits.as_number(negative, x.secret.bits), 0)


@rule("where")
@rule("where", table=ON_BOOLS)
def _where(site: Site, condition: Held, x: Held, y: Held) -> Held:
    if_true, if_false = (secret_of(site.hidden(z)) for z in (x, y))
    if isinstance(condition, Secret):
        return site.holding.typed(bits.select(condition, if_true, if_false), site.dtype)
    flags = site.public(condition)
    sides = [side.broadcast(site.shape) for side in (if_true, if_false)]
    local = combine(sides, lambda a, b: choose(flags, sides[0].total([a]), sides[1].total([b])))
    return site.holding.typed(local, site.dtype)


def _floor(x: Number) -> Number:
    ring = x.secret.bits
    return Number(bits.field(x.secret, x.fraction, ring, ring), 0) if x.fraction else x


def _towards_zero(site: Site, x: Number) -> Number:
    offset = bits.as_number(site.is_negative(x), x.secret.bits).map(
        lambda word: word * ((1 << x.fraction) - 1)
    )
    return _floor(x + Number(offset, x.fraction)) if x.fraction else x


@rule("rint")
def _rint(site: Site, x: Number) -> Held:
    if not x.fraction:
        return x
    odd = Number(bits.field(x.secret, x.fraction, x.fraction + 1, x.secret.bits, signed=False), x.fraction)
    return _floor(Number((x + odd).secret.plus((1 << x.fraction - 1) - 1), x.fraction))


RULES.update(floor=lambda site, x: _floor(x), ceil=lambda site, x: -_floor(-x), trunc=_towards_zero)


@rule("cast")
@rule("cast", table=ON_BOOLS)
def _cast(site: Site, x: Any) -> Held:
    return cast(site, x, site.node.op["dtype"])


def cast(site: Site, x: Number | Secret, dtype: DType) -> Number | Secret:
    if dtype is bool_:
        return x if isinstance(x, Secret) else bits.flipped(bits.is_zero(x.secret))
    target, result = site.holding.format(dtype), Site(site.holding, site.node, dtype)
    if isinstance(x, Secret):
        return Number(bits.as_number(x, target.bits), 0)
    if result.is_integer:
        x = _towards_zero(site, x)
    elif x.fraction > target.fractional:
        dropped, ring = x.fraction - target.fractional, x.secret.bits
        has_room = site.format.headroom >= 0
        x = (
            x.at(target.fractional)
            if has_room
            else Number(bits.field(x.secret, dropped, ring, ring), target.fractional)
        )
    if x.secret.bits < target.bits:
        return Number(bits.field(x.secret, 0, 64, 128, site.dtype.kind != "u"), x.fraction)
    x = x.map(lambda word: word.resized(target.bits))
    if not result.is_integer:
        return x
    # A reveal shows the whole word, so it must hold no more than the dtype does.
    low, high = integer_limits(site.dtype) if site.is_integer else (-site.format.limit, site.format.limit)
    least, most = integer_limits(dtype)
    return x if least <= low and high <= most else result.wrapped(x)


@rule("guard")
@rule("guard", table=ON_BOOLS)
def _guard(site: Site, x: Held, fits: Held) -> Held:
    flags = site.public(fits)
    return mapped(x, lambda value: guard(value, flags, site.node.op["message"]))  # type: ignore[no-any-return]


@rule("bitcast")
def _bitcast(site: Site, x: Number) -> Held:
    if not site.is_integer or site.node.op["dtype"].kind not in "iu":
        raise site.refusal("of secrets works only between integers")
    return cast(site, x, site.node.op["dtype"])


@rule("invert")
def _invert(site: Site, x: Number) -> Held:
    return -x + (-1 if site.dtype.kind == "i" else 2**site.dtype.bits - 1)


def _and(site: Site, x: Held, y: Held) -> Secret:
    if is_hidden(x) and is_hidden(y):
        return site.hidden(x) * site.hidden(y)  # type: ignore[no-any-return]
    secret, public = (x, y) if is_hidden(x) else (y, x)
    flags = Word.of(site.public(public), 8)
    return secret_of(site.hidden(secret)).shared().map(lambda word: word & flags)


def _xor(site: Site, x: Held, y: Held) -> Secret:
    return secret_of(site.hidden(x)) + secret_of(site.hidden(y))


def _or(site: Site, x: Held, y: Held) -> Secret:
    return _xor(site, x, y) + _and(site, x, y)


ON_BOOLS.update(
    dict.fromkeys(("bitwise_and", "multiply", "minimum"), _and),
    **dict.fromkeys(("bitwise_or", "add", "maximum"), _or),
    **dict.fromkeys(("bitwise_xor", "not_equal"), _xor),
    equal=lambda site, x, y: bits.flipped(_xor(site, x, y)),
    invert=lambda site, x: bits.flipped(x),
)
