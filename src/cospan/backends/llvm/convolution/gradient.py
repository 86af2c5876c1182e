"""The gradient of the filters: the transposed windows times the cotangent, summed over all the pixels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from cospan.backends.llvm.convolution.site import Pieces, Site, Table, count_of, product
from cospan.backends.llvm.convolution.tiles import Ahead, Left, multiply
from cospan.backends.llvm.convolution.window import Axis, Window
from cospan.backends.llvm.convolution.winograd import Planes, spread, squares_of
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, ceil_div
from cospan.backends.llvm.runtime.ir import I1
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
    rows: int
    """Of sums for each tap: room for the channels in whole tiles."""


def emit_filter_gradient(site: Site, cotangent: ir.Value, cuts: Index) -> None:
    """The result is `[cuts, groups, run, taps, filters]`: each cut sums over its own share of the pixels."""
    b, window, tile = site.b, site.window, site.tile
    width, size, taps, run, filters = tile.width, tile.size, window.taps, window.run, window.filters
    strips = -(-run // tile.height)
    blocks = -(-strips // max(1, _SUMS_BYTES // (taps * tile.height * width * size)))
    tall, wide = -(-strips // blocks) * tile.height, width
    if window.suits_winograd:
        side = _BLOCK_BYTES // size
        tall, wide = min(run, side), max(1, min(filters, side) // width) * width
    counts = [cuts, window.groups, -(-filters // wide), -(-run // tall)]
    team = site.team(count_of(window) * (taps * run * filters * window.groups))

    with b.parallel_for(product(counts), team) as (task, _):
        cut, group, across, down = unravel(task, counts)
        channels = b.least(tall, run - down * tall) if run % tall else tall
        rows = -(-tall // tile.height) * tile.height
        block = _Block(cuts, cut, group, down * tall, channels, across * wide, rows)
        if window.suits_winograd:
            _by_winograd(site, cotangent, block, tall, wide)
        else:
            _by_pixels(site, cotangent, block, sums := b.stack(taps * rows * width * size))
            _finish(site, block, sums)


def _finish(site: Site, block: _Block, sums: ir.Value) -> None:
    """`sums` is `[taps, rows, width]`."""
    b, window, tile = site.b, site.window, site.tile
    first = (block.cut * window.groups + block.group) * window.run + block.top
    with b.loop(0, block.channels) as channel, b.loop(0, window.taps) as tap:
        own = address(b, sums, tile.dtype, (tap * block.rows + channel) * tile.width)
        site.finish(own, (first + channel) * window.taps + tap, 0, block.column)


def _clear(site: Site, sums: ir.Value, elements: int) -> None:
    b, dtype, lanes = site.b, site.tile.dtype, site.tile.lanes
    with b.loop(0, elements, lanes) as at:
        store(b, constant(dtype, 0, lanes), address(b, sums, dtype, at), dtype)


def _by_pixels(site: Site, cotangent: ir.Value, block: _Block, sums: ir.Value) -> None:
    b, window, tile = site.b, site.window, site.tile
    dtype, width, size, filters = tile.dtype, tile.width, tile.size, window.filters
    chunk = min(_PANEL_BYTES // (width * size), 256, _TABLE_BYTES // 8 // window.taps)
    first, count = part(b, count_of(window), 1, block.cuts, block.cut)
    table, right = Table(site, window, chunk), b.stack(chunk * width * size)
    _clear(site, sums, window.taps * block.rows * width)

    def source(pixel: Index) -> ir.Value:
        return address(b, cotangent, dtype, (pixel * window.groups + block.group) * filters + block.column)

    with b.loop(first, first + count, chunk) as start:
        steps = b.least(chunk, first + count - start)
        table.fill(start, steps)
        coming = Pieces(b, chunk)
        with b.loop(0, steps) as p:
            coming.add([source(start + chunk + p)])
            for at in range(0, width, tile.lanes):
                rest = b.most(0, b.least(tile.lanes, filters - block.column - at))
                place = address(b, source(start + p), dtype, at)
                value = load(b, place, dtype, tile.lanes, rest if filters % width else None)
                store(b, value, address(b, right, dtype, p * width + at), dtype)
        share = ceil_div(steps, ceil_div(block.channels, tile.height) * window.taps)
        with b.loop(0, block.channels, tile.height) as channel, b.loop(0, window.taps) as tap:
            offset = (block.group * window.run + block.top + channel) * size
            left = Left(table.at(tap, 0), offset, steps, kind="steps")
            turn = channel // tile.height * window.taps + tap
            ahead = _share_of(site, right, coming.pointer, steps, share, turn)
            to = address(b, sums, dtype, (tap * block.rows + channel) * width)
            multiply(b, tile, left, right, to, 1, ahead, block.channels - channel, window.run)


def _share_of(site: Site, idle: ir.Value, pieces: ir.Value, count: Index, share: Index, turn: Index) -> Ahead:
    b = site.b
    return Ahead(idle, 0, b.offset(pieces, 8 * turn * share), b.most(0, b.least(share, count - turn * share)))


def _from_results(y: Sequence[Lanes]) -> list[Lanes]:
    return [y[0], y[0] + y[1], y[0] - y[1], y[1]]


def _to_taps(u: Sequence[Lanes]) -> list[Lanes]:
    mean = (u[1] + u[2]) * 0.5
    return [u[0] + mean, (u[1] - u[2]) * 0.5, mean - u[3]]


def _by_winograd(site: Site, cotangent: ir.Value, block: _Block, tall: int, wide: int) -> None:
    b, tile, width = site.b, site.tile, site.tile.width
    inputs, products = Planes(site, _SQUARES, tall), Planes(site, wide // width * block.rows, width)
    if site.window.run % tall:  # Tiles read past the last channels.
        _clear(site, inputs.pointer, 16 * inputs.area)
    _sum_squares(site, cotangent, block, inputs, products, 0 if site.window.run % tall else tall)
    sums = inputs.pointer  # They are free by now.
    with b.loop(0, b.least(wide, site.window.filters - block.column), width) as column:
        panel, is_finite = block._replace(column=block.column + column), b.variable(I1(1))
        with b.loop(0, block.channels) as channel:
            row, to = column // width * block.rows + channel, address(b, sums, tile.dtype, channel * width)
            is_finite.set(b.and_(is_finite.get(), products.drain(_to_taps, row, to, block.rows * width)))
        with b.if_then(b.not_(is_finite.get()), likely=False):
            # A tile reads all its rows, so they must end where the block does.
            low = tile._replace(height=math.gcd(4, site.window.run))
            _by_pixels(replace(site, tile=low), cotangent, panel, sums)
        _finish(site, panel, sums)


def _sum_squares(
    site: Site, cotangent: ir.Value, block: _Block, inputs: Planes, products: Planes, total: int
) -> None:
    """The products of transformed squares, a panel below another. `total` is the channels, or 0."""
    b, window, tile, squares = site.b, site.window, site.tile, squares_of(site.window)
    dtype, height, width, panels = tile.dtype, tile.height, tile.width, products.rows // block.rows
    axes = tuple(Axis(2, 2, 1, 0, own.windows, axis.windows) for own, axis in zip(window.axes, squares.axes))
    pairs = Window(window.batch, window.filters, window.filters, 1, window.filters, axes)
    pixels = Table(replace(site, image=address(b, site.image, dtype, block.top)), squares, _SQUARES)
    results = Table(replace(site, image=address(b, cotangent, dtype, block.column)), pairs, _SQUARES)
    right, rows = Planes(site, panels * _SQUARES, width), inputs.pointers()
    first, count = part(b, count_of(squares), 1, block.cuts, block.cut)
    if is_ragged := window.filters % (panels * width):
        _clear(site, right.pointer, 16 * right.area)
    with b.if_then(b.equal(count, 0)):
        _clear(site, products.pointer, 16 * products.area)
    chunk = ceil_div(count, b.most(1, ceil_div(count, _SQUARES)))
    share = ceil_div(chunk, 2 * panels * ceil_div(block.channels, height))

    # Each round transforms a chunk, lists the next one for the tiles to fetch, and multiplies.
    with b.loop(first - chunk, first + count, chunk) as start:
        steps, is_begun = b.least(chunk, first + count - start), start >= first
        with b.if_then(is_begun), b.loop(0, steps) as square:
            inputs.fill(spread, pixels, square, 0, block.channels, square)
            with b.loop(0, panels) as panel:
                rest = b.most(0, b.least(width, window.filters - block.column - panel * width))
                columns = panel * width, rest if is_ragged else width
                right.fill(_from_results, results, square, *columns, panel * _SQUARES + square)
        coming = b.least(chunk, first + count - start - chunk)
        with b.if_then(b.index(coming) > 0):
            pixels.fill(start + chunk, coming)
            results.fill(start + chunk, coming)
        with (
            b.if_then(is_begun),
            b.loop(0, 16) as plane,
            b.loop(0, block.channels, height) as channel,
            b.loop(0, panels) as panel,
        ):
            # Of a square's sixteen pixels, its neighbours above and to the left have all but four.
            pixel, turn = plane // 2 % 4, (channel // height * panels + panel) * 2 + plane % 2
            pieces = b.select(plane < 8, pixels.at(10 + pixel // 2 * 4 + pixel % 2, 0), results.at(pixel, 0))
            ahead = _share_of(site, right.pointer, pieces, coming, share, turn)
            left = Left(rows, inputs.offset(plane, channel), steps, kind="steps")
            own, to = right.at(plane, panel * _SQUARES), products.at(plane, panel * block.rows + channel)
            multiply(b, tile, left, own, to, start - first, ahead, block.channels - channel, total)
