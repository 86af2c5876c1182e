"""Rules for the library definitions whose bodies give a derivative that cancels, overflows or costs more.

A slope is one box with a rule of its own, so neither its guards nor its branches are differentiated.
"""

import math

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.op import Macro, Primitive, registry
from cospan.ir.rules import Curve, Derivative, RuleContext
from cospan.library.basics import (
    absolute,
    cast,
    choice,
    cos,
    dtype_of,
    equals,
    erf,
    exp,
    positions,
    ranked,
    reshape,
    shape_of,
    sqrt,
    tanh,
    total,
    trunc,
    where,
)
from cospan.library.losses import by_label
from cospan.library.neural import GELU_CUBIC, GELU_LINEAR, SATURATED, rescaled, sigmoid
from cospan.library.reductions import average_of
from cospan.ops.reductions import weighted
from cospan.ops.rules import (
    Partial,
    bell,
    curved,
    finite,
    has_infinities,
    pointwise,
    slope,
    summed,
    tangent,
    within,
)
from cospan.passes.derivatives.rules import RULES, Tangents, chain_product, tamed

Context = RuleContext[Wire]

_SINC_SERIES = [(-1) ** k / math.factorial(2 * k + 1) for k in range(11)]
"""Of sin(a) / a, in powers of a * a. It is good to f64 where |a| < 1."""


def _one_less_square(x: Wire) -> Wire:
    return (1 - x) * (1 + x)


def _density(x: Wire) -> Wire:
    return exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


def _silu(x: Wire, y: Wire) -> Wire:
    gate = sigmoid(x)
    return gate * (1 + within(x, SATURATED) * (1 - gate))


def _tanh_gelu(x: Wire) -> tuple[Wire, Wire, Wire]:
    """The operand, bounded, the argument of its gate, and the slope of that argument."""
    x = within(x, SATURATED)
    return x, x * (GELU_LINEAR + GELU_CUBIC * (x * x)), GELU_LINEAR + 3 * GELU_CUBIC * (x * x)


def _tanh_gelu_slope(x: Wire, y: Wire) -> Wire:
    x, inner, rate = _tanh_gelu(x)
    gate = sigmoid(inner)
    return gate * (1 + x * (1 - gate) * rate)


def _tanh_gelu_curvature(x: Wire, y: Wire, slope: Wire) -> Wire:
    x, inner, rate = _tanh_gelu(x)
    return bell(absolute(inner)) * (2 * rate + x * (6 * GELU_CUBIC * x - rate * rate * tanh(inner / 2)))


def _sinc(order: int, x: Wire, far: Wire) -> Wire:
    """A derivative by its series near 0, where the formula for `far` cancels."""
    near = absolute(x) < 1 / math.pi
    angle = math.pi * where(near, x, 0)
    terms = [term * math.perm(2 * k, order) * math.pi**order for k, term in enumerate(_SINC_SERIES) if k]
    series = emit("full_like", angle, terms.pop())
    for term in reversed(terms):
        series = series * (angle * angle) + term
    return where(near, series * angle if order == 1 else series, far)


_CURVES: dict[str, Curve] = {
    "arcsin": Curve(lambda x, y: 1 / sqrt(_one_less_square(x)), lambda x, y, s: x * s * s * s),
    "arccos": Curve(lambda x, y: -1 / sqrt(_one_less_square(x)), lambda x, y, s: x * s * s * s),
    "arctan": Curve(lambda x, y: 1 / (1 + x * x), lambda x, y, s: x * s * s * -2),
    "arcsinh": Curve(lambda x, y: 1 / emit("hypot", x, 1), lambda x, y, s: -x * s * s * s),
    "arccosh": Curve(lambda x, y: 1 / sqrt(x - 1) / sqrt(x + 1), lambda x, y, s: -x * s * s * s),
    "arctanh": Curve(lambda x, y: 1 / _one_less_square(x), lambda x, y, s: x * s * s * 2),
    # Fixed point has no tails to keep, and there an exponential is dear.
    "sigmoid": Curve(
        lambda x, y: bell(absolute(x)) if has_infinities(x) else y * (1 - y),
        lambda x, y, s: -tanh(x / 2) * s,
    ),
    "silu": Curve(_silu, lambda x, y, s: bell(absolute(x)) * (2 - x * tanh(x / 2))),
    "gelu": Curve(
        lambda x, y: 0.5 * (1 + erf(x * math.sqrt(0.5))) + finite(x) * _density(x),
        lambda x, y, s: 2 * _density(x) - x * _density(x) * x,
    ),
    "tanh_gelu": Curve(_tanh_gelu_slope, _tanh_gelu_curvature),
    "sinc": Curve(
        lambda x, y: _sinc(1, x, (cos(math.pi * x) - y) / x),
        lambda x, y, s: _sinc(2, x, -(math.pi**2) * y - 2 * s / x),
    ),
}


