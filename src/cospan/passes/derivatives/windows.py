"""The derivatives of convolution and pooling, as boxes that native code can keep closed.

Each is defined as the derivative of the formula on patches, which is what every other back end runs.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cospan.frontend.definitions import definition
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import Wire, emit
from cospan.ir.program import Program
from cospan.ir.rules import Derivative, RuleContext, Shape
from cospan.library.basics import absolute, broadcast, cast, dtype_of, reshape, shape_of, total, where
from cospan.ops.rules import has_infinities, summed, tangent
from cospan.passes.derivatives.activity import active_in_body
from cospan.passes.derivatives.forward import push
from cospan.passes.derivatives.nodes import program_of
from cospan.passes.derivatives.reverse import Tape
from cospan.passes.derivatives.rules import RULES, Tangents, or_zeros

Context = RuleContext[Wire]
Attrs = Mapping[str, object]
Ints = Sequence[int]
Padding = Sequence[Shape]


def _body(kind: str, args: Sequence[Wire], port: int, attrs: Attrs) -> tuple[Program, set[int]]:
    """That of a definition, and the wires that depend on one operand."""
    types = [x.type for x in args]
    (body,) = (
        program_of(trace_graph(partial(emit, kind, **attrs), types, definition=True), types).steps[-1].bodies
    )
    return body, active_in_body(body, tuple(k == port for k in range(len(args))), (True,))


def _pulled(kind: str, args: Sequence[Wire], port: int, d: Wire, attrs: Attrs, masked: bool = False) -> Wire:
    body, active = _body(kind, args, port, attrs)
    tape = Tape(body, args, active, masked=range(body.wire_count) if masked else None)
    return or_zeros(tape.pull([d], [body.inputs[port]])[0], args[port].type)


@definition
def convolution_by_input(
    d: Wire, weight: Wire, *, shape: Shape, stride: Ints, padding: Padding, dilation: Ints, groups: int
) -> Wire:
    """The cotangent of an input of this `shape`."""
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _pulled("convolution", [broadcast(cast(0, dtype_of(d)), shape), weight], 0, d, window)


@definition
def convolution_by_weight(
    x: Wire, d: Wire, *, shape: Shape, stride: Ints, padding: Padding, dilation: Ints, groups: int
) -> Wire:
    """The cotangent of a weight of this `shape`."""
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    return _pulled("convolution", [x, broadcast(cast(0, dtype_of(d)), shape)], 1, d, window)


@definition
def pooling_by_input(
    x: Wire, d: Wire, *, reduce: str, kernel: Ints, stride: Ints, padding: Padding, dilation: Ints
) -> Wire:
    window = {"reduce": reduce, "kernel": kernel, "stride": stride, "padding": padding, "dilation": dilation}
    return _pulled("pooling", [x], 0, d, window)


def _window(ctx: Context) -> dict[str, object]:
    return {name: ctx.op[name] for name in ("stride", "padding", "dilation", "groups")}


def _forwards(ctx: Context, x: Wire, weight: Wire) -> Wire:
    return emit("convolution", x, weight, **_window(ctx))


def _by_input(ctx: Context, d: Wire, weight: Wire, like: Wire) -> Wire:
    return emit("convolution_by_input", d, weight, shape=shape_of(like), **_window(ctx))


def _by_weight(ctx: Context, x: Wire, d: Wire, like: Wire) -> Wire:
    return emit("convolution_by_weight", x, d, shape=shape_of(like), **_window(ctx))


def _finite(x: Wire) -> Wire:
    return where(absolute(x) < math.inf, x, 0)


def _pull_convolution(ctx: Context, d: Wire) -> Tangents:
    """Before a `where`, a zero of `d` wins over inf or NaN, which move to where `d` uses them."""
    x, weight = ctx.inputs
    if not ctx.masked or not has_infinities(d):
        return [_by_input(ctx, d, weight, x), _by_weight(ctx, x, d, weight)]
    (filters, share, *kernel), groups = shape_of(weight), ctx.op["groups"]
    axes, shape = len(kernel), shape_of(d)
    batch, lengths = shape[: -axes - 1], shape_of(x)[-axes:]
    # Each of these is 1, or NaN for a filter or a window that is not finite.
    by_filter = reshape(1 + total(weight - weight, tuple(range(1, axes + 2))), (filters, *[1] * axes))
    spoilt = total(reshape(x - x, (*batch, groups, share, *lengths)), -axes - 1)
    by_window = 1 + _forwards(ctx, spoilt, broadcast(cast(1, dtype_of(d)), (groups, 1, *kernel)))
    if groups > 1:
        grouped = reshape(by_window, (*batch, groups, 1, *shape[-axes:]))
        by_window = reshape(broadcast(grouped, (*batch, groups, filters // groups, *shape[-axes:])), shape)
    return [
        _by_input(ctx, ctx.times(d, emit("stop_gradient", by_filter)), _finite(weight), x),
        _by_weight(ctx, _finite(x), ctx.times(d, emit("stop_gradient", by_window)), weight),
    ]


def _push_bilinear(ctx: Context, tangents: Tangents) -> Wire | None:
    (a, b), (da, db), again = ctx.inputs, tangents, partial(emit, ctx.op.kind, **ctx.op.attrs)
    return summed((None if da is None else again(da, b), None if db is None else again(a, db)))


def _push_pooling(ctx: Context, dx: Wire) -> Wire | None:
    if ctx.op["reduce"] == "sum":
        return emit("pooling", dx, **ctx.op.attrs)
    body, active = _body("pooling", [ctx.x], 0, ctx.op.attrs)
    return push(body, [ctx.x], {body.inputs[0]: dx}, active)[1][0]


def _unless_masked(pull: Callable[[Context, Wire], Tangents]) -> Derivative:
    def careful(ctx: Context, d: Wire) -> Tangents:
        if not ctx.masked:
            return pull(ctx, d)
        return [_pulled(ctx.op.kind, ctx.inputs, port, d, ctx.op.attrs, masked=True) for port in range(2)]

    return Derivative(careful, _push_bilinear)


_TRANSPOSED = _unless_masked(
    lambda ctx, dx: [_forwards(ctx, dx, ctx.inputs[1]), _by_weight(ctx, dx, ctx.x, ctx.inputs[1])]
)

RULES.update(
    convolution=Derivative(_pull_convolution, _push_bilinear),
    transposed_convolution=_TRANSPOSED,
    convolution_by_input=_TRANSPOSED,
    convolution_by_weight=_unless_masked(
        lambda ctx, dw: [_by_input(ctx, ctx.inputs[1], dw, ctx.x), _forwards(ctx, ctx.x, dw)]
    ),
    pooling=Derivative(
        lambda ctx, d: [pooling_by_input(ctx.x, d, **ctx.op.attrs)],
        lambda ctx, tangents: _push_pooling(ctx, tangent(ctx, tangents)),
    ),
    pooling_by_input=Derivative(
        lambda ctx, dx: [None, _push_pooling(ctx, dx)],
        lambda ctx, tangents: pooling_by_input(ctx.x, tangent(ctx, tangents, 1), **ctx.op.attrs),
    ),
)
