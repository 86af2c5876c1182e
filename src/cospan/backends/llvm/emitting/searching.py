"""Binary search with no branch, in every lane at once, so that the waits for memory overlap."""

from __future__ import annotations

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir, memory
from cospan.backends.llvm.runtime.builder import Builder, Index, lanes_of, shaped
from cospan.backends.llvm.runtime.ir import I64
from cospan.types.tensors import DType


def emit_search(
    b: Builder, table: ir.Value, dtype: DType, length: Index, wanted: ir.Value, takes_equals: bool
) -> ir.Value:
    """How many entries of a sorted table come before each value. NaN is last."""
    lanes = lanes_of(wanted)
    value, start = Lanes(b, wanted, dtype.is_signed or dtype.is_float), b.variable(shaped(I64, lanes)(0))

    left = b.variable(length)
    with b.repeat() as leave_unless:
        count, here = left.get(), start.get()
        leave_unless(count > 0)
        step = (count + 1) // 2
        middle = memory.address(b, table, dtype, step - 1)
        if lanes:
            entry = Lanes(b, memory.gather(b, middle, dtype, here), value.signed)
        else:
            entry = Lanes(
                b, memory.load(b, memory.address(b, middle, dtype, b.index(here)), dtype), value.signed
            )
        passes = entry <= value if takes_equals else entry < value
        if dtype.is_float:
            passes |= value.is_nan() if takes_equals else value.is_nan() & ~entry.is_nan()
        start.set(b.select(passes.value, b.add(here, b.splat(b.i64(step), lanes)), here))
        left.set(count // 2)
    found: ir.Value = start.get()
    return found