_CURVES |= {
    name: operation.derivative.curve
    for name, operation in registry.items()
    if isinstance(operation, Primitive) and operation.derivative and operation.derivative.curve
}


@definition
def slope_of(x: Wire, y: Wire, *, function: str) -> Wire:
    """The slope of a function at `x`, where its value is `y`."""
    choice("function", function, tuple(_CURVES))
    return _CURVES[function].slope(x, y)  # type: ignore[no-any-return]


def _by_curvature(ctx: Context, d: Wire) -> Wire:
    """This is the whole derivative, so none is left for the way through `y`."""
    return ctx.times(d, _CURVES[ctx.op["function"]].curvature(finite(ctx.x), ctx.inputs[1], ctx.y))


def _gelu(ctx: Context, d: Wire) -> Wire:
    function = "tanh_gelu" if ctx.op["approximate"] == "tanh" else "gelu"
    return ctx.times(d, slope_of(ctx.x, ctx.y, function=function))


RULES.update(
    {name: curved(curve) for name, curve in _CURVES.items() if isinstance(registry.get(name), Macro)}
)
RULES.update(gelu=pointwise(_gelu), slope_of=pointwise(_by_curvature, None))


def _share_of_sum(port: int, log_of_base: float) -> Partial:
    def partial(ctx: Context, d: Wire) -> Wire:
        own, other = ctx.inputs[port], ctx.inputs[1 - port]
        lead = where(equals(own, other) & equals(absolute(own), math.inf), 0, own - other)
        return ctx.times(d, emit("sigmoid", lead if log_of_base == 1 else lead * log_of_base))

    return partial


def _length(x: Wire, other: Wire) -> Wire:
    length = emit("hypot", x, other)
    return where(equals(length, 0), 1, length)


@definition
def direction_cosine(x: Wire, other: Wire) -> Wire:
    """One coordinate of the unit vector, and 0 at the origin."""
    unit = x / _length(x, other)
    return where(equals(absolute(x), math.inf), emit("sign", x), unit) if has_infinities(x) else unit


def _turning(port: int) -> Partial:
    def partial(ctx: Context, d: Wire) -> Wire:
        sine = direction_cosine(*ctx.inputs[::-1])
        return ctx.times(d, (-ctx.y if port else sine) * sine / _length(*ctx.inputs))

    return partial


def _root_of_sum(ctx: Context, d: Wire) -> Wire:
    """A norm has a corner at 0, where 0 is among its subgradients."""
    degree = ctx.op["degree"]
    divisor = 2 * ctx.y if degree == 2 else degree * ctx.x / ctx.y
    return ctx.over(where(equals(ctx.x, 0), 0, d), divisor)


RULES["root_of_sum"] = pointwise(_root_of_sum)
RULES["fmod"] = pointwise(lambda ctx, d: d, lambda ctx, d: ctx.times(d, -trunc(ctx.x / ctx.inputs[1])))
RULES["relu"] = pointwise(lambda ctx, d: where(ctx.y <= 0, 0, d))
RULES["logaddexp"] = pointwise(_share_of_sum(0, 1), _share_of_sum(1, 1))
RULES["logaddexp2"] = pointwise(_share_of_sum(0, math.log(2)), _share_of_sum(1, math.log(2)))
RULES["hypot"] = pointwise(
    lambda ctx, d: ctx.times(d, direction_cosine(*ctx.inputs)),
    lambda ctx, d: ctx.times(d, direction_cosine(*ctx.inputs[::-1])),
)
RULES["direction_cosine"] = pointwise(_turning(0), _turning(1))
RULES["cbrt"] = pointwise(lambda ctx, d: ctx.over(d, 3 * ctx.y * ctx.y))
RULES["log2"] = pointwise(lambda ctx, d: ctx.over(d, ctx.x * math.log(2)))
RULES["log10"] = pointwise(lambda ctx, d: ctx.over(d, ctx.x * math.log(10)))
RULES["square"] = slope(lambda x, y: 2 * x)
RULES["softplus"] = slope(lambda x, y: emit("sigmoid", x))
RULES["sinh"] = slope(lambda x, y: emit("cosh", x))
RULES["cosh"] = slope(lambda x, y: emit("sinh", x))
RULES["tan"] = slope(lambda x, y: 1 + y * y)


