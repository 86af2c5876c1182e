"""Generation for a model that turns every position otherwise once its text is long, as `longrope` does.

On either side of that length the model is causal, so a text needs its cache filled anew just once.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import numpy as np

import cospan as cs
from cospan import Diagram
from cospan.models.rotary import IS_LONG
from cospan.models.runner import Logits, Runner, Texts


class SwitchingRunner:
    """A `Runner` for texts of at most `short` tokens, and another for longer ones."""

    takes_batches = True

    def __init__(self, diagram: Diagram, short: int, runner: Callable[[Diagram], Runner]) -> None:
        def fixed(is_long: bool) -> Runner:
            answer = cs.trace(lambda places: cs.constant(np.bool_(is_long)))
            try:
                settled = diagram.replace({f"**.{IS_LONG}": answer})
            except cs.CheckError:  # An edit has left no such layer.
                settled = diagram
            return runner(settled)

        self._short, self._runner = short, cache(fixed)

    @property
    def why_uncached(self) -> str | None:
        return self._runner(False).why_uncached

    @contextmanager
    def writing(self, prompts: Texts, count: int, sources: Texts = ()) -> Iterator[Callable[[Texts], Logits]]:
        rows: dict[bool, list[int]] = {}
        steps: dict[bool, Callable[[Texts], Logits]] = {}

        def following(texts: Texts) -> Logits:
            sides = [len(text) > self._short for text in texts]
            now = {side: [row for row, own in enumerate(sides) if own == side] for side in set(sides)}
            if now != rows:
                stack.close()
                rows.clear()
                rows.update(now)
                for side, own in rows.items():
                    writing = self._runner(side).writing([texts[row] for row in own], count)
                    steps[side] = stack.enter_context(writing)
            logits = {side: iter(steps[side]([texts[row] for row in own])) for side, own in rows.items()}
            return [next(logits[side]) for side in sides]

        with ExitStack() as stack:
            yield following
