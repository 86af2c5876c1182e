"""Operators that take or write elements by position."""

from typing import Any

import numpy as np

from cospan.frontend.control import scan
from cospan.frontend.wire import Wire, emit, lift
from cospan.interop.importing.facts import known, numbers, size
from cospan.interop.onnx.importing.table import rule
from cospan.ir.type_rules import axis_of
from cospan.library.basics import (
    Shape,
    agree,
    along,
    broadcast,
    cast,
    column,
    dtype_of,
    equals,
    flattened,
    gather,
    greatest,
    least,
    moved,
    positions,
    replaced,
    reshape,
    shape_of,
    sliced,
    where,
    working,
)
from cospan.types.claims import decide_at_most
from cospan.types.dims import Dim, product, same
from cospan.types.tensors import i64, u64

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


def counting(shape: Shape, axis: int) -> Wire:
    """The positions along one axis, which broadcast against the shape."""
    return reshape(positions(shape[axis]), replaced((1,) * len(shape), axis, shape[axis]))


@rule("Gather")
def _gather(x: Wire, indices: Wire, *, axis: int) -> Wire:
    value = None if shape_of(indices) else known(indices)
    index = None if value is None else value.item()
    if isinstance(index, Dim) and same(shape_of(x)[axis], 1) and decide_at_most(0, index):
        index = agree(index, 0, "an index of") * 0  # This is how a model states a condition on its sizes.
    return gather(x, indices if index is None else index, axis)


def _covered(x: Wire, shape: Shape, axis: int) -> Wire:
    """Indices may be shorter than the array on the axes that they do not index."""
    agree(len(shape), x.ndim, "indices of rank")
    for other, length in enumerate(shape):
        x = x if other == axis else sliced(x, other, 0, length)
    return x


@rule("GatherElements")
def _gather_elements(x: Wire, indices: Wire, *, axis: int) -> Wire:
    axis = axis_of(shape_of(x), axis)
    return emit("take_along_axis", _covered(x, shape_of(indices), axis), indices, axis=axis)


def _flat_places(coordinates: list[Wire], lengths: Shape, shape: Shape) -> Wire:
    """Positions in the flattened axes. One whose coordinates are out of bounds is too."""
    if len(coordinates) == 1:
        return broadcast(coordinates[0], shape)
    place, stray = cast(0, i64), lift(False)
    for index, length in zip(coordinates, lengths):
        index = cast(index, i64)
        place = place * length + where(index < 0, index + length, index)
        stray = stray | (index < -length) | (index >= length)
    return broadcast(where(stray, product(lengths), place), shape)


def _tuples(x: Wire, indices: Wire, batch: int) -> tuple[Wire, Wire]:
    """The array with the indexed axes as one, and the positions in that."""
    shape, (*outer, depth) = shape_of(x), shape_of(indices)
    stop = batch + int(depth)
    agree(len(shape[batch:stop]), depth, "as many axes as an index has entries,")
    coordinates = [gather(indices, entry, -1) for entry in range(int(depth))]
    merged = reshape(x, (*shape[:batch], product(shape[batch:stop]), *shape[stop:]))
    return merged, _flat_places(coordinates, shape[batch:stop], tuple(outer))


@rule("GatherND")
def _gather_nd(x: Wire, indices: Wire, *, batch_dims: int = 0) -> Wire:
    return gather(*_tuples(x, indices, batch_dims), batch_dims, batch_dims)


