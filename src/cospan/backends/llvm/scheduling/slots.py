"""The memory plan: temporaries whose lives do not overlap share a slot."""

import heapq
import sys
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from cospan.backends.llvm.steps import Branch, Repeat, Step, Swap, inside, touched
from cospan.backends.llvm.views import Buffer
from cospan.types.dims import Size, symbols


@dataclass(eq=False)
class Slot:
    buffers: list[Buffer] = field(default_factory=list)
    sizes: set[Size] = field(default_factory=set)
    """The slot is as large as the largest of these, in bytes."""


class Lives:
    """The first and the last moment at which each temporary is needed."""

    def __init__(self) -> None:
        self.spans: dict[Buffer, tuple[int, int]] = {}
        self._now = 0

    def note(self, steps: Sequence[Step], ignored: Collection[Buffer], depth: int = 0) -> None:
        for step in steps:
            start = self._now = self._now + 1
            nested = isinstance(step, Repeat | Branch)
            if nested:
                self.note(inside(step), ignored, depth + 1)
            if isinstance(step, Swap):  # No other buffer may count on the size of their slots.
                self.spans.update(dict.fromkeys(step, (0, sys.maxsize)))
            # What a loop uses from outside must last for all of its rounds.
            for buffer in touched(step):
                if (
                    buffer.role == "temporary"
                    and buffer not in ignored
                    and (not nested or buffer.depth <= depth)
                ):
                    first, last = self.spans.get(buffer, (start, start))
                    self.spans[buffer] = min(start, first), max(last, self._now)


def share_slots(lives: Lives, share: bool) -> list[Slot]:
    slots: list[Slot] = []
    free: list[Slot] = []
    taken: list[tuple[int, int, Slot]] = []
    for number, (buffer, (start, stop)) in enumerate(sorted(lives.spans.items(), key=lambda item: item[1])):
        while share and taken and taken[0][0] < start:
            free.append(heapq.heappop(taken)[2])
        size = buffer.bytes
        slot = _best_fit(free, size)
        if slot is None:
            slot = Slot()
            slots.append(slot)
        else:
            free.remove(slot)
        slot.buffers.append(buffer)
        slot.sizes.add(size)
        heapq.heappush(taken, (stop, number, slot))
    return slots


def _best_fit(free: Sequence[Slot], size: Size) -> Slot | None:
    """The slot freed last, which is the warmest, among those of this size; else one of a like size."""
    recent = free[:-65:-1]
    exact = next((slot for slot in recent if size in slot.sizes), None)
    return exact or next((slot for slot in recent if _is_like(size, next(iter(slot.sizes)))), None)


def _is_like(size: Size, other: Size) -> bool:
    if isinstance(size, int) and isinstance(other, int):
        return size <= 8 * other and other <= 8 * size
    return symbols(size) == symbols(other)
