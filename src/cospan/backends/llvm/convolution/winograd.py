"""Winograd's F(2x2, 3x3): sixteen products for four results, where the direct way takes thirty-six.

Its transforms only add and halve, and a result depends on its own window alone, so it rounds as well as a
plain sum does. Larger squares have neither property. Results that are not finite are computed again
directly, since the transforms would turn an infinity into NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from cospan.backends.llvm.convolution.site import Site, Table, count_of
from cospan.backends.llvm.convolution.tiles import Ahead, Left, multiply, pace_for
from cospan.backends.llvm.convolution.window import Window
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import PTR
from cospan.backends.llvm.runtime.memory import address, constant, load, store

Transform = Callable[[Sequence[Lanes]], list[Lanes]]

_BLOCK_BYTES = 800 << 10
"""For the transformed inputs and the sums of a block of squares."""
_FEW_SQUARES, _MOST_SQUARES = 24, 54
_SMALL_FILTERS = 512 << 10
_PASS_BYTES, _GROUP_BYTES = 256, 512
"""Many channels are transformed in passes, again for each group of filters."""


def squares_of(window: Window[Index]) -> Window[Index]:
    """The 4x4 squares of the input, each of which gives 2x2 results."""
    axes = (replace(axis, taps=4, stride=2, windows=ceil_div(axis.windows, 2)) for axis in window.axes)
    return replace(window, axes=tuple(axes))


def spread(d: Sequence[Lanes]) -> list[Lanes]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _gathered(m: Sequence[Lanes]) -> list[Lanes]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def _both_ways(transform: Transform, square: Sequence[Lanes]) -> list[Lanes]:
    side = round(len(square) ** 0.5)
    return [
        value for row in zip(*(transform(square[j::side]) for j in range(side))) for value in transform(row)
    ]


class Planes:
    """Sixteen matrices on the stack. A line lies between two, so that they do not share cache sets."""

    def __init__(self, site: Site, rows: int, columns: int) -> None:
        self.b, self.tile = site.b, site.tile
        self.pitch = -(-columns // site.tile.lanes) * site.tile.lanes
        self.area = rows * self.pitch + CACHE_LINE // site.tile.size
        self.pointer = site.b.stack(16 * self.area * site.tile.size)
        self.rows = rows

    def at(self, plane: Index, row: Index, column: Index = 0) -> ir.Value:
        return address(self.b, self.pointer, self.tile.dtype, plane * self.area + row * self.pitch + column)

    def pointers(self) -> ir.Value:
        """A table of the first plane's rows."""
        table = self.b.stack(8 * self.rows)
        with self.b.loop(0, self.rows) as row:
            self.b.store(self.at(0, row), self.b.offset(table, 8 * row))
        return table

    def offset(self, plane: Index, column: Index) -> Index:
        return (plane * self.area + column) * self.tile.size

    def fill(
        self, transform: Transform, table: Table, which: Index, first: Index, columns: Index, row: Index
    ) -> None:
        """A row of each plane, from some channels of one of the table's squares."""
        b, dtype, lanes = self.b, self.tile.dtype, self.tile.lanes

        def vector(column: Index, count: Index | None) -> None:
            pixels = (b.load(table.at(tap, which), PTR) for tap in range(table.window.taps))
            square = [
                Lanes(b, load(b, address(b, x, dtype, first + column), dtype, lanes, count)) for x in pixels
            ]
            to = self.at(0, row, column)
            for plane, value in enumerate(_both_ways(transform, square)):
                store(b, value.value, address(b, to, dtype, plane * self.area), dtype)

        b.vector_loop(0, columns, lanes, vector)

    def drain(self, transform: Transform, row: Index, to: ir.Value, stride: int) -> ir.Value:
        """From a row of each plane to rows of results `stride` apart. It tells whether all are finite."""
        b, dtype, lanes = self.b, self.tile.dtype, self.tile.lanes
        with b.carrying(0, self.pitch, lanes, [constant(dtype, 0, lanes)]) as (column, zeros):
            top = self.at(0, row, column)
            square = [
                Lanes(b, load(b, address(b, top, dtype, k * self.area), dtype, lanes)) for k in range(16)
            ]
            for k, value in enumerate(results := _both_ways(transform, square)):
                store(b, value.value, address(b, to, dtype, k * stride + column), dtype)
            zeros[0] = sum(results[1:], results[0]).times_plus(0, Lanes(b, zeros[0])).value
        return b.not_(Lanes(b, zeros[0]).is_nan().any())


