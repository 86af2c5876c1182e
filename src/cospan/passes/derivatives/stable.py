"""Rules for library definitions whose bodies give a derivative that overflows, kinks or costs more."""

import math

from cospan.frontend.building import emit
from cospan.frontend.definitions import definition
from cospan.frontend.wire import Wire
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
from cospan.passes.derivatives.rules import RULES, Rule, Site, Tangents, summed


def _sigmoid(x: Wire) -> Wire:
    return emit("sigmoid", x)


def _share_of_sum(port: int, log_of_base: float) -> Partial:
    def partial(site: Site, d: Wire) -> Wire:
        own, other = site.inputs[port], site.inputs[1 - port]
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
    def partial(site: Site, d: Wire) -> Wire:
        sine = direction_cosine(*site.inputs[::-1])
        return times(d, (-site.y if port else sine) * sine / _length(*site.inputs))

    return partial


def _root_of_sum(site: Site, d: Wire) -> Wire:
    """A norm has a corner at 0, where 0 is among its subgradients."""
    degree = site.op["degree"]
    divisor = 2 * site.y if degree == 2 else degree * site.x / site.y
    return over(where(equals(site.x, 0), 0, d), divisor)


pointwise("root_of_sum", _root_of_sum)
pointwise("fmod", lambda site, d: d, lambda site, d: times(d, -trunc(site.x / site.inputs[1])))
pointwise("relu", lambda site, d: where(site.y <= 0, 0, d))
pointwise("logaddexp", _share_of_sum(0, 1), _share_of_sum(1, 1))
pointwise("logaddexp2", _share_of_sum(0, math.log(2)), _share_of_sum(1, math.log(2)))
pointwise(
    "hypot",
    lambda site, d: times(d, direction_cosine(*site.inputs)),
    lambda site, d: times(d, direction_cosine(*site.inputs[::-1])),
)
pointwise("direction_cosine", _turning(0), _turning(1))
pointwise("cbrt", lambda site, d: over(d, 3 * site.y * site.y))
pointwise("log2", lambda site, d: over(d, site.x * math.log(2)))
pointwise("log10", lambda site, d: over(d, site.x * math.log(10)))
slope("square", lambda x, y: 2 * x)
slope("softplus", lambda x, y: _sigmoid(x))
slope("sinh", lambda x, y: emit("cosh", x))
slope("cosh", lambda x, y: emit("sinh", x))
slope("tan", lambda x, y: 1 + y * y)


def _softmax(site: Site, d: Wire) -> Wire:
    """The Jacobian is symmetric, so this serves both modes."""
    y = tamed(site.y, d)
    return y * (d - total(d * y, site.op["axis"], keepdims=True))


RULES["softmax"] = Rule(
    lambda site, d: [_softmax(site, d)], lambda site, tangents: _softmax(site, tangent(site, tangents))
)


def _push_log_softmax(site: Site, tangents: Tangents) -> Wire:
    dx = tangent(site, tangents)
    return dx - total(times(dx, exp(site.y)), site.op["axis"], keepdims=True)


RULES["log_softmax"] = Rule(
    lambda site, d: [d - times(total(d, site.op["axis"], keepdims=True), exp(site.y))], _push_log_softmax
)


def _shares(site: Site) -> Wire:
    """Equal infinities share evenly, as tied maxima do."""
    return emit("softmax", finite(site.x), axis=site.op["axis"])


RULES["logsumexp"] = Rule(
    lambda site, d: [times(unreduced(site, d), _shares(site))],
    lambda site, tangents: reduced(site, times(tangent(site, tangents), _shares(site))),
)


def _column(x: Wire) -> Wire:
    return reshape(x, (*shape_of(x), 1))


def _surprise(site: Site) -> Wire:
    """The probabilities less the one-hot labels."""
    logits, labels = site.inputs
    classes = positions(shape_of(logits)[-1])
    # The gather refuses a label that is no class, even when nobody asks for the loss itself.
    known = by_label(classes, labels)
    return emit("softmax", logits) - cast(equals(_column(known), classes), dtype_of(logits))


RULES["softmax_cross_entropy"] = Rule(
    lambda site, d: [times(_column(d), _surprise(site)), None],
    lambda site, tangents: total(times(tangent(site, tangents), _surprise(site)), -1),
)


class _Normalisation:
    """The statistics of a norm layer, computed again: that is cheaper than keeping them in memory."""

    def __init__(self, site: Site) -> None:
        self.weight = site.inputs[1] if len(site.inputs) > 1 else None
        self.axes = tuple(range(-max(len(ranked(self.weight)) if self.weight is not None else 1, 1), 0))
        self.centres = site.op.kind == "layer_norm"
        centred = self.centred(site.x)
        self.scale = 1 / sqrt(self.mean(centred * centred) + float(site.op["eps"]))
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


def _pull_norm(site: Site, d: Wire) -> list[Wire]:
    norm = _Normalisation(site)
    unit = tamed(norm.unit, d)
    return [norm.projected(norm.weighted(d), unit), d * unit, d][: len(site.inputs)]


def _push_norm(site: Site, tangents: Tangents) -> Wire | None:
    norm, (dx, dweight, dbias) = _Normalisation(site), (*tangents, None, None)[:3]
    through_x = None if dx is None else norm.weighted(norm.projected(dx, tamed(norm.unit, dx)))
    return summed((through_x, None if dweight is None else times(dweight, norm.unit), dbias))


RULES["layer_norm"] = RULES["rms_norm"] = Rule(_pull_norm, _push_norm)
