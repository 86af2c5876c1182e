"""A quantised right operand. Its blocks are read where they lie or from panels, and unpacked in registers.

A vector holds one weight from each of several stored rows, so that their scales are vectors too, and no sum
crosses lanes. A panel holds the same bytes as its rows, with those of each half or word side by side.
"""

from __future__ import annotations

from functools import cache, reduce
from operator import or_
from typing import NamedTuple

from cospan.backends.llvm.elementwise.lanes import Lanes
from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.products.panels import transposed
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Unit
from cospan.backends.llvm.runtime.halves import widen
from cospan.backends.llvm.runtime.instructions import CACHE_LINE
from cospan.backends.llvm.runtime.ir import F32, I8, I16, I32, I64, PTR, VOID
from cospan.backends.llvm.runtime.memory import address, load, store
from cospan.backends.llvm.runtime.target import Target
from cospan.types.blocks import BlockFormat, Factor, Field, Run, bits_of
from cospan.types.tensors import f16, f32

_PIECE = 16
"""The bytes that are read from a row at once."""
_FETCHED_AHEAD = 2048


def block_panel_width(target: Target) -> int:
    return 2 * target.lanes(f32)


def panel_runs(format: BlockFormat) -> list[tuple[int, int, int]]:
    """A block as runs of halves or of words: the first byte, the bytes of one, and their number."""
    halves = sorted(factor.half for factor in (format.scale, format.minimum) if factor)
    first = 2 * len(halves) if halves[0] == 0 else 0
    return [*((half, 2, 1) for half in halves), (first, 4, (format.nbytes - 2 * len(halves)) // 4)]


def _position_of(run: Run, index: int) -> int:
    """The power of two by which `Blocks.integer` is too large."""
    if bits_of(run) == 8:
        return 24
    position = 8 * (index % 4) + (run[0].place(index)[1] if len(run) == 1 else 0)
    return position if position + bits_of(run) < 32 else 0


class Blocks:
    """One block in each lane. What is asked for twice is read once."""

    def __init__(self, b: Builder, format: BlockFormat, starts: list[ir.Value]) -> None:
        self.b, self.format, self.starts = b, format, starts
        self._pieces, self._gathered = cache(self._read_pieces), cache(self._gather)
        self.quad = cache(self._join)

    def _read_pieces(self, offset: int) -> list[ir.Value]:
        b, words = self.b, ir.vector(I32, _PIECE // 4)
        return transposed(b, [b.load(b.offset(start, offset), words, align=1) for start in self.starts])

    def _gather(self, offset: int, element: ir.Type) -> ir.Value:
        b, single = self.b, ir.vector(element, 1)
        return b.joined([b.load(b.offset(start, offset), single, align=1) for start in self.starts])

    def _word(self, field: Field, byte: int) -> Lanes:
        """The four bytes of a field that include this one."""
        within = byte - field.start
        if field.nbytes % _PIECE:
            return Lanes(self.b, self._gathered(byte - within % 4, I32), signed=False)
        return Lanes(self.b, self._pieces(byte - within % _PIECE)[within % _PIECE // 4], signed=False)

    def _join(self, run: Run, first: int) -> Lanes:
        """Four unsigned integers, one in each byte."""
        parts, filled = [], 0
        for field in run:
            byte, shift = field.place(first)
            word = self._word(field, byte)
            if field.span == 1:  # Neighbouring bits, which a product spreads over the bytes.
                word = (word >> 8 * ((byte - field.start) % 4) + shift & 0xF) * (0x204081 << filled)
            else:
                word = word >> shift - filled if shift >= filled else word << filled - shift
            parts.append(word & ((1 << field.width) - 1 << filled) * 0x01010101)
            filled += field.width
        return reduce(or_, parts)

    def pair(self, number: int) -> ir.Value:
        """Two quants in the 16-bit halves of each lane. Of four weights come the even, then the odd ones."""
        run, first, odd = self.format.quants, number // 2 * 4, number % 2
        (byte, shift), bits = run[0].place(first), bits_of(run)
        word, shift = (self._word(run[0], byte), shift) if len(run) == 1 else (self.quad(run, first), 0)
        halves = Lanes(
            self.b, self.b.bitcast(word.value, ir.vector(I16, 2 * word.value.type.count)), bits == 8
        )
        if bits == 8:
            return ((halves if odd else halves << 8) >> 8).value
        return (halves >> 8 * odd + shift & (0xFF if len(run) > 1 else (1 << bits) - 1)).value

    def integer(self, run: Run, index: int) -> Lanes:
        """One integer as a float, times two to its `_position_of`."""
        b, (byte, shift), bits = self.b, run[0].place(index), bits_of(run)
        word, shift = (self._word(run[0], byte), shift) if len(run) == 1 else (self.quad(run, index & -4), 0)
        position = 8 * (index % 4) + shift
        if bits == 8:
            count = 4 * word.value.type.count
            picks = [i - 3 + index % 4 if i % 4 == 3 else count + i for i in range(count)]
            raw = b.bitcast(word.value, ir.vector(I8, count))
            word = Lanes(b, b.bitcast(b.shuffle(raw, picks, raw.type.zero), word.value.type))
        elif position == _position_of(run, index):
            word = word & (1 << bits) - 1 << position
        else:
            word = word >> position
        return word.convert("sitofp", F32)

    def factor(self, factor: Factor, group: int) -> Lanes:
        value = Lanes(self.b, widen(self.b, self._gathered(factor.half, I16), f16))
        for run in factor.runs:
            if group < run[0].length:
                return value * (self.integer(run, group) * 2.0 ** -_position_of(run, group))
            group -= run[0].length
        return value

    def indices(self, group: int) -> list[int]:
        """The weights of a group, with those that share a word together."""
        format = self.format
        own = range(group * format.group, (group + 1) * format.group)
        return sorted(own, key=lambda index: (format.quants[0].place(index)[0] - format.quants[0].start) // 4)

    def unpack(self, to: ir.Value, stride: int) -> None:
        """Writes a vector for each weight of the block. Only its last sum rounds, as in the definition."""
        b, format = self.b, self.format
        for group in range(format.size // format.group):
            scale = self.factor(format.scale, group)
            bias = -self.factor(format.minimum, group) if format.minimum else scale * -format.zero
            for index in self.indices(group):
                quant = self.integer(format.quants, index)
                weight = quant.times_plus(scale * 2.0 ** -_position_of(format.quants, index), bias)
                store(b, weight.value, address(b, to, f32, index * stride), f32)


class PanelBlocks(Blocks):
    """One of the two vectors of a panel's blocks."""

    def __init__(self, b: Builder, format: BlockFormat, start: ir.Value, vector: Index) -> None:
        super().__init__(b, format, [start])
        self.vector = vector

    def _gather(self, offset: int, element: ir.Type) -> ir.Value:
        b, lanes = self.b, self.b.target.lanes(f32)
        place = offset * block_panel_width(b.target) + self.vector * (lanes * element.bits // 8)
        return b.load(b.offset(self.starts[0], place), ir.vector(element, lanes), align=1)

    def _word(self, field: Field, byte: int) -> Lanes:
        return Lanes(self.b, self._gathered(byte - (byte - field.start) % 4, I32), signed=False)


class Rows(NamedTuple):
    """A stored row for each lane. Lanes past the last row repeat it."""

    b: Builder
    format: BlockFormat
    starts: list[ir.Value]
    row_bytes: Index

    @staticmethod
    def at(b: Builder, kernel: Kernel, origin: ir.Value, row_bytes: Index, first: Index, stop: Index) -> Rows:
        assert kernel.format
        rows = [b.least(first + lane, stop - 1) for lane in range(kernel.lanes)]
        return Rows(b, kernel.format, [b.offset(origin, row * row_bytes) for row in rows], row_bytes)

    def blocks(self, number: Index) -> Blocks:
        """Rows are too short for the processor to follow, so the next ones are fetched as one run."""
        b, lanes, along = self.b, len(self.starts), number * self.format.nbytes
        ahead = b.offset(self.starts[0], lanes * (self.row_bytes + along) + _FETCHED_AHEAD)
        for line in range(0, lanes * self.format.nbytes, CACHE_LINE):
            b.prefetch(b.offset(ahead, line))
        return Blocks(b, self.format, [b.offset(start, along) for start in self.starts])


def define_unpack_right(unit: Unit, kernel: Kernel) -> ir.Function:
    """unpack(blocks, bytes of a stored row, first row, depth, first column, columns, to): as `pack_right`.

    It is for blocks that run along the rows, as in a gradient, whose scales change with each term of a sum.
    """
    b = unit.function("unpack_right", VOID, [PTR] + [I64] * 5 + [PTR])
    origin, row_bytes, done, depth, first, columns, panels = b.args
    assert kernel.format
    size, width, lanes = kernel.format.size, kernel.width, kernel.lanes

    def place(p: Index, column: Index) -> ir.Value:
        return address(b, panels, f32, (column - column % width) * depth + p * width + column % width)

    spare = b.stack(size * lanes * kernel.size)
    with b.loop(0, depth, lanes) as p:
        rows = Rows.at(b, kernel, origin, row_bytes, done + p, done + depth)
        with b.loop(first - first % size, first + columns, size) as start:
            rows.blocks(start // size).unpack(spare, lanes)
            with b.loop(b.most(start, first), b.least(start + size, first + columns), lanes) as column:
                square = address(b, spare, f32, (column - start) * lanes)
                for top in range(0, lanes, 4):
                    pieces = [load(b, address(b, square, f32, i * lanes + top), f32, 4) for i in range(lanes)]
                    for i, vector in enumerate(transposed(b, pieces)):
                        store(b, vector, place(b.least(p + top + i, depth - 1), column - first), f32)
    b.ret_void()
    return b.function
