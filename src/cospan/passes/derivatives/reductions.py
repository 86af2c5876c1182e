"""The derivatives of reductions, running totals and the matrix product."""

import math

import numpy as np

from cospan.frontend import control
from cospan.frontend.wire import Wire, emit
from cospan.library.basics import (
    absolute,
    broadcast,
    cast,
    concatenate,
    differs,
    dtype_of,
    equals,
    front_axes,
    greatest,
    moved,
    peak,
    replaced,
    reshape,
    reversed_along,
    shape_of,
    sliced,
    total,
    where,
    widened,
    working,
)
from cospan.library.elementary import has_infinities
from cospan.passes.derivatives.elementwise import times
from cospan.passes.derivatives.rules import (
    RULES,
    Rule,
    RuleContext,
    Tangents,
    linear,
    or_zeros,
    summed,
    zeros,
)
from cospan.types.claims import decide_at_most
from cospan.types.dims import product
from cospan.types.ragged_shapes import has_ragged


def unreduced(ctx: RuleContext, result: Wire) -> Wire:
    """What is shaped as the result of a reduction, with the reduced axes back as 1s."""
    shape = shape_of(ctx.x)
    axes = front_axes(shape, ctx.op["axis"]) if shape else ()
    return reshape(result, [1 if axis in axes else size for axis, size in enumerate(shape)])


def reduced(ctx: RuleContext, terms: Wire) -> Wire:
    return total(terms, ctx.op["axis"], ctx.op["keepdims"])


def tangent(ctx: RuleContext, tangents: Tangents) -> Wire:
    return or_zeros(tangents[0], ctx.x.type)


@linear("sum")
def _sum(ctx: RuleContext, d: Wire) -> list[Wire]:
    return [unreduced(ctx, d)]


@linear("cumsum")
def _cumsum(ctx: RuleContext, d: Wire) -> list[Wire]:
    axis = ctx.op["axis"]
    return [reversed_along(emit("cumsum", reversed_along(d, axis), axis=axis), axis)]


def _winners(ctx: RuleContext) -> tuple[Wire, Wire]:
    """Where the extreme is reached, and how often."""
    won = equals(ctx.x, unreduced(ctx, ctx.y)) | differs(ctx.x, ctx.x)
    return won, greatest(reduced(ctx, cast(won, working(dtype_of(ctx.x)))), 1)


def _pull_extreme(ctx: RuleContext, d: Wire) -> list[Wire]:
    won, ties = _winners(ctx)
    return [where(won, unreduced(ctx, d / ties), 0)]


def _push_extreme(ctx: RuleContext, tangents: Tangents) -> Wire:
    won, ties = _winners(ctx)
    return reduced(ctx, where(won, widened(tangent(ctx, tangents)), 0)) / ties


RULES["max"] = RULES["min"] = Rule(_pull_extreme, _push_extreme)


def _shifted(x: Wire, axis: int, backwards: bool = False) -> Wire:
    """Each entry's predecessor along an axis, or its successor, with 1 where it has none."""
    shape = shape_of(x)
    ones = broadcast(cast(1, dtype_of(x)), replaced(shape, axis, 1))
    return sliced(concatenate([x, ones] if backwards else [ones, x], axis), axis, int(backwards), shape[axis])


def _all_but_one(ctx: RuleContext) -> Wire:
    """For each factor of a product, the product of the others. It never divides, so zeros do no harm."""
    x = ctx.x
    others = cast(1, dtype_of(x))
    for axis in ctx.op["axis"]:
        before = _shifted(emit("cumprod", x, axis=axis), axis)
        after = _shifted(emit("cumprod", reversed_along(x, axis), axis=axis), axis)
        others = others * before * reversed_along(after, axis)
        x = emit("prod", x, axis=axis, keepdims=True)
    return others