def _softmax(ctx: Context, d: Wire) -> Wire:
    """The Jacobian is symmetric, so this serves both modes."""
    y = tamed(ctx.y, d)
    return y * (d - total(d * y, ctx.op["axis"], keepdims=True))


RULES["softmax"] = Derivative(
    lambda ctx, d: [_softmax(ctx, d)], lambda ctx, tangents: _softmax(ctx, tangent(ctx, tangents))
)


def _push_log_softmax(ctx: Context, tangents: Tangents) -> Wire:
    dx = tangent(ctx, tangents)
    return dx - total(ctx.times(dx, exp(ctx.y)), ctx.op["axis"], keepdims=True)


RULES["log_softmax"] = Derivative(
    lambda ctx, d: [d - ctx.times(total(d, ctx.op["axis"], keepdims=True), exp(ctx.y))], _push_log_softmax
)


def _shares(ctx: Context) -> Wire:
    """Equal infinities share evenly, as tied maxima do."""
    return emit("softmax", finite(ctx.x), axis=ctx.op["axis"])


RULES["logsumexp"] = weighted(_shares)


def _column(x: Wire) -> Wire:
    return reshape(x, (*shape_of(x), 1))


def _surprise(ctx: Context) -> Wire:
    """The probabilities less the one-hot labels."""
    logits, labels = ctx.inputs
    classes = positions(shape_of(logits)[-1])
    # The gather refuses a label that is no class, even when nobody asks for the loss itself.
    known = by_label(classes, labels)
    return emit("softmax", logits) - cast(equals(_column(known), classes), dtype_of(logits))


RULES["softmax_cross_entropy"] = Derivative(
    lambda ctx, d: [ctx.times(_column(d), _surprise(ctx)), None],
    lambda ctx, tangents: total(ctx.times(tangent(ctx, tangents), _surprise(ctx)), -1),
)


class _Normalisation:
    """The statistics of a norm layer, computed again: that is cheaper than keeping them in memory."""

    def __init__(self, ctx: Context) -> None:
        self.weight = ctx.inputs[1] if len(ctx.inputs) > 1 else None
        self.axes = tuple(range(-max(len(ranked(self.weight)) if self.weight is not None else 1, 1), 0))
        self.centres = ctx.op.kind == "layer_norm"
        rows, factor = rescaled(ctx.x, self.axes, eps := float(ctx.op["eps"]))
        centred = self.centred(rows)
        inverse = 1 / sqrt(self.mean(centred * centred) + eps)
        self.unit, self.scale = centred * inverse, inverse * factor

    def mean(self, x: Wire) -> Wire:
        return average_of(x, self.axes, keepdims=True)

    def centred(self, x: Wire) -> Wire:
        return x - self.mean(x) if self.centres else x

    def weighted(self, d: Wire) -> Wire:
        return d if self.weight is None else d * self.weight

    def projected(self, d: Wire, unit: Wire) -> Wire:
        """Applies the Jacobian of the normalisation, which is symmetric."""
        return chain_product(self.centred(d) - unit * self.mean(d * unit), self.scale)


def _pull_norm(ctx: Context, d: Wire) -> list[Wire]:
    norm = _Normalisation(ctx)
    unit = tamed(norm.unit, d)
    return [norm.projected(norm.weighted(d), unit), d * unit, d][: len(ctx.inputs)]


def _push_norm(ctx: Context, tangents: Tangents) -> Wire | None:
    norm, (dx, dweight, dbias) = _Normalisation(ctx), (*tangents, None, None)[:3]
    through_x = None if dx is None else norm.weighted(norm.projected(dx, tamed(norm.unit, dx)))
    return summed((through_x, None if dweight is None else ctx.times(dweight, norm.unit), dbias))


RULES["layer_norm"] = RULES["rms_norm"] = Derivative(_pull_norm, _push_norm)
