"""Parting an array around a pivot in place, a vector at a time and with no branch."""

from __future__ import annotations

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit
from cospan.backends.llvm.runtime.ir import I8, I32, I64, PTR
from cospan.backends.llvm.runtime.target import Target
from cospan.types.tensors import DType


def as_lanes(b: Builder, value: ir.Value, dtype: DType) -> Lanes:
    return Lanes(b, value, not dtype.is_unsigned)


def network_size(target: Target) -> int:
    """The most vectors that are sorted in registers."""
    return target.registers // 2


def _permutations(lanes: int, words: int) -> bytes:
    """For each mask, the places of its set lanes and then of the others. A lane has that many words."""
    orders = (sorted(range(lanes), key=lambda lane: not mask >> lane & 1) for mask in range(1 << lanes))
    return bytes(lane * words + word for order in orders for lane in order for word in range(words))


class _Ends:
    """The gap between the low elements and the high ones.

    A whole vector is stored at each end, and what does not belong there is overwritten later.
    """

    def __init__(self, b: Builder, dtype: DType, is_inclusive: bool) -> None:
        self.b, self.dtype, self.is_inclusive = b, dtype, is_inclusive
        self.lanes = b.target.lanes(dtype) if b.target.has("avx2") else None
        self.array, count, pivot = b.args
        self.pivot = as_lanes(b, b.splat(pivot, self.lanes), dtype)
        self.low, self.high = b.variable(0), b.variable(count)

    def load(self, array: ir.Value, position: Index) -> ir.Value:
        return memory.load(
            self.b, memory.address(self.b, array, self.dtype, position), self.dtype, self.lanes
        )

    def store(self, value: ir.Value, array: ir.Value, position: Index, count: Index | None = None) -> None:
        memory.store(self.b, value, memory.address(self.b, array, self.dtype, position), self.dtype, count)

    def place(self, value: ir.Value, count: Index | None = None) -> None:
        """Only the first `count` lanes are elements. The others pass for the last of the low ones."""
        b, lanes, x = self.b, self.lanes or 1, as_lanes(self.b, value, self.dtype)
        is_low = (x <= self.pivot if self.is_inclusive else x < self.pivot).value
        if count is not None:
            is_low = b.or_(is_low, b.not_(b.lane_mask(lanes, count)))
        mask = b.zext(b.bitcast(is_low, ir.integer(lanes)), I64)
        highs = lanes - b.index(b.intrinsic("llvm.ctpop", I64, [mask], [I64]))
        low, high = self.low.get(), self.high.get()
        if lanes > 8:  # A table would be too large.
            self.store(self._compressed(value, is_low), self.array, low)
            first = b.trunc(b.sub(b.shl(I64(1), b.i64(highs)), I64(1)), ir.integer(lanes))
            place = memory.address(b, self.array, self.dtype, high - highs)
            operands = [self._compressed(value, b.not_(is_low)), place, b.bitcast(first, is_low.type)]
            b.intrinsic("llvm.masked.store", ir.VOID, operands, [value.type, PTR])
        else:
            parted = self._permuted(value, b.index(mask)) if self.lanes else value
            self.store(parted, self.array, low)
            self.store(parted, self.array, high - lanes)
        self.low.set(low + (lanes if count is None else count) - highs)
        self.high.set(high - highs)

    def _compressed(self, value: ir.Value, mask: ir.Value) -> ir.Value:
        return self.b.intrinsic(
            "llvm.x86.avx512.mask.compress", value.type, [value, value, mask], [value.type]
        )

    def _permuted(self, value: ir.Value, mask: Index) -> ir.Value:
        b, lanes = self.b, value.type.count
        table = b.unit.once("permutations", lambda: b.unit.table(_permutations(lanes, 8 // lanes)))
        is_wide = b.target.vector_bytes == 64
        words, name = (
            ir.vector(I64 if is_wide else I32, 8),
            "avx512.permvar.di.512" if is_wide else "avx2.permd",
        )
        order = b.zext(b.load(b.offset(table, mask * 8), ir.vector(I8, 8)), words)
        return b.bitcast(b.intrinsic(f"llvm.x86.{name}", words, [b.bitcast(value, words), order]), value.type)


def define_partition(unit: Unit, dtype: DType, is_inclusive: bool) -> ir.Function:
    """`(array, count, pivot)` gives how many elements are low. There are more than a network takes.

    A batch from each end is set aside, which makes the room. Each further one comes from the end with less.
    """
    b = unit.function("partition", I64, [PTR, I64, memory.register_type(dtype)])
    ends, (array, count, _) = _Ends(b, dtype, is_inclusive), b.args
    lanes = ends.lanes or 1
    batch = network_size(unit.target) // 2 * lanes
    aside, odd = b.stack(3 * batch * memory.itemsize(dtype)), count % batch
    for at in range(0, 2 * batch, lanes):
        ends.store(ends.load(array, at), aside, at)
    for at in range(0, batch, lanes):
        ends.store(ends.load(array, count - batch + at), aside, odd + batch + at)
    left, right = b.variable(odd + batch), b.variable(count - batch)
    with b.repeat() as leave_unless:
        start, stop = left.get(), right.get()
        leave_unless(start < stop)
        is_left = start - ends.low.get() <= ends.high.get() - stop
        first = b.pick(is_left, start, stop - batch)
        left.set(b.pick(is_left, start + batch, start))
        right.set(b.pick(is_left, stop, stop - batch))
        for value in [ends.load(array, first + at) for at in range(0, batch, lanes)]:
            ends.place(value)
    # The odd lanes go first, so that the two stores of the last vector coincide.
    if ends.lanes:
        ends.place(ends.load(aside, 0), odd % lanes)
    with b.loop(odd % lanes, odd + 2 * batch, lanes) as at_rest:
        ends.place(ends.load(aside, at_rest))
    b.ret(ends.low.get())
    return b.function
