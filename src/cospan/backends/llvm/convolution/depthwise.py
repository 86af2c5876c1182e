"""Groups of one channel or a few: vectors run along all channels, and neighbouring windows share loads."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from cospan.backends.llvm.convolution.site import Site, Table, count_of, product
from cospan.backends.llvm.convolution.window import Axis
from cospan.backends.llvm.products.job import part
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index, ceil_div
from cospan.backends.llvm.runtime.ir import PTR
from cospan.backends.llvm.runtime.memory import address, constant, load, store

_MOST_SHARED = 7
"""Taps along the last axis whose weights stay in registers."""
_TABLE_BYTES = 64 << 10
_LONGEST = 128
_TASKS_A_THREAD = 8
_COST = 8
"""Of a product here, against one in a tile."""


class Depthwise:
    """`filters` is `[taps, run, channels]`. Each line of results is cut into segments."""

    def __init__(self, site: Site, filters: ir.Value) -> None:
        self.site, self.filters, (*outer, last) = site, filters, site.window.axes
        self.lanes, self.across = max(site.tile.lanes, site.window.run), (across := last.windows)
        self.shared, self.stride, self.pointed = 1, 1, site.window
        if last.dilation == 1 and last.stride < last.taps <= _MOST_SHARED:  # The table then lists the pixels.
            self.shared, self.stride = last.taps, last.stride
            self.pointed = replace(
                site.window, axes=(*outer, Axis(1, 1, 1, last.before, last.length, across))
            )
        self.at_once = min((8, 7, 6), key=lambda count: -across % count) if isinstance(across, int) else 8
        longest = min(_LONGEST, _TABLE_BYTES // 8 // self.pointed.taps // self.stride)
        self.longest = max(1, longest // self.at_once) * self.at_once
        self.pieces = ceil_div(across, self.longest)

    def emit(self) -> None:
        b, window = self.site.b, self.site.window
        segments = product([window.batch, *(axis.windows for axis in window.axes[:-1]), self.pieces])
        team = self.site.team(count_of(window) * (window.taps * window.pitch * max(window.run, _COST)))
        tasks = b.least(segments, team * _TASKS_A_THREAD)
        with b.parallel_for(tasks, team) as (task, _):
            first, count = part(b, segments, 1, tasks, task)
            self._segments(first, first + count)

    def emit_rows(self, start: Index, stop: Index) -> None:
        """Whole lines, on this thread."""
        self._segments(start // self.across * self.pieces, stop // self.across * self.pieces)

    def _segments(self, first: Index, stop: Index) -> None:
        site, b, stride = self.site, self.site.b, self.stride
        table = Table(site, self.pointed, self.longest * stride + self.shared)
        with b.loop(first, stop) as segment:
            line, start = segment // self.pieces, segment % self.pieces * self.longest
            length = b.least(self.longest, self.across - start)
            reach = (ceil_div(length, self.at_once) * self.at_once - 1) * stride + self.shared
            table.fill_line(line, start * stride, start * stride + reach, 0 - start * stride)
            with b.loop(0, length, self.at_once) as place:
                is_whole = isinstance(self.across, int) and self.across % self.at_once == 0
                rows = self.at_once if is_whole else b.least(self.at_once, length - place)
                vector = partial(
                    self._vector, table, place * stride, line * self.across + start + place, rows
                )
                b.vector_loop(0, site.window.pitch, self.lanes, vector)

    def _vector(
        self, table: Table, entry: Index, row: Index, rows: Index, channel: Index, count: Index | None
    ) -> None:
        """Some channels of the neighbouring windows that start at an entry of the table."""
        b, dtype, lanes = self.site.b, self.site.tile.dtype, self.lanes
        run, channels = self.site.window.run, self.site.window.pitch

        def read(pointer: ir.Value) -> ir.Value:
            return load(b, address(b, pointer, dtype, channel), dtype, lanes, count)

        with b.carrying(0, self.pointed.taps, 1, [constant(dtype, 0, lanes)] * self.at_once) as (tap, totals):
            top = address(b, self.filters, dtype, tap * (self.shared * run * channels))
            pointers = table.at(tap, entry)
            for member in range(run):
                weights = [
                    read(address(b, top, dtype, (t * run + member) * channels)) for t in range(self.shared)
                ]
                for pixel in range((self.at_once - 1) * self.stride + self.shared):
                    x = read(b.load(b.offset(pointers, 8 * pixel), PTR))
                    x = x if run == 1 else b.shuffle(x, [lane - lane % run + member for lane in range(lanes)])
                    for i in range(self.at_once):
                        if 0 <= (t := pixel - i * self.stride) < self.shared:
                            totals[i] = multiply_add(b, x, weights[t], totals[i])
        if isinstance(rows, int) and self.site.is_light:
            for i, total in enumerate(totals):
                self.site.epilogue(row + i, channel, total, count)
            return
        sums = b.stack(self.at_once * lanes * self.site.tile.size)
        for i, total in enumerate(totals):
            store(b, total, address(b, sums, dtype, i * lanes), dtype)
        with b.loop(0, rows) as later:
            self.site.epilogue(
                row + later, channel, load(b, address(b, sums, dtype, later * lanes), dtype, lanes), count
            )
