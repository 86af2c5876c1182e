"""Winograd's F(2x2, 3x3): sixteen products for four results, where the direct way takes thirty-six.

Its transforms only add and halve, and a result depends on its own window alone, so it rounds as well as a
plain sum does. Larger squares have neither property. Results that are not finite are computed again
directly, since the transforms would turn an infinity into NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from cospan.backends.llvm.convolution.site import Site, Table, count_of
from cospan.backends.llvm.convolution.tiles import fastest_pace, tile_function
from cospan.backends.llvm.convolution.window import Window
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import PTR
from cospan.backends.llvm.runtime.memory import address, constant, load, store

_BLOCK_BYTES = 800 << 10
"""For the transformed inputs and the sums of a block of squares."""
_MOST_SQUARES = 54
_FEW_SQUARES = 24
_SMALL_FILTERS = 512 << 10
_DEEPEST = 128


def squares_of(window: Window[Index]) -> Window[Index]:
    """The 4x4 squares of the input, each of which gives 2x2 results."""
    axes = (replace(axis, taps=4, stride=2, windows=ceil_div(axis.windows, 2)) for axis in window.axes)
    return replace(window, axes=tuple(axes))


def _spread(d: Sequence[Lanes]) -> list[Lanes]:
    return [d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]]


def _gathered(m: Sequence[Lanes]) -> list[Lanes]:
    return [m[0] + m[1] + m[2], m[1] - m[2] - m[3]]


def transform_inputs(
    site: Site, table: Table, square: Index, first: Index, channels: Index, to: ir.Value, plane: int
) -> None:
    """Some channels of one square, into sixteen places that lie `plane` elements apart."""
    b, dtype, lanes = site.b, site.tile.dtype, site.tile.lanes

    def vector(channel: Index, count: Index | None) -> None:
        places = [address(b, b.load(table.at(tap, square), PTR), dtype, first + channel) for tap in range(16)]
        d = [Lanes(b, load(b, place, dtype, lanes, count)) for place in places]
        for i, row in enumerate(zip(*(_spread(d[j::4]) for j in range(4)))):
            for j, value in enumerate(_spread(row)):
                store(b, value.value, address(b, to, dtype, (4 * i + j) * plane + channel), dtype)

    b.vector_loop(0, channels, lanes, vector)


def emit_winograd(site: Site, filters: ir.Value, transformed: ir.Value) -> None:
    """`filters` is `[panels, 9, run, width]`, and `transformed` the same with 16."""
    b, window, tile, squares = site.b, site.window, site.tile, squares_of(site.window)
    dtype, height, width, size, run = tile.dtype, tile.height, tile.width, tile.size, window.run
    total, panels, gap = count_of(squares), -(-window.filters // width), CACHE_LINE // size
    pitch = -(-run // tile.lanes) * tile.lanes
    is_small = 16 * run * panels * width * size <= _SMALL_FILTERS
    fitting = _BLOCK_BYTES // (16 * size * (pitch + width))
    most = max(1, min(fitting, _FEW_SQUARES if is_small else _MOST_SQUARES) // height) * height
    # Planes a power of two apart would share cache sets.
    input_plane, sums_plane = most * pitch + gap, most * width + gap
    team, down = site.team(total * (16 * run * panels * width)), ceil_div(total, most)
    is_few = b.index(b.i64(down)) < team
    across = b.pick(is_few, b.least(panels, team // b.most(down, 1)), 1)
    down = b.pick(is_few, down, b.least(ceil_div(down, team) * team, ceil_div(total, height)))
    chunk, rest = -(-run // -(-run // _DEEPEST)), total % height if isinstance(total, int) else 0

    with b.parallel_for(down * across, team) as (task, _):
        first, count = part(b, total, height, down, task // across)
        first_panel, own_panels = part(b, panels, 1, across, task % across)
        table, rows = Table(site, squares, most), b.stack(8 * most)
        inputs, sums = b.stack(16 * input_plane * size), b.stack(16 * sums_plane * size)
        table.fill(first, count)
        strips = ceil_div(count, height)
        with b.loop(0, strips * height) as square:
            b.store(row := address(b, inputs, dtype, square * pitch), b.offset(rows, 8 * square))
            transform_inputs(site, table, square, 0, run, row, input_plane)
        pace = b.least(ceil_div(width * size, strips), fastest_pace(tile))
        with b.loop(first_panel, first_panel + own_panels) as panel:
            with b.loop(0, 16) as plane, b.loop(0, run, chunk) as done, b.loop(0, strips) as strip:
                steps, row = b.least(chunk, run - done), strip * height
                right = address(b, transformed, dtype, ((panel * 16 + plane) * run + done) * width)
                function = tile_function(b, tile, "rows")
                if rest:
                    short = tile_function(b, tile._replace(height=rest), "rows")
                    function = b.select(count - row < height, short, function)
                left = b.offset(rows, 8 * row), 0, 1, (plane * input_plane + done) * size, steps
                ahead = b.offset(right, steps * (width * size + strip * pace))
                to = address(b, sums, dtype, plane * sums_plane + row * width)
                b.call_with(function, *left, right, to, done, ahead, pace)
            with b.loop(0, count) as square:
                own_filters = address(b, filters, dtype, panel * (9 * run * width))
                results, is_finite = _results(b, site, address(b, sums, dtype, square * width), sums_plane)
                with b.if_then(b.not_(is_finite), likely=False):
                    _directly(site, table, square, own_filters, results)
                _finish(site, squares, first + square, panel * width, results)


def _results(b: Builder, site: Site, sums: ir.Value, plane: int) -> tuple[ir.Value, ir.Value]:
    """The four rows of one square and panel, and whether all of them are finite."""
    dtype, lanes, width = site.tile.dtype, site.tile.lanes, site.tile.width
    results = b.stack(4 * width * site.tile.size)
    with b.carrying(0, width, lanes, [constant(dtype, 0, lanes)]) as (at, zeros):
        m = [Lanes(b, load(b, address(b, sums, dtype, k * plane + at), dtype, lanes)) for k in range(16)]
        y = [value for row in zip(*(_gathered(m[j::4]) for j in range(4))) for value in _gathered(row)]
        for k, value in enumerate(y):
            store(b, value.value, address(b, results, dtype, k * width + at), dtype)
        zeros[0] = ((y[0] + y[1]) + (y[2] + y[3])).times_plus(0, Lanes(b, zeros[0])).value
    return results, b.not_(Lanes(b, zeros[0]).is_nan().any())


def _directly(site: Site, table: Table, square: Index, filters: ir.Value, results: ir.Value) -> None:
    b, pointers = site.b, site.b.stack(8 * 4 * 9)
    with b.loop(0, 9) as tap, b.loop(0, 4) as pixel:
        source = table.at((tap // 3 + pixel // 2) * 4 + tap % 3 + pixel % 2, square)
        b.store(b.load(source, PTR), b.offset(pointers, 8 * (4 * tap + pixel)))
    function = tile_function(b, site.tile._replace(height=4), "rows")
    b.call_with(function, pointers, 8 * 4, 9, 0, site.window.run, filters, results, 0, filters, 0)


def _finish(site: Site, squares: Window[Index], square: Index, column: Index, results: ir.Value) -> None:
    b, (tall, wide) = site.b, (axis.windows for axis in site.window.axes)
    image, top, left = unravel(square, [squares.batch, *(axis.windows for axis in squares.axes)])
    with b.loop(0, b.least(2, tall - 2 * top)) as i, b.loop(0, b.least(2, wide - 2 * left)) as j:
        sums = address(b, results, site.tile.dtype, (2 * i + j) * site.tile.width)
        site.finish(sums, (image * tall + 2 * top + i) * wide + 2 * left + j, 0, column)
