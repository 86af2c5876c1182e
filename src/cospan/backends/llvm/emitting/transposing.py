"""Loops whose vectors lie across memory: they use up the lines that they fetch before going on to others."""

from __future__ import annotations

from collections.abc import Sequence

from cospan.backends.llvm.emitting.points import Point
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index
from cospan.backends.llvm.steps import Stage

BAND = 64
"""How many points of the crossed axis a vector visits before it moves on."""


def crossed_axis(stage: Stage, axis: int) -> int | None:
    """An axis along which some memory is contiguous, while vectors along this one skip through it."""
    views = (view for view in stage.views if view.buffer and view.strides[axis] not in (0, 1, -1))
    return next((view.strides.index(1) for view in views if 1 in view.strides), None)


def is_interleaved(stage: Stage, axis: int, crossed: int) -> bool:
    """Whether the two axes together run through each result in order, and the inner is very short."""
    extent = stage.shape[crossed]
    steps = {(sink.views[0].strides[axis], sink.views[0].strides[crossed]) for sink in stage.sinks}
    return isinstance(extent, int) and memory.is_shuffled(extent) and steps == {(extent, 1)}


def emit_interleaved(column: Point, crossed: int) -> None:
    """A vector for each point of the short axis, and one store of them all."""
    b, lanes, extent = column.nest.b, column.lanes, column.nest.extents[crossed]
    assert lanes and isinstance(extent, int)
    points, sinks = [column.at(crossed, place) for place in range(extent)], column.nest.stage.sinks
    picks = [place * lanes + lane for lane in range(lanes) for place in range(extent)]
    count = None if column.count is None else column.count * extent
    for sink, vectors in [(sink, [point.vector(sink.args[0]) for point in points]) for sink in sinks]:
        joined = b.joined((vectors * 2)[: 1 << (extent - 1).bit_length()])
        memory.store(b, b.shuffle(joined, picks), points[0].address(sink.views[0]), sink.dtype, count)


def _transposed(b: Builder, rows: Sequence[ir.Value]) -> list[ir.Value]:
    """Blocks beside the diagonal change places, and then blocks half as large."""
    rows, lanes = list(rows), len(rows)
    for size in (lanes >> step for step in range(1, lanes.bit_length())):
        for upper in (row for row in range(lanes) if not row & size):
            x, y = rows[upper], rows[upper + size]
            picks = [lanes + lane - size if lane & size else lane for lane in range(lanes)]
            rows[upper] = b.shuffle(x, picks, y)
            rows[upper + size] = b.shuffle(x, [pick + size for pick in picks], y)
    return rows


def emit_band(column: Point, crossed: int, top: Index, bottom: Index) -> None:
    """Where it can, it reads squares along their lines and turns them in registers, and does not gather."""
    nest, b, lanes, axis = column.nest, column.nest.b, column.lanes, column.vector_axis
    assert lanes and axis is not None
    is_short = isinstance(extent := nest.extents[crossed], int) and extent < lanes
    squares = {
        position: b.stack(lanes * b.target.vector_bytes)
        for position, step in enumerate(nest.stage.code)
        if step.kind == "load" and position not in nest.guarded and column.count is None and not is_short
        if step.views[0].strides[crossed] == 1 and step.views[0].strides[axis] != 0
        if step.dtype.bits >= 32 and b.target.lanes(step.dtype) >= lanes and b.target.has("avx2")
    }
    with b.loop(top, bottom, lanes) as corner:
        end = b.least(corner + lanes, bottom)
        for position, square in squares.items():
            (view,) = nest.stage.code[position].views
            first, step = column.at(crossed, corner).address(view), nest.strides[view][axis]
            lines = [memory.address(b, first, view.dtype, lane * step) for lane in range(lanes)]
            loaded = [memory.load(b, line, view.dtype, lanes, end - corner) for line in lines]
            for row, vector in enumerate(_transposed(b, loaded)):
                b.store(vector, b.offset(square, row * b.target.vector_bytes))
        with b.loop(corner, end) as at:
            point = column.at(crossed, at)
            for position, square in squares.items():
                (view,) = nest.stage.code[position].views
                place = b.offset(square, (at - corner) * b.target.vector_bytes)
                point.values[position] = memory.load(b, place, view.dtype, lanes)
                later = column.at(crossed, end - 1).at(axis, column.positions[axis] + lanes + at - corner)
                b.prefetch(later.address(view))
            point.compute()
