"""The rules for axes, cost and derivatives that several primitives share."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import numpy as np

from cospan.ir.rules import Axes, Curve, Derivative, Label, Labels, RuleContext, Shape, V, Value, Work
from cospan.ir.type_rules import as_tensor
from cospan.types.dims import Size, is_ragged, product, total
from cospan.types.placements import is_secret
from cospan.types.tensors import TensorType, float_limits

Context = RuleContext[Value]
Tangents = Sequence[Value | None]
Types = Sequence[TensorType]

# NumPy's own, whose stubs do not know that a ufunc of two operands takes wires.
equal, not_equal = cast(list[np.ufunc], [np.equal, np.not_equal])
maximum, minimum, power = cast(list[np.ufunc], [np.maximum, np.minimum, np.power])

FIRST, TOGETHER, EACH = (slice(1),), (slice(None),), (slice(1), slice(1, 2))
"""The usual ways to be linear: in the first operand, in all together as a sum is, in each as a product is."""


def _from_last_axes(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    return [list(range(len(result) - len(shape), len(result))) for shape in operands]


def _across_axis(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    return [[None if axis == op["axis"] else axis for axis in range(len(shape))] for shape in operands]


def _across_last_axis(op: Label, operands: Sequence[Shape], result: Shape) -> list[Labels]:
    return [[*range(len(result) - 1), None]]


ALONG_ROWS = Axes(_across_last_axis, lambda op, size: {})
BROADCAST = Axes(_from_last_axes, lambda op, size: {}, broadcasts=True)
ALONG_AXIS = Axes(_across_axis, lambda op, size: {"axis": op["axis"] + 1})


def elements(type: TensorType) -> Size:
    count = product(type.shape)
    if not is_ragged(count):
        return count
    # A leading axis that is not ragged counts the rows, over which a total already runs.
    return total(count if is_ragged(type.shape[0]) else product(type.shape[1:]))


def per_element(op: Label, operands: Types, results: Types) -> Work:
    return Work(sum(map(elements, results), start=0))


def copies(op: Label, operands: Types, results: Types) -> Work:
    return Work(0)


def free(op: Label, operands: Types, results: Types) -> Work:
    return Work(0, ())


def summed(terms: Iterable[V | None]) -> V | None:
    result = None
    for term in terms:
        if term is not None:
            result = term if result is None else result + term
    return result


def tangent(ctx: RuleContext[V], tangents: Sequence[V | None], port: int = 0) -> V:
    """That of one operand, with its zeros written out."""
    return ctx.zeros(ctx.inputs[port].type) if (d := tangents[port]) is None else d


def transposed(pull: Callable[[Context, Value], Sequence[object]], passes_on: bool = False) -> Derivative:
    """The derivative of an operation that is linear in its float operands, from its transpose."""

    def push(ctx: Context, tangents: Tangents) -> Value:
        operands = [
            tangent(ctx, tangents, port) if x.type.dtype.is_inexact else x
            for port, x in enumerate(ctx.inputs)
        ]
        return ctx.emit(ctx.op.kind, *operands, **ctx.op.attrs)

    return Derivative(pull, push, passes_on=passes_on)


Partial = Callable[[RuleContext[Any], Any], Any]
"""A tangent or a cotangent, times the slope with respect to one operand. None stands for zeros."""


def pointwise(*partials: Partial | None, widens: bool = True, passes_on: bool = False) -> Derivative:
    """From a partial derivative for each operand. The Jacobians are diagonal, so that serves both modes."""

    def pull(ctx: Context, d: Value) -> Tangents:
        return [rule(ctx, d) if rule and wanted else None for rule, wanted in zip(partials, ctx.wanted)]

    def push(ctx: Context, tangents: Tangents) -> Value | None:
        return summed(rule(ctx, d) for rule, d in zip(partials, tangents) if rule and d is not None)

    return Derivative(pull, push, is_pointwise=True, widens=widens and not passes_on, passes_on=passes_on)


def slope(formula: Callable[[Any, Any], Any], widens: bool = True) -> Derivative:
    """From the slope of a function of one operand, in terms of that operand and the result."""
    return pointwise(lambda ctx, d: ctx.times(d, formula(ctx.x, ctx.y)), widens=widens)


def curved(curve: Curve) -> Derivative:
    """The slope is one box, whose own rule is the curvature, so that its guards are not differentiated."""
    rule = pointwise(lambda ctx, d: ctx.times(d, ctx.emit("slope_of", ctx.x, ctx.y, function=ctx.op.kind)))
    return rule._replace(curve=curve)


def conjugate(x: V) -> V:
    flipped: V = np.conjugate(x) if x.type.dtype.is_complex else x
    return flipped


def has_infinities(x: Value) -> bool:
    """Fixed point has none, nor has a secret float, which runs in it. There a guard would only cost."""
    type = as_tensor(x.type)
    return type.dtype.is_float and not is_secret(type.placement)


def within(x: V, bound: float) -> V:
    """Keeps an infinity from meeting a factor that has vanished."""
    bounded: V = minimum(maximum(x, -bound), bound) if has_infinities(x) else x
    return bounded


def finite(x: V) -> V:
    return within(x, float(float_limits(x.type.dtype).max)) if has_infinities(x) else x


def bell(size: V) -> V:
    """The slope of the sigmoid at `size` and at `-size`, without the `1 - y` that loses its tail."""
    small: V = np.exp(-size)
    return small / ((1 + small) * (1 + small))
