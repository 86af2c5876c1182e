"""Tensors of unsigned integers that wrap at 8, 16, 32, 64 or 128 bits. The widest take two wires."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from cospan.ir.builder import Builder, Value
from cospan.ir.rules import Shape
from cospan.types.tensors import DType, i64, u8, u16, u32, u64

_UNSIGNED = {8: u8, 16: u16, 32: u32, 64: u64, 128: u64}
_HALF = 0xFFFFFFFF

MAX_NODES = 2_000_000
"""The most nodes that a program on words may have."""


def limb_dtypes(bits: int) -> tuple[DType, ...]:
    return (_UNSIGNED[bits],) * (2 if bits == 128 else 1)


def width_for(bits: int) -> int:
    """The narrowest word that has so many bits."""
    return next(width for width in _UNSIGNED if width >= bits)


class Word:
    """Its limbs are the wires, least significant first. Python ints are constants of the same width."""

    __slots__ = ("limbs",)

    def __init__(self, *limbs: Value) -> None:
        self.limbs = limbs

    @staticmethod
    def constant(builder: Builder, numbers: Any, bits: int) -> Word:
        """A Python int, or nested lists of them."""
        dtypes = limb_dtypes(bits)
        if isinstance(numbers, int):
            return Word(*(builder.scalar(numbers >> 64 * k, dtype) for k, dtype in enumerate(dtypes)))
        exact = np.array(numbers, object)
        parts = [
            ((exact >> 64 * k) % (1 << dtype.bits)).astype(dtype.numpy) for k, dtype in enumerate(dtypes)
        ]
        return Word(*map(builder.constant, parts))

    @staticmethod
    def of(value: Value, bits: int) -> Word:
        """Bools or integers, extended by their sign if they have one."""
        if bits <= 64:
            return Word(value.cast(_UNSIGNED[bits]))
        return Word(value.cast(u64)).resized(bits, signed=value.dtype.is_signed)

    @property
    def low(self) -> Value:
        return self.limbs[0]

    @property
    def high(self) -> Value:
        return self.limbs[-1]

    @property
    def bits(self) -> int:
        return self.low.dtype.bits * len(self.limbs)

    @property
    def shape(self) -> Shape:
        return self.low.shape

    def like(self, other: Word | int) -> Word:
        return other if isinstance(other, Word) else Word.constant(self.low.builder, other, self.bits)

    def map(self, function: Callable[..., Value], *others: Word | int) -> Word:
        """A function that treats every bit alike, such as a reshape or a choice."""
        return Word(*map(function, self.limbs, *(self.like(other).limbs for other in others)))

    def summed(self, function: Callable[..., Value], *others: Word) -> Word:
        """A function that adds up fewer than 2**32 elements into each result."""
        words = (self, *others)
        if self.bits < 128:
            return self.map(function, *others)
        bottom = function(*(word.low & _HALF for word in words))
        middle = function(*(word.low >> 32 for word in words)) + (bottom >> 32)
        return Word(middle << 32 | bottom & _HALF, function(*(word.high for word in words)) + (middle >> 32))

    def resized(self, bits: int, signed: bool = False) -> Word:
        """The low bits, or the same number in more. Only a word of 64 bits can be read as signed."""
        if bits == self.bits:
            return self
        if bits <= 64:
            return Word(self.low.cast(_UNSIGNED[bits]))
        low = self.low.cast(u64)
        return Word(low, _shift_signed(low, 63) if signed else low.like(0).broadcast(low.shape))

    def __add__(self, other: Word | int) -> Word:
        other = self.like(other)
        low = self.low + other.low
        if self.bits < 128:
            return Word(low)
        return Word(low, self.high + other.high + (low < self.low).cast(u64))

    def __sub__(self, other: Word | int) -> Word:
        other = self.like(other)
        low = self.low - other.low
        if self.bits < 128:
            return Word(low)
        return Word(low, self.high - other.high - (self.low < other.low).cast(u64))

    def __neg__(self) -> Word:
        return Word(-self.low) if self.bits < 128 else self.like(0) - self

    def __mul__(self, other: Word | int) -> Word:
        if isinstance(other, int) and other > 0 and other.bit_count() == 1:
            return self << other.bit_length() - 1
        other = self.like(other)
        low = self.low * other.low
        if self.bits < 128:
            return Word(low)
        carried = self.low.apply("multiply_high", other.low)
        return Word(low, carried + self.low * other.high + self.high * other.low)

    def __and__(self, other: Word | int) -> Word:
        return self.map(Value.__and__, other)

    def __xor__(self, other: Word | int) -> Word:
        return self.map(Value.__xor__, other)

    def _zeros(self) -> Value:
        return self.low.like(0).broadcast(self.shape)

    def __lshift__(self, count: int) -> Word:
        if count >= self.bits:
            return Word(*[self._zeros()] * len(self.limbs))
        if self.bits < 128 or not count:
            return self.map(lambda limb: limb << count)
        if count >= 64:
            return Word(self._zeros(), self.low << count - 64)
        return Word(self.low << count, self.high << count | self.low >> 64 - count)

    def __rshift__(self, count: int) -> Word:
        return self._shifted_down(count, Value.__rshift__, self._zeros)

    def shift_signed(self, count: int) -> Word:
        """Divides a two's complement number by a power of two, rounding down."""
        return self._shifted_down(count, _shift_signed, lambda: _shift_signed(self.high, 63))

    def _shifted_down(
        self, count: int, shift: Callable[[Value, int], Value], fill: Callable[[], Value]
    ) -> Word:
        if not count:
            return self
        if count >= self.bits:
            return Word(*[fill()] * len(self.limbs))
        if self.bits < 128:
            return Word(shift(self.low, count))
        if count >= 64:
            return Word(shift(self.high, count - 64), fill())
        return Word(self.low >> count | self.high << 64 - count, shift(self.high, count))

    def rounded(self, count: int) -> Word:
        """Divides a two's complement number by a power of two, to the nearest, with ties to even."""
        if not count:
            return self
        return (self + ((1 << count - 1) - 1) + (self >> count & 1)).shift_signed(count)

    def bit(self, position: int) -> Value:
        """One bit of each element, as a u8."""
        return (self.limbs[position // 64] >> position % 64).cast(u8) & 1

    def is_negative(self) -> Value:
        return self.high.bitcast(i64) < 0

    def less(self, other: Word | int) -> Value:
        """Compares two's complement numbers."""
        other = self.like(other)
        below = self.high.bitcast(i64) < other.high.bitcast(i64)
        if self.bits < 128:
            return below
        return below | self.high.apply("equal", other.high) & (self.low < other.low)

    def equal(self, other: Word | int) -> Value:
        first, *rest = self.map(lambda a, b: a.apply("equal", b), other).limbs
        return first & rest[0] if rest else first

    def sum(self, axes: Sequence[int], keepdims: bool = False) -> Word:
        return self.summed(lambda limb: limb.reduce("sum", axes, keepdims))


def _shift_signed(limb: Value, count: int) -> Value:
    return (limb.bitcast(i64) >> count).bitcast(u64)


def choose(condition: Value, if_true: Word, if_false: Word | int) -> Word:
    return if_true.map(condition.where, if_false)
