"""Products of a few rows with quantised weights, which pass from their blocks to the sums in registers.

A group's sum is `scale * (quants . x - zero * sum(x)) - minimum * sum(x)`, so each weight costs one product.
"""

from __future__ import annotations

from functools import reduce
from operator import add

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.blocks import Blocks, Rows, position_of
from cospan.backends.llvm.products.job import Job, Kernel, part
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit, ceil_div
from cospan.backends.llvm.runtime.ir import F32, I8, I16, I32, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, constant, load, store
from cospan.types.blocks import BlockFormat, bits_of
from cospan.types.tensors import f32

_MOST_COLUMNS = 1536
_WEIGHTS_WORTH_A_THREAD = 32 << 10
_CHAINS = 4
_DIGITS = 3
"""Bytes to a left element. Three keep 22 bits below the largest of its group, about as f32 sums do."""
_ROUNDER = 1.5 * 2**23
_DOT_PRODUCTS = {
    32: ("llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    64: ("llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
}
"""By the bytes of a vector: what adds neighbouring products of bytes, and of 16-bit integers."""


def _halves(x: Lanes) -> tuple[Lanes, Lanes]:
    half = x.value.type.count // 2
    return Lanes(x.b, x.b.shuffle(x.value, range(half))), Lanes(
        x.b, x.b.shuffle(x.value, range(half, 2 * half))
    )


def _total(x: Lanes) -> Lanes:
    while x.value.type.count > 1:
        x = add(*_halves(x))
    return x


class _InFloats:
    """A left row on the stack, with four bytes for each element and two numbers for each group."""

    def __init__(self, b: Builder, kernel: Kernel, format: BlockFormat, k: Index) -> None:
        self.b, self.lanes, self.format, self.k = b, kernel.lanes, format, k
        self.elements, self.sums, self.units = (b.stack(4 * n) for n in (k, *[k // format.group] * 2))

    def fill(self, row: ir.Value) -> None:
        b, format = self.b, self.format
        with b.loop(0, self.k, format.size) as p:
            for first in range(0, format.size, format.group):
                x = Lanes(b, load(b, address(b, row, f32, p + first), f32, format.group))
                number = (p + first) // format.group
                elements, total = self._prepared(x, first, number)
                b.store(elements, address(b, self.elements, f32, p + first), align=4)
                store(b, total.value, address(b, self.sums, f32, number), f32)

    def _prepared(self, x: Lanes, first: int, number: Index) -> tuple[ir.Value, Lanes]:
        """A group divided by the powers of two that its weights will have, and its sum."""
        exponents = [127 - position_of(self.format.quants, first + i) << 23 for i in range(self.format.group)]
        return (x * Lanes(self.b, ir.listed(I32, exponents)).as_float()).value, _total(x)

    def _splat(self, start: ir.Value, index: Index, element: ir.Type = F32) -> Lanes:
        return Lanes(
            self.b, self.b.splat(self.b.load(address(self.b, start, f32, index), element), self.lanes)
        )

    def add_block(self, blocks: Blocks, number: Index, total: Lanes) -> Lanes:
        format, groups = self.format, self.format.size // self.format.group
        elements = address(self.b, self.elements, f32, number * format.size)
        sums, units = (address(self.b, start, f32, number * groups) for start in (self.sums, self.units))
        for group in range(groups):
            dot, own = self._dot(blocks, group, elements), self._splat(sums, group)
            dot = own.times_plus(-format.zero, dot) if format.zero else dot
            total = self._scaled(dot, units, group).times_plus(blocks.factor(format.scale, group), total)
            if format.minimum:
                total = (-blocks.factor(format.minimum, group)).times_plus(
                    self._scaled(own, units, group), total
                )
        return total

    def _scaled(self, value: Lanes, units: ir.Value, group: int) -> Lanes:
        return value

    def _dot(self, blocks: Blocks, group: int, elements: ir.Value) -> Lanes:
        chains: list[Lanes] = []
        for index in blocks.indices(group):
            quant, x = blocks.integer(self.format.quants, index), self._splat(elements, index)
            chains.append(quant * x if len(chains) < _CHAINS else quant.times_plus(x, chains.pop(0)))
        return reduce(add, chains)


class _InDigits(_InFloats):
    """Each group is integers times one unit. A vector multiplies four times as many bytes as floats."""

    def _prepared(self, x: Lanes, first: int, number: Index) -> tuple[ir.Value, Lanes]:
        """For each four elements, a word of their lowest digits, then a word of the next."""
        b, count = self.b, self.format.group
        peak = x.as_bits() & 0x7F800000
        while peak.value.type.count > 1:
            low, high = _halves(peak)
            peak = low.call("smax", high)
        power = peak.call("smax", 32 << 23).as_float()
        unit = power * 2.0 ** (3 - 8 * _DIGITS) + (power - power)  # NaN, unless all are finite.
        store(b, unit.value, address(b, self.units, f32, number), f32)
        rounded = x * Lanes(b, b.shuffle((unit.like(1) / unit).value, [0] * count)) + _ROUNDER
        # With 128 added to each byte and taken off again, all of them are signed digits.
        digits = (rounded.as_bits() + (0x808080 - 0x4B400000)) ^ 0x808080
        picks = [i - i % 16 + i % 4 * 4 + i % 16 // 4 for i in range(4 * count)]
        return b.shuffle(b.bitcast(digits.value, ir.vector(I8, 4 * count)), picks), _total(rounded - _ROUNDER)

    def _scaled(self, value: Lanes, units: ir.Value, group: int) -> Lanes:
        return value * self._splat(units, group)

    def _dot(self, blocks: Blocks, group: int, elements: ir.Value) -> Lanes:
        b, format, lanes = self.b, self.format, self.lanes
        of_bytes, of_pairs = _DOT_PRODUCTS[4 * lanes]
        pairs, firsts = ir.vector(I16, 2 * lanes), blocks.indices(group)[::4]
        together = 128 >> bits_of(format.quants)  # So many sums of two products fit in 16 bits.

        def products(first: int, digit: int) -> Lanes:
            words = blocks.quad(format.quants, first), self._splat(elements, first + digit, I32)
            operands = [b.bitcast(word.value, ir.vector(I8, 4 * lanes)) for word in words]
            return Lanes(b, b.intrinsic(of_bytes, pairs, operands))

        def of_digit(digit: int) -> Lanes:
            runs = (firsts[start : start + together] for start in range(0, len(firsts), together))
            narrow = (reduce(add, (products(first, digit) for first in run)).value for run in runs)
            weight, wide = pairs(256 ** (digit % 2)), ir.vector(I32, lanes)
            return reduce(add, (Lanes(b, b.intrinsic(of_pairs, wide, [sums, weight])) for sums in narrow))

        digits = [of_digit(digit) for digit in range(_DIGITS)]
        total = reduce(add, digits[:2]).convert("sitofp", F32)
        return digits[2].convert("sitofp", F32).times_plus(65536, total) if digits[2:] else total


def define_streamed_blocks(unit: Unit, name: str, kernel: Kernel, format: BlockFormat) -> None:
    """For contiguous left rows, and blocks that run down the columns."""
    b = unit.function(name, VOID, [PTR], export=True)
    job, lanes = Job.read(b, b.args[0]), kernel.lanes
    in_digits = kernel.target.vector_bytes in _DOT_PRODUCTS and bits_of(format.quants) < 8
    team = job.team(b, job.n * job.k, _WEIGHTS_WORTH_A_THREAD)
    across = ceil_div(ceil_div(job.n, _MOST_COLUMNS) * job.batches, team) * team
    across = b.least(ceil_div(across, job.batches), ceil_div(job.n, kernel.width))
    with b.parallel_for(job.batches * across, team) as (task, _):
        batch = task // across
        left, right = job.operands(b, batch)
        first, columns = part(b, job.n, kernel.width, across, task % across)
        results = b.stack(_MOST_COLUMNS * kernel.size)
        own = (_InDigits if in_digits else _InFloats)(b, kernel, format, job.k)
        with b.loop(0, job.m) as row:
            own.fill(address(b, left, f32, row * job.left_row_stride))
            with b.loop(0, columns, lanes) as column:
                rows = Rows.at(b, kernel, right, job.right_column_stride, first + column, job.n)
                total = b.variable(constant(f32, 0, lanes))
                with b.loop(0, job.k // format.size) as number:
                    total.set(own.add_block(rows.blocks(number), number, Lanes(b, total.get())).value)
                store(b, total.get(), address(b, results, f32, column), f32)
            region = row, 1, first, columns
            b.call_with(job.finish, job.finish_environment, batch, *region, results, _MOST_COLUMNS)
    b.ret_void()
