"""Convolution as one product: tiles read the windows where they lie, against panels of packed filters."""

from __future__ import annotations

from cospan.backends.llvm.convolution.site import Pieces, Site, Table, count_of
from cospan.backends.llvm.convolution.tiles import Ahead, Left, multiply, pace_for
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, ceil_div
from cospan.backends.llvm.runtime.memory import address

_CHUNK_BYTES, _DEEPEST = 40 << 10, 640
"""Of a panel, for all the rows of a block to use while it is in the nearest cache."""
_LEFT_BYTES = 384 << 10
_TABLE_BYTES = 64 << 10
_FEWEST_ROWS, _MOST_ROWS = 48, 240
_ROWS_A_THREAD, _PANELS_A_THREAD = 64, 4


def _even(total: int, most: int) -> int:
    """The length of the fewest nearly equal parts of at most this length."""
    return -(-total // -(-total // most))


class Direct:
    """`filters` is `[groups, panels, taps, run, width]`."""

    def __init__(self, site: Site, filters: ir.Value) -> None:
        self.site, self.filters, window, tile = site, filters, site.window, site.tile
        self.panels = window.groups * -(-window.filters // tile.width)
        self.is_small = window.has_small_filters(tile.dtype)
        fitting = _LEFT_BYTES // (window.pitch * tile.size * window.axes[-1].stride)
        rows = _FEWEST_ROWS if self.is_small else max(2 * _FEWEST_ROWS, min(fitting, _MOST_ROWS))
        self.most = max(1, min(rows, _TABLE_BYTES // 8 // window.taps) // tile.height) * tile.height

    def emit(self) -> None:
        site, b, height = self.site, self.site.b, self.site.tile.height
        rows, together = b.index(b.i64(count_of(site.window))), self.panels if self.is_small else 1
        down, across = ceil_div(rows, self.most), self.panels // together
        team = site.team(rows * (site.window.taps * site.window.run * self.panels * site.tile.width))
        # Threads keep to their own rows from one layer to the next, unless each would then read much for few.
        by_rows = rows >= team * (0 if self.is_small else _ROWS_A_THREAD)
        is_even = b.and_(b.not_(by_rows), b.or_(b.equal(across % team, 0), team * _PANELS_A_THREAD <= across))
        down = b.pick(is_even, down, b.least(ceil_div(down, team) * team, ceil_div(rows, height)))
        with b.parallel_for(down * across, team) as (task, _):
            first, count = part(b, rows, height, down, b.pick(by_rows, task // across, task % down))
            first_panel = b.pick(by_rows, task % across, task // down) * together
            self._block(first, count, first_panel, together, count_of(site.window))

    def emit_rows(self, start: Index, stop: Index) -> None:
        """On this thread."""
        with self.site.b.loop(start, stop, self.most) as first:
            self._block(first, self.site.b.least(self.most, stop - first), 0, self.panels, 0)

    def _block(self, first: Index, count: Index, first_panel: Index, panels: int, total: Index) -> None:
        site, b, window, tile = self.site, self.site.b, self.site.window, self.site.tile
        dtype, height, width, size, taps, run = (
            tile.dtype,
            tile.height,
            tile.width,
            tile.size,
            window.taps,
            window.run,
        )
        deepest, own_panels = min(_DEEPEST, _CHUNK_BYTES // (width * size)), self.panels // window.groups
        # A chunk is some whole taps, or a part of one.
        chunk_taps, chunk_run = _even(taps, max(1, deepest // run)), _even(run, deepest)
        is_one_chunk = (chunk_taps, chunk_run) == (taps, run)
        table, sums = (
            Table(site, window, self.most),
            b.stack((height if is_one_chunk else self.most) * width * size),
        )
        table.fill(first, count)
        pace = pace_for(b, tile, ceil_div(count, height))
        with (
            b.loop(first_panel, first_panel + panels) as panel,
            b.loop(0, taps, chunk_taps) as tap,
            b.loop(0, run, chunk_run) as done,
        ):
            group = panel // own_panels if window.groups > 1 else 0
            first_column, column = group * window.filters, (panel - group * own_panels) * width
            own_taps, own_run = b.least(chunk_taps, taps - tap), b.least(chunk_run, run - done)
            before, steps, offset = tap * run + done, own_taps * own_run, (group * run + done) * size
            chunk = address(b, self.filters, dtype, (panel * (taps * run) + before) * width)
            is_last = before + steps >= taps * run
            with b.loop(0, count, height) as row:
                # While it computes, a tile fetches what the epilogue of the next one will touch.
                pieces, is_bottom = Pieces(b, height * len(site.streams)), row + height >= count
                turns = b.and_(is_bottom, panel + 1 < self.panels if self.is_small else True)
                next_row = first + b.pick(turns, 0, row + height)
                next_column = b.pick(is_bottom, b.pick(turns, width, 0 - column), 0) + first_column + column
                with b.if_then(is_last), b.loop(0, height) as i:
                    pieces.add([stream(next_row + i, next_column) for stream in site.streams])
                ahead = pieces.beside(
                    Ahead(b.offset(chunk, steps * (width * size + row // height * pace)), pace)
                )
                own_sums = sums if is_one_chunk else address(b, sums, dtype, row * width)
                left = Left(table.at(tap, row), offset, own_run, own_taps, table.stride)
                multiply(b, tile, left, chunk, own_sums, before, ahead, count - row, total)
                with b.if_then(is_last), b.loop(0, b.least(height, count - row)) as i:
                    site.finish(address(b, own_sums, dtype, i * width), first + row + i, first_column, column)