def emit_winograd(site: Site, filters: ir.Value, transformed: ir.Value) -> None:
    """`filters` is `[panels, 9, run, width]`, and `transformed` the same with 16."""
    b, window, tile, squares = site.b, site.window, site.tile, squares_of(site.window)
    dtype, height, width, size, run = tile.dtype, tile.height, tile.width, tile.size, window.run
    total, panels = count_of(squares), -(-window.filters // width)
    deep, together = run, 1
    a_pass = _PASS_BYTES // size * (1 if width * size > CACHE_LINE else 2)  # Small tiles are soon done.
    if run > 2 * a_pass:
        deep, together = a_pass, min(panels, max(1, _GROUP_BYTES // (width * size)))
    is_small, groups = 16 * run * panels * width * size <= _SMALL_FILTERS, -(-panels // together)
    fitting = _BLOCK_BYTES // (16 * size * (deep + together * width))
    most = min(fitting, _FEW_SQUARES if is_small else _MOST_SQUARES) // height * height
    team, down = site.team(total * (16 * run * panels * width)), ceil_div(total, most)
    is_few = b.index(b.i64(down)) < team
    across = groups if deep < run else b.pick(is_few, b.least(groups, team // b.most(down, 1)), 1)
    is_shared = b.or_(is_few, b.equal(across % team, 0))
    down = b.pick(is_shared, down, b.least(ceil_div(down, team) * team, ceil_div(total, height)))

    with b.parallel_for(down * across, team) as (task, _):
        first, count = part(b, total, height, down, task // across)
        first_panel, own_panels = part(b, panels, together, across, task % across)
        table = Table(site, squares, most)
        inputs, sums = Planes(site, most, deep), Planes(site, together * most, width)
        table.fill(first, count)
        strips, rows, results = ceil_div(count, height), inputs.pointers(), b.stack(4 * width * size)
        pace = pace_for(b, tile, strips)

        def chunk(panel: Index, plane: Index, done: Index) -> ir.Value:
            return address(b, transformed, dtype, ((panel * 16 + plane) * run + done) * width)

        with b.loop(first_panel, first_panel + own_panels, together) as start, b.loop(0, run, deep) as done:
            steps = b.least(deep, run - done) if run % deep else deep
            stop, is_last = b.least(start + together, panels), done + deep >= run
            with b.if_then(deep < run or b.equal(start, first_panel)), b.loop(0, strips * height) as square:
                inputs.fill(spread, table, square, done, steps, square)
            with b.loop(start, stop) as panel:
                own = (panel - start) * most
                is_turning = b.and_(b.equal(panel + 1, stop), b.not_(is_last))
                beside = chunk(panel + 1, 0, b.pick(panel + 1 < stop, done, 0))
                onward = b.select(is_turning, chunk(start, 0, done + deep), beside)
                with b.loop(0, 16) as plane, b.loop(0, strips) as strip:
                    row, coming = strip * height, b.select(plane < 15, chunk(panel, plane + 1, done), onward)
                    ahead = Ahead(b.offset(coming, strip * steps * pace), pace)
                    left = Left(b.offset(rows, 8 * row), inputs.offset(plane, 0), steps)
                    operands = left, chunk(panel, plane, done), sums.at(plane, own + row)
                    multiply(b, tile, *operands, done, ahead, count - row, total)
                with b.if_then(is_last), b.loop(0, count) as square:
                    with b.if_then(b.not_(sums.drain(_gathered, own + square, results, width)), likely=False):
                        plain = address(b, filters, dtype, panel * (9 * run * width))
                        _directly(site, table, square, plain, results)
                    _finish(site, squares, first + square, panel * width, results)


def _directly(site: Site, table: Table, square: Index, filters: ir.Value, results: ir.Value) -> None:
    b, pointers = site.b, site.b.stack(8 * 4 * 9)
    with b.loop(0, 9) as tap, b.loop(0, 4) as pixel:
        source = table.at((tap // 3 + pixel // 2) * 4 + tap % 3 + pixel % 2, square)
        b.store(b.load(source, PTR), b.offset(pointers, 8 * (4 * tap + pixel)))
    multiply(
        b, site.tile._replace(height=4), Left(pointers, 0, site.window.run, 9, 8 * 4), filters, results, 0
    )


def _finish(site: Site, squares: Window[Index], square: Index, column: Index, results: ir.Value) -> None:
    b, (tall, wide) = site.b, (axis.windows for axis in site.window.axes)
    image, top, left = unravel(square, [squares.batch, *(axis.windows for axis in squares.axes)])
    with b.loop(0, b.least(2, tall - 2 * top)) as i, b.loop(0, b.least(2, wide - 2 * left)) as j:
        sums = address(b, results, site.tile.dtype, (2 * i + j) * site.tile.width)
        site.finish(sums, (image * tall + 2 * top + i) * wide + 2 * left + j, 0, column)
