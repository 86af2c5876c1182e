"""The innermost loop of a product: a tile of sums that stays in registers."""

from __future__ import annotations

from typing import NamedTuple

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.panels import read_panel_row
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import I1, I32, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.tensors import DType

_UNROLL = 4


def multiply_add(b: Builder, x: ir.Value, y: ir.Value, total: ir.Value) -> ir.Value:
    left = Lanes(b, x)
    if left.is_float:
        return left.times_plus(Lanes(b, y), Lanes(b, total)).value
    return b.add(b.mul(x, y), total)


class _Sum:
    """A vector of running sums of products."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        self.b = b
        self.sums = b.variable(constant(kernel.work, 0, kernel.lanes))

    def add_product(self, x: ir.Value, y: ir.Value) -> None:
        self.sums.set(multiply_add(self.b, x, y, self.sums.get()))

    def total(self) -> ir.Value:
        sums: ir.Value = self.sums.get()
        return sums


class _SplitSum(_Sum):
    """Sums of 64-bit products. The cross terms matter only modulo 2^32, so one 32-bit product makes both."""

    def __init__(self, b: Builder, kernel: Kernel) -> None:
        super().__init__(b, kernel)
        self.halves = ir.vector(I32, 2 * kernel.lanes)
        self.cross = b.variable(self.halves.zero)

    def add_product(self, x: ir.Value, y: ir.Value) -> None:
        b = self.b
        super().add_product(*((Lanes(b, operand) & 0xFFFFFFFF).value for operand in (x, y)))
        swapped = b.shuffle(b.bitcast(y, self.halves), [lane ^ 1 for lane in range(self.halves.count)])
        self.cross.set(multiply_add(b, b.bitcast(x, self.halves), swapped, self.cross.get()))

    def total(self) -> ir.Value:
        low = Lanes(self.b, self.sums.get())
        cross = Lanes(self.b, self.b.bitcast(self.cross.get(), low.value.type))
        return (low + (cross << 32) + (cross & -(1 << 32))).value


class Runs(NamedTuple):
    """Memory that tiles take turns to fetch: an address, and so many runs of bytes a stride apart."""

    start: Index
    runs: Index
    length: Index
    stride: Index

    def share(self, b: Builder, depth: Index, turn: Index) -> list[Index]:
        """A tile's last arguments: its first line, the end of that run, and the runs' length and stride."""
        lines, line = ceil_div(self.length, CACHE_LINE) + 1, turn * (depth // _UNROLL)
        run, length = self.start + line // lines * self.stride, lines * CACHE_LINE
        busy = run + line % lines * CACHE_LINE, run + length, length, self.stride
        idle = self.start, self.start, 0, 0
        return [b.pick(line < self.runs * lines, *pair) for pair in zip(busy, idle)]


def define_tile(
    unit: Unit, kernel: Kernel, panel_dtype: DType, height: int, vectors: int, fetches_runs: bool = False
) -> ir.Function:
    """Multiplies up to `height` rows by one panel, into `sums` or onto them. It always writes a whole tile.

    As it goes it fetches memory from `ahead` on, which is how the next block arrives during this one.
    Where that block is not packed, the tile `fetches_runs` of it too.
    """
    b = unit.function(
        "tile", VOID, [PTR, I64, I64, I64, PTR, I64, I64, PTR, I64, I1, PTR, I64] + [I64] * 4 * fetches_runs
    )
    left, row_stride, step, rows, panel, panel_step, depth, sums, sums_stride, adds, ahead, pace, *runs = (
        b.args
    )
    work, lanes = kernel.work, kernel.lanes
    starts = [left] + [address(b, left, work, b.least(i, rows - 1) * row_stride) for i in range(1, height)]
    new_sum = _SplitSum if kernel.splits_words else _Sum
    tile = [[new_sum(b, kernel) for _ in range(vectors)] for _ in range(height)]

    def advance(p: Index, step: Index, panel_step: Index) -> None:
        row = read_panel_row(b, kernel, address(b, panel, panel_dtype, p * panel_step), panel_dtype, vectors)
        along = p * step
        for start, row_sums in zip(starts, tile):
            x = b.splat(load(b, address(b, start, work, along), work), lanes)
            for y, running in zip(row, row_sums):
                running.add_product(x, y)

    # The common tile is unrolled for the common strides, unless one fetch a turn would then skip lines.
    unrolled: Index = 0
    if (height, vectors) == (kernel.height, kernel.vectors) and work.is_float:
        is_dense = b.and_(b.equal(step, 1), b.equal(panel_step, kernel.width))
        unrolled = b.pick(b.and_(is_dense, pace <= CACHE_LINE // _UNROLL), depth - depth % _UNROLL, 0)
        cursor = [b.variable(each) for each in runs[:2]]
        with b.loop(0, unrolled, _UNROLL) as p:
            if runs:
                (at, end), (length, stride) = (each.get() for each in cursor), runs[2:]
                b.prefetch(b.convert("inttoptr", at, PTR), nearest=False)
                goes_on = at + CACHE_LINE < end
                cursor[1].set(end := b.pick(goes_on, end, end + stride))
                cursor[0].set(b.pick(goes_on, at + CACHE_LINE, end - length))
            b.prefetch(b.offset(ahead, p * pace), nearest=False)
            for i in range(_UNROLL):
                advance(p + i, 1, kernel.width)
    with b.loop(unrolled, depth) as p:
        b.prefetch(b.offset(ahead, p * pace), nearest=False)
        advance(p, step, panel_step)

    places = [
        address(b, sums, work, i * sums_stride + v * lanes) for i in range(height) for v in range(vectors)
    ]
    totals = [running.total() for row_sums in tile for running in row_sums]
    with b.if_then(adds):
        for place, total in zip(places, totals):
            store(b, (Lanes(b, total) + Lanes(b, load(b, place, work, lanes))).value, place, work)
        b.ret_void()
    for place, total in zip(places, totals):
        store(b, total, place, work)
    b.ret_void()
    return b.function
