"""The loop that every kind of `fit` runs, with its guards, progress and checkpoints."""

import itertools
import math
import os
import signal
import threading
from array import array
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext
from types import FrameType
from typing import Any, Protocol, Self

import numpy as np

from cospan import CheckError, CospanError, Diagram
from cospan.api.derivatives import Paths
from cospan.check.arguments import as_array, type_of
from cospan.check.parameters import flatten
from cospan.check.paths import checked_paths, is_under, nearest
from cospan.optim.batches import Batch, Feed
from cospan.optim.checkpoints import DATA, LOSS, probes, resumed
from cospan.optim.optimizers import Optimizer
from cospan.optim.runs import FROZEN, STEP, FilePath, Run, as_history, smoothed
from cospan.optim.watching import Progress, Watcher
from cospan.support.progress import status_bar
from cospan.support.settings import whole

_DIVERGED = "look for NaN in the data, lower the learning rate, or pass clip_norm="
_BARS = "▁▂▃▄▅▆▇█"
_CURVE_WIDTH = 24


class Trainer(Protocol):
    """What takes the steps, and owns the parameters and the optimiser's state meanwhile."""

    def __call__(self, batch: Batch) -> float:
        """Takes one step, and gives the loss before it."""

    def values(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The parameters and the state."""


def train(
    loss: Diagram,
    optimizer: Optimizer,
    feed_from: Callable[[int], Feed],
    trainer_from: Callable[[Run], Trainer],
    watcher: Watcher,
    *,
    params: Mapping[str, Any] | None,
    types: Sequence[object],
    seed: int,
    frozen: Paths,
    checkpoint: FilePath | None,
    checkpoint_every: int,
    strict: bool,
    progress: bool,
    trainable: Paths | None = None,
) -> Run:
    """`feed_from` gives the batches from a step on, and `trainer_from` what goes on from a run."""
    checkpoint_every = whole("checkpoint_every", checkpoint_every)
    if loss.outputs != 1:
        raise CheckError(f"fit needs a loss with one result, but this has {loss.outputs}")
    saved = Run.load(checkpoint) if checkpoint is not None and os.path.exists(checkpoint) else None
    losses = array("d", saved.losses if saved else ())
    feed = feed_from(len(losses))
    first = list(itertools.islice(feed.batches, 1))
    is_given = params is not None
    if params is None and saved and not first:
        params = loss.init(seed, *types, params=saved.params) if FROZEN in saved.settings else saved.params
    elif params is None:
        params = loss.init(seed, *(types or [type_of(part) for batch in first for part in batch]))
    elif saved and not saved.steps:
        saved = None  # It holds no work, only first parameters, and these are given.
    arrays = {path: as_array(value) for path, value in flatten(params).items()}
    held = _frozen_paths(arrays, frozen, trainable)
    fixed: dict[str, object] = {"seed": seed, **feed.settings}
    if checkpoint is not None and (first or losses) and (sample := feed.sample()) is not None:
        fixed[LOSS] = probes(loss, sample, arrays, held)

    def settings() -> dict[str, object]:
        return fixed | {DATA: feed.checksum(len(losses))} if LOSS in fixed else fixed

    start = Run(arrays, optimizer.init(arrays, held), np.zeros(0), settings(), frozen=held)
    if checkpoint is not None and saved:
        start = resumed(saved, start, feed.steps, is_given, strict, checkpoint)
    elif checkpoint is not None:
        start.save(checkpoint)  # A path that cannot be written is found before any work is lost.
    trainer = trainer_from(start)

    history = {name: list(map(float, values)) for name, values in start.history.items()}

    def measure(batch: Batch) -> dict[str, float]:
        found = watcher.measured(trainer.values()[0], batch)
        count, row = len(history.get(STEP, ())), {STEP: len(losses), **found}
        for name in row | history:  # A resumed run may have other metrics.
            history.setdefault(name, [math.nan] * count).append(row.get(name, math.nan))
        return found

    def snapshot() -> Run:
        run = Run(*trainer.values(), np.array(losses), settings(), as_history(history), held)
        _require_finite(run, start)
        if checkpoint is not None:
            run.save(checkpoint)
        return run

    bar = status_bar(lambda: _status(losses, feed.steps, history), feed.steps, len(losses))
    guard = WholeSteps()
    try:
        with bar if progress else nullcontext() as advance, nullcontext() if checkpoint is None else guard:
            for batch in itertools.chain(first, feed.batches):
                guard.begin()
                if not math.isfinite(value := trainer(batch)):
                    raise CospanError(f"the loss is {value} at step {len(losses) + 1}: {_DIVERGED}")
                losses.append(value)
                is_due = watcher.is_due(len(losses), feed.epoch) or len(losses) == feed.steps
                found = measure(batch) if watcher.metrics and is_due else {}
                guard.end()
                if checkpoint is not None and len(losses) % checkpoint_every == 0:
                    snapshot()
                if advance:
                    advance()
                if watcher.stops(Progress(len(losses), value, found, lambda: trainer.values()[0])):
                    break
            if first and watcher.metrics and not found:
                measure(batch)
    except KeyboardInterrupt:
        if checkpoint is not None and not guard.is_inside:
            snapshot()
        raise
    return snapshot()


def _frozen_paths(paths: Collection[str], frozen: Paths, trainable: Paths | None) -> tuple[str, ...]:
    refused, chosen = (
        checked_paths("frozen", frozen),
        checked_paths("trainable", "*" if trainable is None else trainable),
    )
    for pattern in () if trainable is None else (*chosen, *refused):
        if not any(is_under(path, pattern) for path in paths):
            raise CheckError(f"no parameter has the path {pattern!r}{nearest(pattern, paths)}")
    return tuple(
        path
        for path in paths
        if any(is_under(path, each) for each in refused) or not any(is_under(path, each) for each in chosen)
    )


def _status(losses: Sequence[float], steps: int | None, history: Mapping[str, Sequence[float]]) -> str:
    """The step, the recent loss, and the curve so far."""
    text = f"step {len(losses)}" + ("" if steps is None else f"/{steps}")
    if not losses:
        return text
    _, means = smoothed(np.array(losses), _CURVE_WIDTH)
    heights = np.interp(means, (means.min(), means.max()), (0, len(_BARS) - 1))
    latest = "".join(
        f"  {name} {values[-1]:.4g}" for name, values in list(history.items()) if name != STEP and values
    )
    return f"{text}  loss {means[-1]:.4g}{latest}  {''.join(_BARS[round(height)] for height in heights)}"


def _require_finite(run: Run, start: Run) -> None:
    """A finite loss can have a gradient that is not, and its update must not replace a good checkpoint."""
    for what, after, before in (("parameter", run.params, start.params), ("state", run.state, start.state)):
        earlier = flatten(before)
        for path, values in flatten(after).items():
            if (
                values is not earlier[path]
                and not np.isfinite(values).all()
                and np.isfinite(earlier[path]).all()
            ):
                cause = f"the {what} {path!r} is no longer finite after step {run.steps}"
                hint = f"look for an infinite slope, as of sqrt at 0; {_DIVERGED}"
                raise CospanError(f"{cause}: {hint}")


class WholeSteps:
    """While this is entered, one Ctrl-C between `begin` and `end` is put off until `end`. A second is not."""

    def __init__(self) -> None:
        self.is_inside = self.is_pending = False
        self.handler: Any = None

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread() and callable(
            signal.getsignal(signal.SIGINT)
        ):
            self.handler = signal.signal(signal.SIGINT, self._on_signal)
        return self

    def __exit__(self, *_: object) -> None:
        if self.handler is not None:
            signal.signal(signal.SIGINT, self.handler)

    def begin(self) -> None:
        self.is_inside = True

    def end(self) -> None:
        self.is_inside = False
        if self.is_pending:
            self._on_signal(signal.SIGINT, None)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self.is_pending = self.is_inside and not self.is_pending
        if not self.is_pending:
            self.handler(number, frame)
