"""All the parties in one process. Each has its own values, and sees of the others only their messages."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from cospan.dialects.secure.cost import Cost
from cospan.dialects.secure.messages import fresh_key
from cospan.dialects.secure.plan import Plan
from cospan.dialects.secure.running.script import Awaited, Context, Running
from cospan.dialects.secure.running.segments import Array
from cospan.support.progress import Bar, progress_bar
from cospan.types.dims import Size, substitute

Watcher = Callable[[str, str, Sequence[Array]], None]
"""Sees each message: its sender, its receiver and its arrays."""


class _Post:
    """Queues between the parties. A message's round is one more than that of the last its sender read.

    The parties keep step: they meet before a loop or a branch, and after each run of its body.
    """

    def __init__(self, watch: Watcher | None, bar: Bar) -> None:
        self.watch, self.bar = watch, bar
        self.queues: dict[tuple[str, str], deque[tuple[int, Sequence[Array]]]] = defaultdict(deque)
        self.clocks: dict[str, int] = defaultdict(int)
        self.met_at = 0
        self.sent: dict[tuple[str, str], int] = defaultdict(int)

    def send(self, sender: str, receiver: str, arrays: Sequence[Array]) -> None:
        if self.watch:
            self.watch(sender, receiver, [np.array(array) for array in arrays])
        count = sum(array.nbytes for array in arrays)
        self.sent[sender, receiver] += count
        self.bar.advance(count)
        self.queues[sender, receiver].append((max(self.clocks[sender], self.met_at) + 1, arrays))

    def take(self, sender: str, receiver: str) -> Sequence[Array]:
        round, arrays = self.queues[sender, receiver].popleft()
        self.clocks[receiver] = max(self.clocks[receiver], round, self.met_at + 1)
        return arrays

    @property
    def rounds(self) -> int:
        return max(self.clocks.values(), default=0)


def run_together(
    plan: Plan,
    inputs: Mapping[str, Sequence[Array]],
    sizes: Mapping[str, int],
    native: bool | None = None,
    watch: Watcher | None = None,
) -> tuple[dict[str, list[Array]], Cost]:
    """Each party's results from each party's inputs, and what was sent."""
    with progress_bar("Computing on shares", substitute(plan.cost.bytes, sizes)) as bar:
        post, keys = _Post(watch, bar), {group: fresh_key() for group in plan.groups}
        running: dict[str, Running] = {}
        for party in plan.parties:
            own = [key for group, key in keys.items() if party in group]
            context = Context(sizes, partial(post.send, party), native)
            running[party] = plan.script(party).run([*own, *inputs[party]], context)
        results = _in_turns(running, post)
    sent: dict[tuple[str, str], Size] = {link: count for link, count in sorted(post.sent.items()) if count}
    return results, Cost(post.rounds, sent)


def _in_turns(running: Mapping[str, Running], post: _Post) -> dict[str, list[Array]]:
    """Each party goes on until it needs a message that has not been sent, or comes to meet the others."""
    results: dict[str, list[Array]] = {}
    awaited: dict[str, Awaited | None] = dict.fromkeys(running)
    while awaited:
        ready = [party for party, wish in awaited.items() if wish and post.queues[wish.sender, party]]
        if not ready:
            ready, post.met_at = [party for party, wish in awaited.items() if wish is None], post.rounds
        assert ready, "every party waits for another"
        for party in ready:
            wish = awaited[party]
            try:
                awaited[party] = (
                    running[party].send(post.take(wish.sender, party)) if wish else next(running[party])
                )
            except StopIteration as finished:
                results[party] = finished.value[1:]
                del awaited[party]
    return results
