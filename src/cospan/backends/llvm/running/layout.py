"""A plan's sizes, tiles and memory for one set of dims, in exact integers, so that nothing overflows."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

from cospan.backends.llvm.lowering.scope import UNLIMITED
from cospan.backends.llvm.scheduling.kernels import Kernel, choose_tiles, tile_extent
from cospan.backends.llvm.scheduling.plan import Plan
from cospan.support.errors import CheckError, CospanError
from cospan.types.claims import without_zero_divisors
from cospan.types.dims import Size, as_poly, as_size, substitute, symbols
from cospan.types.ranges import largest

_MAX_WORK = 2**62


class Tiling(NamedTuple):
    workers: int
    tiles: list[int]
    scratch: list[int]
    """Bytes for one worker."""
    work: int


class Layout(NamedTuple):
    slots: list[int]
    tilings: list[Tiling]
    work: int


def value_of(size: Size, sizes: Mapping[str, int]) -> int:
    try:
        value = substitute(size, sizes)
    except CheckError:  # It is divided by zero, in a branch that is not taken.
        value = substitute(as_size(without_zero_divisors(as_poly(size))), sizes)
    if not isinstance(value, int):
        raise CospanError(f"the arguments do not determine the size {value}")
    return value


class Layouts:
    """Evaluates a plan. Each part is remembered by the dims that it depends on: when decoding, few change."""

    def __init__(self, plan: Plan) -> None:
        self._limits = plan.lowered.limits
        self._launches = Counter(launch.kernel for launch in plan.launches)
        self._slots = [[largest(size, self._limits) for size in slot.sizes] for slot in plan.slots]
        self._kernels = [self._prepared(kernel) for kernel in plan.kernels]

    def _prepared(self, kernel: Kernel) -> tuple[list[str], Callable[..., Tiling]]:
        own = {str(tile_extent(axis)) for axis in range(len(kernel.outer))}
        sizes = [
            largest(size, self._limits)
            for size in (kernel.work, kernel.row, kernel.block, *kernel.outer, *kernel.scratch)
        ]
        names = sorted({str(symbol) for size in sizes for symbol in symbols(size)} - own)
        return names, lru_cache(maxsize=64)(partial(_tiling, kernel, sizes, names))

    def at(self, sizes: Mapping[str, int], threads: int) -> Layout:
        tilings = [tiling(threads, *(sizes[name] for name in names)) for names, tiling in self._kernels]
        slots = [max(0, *(value_of(size, sizes) for size in slot)) for slot in self._slots]
        if max(slots, default=0) >= UNLIMITED // 2 and UNLIMITED in self._limits.values():
            cause = "no memory can be set aside for an array whose size depends on a count with no bound"
            raise MemoryError(f"{cause}: loop over range(len(x)), and break at that count")
        return Layout(
            slots, tilings, sum(tilings[kernel].work * count for kernel, count in self._launches.items())
        )


def _tiling(
    kernel: Kernel, sizes: Sequence[Size], names: Sequence[str], threads: int, *values: int
) -> Tiling:
    known = dict(zip(names, values, strict=True))
    count = 3 + len(kernel.outer)
    work, row, block, *extents = (max(0, value_of(size, known)) for size in sizes[:count])
    if max(work, math.prod(extents)) > _MAX_WORK:
        raise MemoryError(f"a tensor of this program would take about {work:.3g} operations to compute")
    workers, tiles = choose_tiles(kernel, extents, work, row, block, threads)
    known |= {str(tile_extent(axis)): tile for axis, tile in enumerate(tiles)}
    return Tiling(workers, tiles, [max(0, value_of(size, known)) for size in sizes[count:]], work)
