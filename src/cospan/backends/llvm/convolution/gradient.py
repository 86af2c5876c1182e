"""The gradient of the filters: the transposed windows times the cotangent, summed over all the pixels."""

from __future__ import annotations


from cospan.backends.llvm.convolution.site import Site, Table, count_of
from cospan.backends.llvm.convolution.tiles import tile_function
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index
from cospan.backends.llvm.runtime.memory import address, constant, load, store

_PANEL_BYTES = 32 << 10
_SUMS_BYTES = 320 << 10
_TABLE_BYTES = 64 << 10


def emit_filter_gradient(site: Site, cotangent: ir.Value, cuts: Index) -> None:
    """The result is `[cuts, groups, run, taps, filters]`: each cut sums over its own share of the pixels."""
    b, window, tile = site.b, site.window, site.tile
    dtype, height, width, size, lanes = tile.dtype, tile.height, tile.width, tile.size, tile.lanes
    pixels, taps, run, filters = count_of(window), window.taps, window.run, window.filters
    chunk = min(_PANEL_BYTES // (width * size), 256, _TABLE_BYTES // 8 // taps)
    strips = -(-run // height)
    blocks = -(-strips // max(1, _SUMS_BYTES // (taps * height * width * size)))
    most, counts = -(-strips // blocks) * height, [cuts, window.groups, -(-filters // width), blocks]
    tasks = cuts * counts[1] * counts[2] * blocks

    with b.parallel_for(tasks, site.team(pixels * (taps * run * filters * window.groups))) as (task, _):
        cut, group, panel, block = unravel(task, counts)
        (first, count), (top, channels) = part(b, pixels, 1, cuts, cut), part(b, run, height, blocks, block)
        table, right = Table(site, window, chunk), b.stack(chunk * width * size)
        sums = b.stack(taps * most * width * size)
        with b.loop(0, taps * most * width, lanes) as at:
            store(b, constant(dtype, 0, lanes), address(b, sums, dtype, at), dtype)
        with b.loop(first, first + count, chunk) as start:
            steps = b.least(chunk, first + count - start)
            table.fill(start, steps)
            with b.loop(0, steps) as p:
                row = ((start + p) * window.groups + group) * filters
                copy_row(
                    site,
                    address(b, cotangent, dtype, row),
                    panel * width,
                    address(b, right, dtype, p * width),
                )
            with b.loop(0, channels, height) as channel, b.loop(0, taps) as tap:
                function = tile_function(b, tile, "steps")
                if run % height:
                    short = tile_function(b, tile._replace(height=run % height), "steps")
                    function = b.select(channels - channel < height, short, function)
                left = table.at(tap, 0), 0, 1, (group * run + top + channel) * size, steps
                to = address(b, sums, dtype, (tap * most + channel) * width)
                b.call_with(function, *left, right, to, 1, right, 0)
        with b.loop(0, channels) as channel, b.loop(0, taps) as tap:
            row = ((cut * window.groups + group) * run + top + channel) * taps + tap
            site.finish(address(b, sums, dtype, (tap * most + channel) * width), row, 0, panel * width)


def copy_row(site: Site, row: ir.Value, column: Index, to: ir.Value) -> None:
    """One panel's columns of a row of the cotangent, with zeros past its end."""
    b, tile, filters = site.b, site.tile, site.window.filters
    for at in range(0, tile.width, tile.lanes):
        count = b.index(b.i64(b.most(0, b.least(tile.lanes, filters - column - at))))
        source = address(b, row, tile.dtype, column + at)
        value = load(b, source, tile.dtype, tile.lanes, count if filters % tile.width else None)
        store(b, value, address(b, to, tile.dtype, at), tile.dtype)
