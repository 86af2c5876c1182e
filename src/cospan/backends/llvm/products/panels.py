"""The layout that tiles read fastest, and the copying of operands into it from any strides."""

from __future__ import annotations

from cospan.backends.llvm.elementwise import emit_cast
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.ir import I32, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.types.tensors import DType


def is_paired(dtype: DType) -> bool:
    """Packed bf16 pairs the columns of two vectors in 32-bit words, so a shift or a mask widens them."""
    return dtype.name == "bf16"


def read_panel_row(b: Builder, kernel: Kernel, row: ir.Value, dtype: DType, vectors: int) -> list[ir.Value]:
    lanes = kernel.lanes
    if not is_paired(dtype):
        return [kernel.read(b, address(b, row, dtype, v * lanes), dtype, lanes) for v in range(vectors)]
    values = []
    for v in range(0, vectors, 2):
        words = Lanes(b, b.load(address(b, row, dtype, v * lanes), ir.vector(I32, lanes), align=2))
        values += [(words << 16).as_float().value, (words & -0x10000).as_float().value]
    return values


def _prefetch_by_turns(
    b: Builder, origin: ir.Value, dtype: DType, first: Index, stride: Index, turn: Index, runs: int
) -> None:
    """Fetches from two of `runs` runs of memory, so that successive turns visit them all."""
    for half in (0, runs // 2):
        b.prefetch(address(b, origin, dtype, (first + half + turn % (runs // 2)) * stride))


def transposed(b: Builder, pieces: list[ir.Value]) -> list[ir.Value]:
    """Transposes 128-bit pieces into whole vectors, by the cheap shuffles that stay within 128 bits."""
    side, lanes = pieces[0].type.count, len(pieces)
    vectors = [b.joined(pieces[i::side]) for i in range(side)]
    weaves = [
        [i - i % side + start + i % side // 2 + i % 2 * lanes for i in range(lanes)]
        for start in (0, side // 2)
    ]
    for _ in range(side.bit_length() - 1):
        vectors = [b.shuffle(x, weave, y) for x, y in zip(vectors, vectors[side // 2 :]) for weave in weaves]
    return vectors


def define_pack_right(unit: Unit, kernel: Kernel, source: DType, packed: DType) -> ir.Function:
    """pack(from, step, column stride, depth, columns, to): whole panels, one after another, any padding."""
    b = unit.function("pack_right", VOID, [PTR, I64, I64, I64, I64, PTR])
    origin, step, column_stride, depth, columns, panels = b.args
    width, lanes = kernel.width, kernel.lanes

    def read(pointer: ir.Value, offset: Index, size: int | None, count: Index | None = None) -> ir.Value:
        return emit_cast(b, load(b, address(b, pointer, source, offset), source, size, count), source, packed)

    def top_of(column: Index) -> tuple[ir.Value, ir.Value]:
        """Where a column starts in the operand and in the panels. Padding repeats the last column."""
        within = column % width
        return (
            address(b, origin, source, b.least(column, columns - 1) * column_stride),
            address(b, panels, packed, (column - within) * depth + within),
        )

    with b.if_then(b.equal(column_stride, 1)):
        with b.loop(0, depth) as p:
            row, to = address(b, origin, source, p * step), address(b, panels, packed, p * width)

            def copy(column: Index, count: Index | None) -> None:
                if count is None:
                    b.prefetch(address(b, row, source, column + 8 * step))
                store(b, read(row, column, width, count), address(b, to, packed, column * depth), packed)

            b.vector_loop(0, columns, width, copy)
        b.ret_void()

    side = min(lanes, 16 // kernel.size)
    transposable = b.pick(b.equal(step, 1), depth - depth % side, 0)
    padded = ceil_div(columns, width) * width
    with b.loop(0, padded, lanes) as column:
        tops, to = [top_of(column + lane)[0] for lane in range(lanes)], top_of(column)[1]
        with b.loop(0, transposable, side) as p:
            here = address(b, origin, source, p)
            _prefetch_by_turns(b, here, source, column + lanes, column_stride, p // side, lanes)
            for i, vector in enumerate(transposed(b, [read(top, p, side) for top in tops])):
                store(b, vector, address(b, to, packed, (p + i) * width), packed)
    with b.if_then(transposable < depth), b.loop(0, padded) as column:
        top, to = top_of(column)
        with b.loop(transposable, depth) as p:
            store(b, read(top, p * step, None), address(b, to, packed, p * width), packed)
    b.ret_void()
    return b.function


def define_pack_left(unit: Unit, kernel: Kernel) -> ir.Function:
    """pack(from, row stride, step, rows, depth, to, its row stride): contiguous rows in the sums' dtype."""
    b = unit.function("pack_left", VOID, [PTR, I64, I64, I64, I64, PTR, I64])
    origin, row_stride, step, rows, depth, copy, copy_stride = b.args
    dtype, work, lanes = kernel.dtype, kernel.work, kernel.lanes
    side = min(lanes, 16 // kernel.size)
    whole = depth - depth % lanes
    transposable = b.pick(b.equal(row_stride, 1), rows - rows % side, 0)
    with b.loop(0, whole, lanes) as p, b.loop(0, transposable, side) as row:
        _prefetch_by_turns(b, address(b, origin, dtype, row), dtype, p + lanes, step, row // side, lanes)
        places = [address(b, origin, dtype, (p + lane) * step + row) for lane in range(lanes)]
        pieces = [kernel.read(b, place, dtype, side) for place in places]
        for i, vector in enumerate(transposed(b, pieces)):
            store(b, vector, address(b, copy, work, (row + i) * copy_stride + p), work)
    with b.loop(0, rows) as row:
        source, to = address(b, origin, dtype, row * row_stride), address(b, copy, work, row * copy_stride)
        done = b.pick(row < transposable, whole, 0)
        if dtype != work:
            with b.loop(done, b.pick(b.equal(step, 1), whole, 0), lanes) as p:
                store(
                    b,
                    kernel.read(b, address(b, source, dtype, p), dtype, lanes),
                    address(b, to, work, p),
                    work,
                )
            done = b.pick(b.equal(step, 1), whole, done)
        with b.loop(done, depth) as p:
            store(
                b, kernel.read(b, address(b, source, dtype, p * step), dtype), address(b, to, work, p), work
            )
    b.ret_void()
    return b.function
