"""A product's call site: it describes the operands, emits the epilogue, and calls a shared library."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from cospan.backends.llvm.elementwise import emit_cast
from cospan.backends.llvm.products.driver import library_name
from cospan.backends.llvm.products.job import DEEP, FEW_ROWS, Job, Kernel, work_dtype
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Closure, Index, Int
from cospan.backends.llvm.runtime.instructions import Condition
from cospan.backends.llvm.runtime.ir import I1, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.types.blocks import BlockFormat
from cospan.types.tensors import DType, f32, f64

# epilogue(batch indices, row, column, value, count) stores `value`, a vector of finished elements of one row.
# It sees each element once. Where `count` is not None, only that many lanes are real.
Epilogue = Callable[[tuple[Index, ...], Index, Index, ir.Value, "Index | None"], object]

_THIN, _FEW_TERMS = 16, 8
_MOST_COPIED = 2048


class Matrix(NamedTuple):
    """Matrices in memory, with strides in elements. A right operand's `dtype` may be a narrower float."""

    pointer: ir.Value
    row_stride: Index
    column_stride: Index
    batch_strides: Sequence[Index] = ()
    dtype: DType | None = None

    def transposed(self) -> Matrix:
        return Matrix(self.pointer, self.column_stride, self.row_stride, self.batch_strides, self.dtype)

    def at(self, b: Builder, dtype: DType, indices: Sequence[Index]) -> Matrix:
        """One matrix of the batch."""
        pointer = address(b, self.pointer, dtype, self.batch_offset(indices))
        return Matrix(pointer, self.row_stride, self.column_stride, dtype=dtype)

    def batch_offset(self, indices: Sequence[Index]) -> Index:
        return sum(index * stride for index, stride in zip(indices, self.batch_strides))


class Packed(NamedTuple):
    """The result of `pack_weights`, and the dtype of the array that was packed."""

    pointer: ir.Value
    dtype: DType


def unravel(flat: Index, sizes: Sequence[Index]) -> tuple[Index, ...]:
    indices = []
    for size in reversed(sizes[1:]):
        indices.append(flat % size)
        flat = flat // size
    return (flat, *reversed(indices)) if sizes else ()


def _storing(b: Builder, out: Matrix, dtype: DType) -> Epilogue:
    def epilogue(
        batch: Sequence[Index], row: Index, column: Index, value: ir.Value, count: Index | None
    ) -> None:
        offset = out.batch_offset(batch) + row * out.row_stride + column * out.column_stride
        store(b, value, address(b, out.pointer, dtype, offset), dtype, count, out.column_stride)

    return epilogue


def _finisher(
    b: Builder, kernel: Kernel, epilogue: Epilogue, batch: Sequence[Index], n: Index | None, lanes: int
) -> Closure:
    """The columns `n` are given if every block starts on a whole panel."""
    work = kernel.work
    with b.closure("finish", [I64] * 5 + [PTR, I64]) as closure:
        flat, first_row, rows, first_column, columns, sums, stride = closure.args
        indices = unravel(flat, batch)
        with b.loop(0, rows) as row:

            def vector(column: Index, count: Index | None) -> None:
                # Rows of sums are padded to whole panels.
                readable = None if kernel.width % lanes == 0 else count
                value = load(b, address(b, sums, work, row * stride + column), work, lanes, readable)
                value = emit_cast(b, value, work, kernel.dtype)
                epilogue(indices, first_row + row, first_column + column, value, count)

            if isinstance(n, int) and kernel.width % lanes == 0:
                # The only partial vector is the row's last, of known length.
                whole = columns - columns % lanes
                if n >= lanes:
                    with b.loop(0, whole, lanes) as column:
                        vector(column, None)
                if n % lanes:
                    with b.if_then(whole < columns):
                        vector(whole, n % lanes)
            else:
                b.vector_loop(0, columns, lanes, vector)
    return closure


def _streamable_layout(left: Matrix, right: Matrix | Packed) -> str | None:
    if isinstance(right, Packed):
        return "packed"
    if right.column_stride == 1:
        return "rows"
    return "columns" if right.row_stride == 1 and left.column_stride == 1 else None


def _is_thin(b: Builder, kernel: Kernel, job: Job) -> Condition:
    m, n, k = job.m, job.n, job.k
    if m == 1 and isinstance(n, Int):
        return False  # One row streams well enough not to wait for another library.
    if job.right_column_stride == 1:
        cases = [[n <= kernel.lanes], [k <= _FEW_TERMS], [m <= _THIN, n <= _THIN, k >= DEEP]]
    else:
        cases = [[n <= kernel.lanes, k <= _MOST_COPIED, m >= _THIN]]
    possible = [[test for test in case if not isinstance(test, bool)] for case in cases if False not in case]
    return bool(possible) and (
        not all(possible) or reduce(b.or_, (reduce(b.and_, case) for case in possible))
    )


