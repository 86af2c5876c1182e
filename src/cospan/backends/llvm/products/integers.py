"""A group of a left row as 16-bit integers times one unit, and its dot product with quantised weights.

Its sum is `scale * unit * (quants . x - zero * sum(x)) - minimum * unit * sum(x)`. The integer part is exact.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index
from cospan.backends.llvm.runtime.ir import F32, I16, I32
from cospan.types.blocks import BlockFormat
from cospan.types.tensors import f32

_ROUNDER = 1.5 * 2**23
_ADDS_PAIRS = {16: "sse2.pmadd.wd", 32: "avx2.pmadd.wd", 64: "avx512.pmaddw.d.512"}


class Dot:
    """In each 32-bit lane, a running sum of the products of two pairs of 16-bit integers."""

    def __init__(self, b: Builder, start: ir.Value | None) -> None:
        self.b, self.start = b, start
        self.sums = start if b.target.is_x86 else None

    def begun(self) -> ir.Value:
        """The running sums, even before any term."""
        lanes = self.b.target.lanes(f32)
        return self.sums or ir.vector(I32, lanes if self.b.target.is_x86 else 2 * lanes).zero

    def add(self, x: ir.Value, y: ir.Value) -> None:
        b, target, lanes = self.b, self.b.target, x.type.count // 2
        words = ir.vector(I32, lanes)
        if self.sums is not None and (target.has("avx512vnni") or target.has("avxvnni")):
            # Nothing saturates, but LLVM would split the plain form in two.
            self.sums = b.intrinsic(f"llvm.x86.avx512.vpdpwssds.{32 * lanes}", words, [self.sums, x, y])
            return
        if target.is_x86:
            term = b.intrinsic(f"llvm.x86.{_ADDS_PAIRS[4 * lanes]}", words, [x, y])
        else:  # Widening multiply-adds keep the two of a pair apart.
            term = b.mul(*(b.convert("sext", each, ir.vector(I32, 2 * lanes)) for each in (x, y)))
        self.sums = term if self.sums is None else b.add(self.sums, term)

    def total(self) -> Lanes:
        b, sums = self.b, self.sums
        assert sums is not None
        if b.target.is_x86:
            return Lanes(b, sums)
        total = b.add(*(b.shuffle(sums, range(first, sums.type.count, 2)) for first in (0, 1)))
        return Lanes(b, b.add(total, self.start) if self.start else total)


def _folded(x: Lanes, operation: str) -> Lanes:
    while (half := x.value.type.count // 2) > 0:
        low, high = (Lanes(x.b, x.b.shuffle(x.value, range(first, first + half))) for first in (0, half))
        x = low + high if operation == "add" else low.call(operation, high)
    return x


class Group(NamedTuple):
    """A group of a left row in memory: its integers, its unit, `-zero * sum` and `-unit * sum`."""

    b: Builder
    format: BlockFormat
    start: ir.Value

    @staticmethod
    def nbytes(format: BlockFormat) -> int:
        return 2 * format.group + 16

    def after(self, count: Index) -> Group:
        return self._replace(start=self.b.offset(self.start, count * self.nbytes(self.format)))

    def _word(self, number: Index) -> ir.Value:
        return self.b.offset(self.start, 4 * number)

    def _splat(self, number: Index, element: ir.Type) -> ir.Value:
        return self.b.splat(self.b.load(self._word(number), element), self.b.target.lanes(f32))

    def write(self, x: Lanes) -> None:
        b, format, count = self.b, self.format, self.format.group
        peak = _folded(x.as_bits() & 0x7F800000, "smax").call("smax", 15 << 23)
        unit = peak.as_float() * 2.0**-14 + (peak.as_float() - peak.as_float())  # NaN, unless all are finite.
        inverse = Lanes(b, b.shuffle((-peak + ((268 << 23) - (1 << 32))).as_float().value, [0] * count))
        integers = (x.times_plus(inverse, _ROUNDER).as_bits() - 0x4B400000).call("smin", 32767)
        # `Blocks.pair` joins the weights that are two apart.
        order = [first + i for first in range(0, count, 4) for i in (0, 2, 1, 3)]
        b.store(b.shuffle(integers.convert("trunc", I16).value, order), self.start, align=4)
        b.store(unit.value, self._word(count // 2), align=4)
        if format.zero:
            b.store((_folded(integers, "add") * -format.zero).value, self._word(count // 2 + 1), align=4)
        if format.minimum:
            total = _folded(integers, "add").convert("sitofp", F32) * -unit
            b.store(total.value, self._word(count // 2 + 2), align=4)

    def dot(self) -> Dot:
        return Dot(self.b, self._splat(self.format.group // 2 + 1, I32) if self.format.zero else None)

    def pair(self, number: Index) -> ir.Value:
        words = self._splat(number, I32)
        return self.b.bitcast(words, ir.vector(I16, 2 * words.type.count))

    def added(self, total: Lanes, dot: Lanes, factors: Sequence[Lanes]) -> Lanes:
        b, first = self.b, self.format.group // 2
        # The scale comes first, since the dot product times a large unit may overflow.
        total = (dot.convert("sitofp", F32) * factors[0]).times_plus(Lanes(b, self._splat(first, F32)), total)
        return factors[1].times_plus(Lanes(b, self._splat(first + 2, F32)), total) if factors[1:] else total
