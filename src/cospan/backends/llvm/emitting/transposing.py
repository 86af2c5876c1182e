"""Loops whose vectors lie across memory: they use up the lines that they fetch before going on to others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.kernel_ir import Instruction
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.target import Target
from cospan.backends.llvm.steps import Stage

AHEAD = 2048
"""How many bytes ahead a stream is prefetched."""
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
        place = points[0].address(sink.views[0])
        memory.store(b, b.shuffle(joined, picks), place, sink.dtype, count)
        for line in range(0, len(picks) * memory.itemsize(sink.dtype), CACHE_LINE):
            b.prefetch(b.offset(place, AHEAD + line))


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


def can_turn(target: Target, step: Instruction, crossed: int, lanes: int) -> bool:
    """Whether a load can read squares along their lines and turn them in registers, and need not gather."""
    if step.kind != "load" or step.views[0].strides[crossed] != 1 or not target.has("avx2"):
        return False
    return step.dtype.bits >= 32 and target.lanes(step.dtype) >= lanes


def turned(nest: Nest, axis: int, crossed: int, lanes: int) -> list[int]:
    """The loads for which that is quickest. A very short stride takes fewer shuffles as it is."""
    return [
        position
        for position, step in enumerate(nest.stage.code)
        if can_turn(nest.b.target, step, crossed, lanes) and position not in nest.guarded
        if not isinstance(stride := step.views[0].strides[axis], int) or abs(stride) > min(lanes // 2, 6)
    ]


@contextmanager
def walk(column: Point, crossed: int, start: Index, stop: Index) -> Iterator[Point]:
    """The points along the crossed axis, for one vector."""
    nest, b, lanes, axis = column.nest, column.nest.b, column.lanes, column.vector_axis
    loads = turned(nest, axis, crossed, lanes) if lanes and axis is not None and column.count is None else []
    if not loads:
        with b.loop(start, stop) as at:
            yield column.at(crossed, at)
        return
    assert lanes and axis is not None
    width, extent = b.target.vector_bytes, nest.extents[crossed]
    squares = [(position, nest.stage.code[position].views[0], b.stack(lanes * width)) for position in loads]
    with b.loop(start, stop, lanes) as corner:
        end = b.least(corner + lanes, stop)
        for _, view, square in squares:
            first, step = column.at(crossed, corner).address(view), nest.strides[view][axis]
            lines = [memory.address(b, first, view.dtype, lane * step) for lane in range(lanes)]
            vectors = _transposed(
                b, [memory.load(b, line, view.dtype, lanes, end - corner) for line in lines]
            )
            for row, vector in enumerate(vectors[:extent] if isinstance(extent, int) else vectors):
                b.store(vector, b.offset(square, row * width))
        with b.loop(corner, end) as at:
            point = column.at(crossed, at)
            later = column.at(crossed, end - 1).at(axis, column.positions[axis] + lanes + at - corner)
            for position, view, square in squares:
                point.values[position] = memory.load(
                    b, b.offset(square, (at - corner) * width), view.dtype, lanes
                )
                b.prefetch(later.address(view))
            yield point
