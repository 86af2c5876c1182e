"""What a call site and the product libraries agree on: the kernel's shape, and the record of one product."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Any, NamedTuple

from cospan.backends.llvm.elementwise import emit_cast
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int, ceil_div
from cospan.backends.llvm.runtime.halves import is_half
from cospan.backends.llvm.runtime.ir import I64, PTR
from cospan.backends.llvm.runtime.memory import address, itemsize, load
from cospan.backends.llvm.runtime.target import Target
from cospan.types.blocks import BlockFormat
from cospan.types.tensors import DType, f32, i16

# The most rows for which streaming the right operand once a row beats tiling it, by its layout.
FEW_ROWS = {"packed": 1, "rows": 3, "columns": 4}
DEEP = 4096
"""From this depth on, threads share out the sums of a small result."""


def work_dtype(dtype: DType) -> DType:
    """The dtype of the sums. Bools count in f32, which never wraps to zero; bytes have no vector product."""
    if dtype.is_bool or is_half(dtype):
        return f32
    return i16 if dtype.bits == 8 else dtype


class Kernel(NamedTuple):
    """A product of `dtype` whose right operand is kept as `stored`, and the tile that suits the target."""

    target: Target
    dtype: DType
    stored: DType
    format: BlockFormat | None = None
    """That of a quantised right operand, which is stored as bytes."""

    @property
    def work(self) -> DType:
        return work_dtype(self.dtype)

    @property
    def size(self) -> int:
        return itemsize(self.work)

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.work)

    @property
    def splits_words(self) -> bool:
        """64-bit integers are multiplied in 32-bit halves, which takes two registers for each sum."""
        return not self.work.is_float and self.work.bits == 64

    @property
    def vectors(self) -> int:
        return self.target.registers // (16 if self.splits_words else 8)

    @property
    def width(self) -> int:
        """The columns of a tile, and so of a panel: a column block whose rows follow one another."""
        return self.vectors * self.lanes

    @property
    def height(self) -> int:
        """The rows of a tile. Without a fused multiply-add, or on Arm, operands take more registers."""
        return 6 if self.target.is_x86 and self.target.has_fma and not self.splits_words else 4

    def read(
        self,
        b: Builder,
        pointer: ir.Value,
        dtype: DType,
        lanes: int | None = None,
        count: Index | None = None,
    ) -> ir.Value:
        return emit_cast(b, load(b, pointer, dtype, lanes, count), dtype, self.work)


@dataclass(frozen=True)
class Job:
    """One batched product. Strides are in elements.

    `locate(its environment, batch, out)` writes the two operands' addresses, and is null without batches.
    `finish(its environment, batch, row, rows, column, columns, sums, their row stride)` takes finished sums.
    If it would only copy them, `result` may say where to, and is otherwise null.
    """

    left: ir.Value
    right: ir.Value
    locate: ir.Value
    locate_environment: ir.Value
    finish: ir.Value
    finish_environment: ir.Value
    result: ir.Value
    result_stride: Index
    left_row_stride: Index
    left_step: Index
    right_step: Index
    right_column_stride: Index
    m: Index
    n: Index
    k: Index
    batches: Index
    threads: Index

    def write(self, b: Builder) -> ir.Value:
        fields = dataclasses.fields(self)
        record = b.slot(ir.array(I64, len(fields)))
        for position, field in enumerate(fields):
            b.store(b.i64(getattr(self, field.name)), b.offset(record, 8 * position))
        return record

    @staticmethod
    def read(b: Builder, record: ir.Value) -> Job:
        def read_field(position: int, is_index: bool) -> Any:
            value = b.load(b.offset(record, 8 * position), I64 if is_index else PTR)
            return Int(b, value) if is_index else value

        return Job(*(read_field(i, field.type == "Index") for i, field in enumerate(dataclasses.fields(Job))))

    def operands(self, b: Builder, batch: Index) -> tuple[ir.Value, ir.Value]:
        pair = b.slot(ir.array(PTR, 2))
        b.store(self.left, pair)
        b.store(self.right, b.offset(pair, 8))
        with b.if_then(b.icmp("!=", self.locate, PTR.zero)):
            b.call_with(self.locate, self.locate_environment, batch, pair)
        return b.load(pair, PTR), b.load(b.offset(pair, 8), PTR)

    def deeper(self, b: Builder, kernel: Kernel, first: Index, depth: Index) -> Job:
        """Some of the terms of each sum."""
        left = address(b, self.left, kernel.dtype, first * self.left_step)
        right = address(b, self.right, kernel.stored, first * self.right_step)
        return dataclasses.replace(self, left=left, right=right, k=depth)

    def team(self, b: Builder, cost: Index, worth_a_thread: int) -> Index:
        return b.most(1, b.least(self.threads, self.batches * cost // worth_a_thread))


def part(b: Builder, total: Index, unit: Index, parts: Index, which: Index) -> tuple[Index, Index]:
    """The start and length of one of `parts` nearly equal runs of whole units, cut off at `total`."""
    units = ceil_div(total, unit)
    start = units * which // parts * unit
    return start, b.least(units * (which + 1) // parts * unit, total) - start
