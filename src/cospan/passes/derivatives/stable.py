"""Rules for library definitions whose bodies give a derivative that overflows, kinks or costs more."""

import math

from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire, emit
from cospan.library.basics import (
    absolute,
    cast,
    dtype_of,
    equals,
    exp,
    positions,
    ranked,
    reshape,
    shape_of,
    sqrt,
    total,
    trunc,
    where,
)
from cospan.library.elementary import has_infinities
from cospan.library.losses import by_label
from cospan.library.reductions import average_of
from cospan.passes.derivatives.elementwise import Partial, finite, over, pointwise, slope, tamed, times
from cospan.passes.derivatives.reductions import reduced, tangent, unreduced
from cospan.passes.derivatives.rules import RULES, Rule, RuleContext, Tangents, summed


def _sigmoid(x: Wire) -> Wire:
    return emit("sigmoid", x)


def _share_of_sum(port: int, log_of_base: float) -> Partial:
    def partial(ctx: RuleContext, d: Wire) -> Wire:
        own, other = ctx.inputs[port], ctx.inputs[1 - port]
        lead = where(equals(own, other) & equals(absolute(own), math.inf), 0, own - other)
        return times(d, _sigmoid(lead if log_of_base == 1 else lead * log_of_base))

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
    def partial(ctx: RuleContext, d: Wire) -> Wire:
        sine = direction_cosine(*ctx.inputs[::-1])
        return times(d, (-ctx.y if port else sine) * sine / _length(*ctx.inputs))

    return partial


def _root_of_sum(ctx: RuleContext, d: Wire) -> Wire:
    """A norm has a corner at 0, where 0 is among its subgradients."""
    degree = ctx.op["degree"]
    divisor = 2 * ctx.y if degree == 2 else degree * ctx.x / ctx.y
    return over(where(equals(ctx.x, 0), 0, d), divisor)


pointwise("root_of_sum", _root_of_sum)
pointwise("fmod", lambda ctx, d: d, lambda ctx, d: times(d, -trunc(ctx.x / ctx.inputs[1])))
pointwise("relu", lambda ctx, d: where(ctx.y <= 0, 0, d))
pointwise("logaddexp", _share_of_sum(0, 1), _share_of_sum(1, 1))
pointwise("logaddexp2", _share_of_sum(0, math.log(2)), _share_of_sum(1, math.log(2)))
pointwise(
    "hypot",
    lambda ctx, d: times(d, direction_cosine(*ctx.inputs)),
    lambda ctx, d: times(d, direction_cosine(*ctx.inputs[::-1])),
)
pointwise("direction_cosine", _turning(0), _turning(1))
pointwise("cbrt", lambda ctx, d: over(d, 3 * ctx.y * ctx.y))
pointwise("log2", lambda ctx, d: over(d, ctx.x * math.log(2)))
pointwise("log10", lambda ctx, d: over(d, ctx.x * math.log(10)))
slope("square", lambda x, y: 2 * x)
slope("softplus", lambda x, y: _sigmoid(x))
slope("sinh", lambda x, y: emit("cosh", x))
slope("cosh", lambda x, y: emit("sinh", x))
slope("tan", lambda x, y: 1 + y * y)


def _softmax(ctx: RuleContext, d: Wire) -> Wire:
    """The Jacobian is symmetric, so this serves both modes."""
    y = tamed(ctx.y, d)
    return y * (d - total(d * y, ctx.op["axis"], keepdims=True))


RULES["softmax"] = Rule(
    lambda ctx, d: [_softmax(ctx, d)], lambda ctx, tangents: _softmax(ctx, tangent(ctx, tangents))
)


def _push_log_softmax(ctx: RuleContext, tangents: Tangents) -> Wire:
    dx = tangent(ctx, tangents)
    return dx - total(times(dx, exp(ctx.y)), ctx.op["axis"], keepdims=True)


RULES["log_softmax"] = Rule(
    lambda ctx, d: [d - times(total(d, ctx.op["axis"], keepdims=True), exp(ctx.y))], _push_log_softmax
)


def _shares(ctx: RuleContext) -> Wire:
    """Equal infinities share evenly, as tied maxima do."""
    return emit("softmax", finite(ctx.x), axis=ctx.op["axis"])


RULES["logsumexp"] = Rule(
    lambda ctx, d: [times(unreduced(ctx, d), _shares(ctx))],
    lambda ctx, tangents: reduced(ctx, times(tangent(ctx, tangents), _shares(ctx))),
)


def _column(x: Wire) -> Wire:
    return reshape(x, (*shape_of(x), 1))


def _surprise(ctx: RuleContext) -> Wire:
    """The probabilities less the one-hot labels."""
    logits, labels = ctx.inputs
    classes = positions(shape_of(logits)[-1])
    # The gather refuses a label that is no class, even when nobody asks for the loss itself.
    known = by_label(classes, labels)
    return emit("softmax", logits) - cast(equals(_column(known), classes), dtype_of(logits))


RULES["softmax_cross_entropy"] = Rule(
    lambda ctx, d: [times(_column(d), _surprise(ctx)), None],
    lambda ctx, tangents: total(times(tangent(ctx, tangents), _surprise(ctx)), -1),
)


class _Normalisation:
    """The statistics of a norm layer, computed again: that is cheaper than keeping them in memory."""

    def __init__(self, ctx: RuleContext) -> None:
        self.weight = ctx.inputs[1] if len(ctx.inputs) > 1 else None
        self.axes = tuple(range(-max(len(ranked(self.weight)) if self.weight is not None else 1, 1), 0))
        self.centres = ctx.op.kind == "layer_norm"
        centred = self.centred(ctx.x)
        self.scale = 1 / sqrt(self.mean(centred * centred) + float(ctx.op["eps"]))
        self.unit = centred * self.scale

    def mean(self, x: Wire) -> Wire:
        return average_of(x, self.axes, keepdims=True)

    def centred(self, x: Wire) -> Wire:
        return x - self.mean(x) if self.centres else x

    def weighted(self, d: Wire) -> Wire:
        return d if self.weight is None else d * self.weight

    def projected(self, d: Wire, unit: Wire) -> Wire:
        """Applies the Jacobian of the normalisation, which is symmetric."""
        return times(self.centred(d) - unit * self.mean(d * unit), self.scale)


def _pull_norm(ctx: RuleContext, d: Wire) -> list[Wire]:
    norm = _Normalisation(ctx)
    unit = tamed(norm.unit, d)
    return [norm.projected(norm.weighted(d), unit), d * unit, d][: len(ctx.inputs)]


def _push_norm(ctx: RuleContext, tangents: Tangents) -> Wire | None:
    norm, (dx, dweight, dbias) = _Normalisation(ctx), (*tangents, None, None)[:3]
    through_x = None if dx is None else norm.weighted(norm.projected(dx, tamed(norm.unit, dx)))
    return summed((through_x, None if dweight is None else times(dweight, norm.unit), dbias))


RULES["layer_norm"] = RULES["rms_norm"] = Rule(_pull_norm, _push_norm)
