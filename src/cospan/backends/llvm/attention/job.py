"""What a call site and the attention libraries agree on."""

from __future__ import annotations

import math
from typing import NamedTuple

from cospan.backends.llvm.elementwise.exponentials import exp
from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int
from cospan.backends.llvm.runtime.ir import I64, PTR
from cospan.backends.llvm.runtime.memory import address, constant, load, store

NEVER, WHEN_HIDDEN, WHEN_NAN = range(3)
"""When the weights of a row are zeros, where a plain softmax gives NaN."""

WEIGHTLESS = {32: -110.0, 64: -750.0}
"""The exponential of less is 0."""
LIFT = {32: 2.0**64, 64: 2.0**512}
"""Weights are this much larger until they are summed, since subnormal ones are ten times as slow."""


class Head(NamedTuple):
    """The dtypes, with that of keys and values as `stored`, and the features of a key and of a value."""

    kernel: Kernel
    key_size: int
    value_size: int

    def library(self, method: str) -> str:
        target, dtype, stored, _ = self.kernel
        return (
            f"attention/{target.name}/{dtype.name}/{stored.name}/{self.key_size}/{self.value_size}/{method}"
        )

    def pieces(self, size: int) -> list[tuple[int, int | None]]:
        """So many features in vectors: the first of each, and their count where it is not full."""
        lanes = self.kernel.lanes
        return [(first, size - first if size - first < lanes else None) for first in range(0, size, lanes)]


class Job(NamedTuple):
    """Rows are numbered throughout, and each run of `rows` has the same keys. Strides are in elements.

    `locate(environment, row, out)` writes the addresses of its query, keys, values and result.
    `adjust(environment, row, rows, key, keys, scores)` turns products into scores, in place.
    `is_hidden(environment, row, rows, key, keys, out)` clears a word unless all are -inf. It may be null.
    """

    locate: ir.Value
    locate_environment: ir.Value
    adjust: ir.Value
    adjust_environment: ir.Value
    is_hidden: ir.Value
    is_hidden_environment: ir.Value
    runs: Index
    rows: Index
    keys: Index
    query_stride: Index
    key_stride: Index
    value_stride: Index
    result_stride: Index
    zeros: Index
    threads: Index

    def addresses(self, b: Builder, row: Index) -> list[ir.Value]:
        found = b.slot(ir.array(PTR, 4))
        b.call_with(self.locate, self.locate_environment, row, found)
        return [b.load(b.offset(found, 8 * word), PTR) for word in range(4)]


PARAMETERS = [PTR] * 6 + [I64] * 9


def shift_for(peak: Lanes) -> Lanes:
    """What to take from scores before `exp`. While all are -inf, they weigh nothing."""
    return peak.equals(float("-inf")).choose(0, peak)


def weight(gap: Lanes, unit: Lanes) -> Lanes:
    return exp((gap < WEIGHTLESS[gap.bits]).choose(-math.inf, gap), times=unit)


def headroom(b: Builder, head: Head, keys: Index) -> Lanes:
    """A power of two for the weights, so that they add up to at most 1 and finite values cannot overflow."""
    kernel = head.kernel
    bits = 64 - Int(b, b.intrinsic("llvm.ctlz", I64, [b.i64(keys), ir.I1(0)], [I64]))
    power = b.convert("uitofp", b.shl(I64(1), bits), constant(kernel.dtype, 1).type)
    return Lanes(b, b.splat(b.binary("fdiv", constant(kernel.dtype, 1), power), kernel.lanes))


def emit_zero_weights(b: Builder, head: Head, job: Job, row: Index, total: Lanes) -> None:
    """Writes a row again if its weights are to be zeros. Those give NaN with a value that is not finite."""
    dtype, stored, lanes = head.kernel.dtype, head.kernel.stored, head.kernel.lanes
    is_hidden = b.and_(total.equals(0).value, b.or_(job.zeros > NEVER, b.equal(job.keys, 0)))
    with b.if_then(
        b.or_(is_hidden, b.and_(total.is_nan().value, b.equal(job.zeros, WHEN_NAN))), likely=False
    ):
        *_, values, result = job.addresses(b, row)

        def vector(first: Index, count: Index | None) -> None:
            sums = b.variable(constant(dtype, 0, lanes))
            with b.loop(0, job.keys) as key:
                value = load(
                    b, address(b, values, stored, key * job.value_stride + first), stored, lanes, count
                )
                sums.set(Lanes(b, value).times_plus(0, Lanes(b, sums.get())).value)
            store(b, sums.get(), address(b, result, dtype, first), dtype, count)

        b.vector_loop(0, head.value_size, lanes, vector)
