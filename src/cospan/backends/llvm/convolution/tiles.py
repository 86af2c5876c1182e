"""Register tiles that find their left operand through a table of pointers, each a shared library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from cospan.backends.llvm.convolution.window import Tile
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.tensors import as_dtype

_UNROLL = 4
_PARAMETERS = [PTR, I64, I64, I64, I64, PTR, PTR, I64, PTR, I64, PTR, I64]


class Left(NamedTuple):
    """Where a tile's rows lie. Strides and offsets are in bytes.

    The kind `rows` has a pointer for each tap and row, and reads `run` elements from `offset` on at each.
    The kind `steps` has one tap, a pointer for each of `run` steps, and its rows side by side at `offset`.
    """

    table: ir.Value
    offset: Index
    run: Index
    taps: Index = 1
    table_stride: Index = 0
    kind: str = "rows"


class Ahead(NamedTuple):
    """What a tile fetches as it goes: `pace` bytes a step from `start` on, and the `listed` pieces."""

    start: ir.Value = PTR.zero
    pace: Index = 0
    pieces: ir.Value = PTR.zero
    listed: Index = 0


def _fetches(tile: Tile) -> int:
    """In a round of the unrolled loop."""
    return 2 if tile.width * tile.size > CACHE_LINE else 1


def pace_for(b: Builder, tile: Tile, strips: Index) -> Index:
    """A tile that fetched faster would skip lines."""
    return b.least(ceil_div(tile.width * tile.size, strips), _fetches(tile) * CACHE_LINE // _UNROLL)


def _name(tile: Tile, kind: str) -> str:
    return f"tile/{tile.target.name}/{tile.dtype.name}/{kind}/{tile.height}/{tile.vectors}"


def multiply(
    b: Builder,
    tile: Tile,
    left: Left,
    panel: ir.Value,
    sums: ir.Value,
    adds: Index,
    ahead: Ahead | None = None,
    remaining: Index = 0,
    total: Index = 0,
) -> None:
    """Into `sums`, or onto them if `adds` is not 0. The last few of a `total` of rows get a lower tile."""

    def library(height: int) -> ir.Value:
        name = _name(tile._replace(height=height), left.kind)
        return b.unit.declare(name, VOID, _PARAMETERS, library=name)

    function = library(tile.height)
    for height in [total % tile.height] if isinstance(total, int) else range(tile.height - 2, 0, -2):
        if height:
            function = b.select(remaining <= height, library(height), function)
    place = left.table, left.table_stride, left.taps, left.offset, left.run
    b.call_with(function, *place, panel, sums, adds, *(ahead or Ahead(panel)))


def build_tile(unit: Unit, dtype_name: str, kind: str, height: str, vectors: str) -> None:
    tile = Tile(unit.target, dtype := as_dtype(dtype_name), int(height), int(vectors))
    b = unit.function(_name(tile, kind), VOID, _PARAMETERS, export=True)
    table, table_stride, taps, offset, run, panel, sums, adds, start, pace, pieces, count = b.args
    lanes, rows, between = tile.lanes, range(tile.height), _UNROLL // _fetches(tile)
    totals = [[b.variable(constant(dtype, 0, lanes)) for _ in range(tile.vectors)] for _ in rows]
    places = [address(b, sums, dtype, i * lanes) for i in range(tile.height * tile.vectors)]
    right, ahead, piece = b.variable(panel), b.variable(start), b.variable(pieces)
    last_piece = b.offset(pieces, 8 * count)

    def pointer(line: ir.Value, position: Index) -> ir.Value:
        return b.offset(b.load(b.offset(line, 8 * position), PTR), offset)

    def advance(lefts: Callable[[Index], Sequence[ir.Value]], p: Index, steps: int) -> None:
        top = right.get()
        for step in range(steps):
            if step % between == 0:
                b.prefetch(fetched := ahead.get(), nearest=False)
                ahead.set(b.offset(fetched, pace * min(steps, between)))
            row = address(b, top, dtype, step * tile.width)
            ys = [load(b, address(b, row, dtype, v * lanes), dtype, lanes) for v in range(tile.vectors)]
            for left, row_totals in zip(lefts(p + step), totals):
                x = b.splat(load(b, left, dtype), lanes)
                for y, total in zip(ys, row_totals):
                    total.set(multiply_add(b, x, y, total.get()))
        right.set(address(b, top, dtype, steps * tile.width))

    def walk(lefts: Callable[[Index], Sequence[ir.Value]]) -> None:
        unrolled = run - run % _UNROLL
        with b.loop(0, unrolled, _UNROLL) as p:
            with b.if_then(b.icmp("!=", entry := piece.get(), last_piece)):
                for line in range(0, tile.width * tile.size, CACHE_LINE):
                    b.prefetch(b.offset(b.load(entry, PTR), line), nearest=False)
                piece.set(b.offset(entry, 8))
            advance(lefts, p, _UNROLL)
        with b.loop(unrolled, run) as p:
            advance(lefts, p, 1)

    if kind == "rows":
        with b.carrying(0, taps, 1, []) as (tap, _):
            starts = [pointer(b.offset(table, tap * table_stride), i) for i in rows]
            walk(lambda p: [address(b, start, dtype, p) for start in starts])
    else:
        walk(lambda p: [address(b, start, dtype, i) for start in [pointer(table, p)] for i in rows])
    results = [total.get() for row in totals for total in row]
    with b.if_then(adds > 0):  # Each chunk has a sum of its own, which rounds better than one long chain.
        for place, result in zip(places, results):
            store(b, b.fadd(result, load(b, place, dtype, lanes)), place, dtype)
        b.ret_void()
    for place, result in zip(places, results):
        store(b, result, place, dtype)
    b.ret_void()