RULES["prod"] = Rule(
    lambda ctx, d: [times(unreduced(ctx, d), _all_but_one(ctx))],
    lambda ctx, tangents: reduced(ctx, times(tangent(ctx, tangents), _all_but_one(ctx))),
)


def _recurrence(factors: Wire, terms: Wire, axis: int, reverse: bool) -> Wire:
    """The solution of `s[i] = factors[i] * s[i - 1] + terms[i]` along an axis."""

    def step(previous: Wire, row: list[Wire]) -> tuple[Wire, Wire]:
        following = times(previous, row[0]) + row[1]
        return following, following

    rows = [moved(each, [axis], [0]) for each in (factors, terms)]
    _, sums = control.scan(step, zeros(terms.type.with_shape(shape_of(rows[1])[1:])), rows, reverse)
    return moved(sums, [0], [axis])


def _pull_cumprod(ctx: RuleContext, d: Wire) -> list[Wire]:
    axis = ctx.op["axis"]
    onward = _recurrence(_shifted(ctx.x, axis, backwards=True), widened(d), axis, reverse=True)
    return [times(onward, _shifted(ctx.y, axis))]


def _push_cumprod(ctx: RuleContext, tangents: Tangents) -> Wire:
    axis = ctx.op["axis"]
    return _recurrence(ctx.x, times(tangent(ctx, tangents), _shifted(ctx.y, axis)), axis, reverse=False)


RULES["cumprod"] = Rule(_pull_cumprod, _push_cumprod)


def _flipped(x: Wire) -> Wire:
    return moved(x, [-1], [-2])


def as_rows(x: Wire) -> Wire:
    """The matrix of all the rows of a batch of matrices."""
    *leading, width = shape_of(x)
    return reshape(x, (product(leading), width))


def _by_left(a: Wire, b: Wire, d: Wire) -> Wire:
    (*batch, rows, depth), shared = shape_of(a), tuple(range(len(shape_of(b)) - 2))
    if shared and not batch and decide_at_most(rows, depth):
        # A product copies a transposed right operand, and for a convolution `d` is the smaller one.
        return _flipped(total(b @ _flipped(d), shared))
    return d @ _flipped(b)


def _factor(ctx: RuleContext, port: int, d: Wire) -> tuple[Wire, Wire]:
    """An operand and the cotangent, such that in their product a zero of `d` wins over inf or NaN.

    A row or column that is not finite spoils its whole line of the result, so the NaN moves to where
    `d` uses that line. It costs passes over both, so only products before a `where` do this.
    """
    x, known = ctx.inputs[port], ctx.constant(port)
    if not ctx.masked or not has_infinities(d) or (known is not None and np.isfinite(known).all()):
        return x, d
    finite = absolute(x) < math.inf
    spoilt = peak(~finite, -1 - port, keepdims=True)
    return where(finite, x, 0), times(d, where(spoilt, cast(math.nan, dtype_of(d)), 1))


def _pull_matmul(ctx: RuleContext, d: Wire) -> list[Wire | None]:
    a, b = ctx.inputs
    by_left = _by_left(a, *_factor(ctx, 1, d)) if ctx.wanted[0] else None
    if not ctx.wanted[1]:
        return [by_left, None]
    a, d = _factor(ctx, 0, d)
    if len(shape_of(b)) == 2 and not has_ragged(shape_of(a)):
        a, d = as_rows(a), as_rows(d)  # One large product, in place of one for each matrix and their sum.
    source = ctx.sources[1]
    if source is not None and source.kind == "transpose":
        # A weight's gradient comes out in the weight's own layout.
        return [by_left, _flipped(_flipped(d) @ a)]
    return [by_left, _flipped(a) @ d]


def _push_matmul(ctx: RuleContext, tangents: Tangents) -> Wire | None:
    (a, b), (da, db) = ctx.inputs, tangents
    return summed((None if da is None else da @ b, None if db is None else a @ db))


RULES["matmul"] = Rule(_pull_matmul, _push_matmul)
