"""Sizes and registers of the frame, as LLVM values."""

from __future__ import annotations

import operator
from collections.abc import Callable

from cospan.backends.llvm import frame
from cospan.backends.llvm.runtime import ir
from cospan.backends.llvm.runtime.builder import Builder, Index, Int
from cospan.backends.llvm.runtime.ir import I64, PTR
from cospan.types.dims import Size, fold

WORD = 8


def word_at(b: Builder, words: ir.Value, position: Index) -> Int:
    return Int(b, b.load(b.offset(words, position * WORD), I64))


def pointer_at(b: Builder, words: ir.Value, position: Index) -> ir.Value:
    return b.load(b.offset(words, position * WORD), PTR)


def set_word(b: Builder, words: ir.Value, position: Index, value: int | ir.Value) -> None:
    b.store(b.i64(value), b.offset(words, position * WORD))


def call_python(
    b: Builder, registers: ir.Value, name: str, result: ir.Type, *args: int | ir.Value
) -> ir.Value:
    """Calls a function of Python's C interface."""
    table = pointer_at(b, registers, frame.PYTHON)
    return b.call_with(pointer_at(b, table, frame.PYTHON_FUNCTIONS.index(name)), *args, result=result)


def emit_size(b: Builder, size: Size, symbol: Callable[[str], Index]) -> Index:
    if isinstance(size, int):
        return size

    def floor_divide(dividend: Index, divisor: Index) -> Index:
        if isinstance(divisor, int) and divisor > 0 and divisor & (divisor - 1) == 0:
            return Int(b, b.binary("ashr", b.i64(dividend), I64(divisor.bit_length() - 1)))
        # A divisor of 0 was refused on entry, unless this code is never reached. It must not trap.
        safe = b.pick(b.equal(divisor, 0), 1, divisor)
        truncated = Int(b, b.binary("sdiv", b.i64(dividend), b.i64(safe)))
        rest = dividend - truncated * safe
        rounded_up = b.and_(b.not_(b.equal(rest, 0)), Int(b, b.xor(b.i64(rest), b.i64(safe))) < 0)
        return b.pick(rounded_up, truncated - 1, truncated)

    value: Index = fold(
        size,
        const=lambda number: number,
        symbol=lambda dim: symbol(str(dim)),
        add=operator.add,
        mul=operator.mul,
        floordiv=floor_divide,
        mod=lambda dividend, divisor: dividend - floor_divide(dividend, divisor) * divisor,
        min=b.least,
        max=b.most,
    )
    return value
