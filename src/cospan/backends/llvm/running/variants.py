"""Code for the short axes that a program with dims keeps seeing, since general loops do poorly on those.

Where stages fuse only over many rows, a variant also takes it that there are many.
"""

import math
import os
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence

from cospan.backends.llvm.running.layout import value_of
from cospan.backends.llvm.running.machine import Machine
from cospan.backends.llvm.scheduling.fusion import MANY_ROWS
from cospan.backends.llvm.scheduling.plan import Action, Choice, Inline, Loop
from cospan.backends.llvm.steps import Stage
from cospan.ir.program import Program, nodes_of, substituted
from cospan.support.caches import BoundedCache
from cospan.support.errors import CheckError
from cospan.types.dims import Dim, Size, symbols

SHORT = 256
TINY = 8
"""In a nest of loops, an axis or a count must be as short as this."""
_WORK_OF_A_LOOP, _WORK_OF_A_ROW, _WORK_OF_A_FACTOR = 100, 30, 6
LEAST_WORK = 2_000_000
"""A call that does less is not counted. The unit is that of a kernel's work."""
PATIENCE = 40_000_000
"""The work that is done in general code first, over three calls or more."""
_MOST_VARIANTS, _MOST_NODES, _REMEMBERED = 8, 500, 64

_Key = tuple[tuple[str, Size], ...]
"""For some dims, their value, or the same dim with a greater minimum."""


class Variants:
    """Calls are counted and never timed, so the same calls give the same bits in every run."""

    def __init__(
        self, program: Program, general: Machine, dims: Collection[str], build: Callable[[Program], Machine]
    ) -> None:
        self._program, self._general, self._build = program, general, build
        self._names = dims
        self._machines: dict[_Key, Machine] = {}
        self._work: BoundedCache[_Key, int] = BoundedCache(_REMEMBERED)
        # What only sets the number of tiles is left out, so one variant serves every batch.
        inner = {
            size
            for kernel in general.plan.kernels
            for stage in kernel.stages
            for size in stage.shape
            if not isinstance(size, int)
        }
        self._dims = sorted({str(symbol) for size in inner for symbol in symbols(size)})
        self._tiny: set[str] = set()
        self._nests = Counter[tuple[Size, ...]]()
        """The work of a round, by the counts of the loops around it."""
        self._note(general.plan.actions, ())
        self._columns: set[str] = set()
        """Those of products. With one, a product is a reduction, which other work fuses with."""
        for kernel in general.plan.kernels:
            self._note_product(kernel.stages[0])
            # Tiles may also cut the innermost axis, as of an image's colours. Each row starts a loop.
            is_innermost = kernel.row == 1 or kernel.stages[0].free == len(kernel.outer)
            if len(kernel.outer) > 1 and is_innermost and str(kernel.outer[-1]) in dims:
                self._tiny.add(str(kernel.outer[-1]))
                if all(str(symbol) in dims for size in kernel.outer for symbol in symbols(size)):
                    self._nests[tuple(kernel.outer[:-1])] += _WORK_OF_A_ROW
        self._long: dict[str, Size] = {
            str(dim): Dim(str(dim), MANY_ROWS, dim.max)
            for dim in sorted(general.plan.doubts, key=str)
            if str(dim) in dims and (dim.min or 0) < MANY_ROWS <= (MANY_ROWS if dim.max is None else dim.max)
        }

    def _note(self, actions: Sequence[Action], counts: tuple[Size, ...]) -> None:
        """No kernel counts the stages that are written out in loops."""
        for action in actions:
            if isinstance(action, Choice):
                self._note([*action.if_true, *action.if_false], counts)
            elif isinstance(action, Loop):
                self._tiny.update([str(action.times)] if action.is_nest and counts else ())
                times = 1 if action.times is None else action.times
                is_known = all(str(symbol) in self._names for symbol in symbols(times))
                self._note(action.body, (*counts, times if is_known else 1))
            elif isinstance(action, Inline):
                for stage in action.stages:
                    self._tiny.update(map(str, stage.shape))
                    self._nests[counts] += len(stage.code) + _WORK_OF_A_LOOP * len(stage.shape)

    def _note_product(self, stage: Stage) -> None:
        """However few its columns, a general product spends a vector on each factor from the left."""
        if stage.product and all(
            str(symbol) in self._names for size in stage.shape for symbol in symbols(size)
        ):
            *rows, columns, depth = stage.shape
            self._columns.add(str(columns))
            self._nests[tuple(rows) or (depth,)] += _WORK_OF_A_ROW
            self._nests[(*rows, depth)] += _WORK_OF_A_FACTOR

    def _key(self, sizes: Mapping[str, int]) -> _Key:
        long = {name: dim for name, dim in self._long.items() if sizes.get(name, 0) >= MANY_ROWS}
        short = {name: sizes[name] for name in self._dims if 1 < sizes.get(name, 0) <= SHORT}
        tiny = {name: sizes[name] for name in sorted(self._tiny) if 1 < sizes.get(name, 0) <= TINY}
        single = {name: 1 for name in sorted(self._columns) if sizes.get(name) == 1}
        return tuple((long | short | tiny | single).items())

    def machine_for(self, sizes: Mapping[str, int]) -> Machine:
        key = self._key(sizes)
        if self._is_open(key) and self._work.get(key, 0) >= PATIENCE:
            try:
                self._machines[key] = self._build(substituted(self._program, dict(key)))
            except CheckError:  # A size is divided by zero, in a branch that is not taken.
                self._machines[key] = self._general
        return self._machines.get(key, self._general)

    def _is_open(self, key: _Key) -> bool:
        return bool(key) and key not in self._machines and len(self._machines) < _MOST_VARIANTS

    def count(self, sizes: Mapping[str, int], work: int) -> bool:
        """Notes a call, and says whether later ones like it have to be noted too."""
        for counts, each in self._nests.items():
            work += each * math.prod(max(value_of(count, sizes), 0) for count in counts)
        if work < LEAST_WORK or not self._is_open(key := self._key(sizes)):
            return False
        self._work[key] = self._work.get(key, 0) + min(work, PATIENCE // 2)
        return True


def can_vary(program: Program) -> bool:
    """Parameters would have to be kept for a second compilation, and a large program would take too long."""
    if program.signature.params or os.environ.get("COSPAN_SPECIALISE") == "off":
        return False
    return sum(1 for _ in nodes_of(program)) <= _MOST_NODES
