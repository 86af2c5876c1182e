"""One rule for each primitive, and the walk that applies them to a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from cospan.backends.onnx.boundary import CODES
from cospan.backends.onnx.elementwise import FORMULAS
from cospan.backends.onnx.layers import LAYERS
from cospan.backends.onnx.writer import RuleContext, Value, Writer, where
from cospan.ir.dce import walk
from cospan.ir.program import Node, Program
from cospan.library.basics import Shape, extreme, replaced
from cospan.support.errors import CospanError
from cospan.types.dims import Size, product, same
from cospan.types.tensors import bool_, f32, f64, i32, i64, u64

_LAST, _FIRST = 2**63 - 1, -(2**63)


class Walk:
    def __init__(self, writer: Writer, params: Mapping[str, Value]) -> None:
        self.writer, self.params = writer, params

    def run(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        def write(node: Node, args: list[Value]) -> list[Value]:
            with self.writer.writing(self.writer.nodes, self.writer.path + node.path):
                results = self._apply(
                    RuleContext(node, program.types, self.writer, self.params, self.run), args
                )
            return results if isinstance(results, list) else [results]

        return walk(program, inputs, write)

    def _apply(self, ctx: RuleContext, args: list[Value]) -> Value | list[Value]:
        op = ctx.node.op
        if op.kind in LAYERS:
            return LAYERS[op.kind](ctx, *args) or ctx.body(0, args)
        if op.kind not in RULES:
            raise CospanError(f"ONNX has no operator for the primitive {op.name}", ctx.node.origin)
        return RULES[op.kind](ctx, *args)


def _bitcast(ctx: RuleContext, x: Value) -> Value:
    if x.dtype == ctx.dtype or not (x.dtype.is_float or ctx.dtype.is_float):
        return x.to(ctx.dtype)
    return ctx.writer.node("BitCast", [x], [ctx.dtype], to=CODES[ctx.dtype])[0]


def _part(x: Value, axis: int, start: Size, stop: Size, step: int) -> Value:
    return x.apply("Slice", *(x.writer.vector([bound]) for bound in (start, stop, axis, step)))


def _flipped(x: Value, axis: int) -> Value:
    return _part(x, axis, -1, _FIRST, -1)


def _slice(ctx: RuleContext, x: Value) -> Value:
    axis, start, size, step = ctx["axis"], ctx["start"], ctx["size"], ctx["step"]
    # Going backwards, a stop of -1 would count from the end.
    first = start if step > 0 else start + (size - 1) * step
    part = _part(x, axis, first, first + size * abs(step), abs(step))
    return part if step > 0 else _flipped(part, axis)


def _indices(indices: Value) -> Value:
    return (indices.at_most(_LAST) if indices.dtype is u64 else indices).to(i64)


def _layout(ctx: RuleContext) -> tuple[Shape, Size]:
    """The array of a gather or scatter as `[batch, between, axis, after]`, and the indices to a batch."""
    (shape, indices, *_), axis, batch = ctx.shapes, ctx["axis"], ctx["batch"]
    groups = shape[:batch], shape[batch:axis], [shape[axis]], shape[axis + 1 :]
    return tuple(map(product, groups)), product(indices[batch:])


def _spread(indices: Value, shape: Shape, count: Size) -> Value:
    return indices.reshape((shape[0], 1, count, 1)).expand(replaced(shape, 2, count))


def _gather(ctx: RuleContext, x: Value, indices: Value) -> Value:
    if not ctx["batch"]:
        return x.apply("Gather", _indices(indices), axis=ctx["axis"])
    shape, count = _layout(ctx)
    places = _spread(_indices(indices), shape, count)
    return x.reshape(shape).apply("GatherElements", places, axis=2).reshape(ctx.shape)


def _scatter(ctx: RuleContext, x: Value, indices: Value, updates: Value) -> Value:
    (shape, count), writer = _layout(ctx), ctx.writer
    indices = _indices(indices).reshape((shape[0], count))
    updates = updates.reshape(replaced(shape, 2, count))
    if ctx["mode"] == "set" and not same(count, 1):
        # ONNX does not say which of two writes to one place wins, so both are given the later value.
        turns = writer.positions(count).expand((shape[0], count))
        blank = writer.constant(0).expand((shape[0], shape[2]))
        latest = blank.apply("ScatterElements", indices, turns, axis=1, reduction="max")
        winners = latest.apply("GatherElements", indices, axis=1)
        updates = updates.apply("GatherElements", _spread(winners, shape, count), axis=2)
    reduction = "add" if ctx["mode"] == "add" else "none"
    places = _spread(indices, shape, count)
    return (
        x.reshape(shape)
        .apply("ScatterElements", places, updates, axis=2, reduction=reduction)
        .reshape(ctx.shape)
    )


def _update_slice(ctx: RuleContext, x: Value, update: Value, start: Value) -> Value:
    axis, shape, writer = ctx["axis"], ctx.shapes[1], ctx.writer
    length = writer.size(ctx.shape[axis])
    start = where(start < 0, length, start.at_most(length))  # Out of bounds, and not counted from the end.
    places = (writer.positions(shape[axis]) + start).reshape(replaced((1,) * len(shape), axis, shape[axis]))
    return x.apply("ScatterElements", places.expand(shape), update, axis=axis)


def _reduced(kind: str, ctx: RuleContext, x: Value) -> Value:
    return x.apply(kind, ctx.writer.constant(ctx.axes), keepdims=int(ctx["keepdims"])) if ctx.axes else x


def _accumulated(kind: str, running: str, ctx: RuleContext, x: Value) -> Value:
    """Runtimes reduce integers in floats, but their running totals are exact."""
    if x.dtype.is_float or not ctx["axis"]:
        return _reduced(kind, ctx, x)
    shape, identity = ctx.shapes[0], x.like(int(kind == "ReduceProd"))
    for axis in ctx["axis"]:
        shape = replaced(shape, axis, 1)
        totals = _running(running, identity.expand(shape).apply("Concat", x, axis=axis), axis)
        x = _part(totals, axis, -1, _LAST, 1)
    return x.reshape(ctx.shape)


def _running(kind: str, x: Value, axis: int) -> Value:
    return x.apply(kind, x.writer.constant(axis))


def _ordered(x: Value) -> Value:
    """A u64 as an i64 in the same order."""
    return (x + 2**63).to(i64) if x.dtype is u64 else x


def _has_nan(ctx: RuleContext, x: Value) -> Value:
    return _reduced("ReduceMax", ctx, x.apply("IsNaN").to(i32)) > 0


def _extremum(kind: str, ctx: RuleContext, x: Value) -> Value:
    if x.dtype.is_float:
        return where(_has_nan(ctx, x), math.nan, _reduced(kind, ctx, x))
    if x.dtype is u64:
        return _reduced(kind, ctx, _ordered(x)).to(u64) + 2**63
    # Over nothing, the result is the limit of the type that it is computed in.
    low, high = (int(extreme(x.dtype, sign)) for sign in (-1, 1))
    return _reduced(kind, ctx, x.to(i64)).at_least(low).at_most(high).to(x.dtype)


def _position(kind: str, ctx: RuleContext, x: Value) -> Value:
    options = {"gives": i64, "axis": ctx["axis"], "keepdims": int(ctx["keepdims"])}
    found = _ordered(x).apply(kind, **options)
    if not x.dtype.is_float:
        return found
    return where(_has_nan(ctx, x), x.apply("IsNaN").apply("ArgMax", **options), found)


def _argsort(ctx: RuleContext, x: Value) -> Value:
    axis, writer = ctx["axis"], ctx.writer

    def order(keys: Value) -> Value:
        count = writer.vector([ctx.shape[axis]])
        return writer.node("TopK", [keys, count], [keys.dtype, i64], axis=axis, largest=0)[1]

    if same(ctx.shape[axis], 0):
        return writer.constant(0).expand(ctx.shape)
    if not x.dtype.is_float:
        return order(_ordered(x).to(i64))
    missing = x.apply("IsNaN")
    first = order(where(missing, math.inf, x.to(f64 if x.dtype is f64 else f32)))
    return first.apply(
        "GatherElements", order(missing.to(i32).apply("GatherElements", first, axis=axis)), axis=axis
    )


def _cond(ctx: RuleContext, flag: Value, *args: Value) -> list[Value]:
    yes, no = (ctx.writer.subgraph((), partial(ctx.body, position, args)) for position in (0, 1))
    return ctx.writer.node("If", [flag], [t.dtype for t in ctx.node.types], then_branch=yes, else_branch=no)


def _loop(
    ctx: RuleContext,
    count: Value | None,
    flag: Value,
    carries: Sequence[Value],
    step: Callable[..., list[Value]],
) -> list[Value]:
    types = ctx.node.types
    takes = [(i64, ()), (bool_, ()), *((type.dtype, type.shape) for type in types[: len(carries)])]
    body = ctx.writer.subgraph(takes, step)
    return ctx.writer.node("Loop", [count, flag, *carries], [type.dtype for type in types], body=body)


def _scan(ctx: RuleContext, *args: Value) -> list[Value]:
    """A Loop, since runtimes refuse a Scan over nothing."""
    writer, carries = ctx.writer, ctx["carries"]
    stop, length = carries + ctx["sequences"], ctx.shapes[carries][0]
    sequences = [_flipped(x, 0) if ctx["reverse"] else x for x in args[carries:stop]]

    def step(index: Value, flag: Value, *carry: Value) -> list[Value]:
        return [flag, *ctx.body(0, [*carry, *(x.apply("Gather", index) for x in sequences), *args[stop:]])]

    results = _loop(ctx, writer.size(length), writer.constant(True, bool_), args[:carries], step)
    # After no steps, a runtime does not know the shape of a row.
    stacks = [y.reshape(type.shape) for y, type in zip(results[carries:], ctx.node.types[carries:])]
    return [*results[:carries], *(_flipped(y, 0) if ctx["reverse"] else y for y in stacks)]


def _while_loop(ctx: RuleContext, *args: Value) -> list[Value]:
    rest = args[ctx["carries"] :]

    def step(index: Value, flag: Value, *carry: Value) -> list[Value]:
        results = ctx.body(1, [*carry, *rest])
        return [*ctx.body(0, [*results, *rest]), *results]

    return _loop(ctx, None, ctx.body(0, args)[0], args[: ctx["carries"]], step)


def _guard(ctx: RuleContext, x: Value, fits: Value) -> Value:
    strays = (~fits).to(i64).apply("ReduceMax", keepdims=0).at_least(0)
    return ctx.writer.guarded(x, strays, ctx["message"])


RULES: dict[str, Callable[..., Value | list[Value]]] = {
    **dict.fromkeys(FORMULAS, lambda ctx, *args: FORMULAS[ctx.kind](*args)),
    "cast": lambda ctx, x: x.to(ctx.dtype),
    "bitcast": _bitcast,
    "reshape": lambda ctx, x: x.reshape(ctx.shape),
    "transpose": lambda ctx, x: x.apply("Transpose", perm=ctx["axes"]) if ctx["axes"] else x,
    "broadcast_to": lambda ctx, x: x.expand(ctx.shape),
    "slice": _slice,
    "concatenate": lambda ctx, *parts: ctx.writer.op("Concat", *parts, axis=ctx["axis"]),
    "gather": _gather,
    "scatter": _scatter,
    "update_slice": _update_slice,
    "sum": partial(_accumulated, "ReduceSum", "CumSum"),
    "prod": partial(_accumulated, "ReduceProd", "CumProd"),
    "max": partial(_extremum, "ReduceMax"),
    "min": partial(_extremum, "ReduceMin"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "cumsum": lambda ctx, x: _running("CumSum", x, ctx["axis"]),
    "cumprod": lambda ctx, x: _running("CumProd", x, ctx["axis"]),
    "argsort": _argsort,
    "matmul": lambda ctx, a, b: a.apply("MatMul", b),
    "constant": lambda ctx: ctx.writer.constant(ctx["value"].array, ctx.dtype),
    "size": lambda ctx: ctx.writer.size(ctx["value"], True),
    "arange": lambda ctx: ctx.writer.positions(ctx["size"]),
    "load": lambda ctx: ctx.params[ctx["path"]],
    "guard": _guard,
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
}
