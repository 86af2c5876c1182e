"""Convolution as one product: tiles read the windows where they lie, against panels of packed filters."""

from __future__ import annotations

from cospan.backends.llvm.convolution.site import Pieces, Site, Table, count_of
from cospan.backends.llvm.convolution.tiles import Ahead, Left, multiply, pace_for
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, ceil_div
from cospan.backends.llvm.runtime.memory import address

_CHUNK_BYTES = 32 << 10
"""Of a panel, for all the rows of a block to use while it is in the nearest cache."""
_DEEPEST = 512
_LEFT_BYTES = 384 << 10
_TABLE_BYTES = 64 << 10
_FEWEST_ROWS, _MOST_ROWS = 48, 240
_SMALL_FILTERS = 256 << 10
"""Bytes that stay in cache, so that a block need not have many rows to repay reading them."""
_ROWS_A_THREAD = 64


def _even(total: int, most: int) -> int:
    """The length of the fewest nearly equal parts of at most this length."""
    return -(-total // -(-total // most))


def emit_direct(site: Site, filters: ir.Value) -> None:
    """`filters` is `[groups, panels, taps, run, width]`."""
    b, window, tile = site.b, site.window, site.tile
    dtype, height, width, size = tile.dtype, tile.height, tile.width, tile.size
    rows, taps, run = count_of(window), window.taps, window.run
    panels, depth = -(-window.filters // width), taps * run
    all_panels, deepest = window.groups * panels, min(_DEEPEST, _CHUNK_BYTES // (width * size)) * 5 // 4
    # A chunk is some whole taps, or a part of one.
    chunk_taps, chunk_run = _even(taps, max(1, deepest // run)), _even(run, deepest)
    is_one_chunk = (chunk_taps, chunk_run) == (taps, run)

    is_small = all_panels * depth * width * size <= _SMALL_FILTERS
    fitting = _LEFT_BYTES // (window.pitch * size * window.axes[-1].stride)
    most = _FEWEST_ROWS if is_small else max(2 * _FEWEST_ROWS, min(fitting, _MOST_ROWS))
    most = max(1, min(most, _TABLE_BYTES // 8 // taps) // height) * height
    team, down = site.team(rows * depth * all_panels * width), ceil_div(rows, most)
    # Threads keep to their own rows from one layer to the next, unless each would then read much for few.
    shares_rows = b.index(b.i64(rows)) >= team * (2 * height if is_small else _ROWS_A_THREAD)
    down = b.pick(shares_rows, b.least(ceil_div(down, team) * team, ceil_div(rows, height)), down)
    together = all_panels if is_small else 1
    across = all_panels // together

    with b.parallel_for(down * across, team) as (task, _):
        first_row, count = part(b, rows, height, down, task // across)
        table, sums = Table(site, window, most), b.stack((height if is_one_chunk else most) * width * size)
        table.fill(first_row, count)
        strips = ceil_div(count, height)
        pace = pace_for(b, tile, strips)
        first_panel: Index = task % across * together
        with (
            b.loop(first_panel, first_panel + together) as panel,
            b.loop(0, taps, chunk_taps) as tap,
            b.loop(0, run, chunk_run) as done,
        ):
            group = panel // panels if window.groups > 1 else 0
            first_column, column = group * window.filters, (panel - group * panels) * width
            own_taps, own_run = b.least(chunk_taps, taps - tap), b.least(chunk_run, run - done)
            before, steps, offset = tap * run + done, own_taps * own_run, (group * run + done) * size
            chunk, is_last = (
                address(b, filters, dtype, (panel * depth + before) * width),
                before + steps >= depth,
            )
            with b.loop(0, count, height) as row:
                # While it computes, a tile fetches what the epilogue of the next one will touch.
                pieces, is_bottom = Pieces(b, height * len(site.streams)), row + height >= count
                turns = b.and_(is_bottom, panel + 1 < all_panels if is_small else True)
                next_row = first_row + b.pick(turns, 0, row + height)
                next_column = b.pick(is_bottom, b.pick(turns, width, 0 - column), 0) + first_column + column
                with b.if_then(is_last), b.loop(0, height) as i:
                    pieces.add([stream(next_row + i, next_column) for stream in site.streams])
                own_sums = sums if is_one_chunk else address(b, sums, dtype, row * width)
                left = Left(table.at(tap, row), offset, own_run, own_taps, table.stride)
                ahead = pieces.beside(
                    Ahead(b.offset(chunk, steps * (width * size + row // height * pace)), pace)
                )
                multiply(b, tile, left, chunk, own_sums, before, ahead, count - row, rows)
                with b.if_then(is_last), b.loop(0, b.least(height, count - row)) as i:
                    site.finish(
                        address(b, own_sums, dtype, i * width), first_row + row + i, first_column, column
                    )
