"""What lowering and the kernels agree on: how a window moves, which method suits it, and the tile."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from cospan.backends.llvm.products.job import Kernel
from cospan.backends.llvm.runtime.target import Target
from cospan.types.tensors import DType

S = TypeVar("S")
"""A `Size` while lowering, and an `Index` while emitting."""

MOST_TAPS, MOST_TAPS_OF_A_GRADIENT = 1024, 400
"""For each tap, a kernel has some pointers on the stack, and that of the filters' gradient a tile of sums."""
TALLEST = 8
_SMALL_FILTERS = 128 << 10
FEWEST_SQUARES = _FEWEST_CHANNELS = 32


@dataclass(frozen=True)
class Axis(Generic[S]):
    """Tap `t` of window `i` reads position `i * stride + t * dilation - before`, or else zero."""

    taps: int
    stride: int
    dilation: int
    before: S
    length: S
    windows: S

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1


@dataclass(frozen=True)
class Window(Generic[S]):
    """Windows over a contiguous `[batch, *lengths, pitch]`. Each is a row of a product's left operand.

    At each tap, group `g` reads `run` elements from `g * run` on, and it has `filters` columns.
    """

    batch: S
    pitch: int
    run: int
    groups: int
    filters: int
    axes: tuple[Axis[S], ...]

    @property
    def taps(self) -> int:
        return math.prod(axis.taps for axis in self.axes)

    @property
    def is_depthwise(self) -> bool:
        """Or nearly: a vector of channels holds whole groups, and gives the same channels of the result."""
        return self.run == self.filters and (self.run == 1 or (self.run in (2, 4, 8) and self.groups > 1))

    @property
    def is_pointwise(self) -> bool:
        plain = (
            (axis.taps, axis.stride, axis.before, axis.length) == (1, 1, 0, axis.windows)
            for axis in self.axes
        )
        return all(plain)

    def has_small_filters(self, dtype: DType) -> bool:
        """Whether they stay in cache, so that a block need not have many rows to repay reading them."""
        return self.groups * self.taps * self.run * self.filters * dtype.bits // 8 <= _SMALL_FILTERS

    @property
    def suits_winograd(self) -> bool:
        """With few squares of 2x2 results, reading larger filters costs more than they save."""
        sizes = [self.batch, *(axis.windows for axis in self.axes)]
        batch, *lengths = known = _known(sizes) or [0]
        is_few = len(known) == len(sizes) and batch * math.prod(-(-n // 2) for n in lengths) < FEWEST_SQUARES
        is_plain = [(axis.taps, axis.stride, axis.dilation) for axis in self.axes] == [(3, 1, 1)] * 2
        return (
            is_plain and self.groups == 1 and min(self.run, self.filters) >= _FEWEST_CHANNELS and not is_few
        )

    def numbers(self) -> Iterator[S | int]:
        yield from (self.batch, self.pitch, self.run, self.groups, self.filters)
        for axis in self.axes:
            yield from (axis.taps, axis.stride, axis.dilation, axis.before, axis.length, axis.windows)

    @staticmethod
    def of(numbers: Iterable[S]) -> Window[S]:
        """The inverse of `numbers`."""
        batch, *rest = numbers
        pitch, run, groups, filters = _known(rest[:4])
        axes = []
        for start in range(4, len(rest), 6):
            taps, stride, dilation = _known(rest[start : start + 3])
            axes.append(Axis(taps, stride, dilation, *rest[start + 3 : start + 6]))
        return Window(batch, pitch, run, groups, filters, tuple(axes))


def _known(numbers: Iterable[object]) -> list[int]:
    return [number for number in numbers if isinstance(number, int)]


class Tile(NamedTuple):
    """A block of sums that fits the registers. Filters are packed in panels of its width."""

    target: Target
    dtype: DType
    height: int
    vectors: int

    @property
    def lanes(self) -> int:
        return self.target.lanes(self.dtype)

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    @property
    def size(self) -> int:
        return self.dtype.bits // 8


def tile_for(target: Target, dtype: DType, filters: int) -> Tile:
    """The widest of the tiles that leave about the fewest lanes idle."""
    kernel = Kernel(target, dtype, dtype)
    across = -(-filters // kernel.lanes)

    loads = 2 if target.vector_bytes == 64 else 1.1

    def cost(vectors: int) -> float:  # Narrow tiles load more for each product.
        return -(-across // vectors) * (max(vectors, loads + vectors / 4) + 0.1)

    vectors = min(range(kernel.vectors, 0, -1), key=cost)
    return Tile(target, dtype, min(TALLEST, kernel.height * kernel.vectors // vectors), vectors)
