"""Many short rows times a few columns. Vectors run along the rows, and one tree of shuffles totals many."""

from __future__ import annotations

from cospan.backends.llvm.products.calls import Epilogue, Matrix, unravel
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.memory import address, constant, itemsize, load
from cospan.types.tensors import DType

_FETCHED_AHEAD = 2048


def _totals(b: Builder, sums: list[ir.Value]) -> ir.Value:
    """A vector with the total of each of as many vectors as it has lanes."""
    lanes, run = len(sums), 1
    while len(sums) > 1:
        picks = [lane if lane // run % 2 == 0 else lanes + lane - run for lane in range(lanes)]
        others = [pick + run for pick in picks]
        sums = [
            b.fadd(b.shuffle(x, picks, y), b.shuffle(x, others, y)) for x, y in zip(sums[::2], sums[1::2])
        ]
        run *= 2
    return sums[0]


def emit_dots(
    b: Builder,
    dtype: DType,
    left: Matrix,
    right: Matrix,
    epilogue: Epilogue,
    *,
    m: Index,
    n: int,
    k: int,
    batch: tuple[Index, ...],
) -> None:
    """Both operands are contiguous along `k`. The epilogue's vectors run down a column."""
    lanes = min(b.target.lanes(dtype), 1 << (k - 1).bit_length())
    batches: Index = 1
    for size in batch:
        batches = batches * size

    def read(start: ir.Value) -> list[ir.Value]:
        # As a value of the IR, a count gives one masked load rather than several narrow ones.
        counts = {p: b.index(b.i64(k - p)) if k - p < lanes else None for p in range(0, k, lanes)}
        return [load(b, address(b, start, dtype, p), dtype, lanes, count) for p, count in counts.items()]

    with b.loop(0, batches) as flat:
        indices = unravel(flat, batch)
        rows, columns = left.at(b, dtype, indices), right.at(b, dtype, indices)

        def vector(first: Index, count: Index | None) -> None:
            top = address(b, rows.pointer, dtype, first * rows.row_stride)
            for line in range(0, lanes * k * itemsize(dtype), CACHE_LINE) if count is None else ():
                b.prefetch(b.offset(top, _FETCHED_AHEAD + line))
            with b.loop(0, n) as column:
                ys, sums = read(address(b, columns.pointer, dtype, column * columns.column_stride)), []
                for row in range(lanes):
                    total, own = constant(dtype, 0, lanes), row if count is None else b.least(row, count - 1)
                    for x, y in zip(read(address(b, top, dtype, own * rows.row_stride)), ys):
                        total = multiply_add(b, x, y, total)
                    sums.append(total)
                epilogue(indices, first, column, _totals(b, sums), count)

        b.vector_loop(0, m, lanes, vector)
