"""Removes copies, by giving their two ends the same memory where their lives do not overlap.

Lowering is pure: `update_slice` copies and then writes, and a loop copies its results to its
carries. This is what makes those, and updates of state, happen in place.
"""

import math
from collections.abc import Sequence

from cospan.backends.llvm.steps import ExternalCall, Leaf, Stage, Step, leaves, rewritten
from cospan.backends.llvm.views import Buffer, View, is_whole

Life = list[tuple[float, float]]
"""The stretches of steps over which a buffer holds something that is needed."""


class Aliases:
    """Which buffers turned out to be the same memory."""

    def __init__(self) -> None:
        self._same: dict[Buffer, Buffer] = {}

    def root(self, buffer: Buffer) -> Buffer:
        while buffer in self._same:
            buffer = self._same[buffer]
        return buffer

    def resolved(self, view: View) -> View:
        return view._replace(buffer=self.root(view.buffer)) if view.buffer in self._same else view

    def elide_copies(self, steps: Sequence[Step], depth: int, targets: Sequence[Buffer]) -> None:
        """Looks at one scope, which writes each of its targets once, at its end."""
        uses: dict[Buffer, list[int]] = {}
        last_call = -1
        for position, step in enumerate(steps):
            for leaf in leaves([step]):
                last_call = position if isinstance(leaf, ExternalCall) else last_call
                for buffer in leaf.touched:
                    uses.setdefault(self.root(buffer), []).append(position)
        lives: dict[Buffer, Life] = {
            buffer: [(used[0], used[-1])]
            for buffer, used in uses.items()
            if buffer.role == "temporary" and buffer.depth == depth
        }
        for target in targets:
            if target in uses:
                *reads, write = uses[target]
                # An external call may raise, and the old state must then still be there.
                needed = max([*reads, last_call if target.role == "state" else -1])
                lives[target] = [(-math.inf, needed), (write, math.inf)]
        fixed = set(targets)
        for step in steps:
            ends = ends_of_copy(step)
            if ends is None:
                continue
            kept, dropped = map(self.root, ends)
            if dropped in fixed:
                kept, dropped = dropped, kept
            if kept is dropped or dropped in fixed or kept not in lives or dropped not in lives:
                continue
            if self._can_share(steps, kept, dropped, lives):
                self._same[dropped] = kept
                lives[kept] = _united(lives[kept] + lives.pop(dropped))

    def _can_share(
        self, steps: Sequence[Step], one: Buffer, other: Buffer, lives: dict[Buffer, Life]
    ) -> bool:
        for start, stop in lives[one]:
            for other_start, other_stop in lives[other]:
                first, last = max(start, other_start), min(stop, other_stop)
                if first > last:
                    continue
                hands_over = (stop == other_start or other_stop == start) and first == last
                if not (hands_over and self._is_elementwise(steps[int(first)], one, other)):
                    return False
        return True

    def _is_elementwise(self, step: Step, one: Buffer, other: Buffer) -> bool:
        """Whether the step reads each element of one buffer just before it writes it in the other."""
        if not isinstance(step, Stage) or step.sequential:
            return False
        views = [view for view in step.views if view.buffer and self.root(view.buffer) in (one, other)]
        return all(is_whole(view, step.shape) for view in views)

    def applied(self, steps: Sequence[Step]) -> list[Step]:
        """The steps on the buffers that remain, without the copies that now do nothing."""

        def change(block: list[Step]) -> list[Step]:
            result: list[Step] = []
            for step in block:
                if isinstance(step, Leaf) and any(buffer in self._same for buffer in step.touched):
                    step = step.mapped(self.resolved)
                    if (ends := ends_of_copy(step)) and ends[0] is ends[1]:
                        continue
                result.append(step)
            return result

        return rewritten(steps, change)


def ends_of_copy(step: Step) -> tuple[Buffer, Buffer] | None:
    """The source and the target, if the step copies one whole buffer to another."""
    if not isinstance(step, Stage) or [instruction.kind for instruction in step.code] != ["load", "store"]:
        return None
    source, target = step.views
    if source.buffer and target.buffer and is_whole(source, step.shape) and is_whole(target, step.shape):
        return source.buffer, target.buffer
    return None


def _united(stretches: Life) -> Life:
    result: Life = []
    for start, stop in sorted(stretches):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(stop, result[-1][1])
        else:
            result.append((start, stop))
    return result
