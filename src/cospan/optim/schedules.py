"""Learning-rate schedules: diagrams from the number of steps taken so far to a rate."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

import cospan as cs
from cospan import CheckError, Diagram
from cospan.api.tracing import as_diagram
from cospan.support.settings import amount, whole


def _decay(
    name: str, peak: float, steps: int, warmup: int, end: float, left: Callable[[Any], Any]
) -> Diagram:
    peak, end = amount("peak", peak), amount("end", end)
    if whole("warmup", warmup, 0) >= whole("steps", steps):
        raise CheckError(f"a warmup of {warmup} leaves none of the {steps} steps to decay in")

    def schedule(step: Any) -> Any:
        step = cs.cast(step, dtype=np.float64)
        rate = end + (peak - end) * left(np.minimum((step - warmup) / (steps - warmup), 1.0))
        return np.where(step < warmup, peak * (step + 1) / warmup, rate) if warmup else rate

    return as_diagram(schedule).named(name)


def cosine_decay(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Diagram:
    """Rises to `peak` over `warmup` steps, falls along half a cosine to `end` at `steps`, and stays there."""
    return _decay("cosine_decay", peak, steps, warmup, end, lambda done: 0.5 + 0.5 * np.cos(math.pi * done))


def linear_decay(peak: float, steps: int, *, warmup: int = 0, end: float = 0.0) -> Diagram:
    """Rises to `peak` over `warmup` steps, falls in a line to `end` at `steps`, and stays there."""
    return _decay("linear_decay", peak, steps, warmup, end, lambda done: 1 - done)


def exponential_decay(start: float, factor: float, *, every: int = 1) -> Diagram:
    """`start`, multiplied by `factor` after each `every` steps."""
    start, factor, every = amount("start", start), amount("factor", factor), whole("every", every)
    schedule = as_diagram(lambda step: start * factor ** cs.cast(step // every, dtype=np.float64))
    return schedule.named("exponential_decay")
