"""A stage that starts with a matrix product."""

from __future__ import annotations

from cospan.backends.llvm.emitting.points import Nest, Point
from cospan.backends.llvm.lowering.matrices import are_dots
from cospan.backends.llvm.products.calls import Matrix, Packed, emit_matmul
from cospan.backends.llvm.products.direct import emit_direct
from cospan.backends.llvm.products.dots import emit_dots
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Index
from cospan.backends.llvm.scheduling.kernels import is_direct
from cospan.backends.llvm.views import View
from cospan.types.blocks import FORMATS


def emit_product(nest: Nest, threads: Index) -> None:
    """The rest of the stage's code becomes the product's epilogue, and runs on its registers."""
    stage = nest.stage
    product, *rest = stage.code
    left, right = product.views
    columns, depth = stage.free, stage.free + 1
    rows = max((axis for axis in range(columns) if right.strides[axis] == 0), default=None)
    batch = [axis for axis in range(columns) if axis != rows]
    is_dots = rows is not None and is_direct(stage) and are_dots(stage.shape, left, right)

    def matrix(view: View, down: int | None, across: int) -> Matrix:
        strides = nest.strides[view]
        return Matrix(
            nest.starts[view],
            0 if down is None else strides[down],
            strides[across],
            tuple(strides[axis] for axis in batch),
            dtype=view.dtype,
        )

    def epilogue(
        positions: tuple[Index, ...], row: Index, column: Index, value: ir.Value, count: Index | None
    ) -> None:
        at = (
            dict(zip(batch, positions, strict=True))
            | {columns: column}
            | ({} if rows is None else {rows: row})
        )
        Point(nest, at, rows if is_dots else columns, value.type.count, count, {0: value}).compute()

    b, (n, k) = nest.b, stage.shape[-2:]
    operands = (
        matrix(left, rows, depth),
        Packed(nest.starts[right], right.dtype)
        if product.kind == "packed_product"
        else matrix(right, depth, columns),
    )
    m, sizes = 1 if rows is None else nest.extents[rows], tuple(nest.extents[axis] for axis in batch)
    if isinstance(n, int) and isinstance(k, int) and is_direct(stage):
        if is_dots and isinstance(operands[1], Matrix):
            emit_dots(b, product.dtype, operands[0], operands[1], epilogue, m=m, n=n, k=k, batch=sizes)
        else:
            emit_direct(b, product.dtype, *operands, epilogue, m=m, n=n, k=k, batch=sizes)
        return
    is_plain = len(rest) == 1 and rest[0].views[0].strides[columns] == 1
    emit_matmul(
        b,
        product.dtype,
        *operands,
        matrix(rest[0].views[0], rows, columns) if is_plain else epilogue,
        m=m,
        n=nest.extents[columns],
        k=nest.extents[depth],
        batch=sizes,
        threads=b.least(threads, b.thread_count()),
        format=FORMATS.get(product.value.decode()),
    )