def _scattered(x: Wire, places: Wire, updates: Wire, reduction: str) -> Wire:
    """Along the first axis."""
    if reduction in ("none", "add"):
        return emit("scatter", x, places, updates, mode="add" if reduction == "add" else "set")
    if reduction == "mean":
        wide = {"i": i64, "u": u64}.get(dtype_of(x).kind, working(dtype_of(x)))
        x, updates = cast(x, wide), cast(updates, wide)
        counts = _scattered(emit("ones_like", x), places, emit("ones_like", updates), "add")
        return emit(
            "divide" if wide.is_float else "floor_divide", _scattered(x, places, updates, "add"), counts
        )
    if reduction == "mul":

        def step(result: Wire, pair: tuple[Wire, Wire]) -> tuple[Wire, None]:
            return _scattered(result, pair[0], gather(result, pair[0], 0) * pair[1], "none"), None

        rows = reshape(updates, (product(shape_of(places)), *shape_of(x)[1:]))
        final: Wire = scan(step, x, (flattened(places), rows))[0]
        return final
    # The last write to a place wins, so the updates are put in order.
    width = product(shape_of(x)[1:])
    spots = flattened(reshape(flattened(places), (product(shape_of(places)), 1)) * width + positions(width))
    values, old = flattened(updates), flattened(x)
    order = emit(
        "argsort", values if reduction == "max" else ~values if not dtype_of(x).is_float else -values
    )
    spots, values = gather(spots, order, 0), gather(values, order, 0)
    best = (greatest if reduction == "max" else least)(gather(old, spots, 0), values)
    return reshape(_scattered(old, spots, best, "none"), shape_of(x))


@rule("ScatterND", reduction=_REDUCTIONS)
def _scatter_nd(x: Wire, indices: Wire, updates: Wire, *, reduction: str = "none") -> Wire:
    return reshape(_scattered(*_tuples(x, indices, 0), updates, reduction), shape_of(x))


@rule("ScatterElements Scatter", reduction=_REDUCTIONS)
def _scatter_elements(x: Wire, indices: Wire, updates: Wire, *, axis: int, reduction: str = "none") -> Wire:
    axis, shape = axis_of(shape_of(x), axis), shape_of(indices)
    agree(len(shape), x.ndim, "indices of rank")
    coordinates = [indices if each == axis else counting(shape, each) for each in range(x.ndim)]
    places = _flat_places(coordinates, shape_of(x), shape)
    return reshape(_scattered(flattened(x), places, updates, reduction), shape_of(x))


@rule("TensorScatter", mode=("linear", "circular"))
def _tensor_scatter(cache: Wire, update: Wire, starts: Wire | None = None, *, axis: int, mode: str) -> Wire:
    axis, batch = axis_of(shape_of(cache), axis), shape_of(cache)[0]
    places = positions(shape_of(update)[axis]) + (0 if starts is None else reshape(starts, (batch, 1)))
    places = places % shape_of(cache)[axis] if mode == "circular" else places
    places = broadcast(places, (batch, shape_of(update)[axis]))
    return emit("scatter", cache, places, update, axis=axis, batch=1, mode="set")


@rule("OneHot")
def _one_hot(indices: Wire, depth: Wire, values: Wire, *, axis: int, version: int) -> Wire:
    classes, chosen = size(depth, "its depth"), emit("expand_dims", cast(indices, i64), axis=-1)
    chosen = where(chosen < 0, chosen + classes, chosen) if version >= 11 else chosen
    hot = where(equals(chosen, positions(classes)), gather(values, 1, 0), gather(values, 0, 0))
    return moved(hot, [-1], [axis_of(shape_of(hot), axis)])


@rule("Trilu")
def _trilu(x: Wire, k: Wire | None = None, *, upper: int) -> Wire:
    offset: Any = 0 if k is None else reshape(k, ())
    if k is None or known(k) is not None:
        return emit("triu" if upper else "tril", x, k=size(offset, "its diagonal"))
    rows, columns = shape_of(x)[-2:]
    above = positions(columns) - column(rows)
    return where(above >= offset if upper else above <= offset, x, cast(0, dtype_of(x)))


@rule("ReverseSequence")
def _reverse_sequence(x: Wire, lengths: Wire, *, batch_axis: int, time_axis: int) -> Wire:
    x = moved(x, [batch_axis, time_axis], [0, 1])
    times, ends = positions(shape_of(x)[1]), reshape(lengths, (shape_of(x)[0], 1))
    return moved(
        gather(x, where(times < ends, ends - 1 - times, times), 1, 1), [0, 1], [batch_axis, time_axis]
    )


@rule("Compress")
def _compress(x: Wire, condition: Wire, *, axis: int | None = None) -> Wire:
    x, place = along(x, axis)
    return gather(x, np.flatnonzero(numbers(condition, "its condition")), place)


@rule("NonZero")
def _non_zero(x: Wire) -> Wire:
    return lift(np.argwhere(numbers(x, "its input")).T.astype(np.int64))
