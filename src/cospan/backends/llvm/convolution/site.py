"""What every method needs where a convolution is used: pointers to its windows, and its epilogue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul

from cospan.backends.llvm.convolution.tiles import Ahead
from cospan.backends.llvm.convolution.window import TALLEST, Tile, Window
from cospan.backends.llvm.products.calls import unravel
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index
from cospan.backends.llvm.runtime.ir import I64
from cospan.backends.llvm.runtime.memory import address, load

_PRODUCTS_WORTH_A_THREAD = 1 << 18


def product(sizes: Sequence[Index]) -> Index:
    return reduce(mul, sizes, 1)


def count_of(window: Window[Index]) -> Index:
    return product([window.batch, *(axis.windows for axis in window.axes)])


@dataclass(frozen=True)
class Site:
    """`epilogue(row, column, value, count)` takes each finished vector once, as that of a product does."""

    b: Builder
    window: Window[Index]
    tile: Tile
    image: ir.Value
    epilogue: Callable[[Index, Index, ir.Value, Index | None], object]
    is_light: bool
    """Whether the epilogue is short enough to be written out several times."""
    streams: Sequence[Callable[[Index, Index], ir.Value]]
    """From a row and a column, each gives an address that the epilogue will read or write there."""
    threads: Index

    def team(self, products: Index) -> Index:
        return self.b.most(1, self.b.least(self.threads, products // _PRODUCTS_WORTH_A_THREAD))

    def finish(self, sums: ir.Value, row: Index, first: Index, column: Index) -> None:
        """A row of a panel, which starts at `column` of the filters of a group that starts at `first`."""
        b, tile, filters = self.b, self.tile, self.window.filters
        lanes = tile.lanes * (2 if tile.vectors % 2 == 0 else 1)

        def vector(at: Index, count: int | None) -> None:
            value = load(b, address(b, sums, tile.dtype, at), tile.dtype, lanes)
            self.epilogue(row, first + column + at, value, count)

        columns = tile.width if filters % tile.width == 0 else b.least(tile.width, filters - column)
        rest = filters % tile.width % lanes
        whole = columns - columns % lanes if rest else columns
        if filters >= lanes:
            with b.loop(0, whole, lanes) as at:
                vector(at, None)
        if rest:
            with b.if_then(b.index(b.i64(whole)) < columns):
                vector(whole, rest)


class Pieces:
    """A list of addresses, for a tile to fetch as it computes."""

    def __init__(self, b: Builder, capacity: int) -> None:
        self.b, self.pointer, self.count = b, b.stack(8 * capacity), b.variable(0)

    def add(self, addresses: Sequence[ir.Value]) -> None:
        count = self.count.get()
        for place, each in enumerate(addresses):
            self.b.store(each, self.b.offset(self.pointer, 8 * (count + place)))
        self.count.set(count + len(addresses))

    def beside(self, ahead: Ahead) -> Ahead:
        return ahead._replace(pieces=self.pointer, listed=self.count.get())


class Table:
    """For each tap, a line of pointers to where some windows read. In the padding they point at zeros."""

    def __init__(self, site: Site, window: Window[Index], capacity: int) -> None:
        self.b, self.window, self.image, self.size = site.b, window, site.image, site.tile.size
        self.stride = 8 * TALLEST * (-(-capacity // TALLEST) + 1)
        self.pointer = site.b.stack(window.taps * self.stride)
        self.zeros = site.b.unit.zeros(window.groups * window.run * self.size)

    def at(self, tap: Index, row: Index) -> ir.Value:
        return self.b.offset(self.pointer, tap * self.stride + 8 * row)

    def fill(self, first: Index, count: Index) -> None:
        """With windows in order, then enough pointers to zeros to complete a tile."""
        b, across = self.b, self.window.axes[-1].windows
        with b.loop(first // across, (first + count - 1) // across + 1) as line:
            start = b.most(first - line * across, 0)
            stop = b.least(first + count - line * across, across)
            self.fill_line(line, start, stop, line * across - first)
        with b.loop(0, self.window.taps) as tap:
            b.store(self._spread(self.zeros), self.at(tap, count), align=8)

    def fill_line(self, line: Index, start: Index, stop: Index, shift: Index) -> None:
        """Windows `start` to `stop` along the last axis go to those places plus `shift`. It may overrun."""
        b, window = self.b, self.window
        *outer, last = window.axes
        image, *places = unravel(line, [window.batch, *(axis.windows for axis in outer)])
        pixel_bytes, zeros = window.pitch * self.size, self._spread(self.zeros)
        steps, jumps = (
            ir.listed(I64, [i * last.stride * unit for i in range(TALLEST)]) for unit in (1, pixel_bytes)
        )
        with b.loop(0, window.taps // last.taps) as outer_tap:
            source, length = image, last.length
            for axis, place, tap in zip(outer, places, unravel(outer_tap, [axis.taps for axis in outer])):
                position = place * axis.stride + tap * axis.dilation - axis.before
                is_inside = b.icmp("<", b.i64(position), b.i64(axis.length), signed=False)
                source, length = source * axis.length + position, b.pick(is_inside, length, 0)
            origin = b.offset(self.image, source * last.length * pixel_bytes)
            with b.loop(0, last.taps) as tap, b.loop(start, stop, TALLEST) as place:
                position = place * last.stride + tap * last.dilation - last.before
                positions = b.add(b.splat(b.i64(position), TALLEST), steps)
                inside = b.icmp("<", positions, b.splat(b.i64(length), TALLEST), signed=False)
                pointers = b.add(self._spread(b.offset(origin, position * pixel_bytes)), jumps)
                to = self.at(outer_tap * last.taps + tap, place + shift)
                b.store(b.select(inside, pointers, zeros), to, align=8)

    def _spread(self, pointer: ir.Value) -> ir.Value:
        return self.b.splat(self.b.convert("ptrtoint", pointer, I64), TALLEST)
