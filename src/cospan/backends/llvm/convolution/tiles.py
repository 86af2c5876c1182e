"""Register tiles that find their left operand through a table of pointers, each a shared library."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cospan.backends.llvm.convolution.window import Tile
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.tensors import as_dtype

_UNROLL = 4
_PARAMETERS = [PTR, I64, I64, I64, I64, PTR, PTR, I64, PTR, I64]


def _name(tile: Tile, kind: str) -> str:
    return f"tile/{tile.target.name}/{tile.dtype.name}/{kind}/{tile.height}/{tile.vectors}"


def _steps_between_fetches(tile: Tile) -> int:
    return 1 if tile.width * tile.size > 128 else 2


def fastest_pace(tile: Tile) -> int:
    """A tile that fetched faster would skip lines."""
    return CACHE_LINE // _steps_between_fetches(tile)


def tile_function(b: Builder, tile: Tile, kind: str) -> ir.Value:
    """f(table, its stride, taps, offset, run, panel, sums, adds, ahead, pace), with strides in bytes.

    The kind `rows` has a pointer for each tap and row, and reads `run` elements from `offset` on at each.
    The kind `steps` has one tap, a pointer for each of `run` steps, and its rows side by side at `offset`.
    Both fetch memory from `ahead` on, `pace` bytes at each step.
    """
    return b.unit.declare(_name(tile, kind), VOID, _PARAMETERS, library=_name(tile, kind))


def build_tile(unit: Unit, dtype_name: str, kind: str, height: str, vectors: str) -> None:
    tile = Tile(unit.target, dtype := as_dtype(dtype_name), int(height), int(vectors))
    b = unit.function(_name(tile, kind), VOID, _PARAMETERS, export=True)
    table, table_stride, taps, offset, run, panel, sums, adds, first_ahead, pace = b.args
    lanes, rows = tile.lanes, range(tile.height)
    totals = [[b.variable(constant(dtype, 0, lanes)) for _ in range(tile.vectors)] for _ in rows]
    between = _steps_between_fetches(tile)
    right, ahead = b.variable(panel), b.variable(first_ahead)
    places = [address(b, sums, dtype, i * lanes) for i in range(tile.height * tile.vectors)]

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
            advance(lefts, p, _UNROLL)
        with b.loop(unrolled, run) as p:
            advance(lefts, p, 1)

    with b.if_then(adds > 0):
        for place, total in zip(places, (total for row in totals for total in row)):
            total.set(load(b, place, dtype, lanes))
    if kind == "rows":
        with b.carrying(0, taps, 1, []) as (tap, _):
            starts = [pointer(b.offset(table, tap * table_stride), i) for i in rows]
            walk(lambda p: [address(b, start, dtype, p) for start in starts])
    else:
        walk(lambda p: [address(b, start, dtype, i) for start in [pointer(table, p)] for i in rows])
    for place, total in zip(places, (total for row in totals for total in row)):
        store(b, total.get(), place, dtype)
    b.ret_void()
