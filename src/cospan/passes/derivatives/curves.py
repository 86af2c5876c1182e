"""Closed forms for the first two derivatives of functions whose formulas cancel or overflow at their edges.

A slope is one box with a rule of its own, so neither its guards nor its branches are differentiated.
"""

import math

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.ir.op import Macro, Primitive, registry
from cospan.ir.rules import Curve, RuleContext
from cospan.library.basics import absolute, choice, cos, erf, exp, sqrt, tanh, where
from cospan.library.neural import GELU_CUBIC, GELU_LINEAR, SATURATED, sigmoid
from cospan.ops.rules import bell, curved, finite, has_infinities, pointwise, within
from cospan.passes.derivatives.rules import RULES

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


def _by_curvature(ctx: RuleContext[Wire], d: Wire) -> Wire:
    """This is the whole derivative, so none is left for the way through `y`."""
    return ctx.times(d, _CURVES[ctx.op["function"]].curvature(finite(ctx.x), ctx.inputs[1], ctx.y))


def _gelu(ctx: RuleContext[Wire], d: Wire) -> Wire:
    function = "tanh_gelu" if ctx.op["approximate"] == "tanh" else "gelu"
    return ctx.times(d, slope_of(ctx.x, ctx.y, function=function))


RULES.update(
    {name: curved(curve) for name, curve in _CURVES.items() if isinstance(registry.get(name), Macro)}
)
RULES.update(gelu=pointwise(_gelu), slope_of=pointwise(_by_curvature, None))