def emit_matmul(
    b: Builder,
    dtype: DType,
    left: Matrix,
    right: Matrix | Packed,
    out: Matrix | Epilogue,
    *,
    m: Index,
    n: Index,
    k: Index,
    batch: Sequence[Index] = (),
    threads: Index | None = None,
    lanes: int | None = None,
    format: BlockFormat | None = None,
) -> None:
    """Emits `left[..., m, k] @ right[..., k, n]`, on at most `threads` threads.

    What is written must not overlap either operand. An epilogue is given vectors of `lanes` elements.
    With a `format`, the right operand is bytes, whose blocks run along its axis of stride 1, and the left
    one's rows are contiguous.
    """
    if 0 in (m, n, *batch):
        return
    call = partial(_emit_call, b, dtype, k=k, batch=batch, threads=threads, lanes=lanes, format=format)
    if not (isinstance(right, Matrix) and isinstance(out, Matrix) and right.dtype in (None, dtype)):
        call(left, right, out, m=m, n=n)
    elif n == 1:
        # A matrix times a column is a row times a matrix, which streams.
        call(right.transposed(), left.transposed(), out.transposed(), m=1, n=m)
    elif isinstance(n, Int) and m != 1 and not batch:
        row, result = (Matrix(each.pointer, 0, 1) for each in (right, out))
        is_column = reduce(
            b.and_, (b.icmp("==", b.i64(size), I64(1)) for size in (n, right.row_stride, out.row_stride))
        )
        streamed, plain = b.if_else(is_column)
        with streamed:
            call(row, left.transposed(), result, m=1, n=m)
        with plain:
            call(left, right, out, m=m, n=n)
    else:
        call(left, right, out, m=m, n=n)


def _emit_call(
    b: Builder,
    dtype: DType,
    left: Matrix,
    right: Matrix | Packed,
    out: Matrix | Epilogue,
    *,
    m: Index,
    n: Index,
    k: Index,
    batch: Sequence[Index],
    threads: Index | None,
    lanes: int | None,
    format: BlockFormat | None,
) -> None:
    kernel = Kernel(b.target, dtype, right.dtype or dtype, format)
    assert format or work_dtype(kernel.stored) == kernel.work, "the right operand must widen to the sums"
    matrix = right if isinstance(right, Matrix) else Matrix(right.pointer, 0, 0)
    epilogue = _storing(b, out, dtype) if isinstance(out, Matrix) else out
    layout = _streamable_layout(left, right)
    may_be_dots = layout == "columns" and not (isinstance(m, int) and m > FEW_ROWS[layout])
    finish = _finisher(
        b, kernel, epilogue, batch, None if may_be_dots else n, lanes or kernel.lanes * min(kernel.vectors, 2)
    )

    locate = PTR.zero, PTR.zero
    if batch:
        with b.closure("locate", [I64, PTR]) as closure:
            indices, pair = unravel(closure.args[0], batch), closure.args[1]
            b.store(left.at(b, dtype, indices).pointer, pair)
            b.store(matrix.at(b, kernel.stored, indices).pointer, b.offset(pair, 8))
        locate = closure.function, closure.environment
    batches: Index = 1
    for size in batch:
        batches = batches * size
    strides = left.row_stride, left.column_stride, matrix.row_stride, matrix.column_stride
    callbacks = *locate, finish.function, finish.environment
    threads = b.thread_count() if threads is None else threads
    result = (
        (out.pointer, out.row_stride) if isinstance(out, Matrix) and out.column_stride == 1 else (PTR.zero, 0)
    )
    job = Job(left.pointer, matrix.pointer, *callbacks, *result, *strides, m, n, k, batches, threads)

    def library(method: str, layout: str) -> ir.Value:
        name = library_name(kernel, method, layout)
        return b.unit.declare(name, VOID, [PTR], library=name)

    tiled_layout = "packed" if layout == "packed" else "strided"
    few = 1 if format or layout is None else FEW_ROWS[layout]
    if format and layout:
        tiled_layout = layout
        layout = None if layout == "rows" else layout
    is_plain = dtype in (f32, f64) and kernel.stored == dtype and not batch and isinstance(right, Matrix)
    choices = [
        (is_plain and _is_thin(b, kernel, job), "thin", "strided"),
        (layout is not None and m <= few, "paired" if m in (2, 4) else "streamed", layout or ""),
    ]

    def chosen(choices: Sequence[tuple[Condition, str, str]]) -> ir.Value:
        """Only the libraries that may be called are named, and so compiled."""
        if not choices:
            return library("tiled", tiled_layout)
        (test, *name), *rest = choices
        if isinstance(test, bool):
            return library(*name) if test else chosen(rest)
        return b.select(test, library(*name), chosen(rest))

    elements = batches * m * n
    with b.if_then(elements > 0 if isinstance(elements, Int) else I1(1)):
        b.call_with(chosen(choices), job.write(b))
