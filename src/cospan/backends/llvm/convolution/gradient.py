"""The gradient of the filters: the transposed windows times the cotangent, summed over all the pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cospan.backends.llvm.convolution.site import Pieces, Site, Table, count_of
from cospan.backends.llvm.convolution.tiles import Ahead, Left, multiply
from cospan.backends.llvm.convolution.window import Axis, Window
from cospan.backends.llvm.convolution.winograd import Planes, spread, squares_of
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, ceil_div
from cospan.backends.llvm.runtime.ir import I1, PTR
from cospan.backends.llvm.runtime.memory import address, constant, load, store

_PANEL_BYTES = 32 << 10
_SUMS_BYTES = 320 << 10
_TABLE_BYTES = 64 << 10
_BLOCK_BYTES = 256
"""Of the channels and of the filters, in a block of Winograd's."""
_SQUARES = 56


class _Block(NamedTuple):
    """What one task computes: some channels by some filters of a group, over a share of the pixels."""

    cuts: Index
    cut: Index
    group: Index
    top: Index
    channels: Index
    column: Index
    most: int
    sums: ir.Value
    """`[taps, most, width]`, for each panel in turn."""


def emit_filter_gradient(site: Site, cotangent: ir.Value, cuts: Index) -> None:
    """The result is `[cuts, groups, run, taps, filters]`: each cut sums over its own share of the pixels."""
    b, window, tile = site.b, site.window, site.tile
    width, size, taps, run, filters = tile.width, tile.size, window.taps, window.run, window.filters
    if by_winograd := window.suits_winograd:
        most, wide = (
            min(run, _BLOCK_BYTES // size),
            max(1, min(filters, _BLOCK_BYTES // size) // width) * width,
        )
    else:
        strips = -(-run // tile.height)
        blocks = -(-strips // max(1, _SUMS_BYTES // (taps * tile.height * width * size)))
        most, wide = -(-strips // blocks) * tile.height, width
    counts = [cuts, window.groups, -(-filters // wide), -(-run // most)]
    team = site.team(count_of(window) * (taps * run * filters * window.groups))

    with b.parallel_for(cuts * counts[1] * counts[2] * counts[3], team) as (task, _):
        cut, group, across, down = unravel(task, counts)
        channels = b.least(most, run - down * most) if run % most else most
        rows = -(-most // tile.height) * tile.height
        block = _Block(cuts, cut, group, down * most, channels, across * wide, rows, PTR.zero)
        if by_winograd:
            planes = _by_squares(site, cotangent, block, wide)
        else:
            sums = b.stack(taps * rows * width * size)
        with b.loop(block.column, b.least(block.column + wide, filters), width) as column:
            is_done = b.variable(I1(by_winograd))
            if by_winograd:  # The inputs' planes are free by now.
                sums, first = planes[1].pointer, (column - block.column) // width * rows
                with b.loop(0, channels) as channel:
                    to = address(b, sums, tile.dtype, channel * width)
                    is_done.set(
                        b.and_(is_done.get(), planes[0].drain(_to_taps, first + channel, to, rows * width))
                    )
            with b.if_then(b.not_(is_done.get())):
                # A tile reads all its rows, so they must end where the block does.
                low = replace(site, tile=tile._replace(height=math.gcd(4, run))) if by_winograd else site
                _by_pixels(low, cotangent, block._replace(column=column, sums=sums))
            with b.loop(0, channels) as channel, b.loop(0, taps) as tap:
                row = ((cut * window.groups + group) * run + block.top + channel) * taps + tap
                site.finish(address(b, sums, tile.dtype, (tap * rows + channel) * width), row, 0, column)


def _clear(site: Site, sums: ir.Value, elements: int) -> None:
    b, dtype, lanes = site.b, site.tile.dtype, site.tile.lanes
    with b.loop(0, elements, lanes) as at:
        store(b, constant(dtype, 0, lanes), address(b, sums, dtype, at), dtype)


def _by_pixels(site: Site, cotangent: ir.Value, block: _Block) -> None:
    b, window, tile = site.b, site.window, site.tile
    dtype, width, size, filters = tile.dtype, tile.width, tile.size, window.filters
    chunk = min(_PANEL_BYTES // (width * size), 256, _TABLE_BYTES // 8 // window.taps)
    first, count = part(b, count_of(window), 1, block.cuts, block.cut)
    table, right = Table(site, window, chunk), b.stack(chunk * width * size)
    _clear(site, block.sums, window.taps * block.most * width)

    def source(pixel: Index) -> ir.Value:
        return address(b, cotangent, dtype, (pixel * window.groups + block.group) * filters + block.column)

    with b.loop(first, first + count, chunk) as start:
        steps = b.least(chunk, first + count - start)
        table.fill(start, steps)
        coming = Pieces(b, chunk)
        with b.loop(0, steps) as p:
            coming.add([source(start + chunk + p)])
            for at in range(0, width, tile.lanes):
                lanes = (
                    b.most(0, b.least(tile.lanes, filters - block.column - at)) if filters % width else None
                )
                value = load(b, address(b, source(start + p), dtype, at), dtype, tile.lanes, lanes)
                store(b, value, address(b, right, dtype, p * width + at), dtype)
        share = ceil_div(steps, ceil_div(block.channels, tile.height) * window.taps)
        with b.loop(0, block.channels, tile.height) as channel, b.loop(0, window.taps) as tap:
            offset = (block.group * window.run + block.top + channel) * size
            left = Left(table.at(tap, 0), offset, steps, kind="steps")
            ahead = _share_of(
                site, right, coming.pointer, steps, share, channel // tile.height * window.taps + tap
            )
            to = address(b, block.sums, dtype, (tap * block.most + channel) * width)
            multiply(b, tile, left, right, to, 1, ahead, block.channels - channel, window.run)


def _share_of(site: Site, idle: ir.Value, pieces: ir.Value, count: Index, share: Index, turn: Index) -> Ahead:
    b = site.b
    return Ahead(idle, 0, b.offset(pieces, 8 * turn * share), b.most(0, b.least(share, count - turn * share)))


def _from_results(y: Sequence[Lanes]) -> list[Lanes]:
    return [y[0], y[0] + y[1], y[0] - y[1], y[1]]


def _to_taps(u: Sequence[Lanes]) -> list[Lanes]:
    mean = (u[1] + u[2]) * 0.5
    return [u[0] + mean, (u[1] - u[2]) * 0.5, mean - u[3]]


def _by_squares(site: Site, cotangent: ir.Value, block: _Block, wide: int) -> tuple[Planes, Planes]:
    """The transpose of Winograd's method. It gives the sums, a panel below another, and some free planes."""
    b, window, tile, squares = site.b, site.window, site.tile, squares_of(site.window)
    dtype, height, width, panels = tile.dtype, tile.height, tile.width, wide // tile.width
    axes = tuple(Axis(2, 2, 1, 0, own.windows, axis.windows) for own, axis in zip(window.axes, squares.axes))
    results = Window(window.batch, window.filters, window.filters, 1, window.filters, axes)
    tables = (
        Table(replace(site, image=address(b, site.image, dtype, block.top)), squares, _SQUARES),
        Table(replace(site, image=address(b, cotangent, dtype, block.column)), results, _SQUARES),
    )
    most = min(window.run, _BLOCK_BYTES // tile.size)
    sums, inputs = Planes(site, panels * block.most, width), Planes(site, _SQUARES, most)
    right, rows = Planes(site, panels * _SQUARES, width), inputs.pointers()
    first, count = part(b, count_of(squares), 1, block.cuts, block.cut)
    # Tiles read past ragged edges.
    for planes, is_needed in (
        (sums, b.equal(count, 0)),
        (inputs, window.run % most),
        (right, window.filters % wide),
    ):
        with b.if_then(is_needed if isinstance(is_needed, ir.Value) else bool(is_needed)):
            _clear(site, planes.pointer, 16 * planes.area)
    chunk = ceil_div(count, b.most(1, ceil_div(count, _SQUARES)))
    share = ceil_div(chunk, 2 * panels * ceil_div(block.channels, height))

    # Each round transforms a chunk, lists the next one for the tiles to fetch, and multiplies.
    with b.loop(first - chunk, first + count, chunk) as start:
        steps, is_begun = b.least(chunk, first + count - start), start >= first
        with b.if_then(is_begun), b.loop(0, steps) as square:
            inputs.fill(spread, tables[0], square, 0, block.channels, square)
            with b.loop(0, panels) as panel:
                columns = b.most(0, b.least(width, window.filters - block.column - panel * width))
                columns = columns if window.filters % wide else width
                right.fill(
                    _from_results, tables[1], square, panel * width, columns, panel * _SQUARES + square
                )
        coming = b.least(chunk, first + count - start - chunk)
        with b.if_then(b.index(coming) > 0):
            for table in tables:
                table.fill(start + chunk, coming)
        with (
            b.if_then(is_begun),
            b.loop(0, 16) as plane,
            b.loop(0, block.channels, height) as channel,
            b.loop(0, panels) as panel,
        ):
            # Of a square's sixteen pixels, its neighbours above and to the left have all but four.
            pixel, turn = plane // 2 % 4, (channel // height * panels + panel) * 2 + plane % 2
            pieces = b.select(
                plane < 8, tables[0].at(10 + pixel // 2 * 4 + pixel % 2, 0), tables[1].at(pixel, 0)
            )
            ahead = _share_of(site, right.pointer, pieces, coming, share, turn)
            left = Left(rows, inputs.offset(plane, channel), steps, kind="steps")
            operands = left, right.at(plane, panel * _SQUARES), sums.at(plane, panel * block.most + channel)
            multiply(
                b,
                tile,
                *operands,
                start - first,
                ahead,
                block.channels - channel,
                0 if window.run % most else most,
            )
    return sums, inputs
