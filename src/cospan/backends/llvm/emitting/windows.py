"""Stages that start with a convolution, or with the gradient of its filters."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from cospan.backends.llvm.convolution.depthwise import Depthwise
from cospan.backends.llvm.convolution.direct import Direct
from cospan.backends.llvm.convolution.gradient import emit_filter_gradient
from cospan.backends.llvm.convolution.site import Site, count_of, product
from cospan.backends.llvm.convolution.window import FEWEST_SQUARES, Window, tile_for
from cospan.backends.llvm.convolution.winograd import emit_winograd, squares_of
from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.kernel_ir import cost
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index
from cospan.backends.llvm.scheduling.bands import band_lines, middle_of, window_of
from cospan.backends.llvm.steps import Stage
from cospan.backends.llvm.views import Buffer, View
from cospan.types.dims import Size

_LIGHT = 6
_MANY_CHANNELS = 256
_LINES_A_TASK, _TASKS_A_THREAD = 48, 4


def _site(nest: Nest, threads: Index) -> tuple[Site, list[ir.Value]]:
    """With the operands after the image. The rest of the stage's code becomes the epilogue."""
    b, first, columns = nest.b, nest.stage.code[0], nest.stage.free
    image, *right = (nest.starts[view] for view in first.views if view.buffer)
    window = Window.of(nest.offsets[view] for view in first.views if not view.buffer)

    def at(row: Index, column: Index) -> dict[int, Index]:
        return {0: row, 1: column} if columns else {0: column}

    def epilogue(row: Index, column: Index, value: ir.Value, count: Index | None) -> None:
        Point(nest, at(row, column), columns, value.type.count, count, {0: value}).compute()

    def address(view: View, row: Index, column: Index) -> ir.Value:
        return Point(nest, at(row, column)).address(view)

    views = (view for view in nest.stage.views if view.buffer and view.buffer.role != "scratch")
    streams = [
        partial(address, v) for v in dict.fromkeys(views) if v.strides[0] != 0 and v.strides[columns] == 1
    ]
    tile, is_light = tile_for(b.target, first.dtype, window.filters), cost(nest.stage.code) <= _LIGHT
    return Site(b, window, tile, image, epilogue, is_light, streams, threads), right


def _method(site: Site, right: Sequence[ir.Value]) -> Depthwise | Direct:
    return (Depthwise if site.window.is_depthwise else Direct)(site, right[0])


def emit_windowed(nest: Nest, threads: Index) -> None:
    site, right = _site(nest, nest.b.least(threads, nest.b.thread_count()))
    window = site.window
    if nest.stage.code[0].kind == "filter_gradient":
        rows = nest.extents[0] if nest.stage.free else 1
        emit_filter_gradient(site, right[0], rows // (window.groups * window.run * window.taps))
    elif window.suits_winograd:
        with ExitStack() as choice:
            if not isinstance(squares := count_of(squares_of(window)), int) and window.run >= _MANY_CHANNELS:
                few, many = nest.b.if_else(squares < FEWEST_SQUARES)
                with few:
                    Direct(site, right[0]).emit()
                choice.enter_context(many)
            emit_winograd(site, *right)
    else:
        _method(site, right).emit()


def emit_bands(
    b: Builder,
    stages: Sequence[Stage],
    size: Callable[[Size], Index],
    base: Callable[[Buffer, Index], ir.Value],
    threads: Index,
) -> None:
    """`base` gives a buffer for a worker. Scratch holds a band, but is addressed as a whole image."""
    middle, dtype = middle_of(stages), stages[0].code[0].dtype
    window = Window.of(map(size, window_of(stages[middle]).numbers()))
    (axis, *rest), band, pixel_bytes = (
        window.axes,
        size(band_lines(stages)),
        window.pitch * memory.itemsize(dtype),
    )
    read, written = product([each.length for each in rest]), product([each.windows for each in rest])
    lines, team = window.batch * axis.windows * b.least(written, 1), b.least(threads, b.thread_count())
    tasks = b.least(lines, team * b.most(1, b.least(_TASKS_A_THREAD, lines // (team * _LINES_A_TASK))))

    with b.parallel_for(tasks, team) as (task, worker):
        first, count = part(b, lines, 1, tasks, task)
        cursor, held_from, held_to = b.variable(first), b.variable(0), b.variable(0)
        with b.repeat() as leave_unless:
            leave_unless((line := cursor.get()) < first + count)
            image, top = line // axis.windows, line % axis.windows
            height = b.least(b.least(band, axis.windows - top), first + count - line)
            ends = top * axis.stride, (top + height - 1) * axis.stride + axis.span
            low, high = (
                image * axis.length + b.most(0, b.least(end - axis.before, axis.length)) for end in ends
            )
            kept, origins = b.most(0, held_to.get() - low), (low * read, line * written)

            def shifted(buffer: Buffer) -> ir.Value:
                moved = (
                    origins[buffer.position + 1 - middle] * -pixel_bytes if buffer.role == "scratch" else 0
                )
                return b.offset(base(buffer, worker), moved)

            for place, stage in enumerate(stages):
                site, right = _site(Nest(b, stage, size, shifted), 1)
                if place >= middle:
                    _method(site, right).emit_rows(line * written, (line + height) * written)
                    continue
                # The lines that this band shares with the last one move to the top.
                gone = (low - held_from.get()) * read * window.pitch
                _move_up(site, base(stage.written[0], worker), gone, kept * read * window.pitch)
                _method(site, right).emit_rows((low + kept) * read, high * read)
            cursor.set(line + height)
            held_from.set(low)
            held_to.set(high)


def _move_up(site: Site, start: ir.Value, distance: Index, count: Index) -> None:
    b, dtype, lanes = site.b, site.tile.dtype, site.tile.lanes

    def move(at: Index, rest: Index | None) -> None:
        value = memory.load(b, memory.address(b, start, dtype, at + distance), dtype, lanes, rest)
        memory.store(b, value, memory.address(b, start, dtype, at), dtype, rest)

    b.vector_loop(0, count, lanes, move)
