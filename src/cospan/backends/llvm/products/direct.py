"""Products whose right operand is small and of a known size, written out where they are used.

With the sizes known, the tile fits the operands, and there is nothing to plan, pack or call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cospan.backends.llvm.products.calls import Epilogue, Matrix, Packed, unravel
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.panels import read_panel_row, transposed
from cospan.backends.llvm.products.tiles import multiply_add
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.tensors import DType

_TALLEST = 8
_FEW_ROWS = 2
"""Up to this many are quicker one at a time than in a tile."""


class _Panels(NamedTuple):
    """The right operand, in runs of columns as wide as a tile."""

    vectors: int
    start: Callable[[Index], Index]
    """Where the panel for a column starts. The last may overlap the one before, so as to be whole."""
    row: Callable[[Index, Index], list[ir.Value]]
    """The vectors of the panel that starts at a column, at a depth."""


def emit_direct(
    b: Builder,
    dtype: DType,
    left: Matrix,
    right: Matrix | Packed,
    epilogue: Epilogue,
    *,
    m: Index,
    n: int,
    k: int,
    batch: tuple[Index, ...],
) -> None:
    """Emits `left[..., m, k] @ right[..., k, n]` in f32 or f64, on this thread."""
    kernel = Kernel(b.target, dtype, right.dtype or dtype)
    batches: Index = 1
    for size in batch:
        batches = batches * size
    is_copied = isinstance(right, Matrix) and right.column_stride != 1
    with (
        b.loop(0, b.pick(b.equal(m, 0), 0, batches)) as flat,
        b.borrowed_stack(k * n * kernel.size if is_copied else 0) as spare,
    ):
        indices = unravel(flat, batch)
        if isinstance(right, Packed):
            panels = _packed_panels(b, kernel, right.pointer, n, k)
        else:
            matrix = right.at(b, kernel.stored, indices)
            panels = _panels_in_rows(
                b, kernel, _copied(b, kernel, matrix, spare, n, k) if is_copied else matrix, n
            )

        def finish(row: Index, column: Index, value: ir.Value, count: Index | None) -> None:
            epilogue(indices, row, column, value, count)

        _Product(b, kernel, left.at(b, dtype, indices), panels, m, n, k).emit(finish)


def _packed_panels(b: Builder, kernel: Kernel, pointer: ir.Value, n: int, k: int) -> _Panels:
    vectors, stored = min(kernel.vectors, -(-n // kernel.lanes)), kernel.stored

    def row(column: Index, p: Index) -> list[ir.Value]:
        place = address(b, pointer, stored, column * k + p * kernel.width)
        return read_panel_row(b, kernel, place, stored, vectors)[:vectors]

    return _Panels(vectors, lambda column: column, row)


def _panels_in_rows(b: Builder, kernel: Kernel, right: Matrix, n: int) -> _Panels:
    lanes, stored = kernel.lanes, right.dtype or kernel.dtype
    across = -(-n // lanes)
    vectors = -(-across // -(-across // kernel.vectors))
    # As a value of the IR, the count gives one masked load rather than several narrow ones.
    counts = [Int(b, b.i64(n - v * lanes)) if n < (v + 1) * lanes else None for v in range(vectors)]

    def row(column: Index, p: Index) -> list[ir.Value]:
        place = address(b, right.pointer, stored, column + p * right.row_stride)
        return [
            kernel.read(b, address(b, place, stored, v * lanes), stored, lanes, count)
            for v, count in enumerate(counts)
        ]

    return _Panels(vectors, lambda column: b.least(column, max(n - vectors * lanes, 0)), row)


def _copied(b: Builder, kernel: Kernel, right: Matrix, copy: ir.Value, n: int, k: int) -> Matrix:
    """The right operand with contiguous rows."""
    work, stored, lanes = kernel.work, kernel.stored, kernel.lanes
    side = min(lanes, 16 // kernel.size)

    def read(p: Index, column: Index, count: int | None) -> ir.Value:
        offset = p * right.row_stride + column * right.column_stride
        return kernel.read(b, address(b, right.pointer, stored, offset), stored, count)

    if right.row_stride == 1 and k >= side and n >= lanes:
        with b.loop(0, n, lanes) as across, b.loop(0, k, side) as down:
            column, p = b.least(across, n - lanes), b.least(down, k - side)
            for i, vector in enumerate(
                transposed(b, [read(p, column + lane, side) for lane in range(lanes)])
            ):
                store(b, vector, address(b, copy, work, (p + i) * n + column), work)
    else:
        with b.loop(0, n) as column, b.loop(0, k) as p:
            store(b, read(p, column, None), address(b, copy, work, p * n + column), work)
    return Matrix(copy, n, 1, dtype=work)


def _height(kernel: Kernel, vectors: int, m: Index) -> int:
    tallest = min(_TALLEST, kernel.height * kernel.vectors // vectors)
    if not isinstance(m, int):
        return tallest
    # The last strip overlaps the one before, so take the height that repeats the fewest rows.
    heights = range(min(tallest, m), min(tallest // 2, m - 1), -1)
    return min(heights, key=lambda height: -m % height)


class _Product:
    def __init__(
        self, b: Builder, kernel: Kernel, left: Matrix, panels: _Panels, m: Index, n: int, k: int
    ) -> None:
        self.b, self.kernel, self.left, self.panels = b, kernel, left, panels
        self.m, self.n, self.k = m, n, k
        self.height, self.width = _height(kernel, panels.vectors, m), panels.vectors * kernel.lanes
        self.sums = b.stack((self.height + 1) * self.width * kernel.size)

    def emit(self, finish: Callable[[Index, Index, ir.Value, Index | None], None]) -> None:
        b, m, height = self.b, self.m, self.height
        with b.loop(0, m, height) as row, b.loop(0, self.n, self.width) as column:
            rows, first_column = b.least(height, m - row), self.panels.start(column)
            first_row = self._strip(row, rows, first_column)
            corner = (row - first_row) * self.width + (column - first_column)
            with b.loop(0, rows) as i:
                sums = address(b, self.sums, self.kernel.work, corner + i * self.width)
                self._finish_row(sums, column, lambda *part: finish(row + i, *part))

    def _strip(self, row: Index, rows: Index, column: Index) -> Index:
        """Computes sums that include these rows, and gives the row that they start at."""
        b, m, height = self.b, self.m, self.height
        first = b.least(row, m - height)
        if isinstance(m, int):
            self._tile(first, column, height, self.sums)
            return first
        singly = b.or_(b.index(rows) <= _FEW_ROWS, m < height)
        one_at_a_time, together = b.if_else(singly)
        with one_at_a_time, b.loop(0, rows) as i:
            self._tile(row + i, column, 1, address(b, self.sums, self.kernel.work, i * self.width))
        with together:
            self._tile(first, column, height, self.sums)
        return b.pick(singly, row, first)

    def _tile(self, row: Index, column: Index, height: int, sums: ir.Value) -> None:
        b, left, work, lanes = self.b, self.left, self.kernel.work, self.kernel.lanes
        zeros = constant(work, 0, lanes)
        with b.carrying(0, self.k, 1, [zeros] * (height * self.panels.vectors)) as (p, totals):
            ys = self.panels.row(column, p)
            top = address(b, left.pointer, work, row * left.row_stride + p * left.column_stride)
            for i in range(height):
                x = b.splat(load(b, address(b, top, work, i * left.row_stride), work), lanes)
                for v, y in enumerate(ys, i * len(ys)):
                    totals[v] = multiply_add(b, x, y, totals[v])
        for v, total in enumerate(totals):
            store(b, total, address(b, sums, work, v * lanes), work)

    def _finish_row(self, sums: ir.Value, column: Index, finish: Callable[..., None]) -> None:
        b, work, lanes = self.b, self.kernel.work, self.kernel.lanes
        lanes *= 2 if self.panels.vectors % 2 == 0 else 1
        columns, rest = b.least(self.width, self.n - column), self.n % lanes
        whole = columns - columns % lanes
        if self.n >= lanes:
            with b.loop(0, whole, lanes) as j:
                finish(column + j, load(b, address(b, sums, work, j), work, lanes), None)
        if rest:
            with b.if_then(b.index(whole) < columns):
                finish(column + whole, load(b, address(b, sums, work, whole), work, lanes), rest)
