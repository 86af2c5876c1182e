"""One rule for each primitive, and the walk that applies them to a program."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from cospan.backends.onnx.boundary import CODES
from cospan.backends.onnx.elementwise import FORMULAS
from cospan.backends.onnx.layers import LAYERS
from cospan.backends.onnx.writer import Value, Writer, where
from cospan.ir.program import Node, Program, live_steps
from cospan.library.basics import Shape, extreme, replaced
from cospan.support.errors import CospanError, located
from cospan.types.dims import Size, product, same
from cospan.types.dtypes import bool_, f32, f64, i32, i64, u64

_LAST, _FIRST = 2**63 - 1, -(2**63)


class Site:
    """One node being exported, with the shapes of its operands."""

    def __init__(self, walk: Walk, node: Node, shapes: list[Shape]) -> None:
        self.walk, self.writer, self.node, self.shapes = walk, walk.writer, node, shapes
        self.dtype, self.shape = node.types[0].dtype, node.types[0].shape

    def __getitem__(self, attribute: str) -> Any:
        return self.node.op[attribute]

    def body(self, position: int, args: Sequence[Value]) -> list[Value]:
        return self.walk.run(self.node.bodies[position], args)


class Walk:
    def __init__(self, writer: Writer, params: Mapping[str, Value]) -> None:
        self.writer, self.params = writer, params

    def run(self, program: Program, inputs: Sequence[Value]) -> list[Value]:
        writer, values = self.writer, dict(zip(program.inputs, inputs))
        for node in live_steps(program):
            site = Site(self, node, [program.types[wire].shape for wire in node.inputs])
            with writer.writing(writer.nodes, writer.path + node.path):
                results = self._apply(site, [values[wire] for wire in node.inputs])
            values.update(zip(node.outputs, results if isinstance(results, list) else [results]))
        return [values[wire] for wire in program.outputs]

    def _apply(self, site: Site, args: list[Value]) -> Any:
        op = site.node.op
        if op.kind in LAYERS:
            return LAYERS[op.kind](site, *args) or site.body(0, args)
        if op.kind not in RULES:
            raise CospanError(located(f"ONNX has no operator for the primitive {op.name}", site.node.origin))
        return RULES[op.kind](site, *args)


def _bitcast(site: Site, x: Value) -> Value:
    if x.dtype == site.dtype or "f" not in (x.dtype.kind, site.dtype.kind):
        return x.to(site.dtype)
    return site.writer.node("BitCast", [x], [site.dtype], to=CODES[site.dtype])[0]


def _part(x: Value, axis: int, start: Size, stop: Size, step: int) -> Value:
    return x.apply("Slice", *(x.writer.vector([bound]) for bound in (start, stop, axis, step)))


def _flipped(x: Value, axis: int) -> Value:
    return _part(x, axis, -1, _FIRST, -1)


def _slice(site: Site, x: Value) -> Value:
    axis, start, size, step = site["axis"], site["start"], site["size"], site["step"]
    # Going backwards, a stop of -1 would count from the end.
    first = start if step > 0 else start + (size - 1) * step
    part = _part(x, axis, first, first + size * abs(step), abs(step))
    return part if step > 0 else _flipped(part, axis)


def _indices(indices: Value) -> Value:
    return (indices.at_most(_LAST) if indices.dtype is u64 else indices).to(i64)


def _layout(site: Site) -> tuple[Shape, Size]:
    """The array of a gather or scatter as `[batch, between, axis, after]`, and the indices to a batch."""
    (shape, indices, *_), axis, batch = site.shapes, site["axis"], site["batch"]
    groups = shape[:batch], shape[batch:axis], [shape[axis]], shape[axis + 1 :]
    return tuple(map(product, groups)), product(indices[batch:])


def _spread(indices: Value, shape: Shape, count: Size) -> Value:
    return indices.reshape((shape[0], 1, count, 1)).expand(replaced(shape, 2, count))


def _gather(site: Site, x: Value, indices: Value) -> Value:
    if not site["batch"]:
        return x.apply("Gather", _indices(indices), axis=site["axis"])
    shape, count = _layout(site)
    places = _spread(_indices(indices), shape, count)
    return x.reshape(shape).apply("GatherElements", places, axis=2).reshape(site.shape)


def _scatter(site: Site, x: Value, indices: Value, updates: Value) -> Value:
    (shape, count), writer = _layout(site), site.writer
    indices = _indices(indices).reshape((shape[0], count))
    updates = updates.reshape(replaced(shape, 2, count))
    if site["mode"] == "set" and not same(count, 1):
        # ONNX does not say which of two writes to one place wins, so both are given the later value.
        turns = writer.positions(count).expand((shape[0], count))
        blank = writer.constant(0).expand((shape[0], shape[2]))
        latest = blank.apply("ScatterElements", indices, turns, axis=1, reduction="max")
        winners = latest.apply("GatherElements", indices, axis=1)
        updates = updates.apply("GatherElements", _spread(winners, shape, count), axis=2)
    reduction = "add" if site["mode"] == "add" else "none"
    places = _spread(indices, shape, count)
    return (
        x.reshape(shape)
        .apply("ScatterElements", places, updates, axis=2, reduction=reduction)
        .reshape(site.shape)
    )


def _update_slice(site: Site, x: Value, update: Value, start: Value) -> Value:
    axis, shape, writer = site["axis"], site.shapes[1], site.writer
    length = writer.size(site.shape[axis])
    start = where(start < 0, length, start.at_most(length))  # Out of bounds, and not counted from the end.
    places = (writer.positions(shape[axis]) + start).reshape(replaced((1,) * len(shape), axis, shape[axis]))
    return x.apply("ScatterElements", places.expand(shape), update, axis=axis)


def _reduced(kind: str, site: Site, x: Value) -> Value:
    axes = site["axis"] if isinstance(site["axis"], tuple) else (site["axis"],)
    return x.apply(kind, site.writer.constant(axes), keepdims=int(site["keepdims"])) if axes else x


def _accumulated(kind: str, running: str, site: Site, x: Value) -> Value:
    """Runtimes reduce integers in floats, but their running totals are exact."""
    if x.dtype.kind == "f" or not site["axis"]:
        return _reduced(kind, site, x)
    shape, identity = site.shapes[0], x.like(int(kind == "ReduceProd"))
    for axis in site["axis"]:
        shape = replaced(shape, axis, 1)
        totals = _running(running, identity.expand(shape).apply("Concat", x, axis=axis), axis)
        x = _part(totals, axis, -1, _LAST, 1)
    return x.reshape(site.shape)


def _running(kind: str, x: Value, axis: int) -> Value:
    return x.apply(kind, x.writer.constant(axis))


def _ordered(x: Value) -> Value:
    """A u64 as an i64 in the same order."""
    return (x + 2**63).to(i64) if x.dtype is u64 else x


def _has_nan(site: Site, x: Value) -> Value:
    return _reduced("ReduceMax", site, x.apply("IsNaN").to(i32)) > 0


def _extremum(kind: str, site: Site, x: Value) -> Value:
    if x.dtype.kind == "f":
        return where(_has_nan(site, x), math.nan, _reduced(kind, site, x))
    if x.dtype is u64:
        return _reduced(kind, site, _ordered(x)).to(u64) + 2**63
    # Over nothing, the result is the limit of the type that it is computed in.
    low, high = (int(extreme(x.dtype, sign)) for sign in (-1, 1))
    return _reduced(kind, site, x.to(i64)).at_least(low).at_most(high).to(x.dtype)


def _position(kind: str, site: Site, x: Value) -> Value:
    options = {"gives": i64, "axis": site["axis"], "keepdims": int(site["keepdims"])}
    found = _ordered(x).apply(kind, **options)
    if x.dtype.kind != "f":
        return found
    return where(_has_nan(site, x), x.apply("IsNaN").apply("ArgMax", **options), found)


def _argsort(site: Site, x: Value) -> Value:
    axis, writer = site["axis"], site.writer

    def order(keys: Value) -> Value:
        count = writer.vector([site.shape[axis]])
        return writer.node("TopK", [keys, count], [keys.dtype, i64], axis=axis, largest=0)[1]

    if same(site.shape[axis], 0):
        return writer.constant(0).expand(site.shape)
    if x.dtype.kind != "f":
        return order(_ordered(x).to(i64))
    missing = x.apply("IsNaN")
    first = order(where(missing, math.inf, x.to(f64 if x.dtype is f64 else f32)))
    return first.apply(
        "GatherElements", order(missing.to(i32).apply("GatherElements", first, axis=axis)), axis=axis
    )


def _cond(site: Site, flag: Value, *args: Value) -> list[Value]:
    yes, no = (site.writer.subgraph((), partial(site.body, position, args)) for position in (0, 1))
    return site.writer.node("If", [flag], [t.dtype for t in site.node.types], then_branch=yes, else_branch=no)


def _loop(site: Site, count: Value | None, flag: Value, carries: Sequence[Value], step: Any) -> list[Value]:
    types = site.node.types
    takes = [(i64, ()), (bool_, ()), *((type.dtype, type.shape) for type in types[: len(carries)])]
    body = site.writer.subgraph(takes, step)
    return site.writer.node("Loop", [count, flag, *carries], [type.dtype for type in types], body=body)


def _scan(site: Site, *args: Value) -> list[Value]:
    """A Loop, since runtimes refuse a Scan over nothing."""
    writer, carries = site.writer, site["carries"]
    stop, length = carries + site["sequences"], site.shapes[carries][0]
    sequences = [_flipped(x, 0) if site["reverse"] else x for x in args[carries:stop]]

    def step(index: Value, flag: Value, *carry: Value) -> list[Value]:
        return [flag, *site.body(0, [*carry, *(x.apply("Gather", index) for x in sequences), *args[stop:]])]

    results = _loop(site, writer.size(length), writer.constant(True, bool_), args[:carries], step)
    # After no steps, a runtime does not know the shape of a row.
    stacks = [y.reshape(type.shape) for y, type in zip(results[carries:], site.node.types[carries:])]
    return [*results[:carries], *(_flipped(y, 0) if site["reverse"] else y for y in stacks)]


def _while_loop(site: Site, *args: Value) -> list[Value]:
    rest = args[site["carries"] :]

    def step(index: Value, flag: Value, *carry: Value) -> list[Value]:
        results = site.body(1, [*carry, *rest])
        return [*site.body(0, [*results, *rest]), *results]

    return _loop(site, None, site.body(0, args)[0], args[: site["carries"]], step)


def _guard(site: Site, x: Value, fits: Value) -> Value:
    strays = (~fits).to(i64).apply("ReduceMax", keepdims=0).at_least(0)
    return site.writer.guarded(x, strays, site["message"])


def _elementwise(formula: Callable[..., Value], site: Site, *args: Value) -> Value:
    return formula(*args)


RULES: dict[str, Callable[..., Any]] = {
    **{kind: partial(_elementwise, formula) for kind, formula in FORMULAS.items()},
    "cast": lambda site, x: x.to(site.dtype),
    "bitcast": _bitcast,
    "reshape": lambda site, x: x.reshape(site.shape),
    "transpose": lambda site, x: x.apply("Transpose", perm=site["axes"]) if site["axes"] else x,
    "broadcast_to": lambda site, x: x.expand(site.shape),
    "slice": _slice,
    "concatenate": lambda site, *parts: site.writer.op("Concat", *parts, axis=site["axis"]),
    "gather": _gather,
    "scatter": _scatter,
    "update_slice": _update_slice,
    "sum": partial(_accumulated, "ReduceSum", "CumSum"),
    "prod": partial(_accumulated, "ReduceProd", "CumProd"),
    "max": partial(_extremum, "ReduceMax"),
    "min": partial(_extremum, "ReduceMin"),
    "argmax": partial(_position, "ArgMax"),
    "argmin": partial(_position, "ArgMin"),
    "cumsum": lambda site, x: _running("CumSum", x, site["axis"]),
    "cumprod": lambda site, x: _running("CumProd", x, site["axis"]),
    "argsort": _argsort,
    "matmul": lambda site, a, b: a.apply("MatMul", b),
    "constant": lambda site: site.writer.constant(site["value"].array, site.dtype),
    "size": lambda site: site.writer.size(site["value"], True),
    "arange": lambda site: site.writer.positions(site["size"]),
    "load": lambda site: site.walk.params[site["path"]],
    "guard": _guard,
    "cond": _cond,
    "scan": _scan,
    "while_loop": _while_loop,
}
