"""A filter for each channel: vectors run along the channels, and neighbouring windows share their loads."""

from __future__ import annotations

from dataclasses import replace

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


def emit_depthwise(site: Site, filters: ir.Value) -> None:
    """`filters` is `[taps, channels]`."""
    b, window, dtype, lanes = site.b, site.window, site.tile.dtype, site.tile.lanes
    channels, (*outer, last) = window.groups, window.axes
    across = last.windows
    shared, stride, pointed = 1, 1, window
    if last.dilation == 1 and last.stride < last.taps <= _MOST_SHARED:  # The table then lists the pixels.
        shared, stride = last.taps, last.stride
        pointed = replace(window, axes=(*outer, Axis(1, 1, 1, last.before, last.length, across)))
    at_once = min((8, 7, 6), key=lambda count: -across % count) if isinstance(across, int) else 8
    longest = max(1, min(_LONGEST, _TABLE_BYTES // 8 // pointed.taps // stride) // at_once) * at_once
    pieces = ceil_div(across, longest)
    segments = product([window.batch, *(axis.windows for axis in outer), pieces])
    team = site.team(count_of(window) * (window.taps * channels * _COST))
    tasks = b.least(segments, team * _TASKS_A_THREAD)

    with b.parallel_for(tasks, team) as (task, _):
        table, sums = (
            Table(site, pointed, longest * stride + shared),
            b.stack(at_once * lanes * site.tile.size),
        )
        first, count = part(b, segments, 1, tasks, task)
        with b.loop(first, first + count) as segment:
            line, start = segment // pieces, segment % pieces * longest
            length = b.least(longest, across - start)
            reach = (ceil_div(length, at_once) * at_once - 1) * stride + shared
            table.fill_line(line, start * stride, start * stride + reach, 0 - start * stride)
            with b.loop(0, length, at_once) as place:

                def vector(channel: Index, count: Index | None) -> None:
                    def read(pointer: ir.Value) -> ir.Value:
                        return load(b, address(b, pointer, dtype, channel), dtype, lanes, count)

                    zeros = [constant(dtype, 0, lanes)] * at_once
                    with b.carrying(0, pointed.taps, 1, zeros) as (tap, totals):
                        top = address(b, filters, dtype, tap * (shared * channels))
                        weights = [read(address(b, top, dtype, t * channels)) for t in range(shared)]
                        pointers = table.at(tap, place * stride)
                        for pixel in range((at_once - 1) * stride + shared):
                            x = read(b.load(b.offset(pointers, 8 * pixel), PTR))
                            for i in range(at_once):
                                if 0 <= (t := pixel - i * stride) < shared:
                                    totals[i] = multiply_add(b, x, weights[t], totals[i])
                    for i, total in enumerate(totals):
                        store(b, total, address(b, sums, dtype, i * lanes), dtype)
                    is_whole = isinstance(across, int) and across % at_once == 0
                    with b.loop(0, at_once if is_whole else b.least(at_once, length - place)) as i:
                        value = load(b, address(b, sums, dtype, i * lanes), dtype, lanes)
                        site.epilogue(line * across + start + place + i, channel, value, count)

                b.vector_loop(0, channels, lanes, vector)
