"""What `fit` does between steps: validation, metrics and the user's callback."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from cospan import CheckError, CospanError, Diagram
from cospan.api.derivatives import Differentiable
from cospan.api.tracing import as_body
from cospan.optim.batches import Batch, examples_in, in_order
from cospan.optim.runs import STEP, VALIDATION_LOSS
from cospan.support.settings import whole

Metrics = Mapping[str, Differentiable] | Iterable[Differentiable]
Params = dict[str, NDArray[np.generic]]

_USUAL_INTERVAL = 100


class Progress:
    """What a callback is given after each step."""

    def __init__(
        self, step: int, loss: float, metrics: Mapping[str, float], read: Callable[[], Params]
    ) -> None:
        self.step = step
        """How many steps have been taken."""
        self.loss = loss
        self.metrics = metrics
        """`"val_loss"` and the metrics by name, if they were measured after this step. Else it is empty."""
        self._read: Callable[[], Params] | None = read

    @cached_property
    def params(self) -> Params:
        """A copy of the parameters, which is made only if the callback asks for it."""
        if self._read is None:
            raise CospanError(f"the parameters of step {self.step} are gone: read them inside the callback")
        return self._read()

    def __repr__(self) -> str:
        values = "".join(
            f", {name} {value:.4g}" for name, value in {"loss": self.loss, **self.metrics}.items()
        )
        return f"<Progress: step {self.step}{values}>"


Callback = Callable[[Progress], object]


class Watcher:
    """`extra` are the last inputs of the loss, which the data do not give."""

    def __init__(
        self,
        loss: Diagram,
        validation: object,
        metrics: Metrics,
        callback: Callback | None,
        every: int | None,
        batch_size: int | None,
        extra: Batch = (),
    ) -> None:
        if callback is not None and not callable(callback):
            raise CheckError(f"callback is a function of the run's progress, not {callback!r:.80}")
        self.callback, self.inputs, self.extra = callback, loss.inputs - len(extra), extra
        self.has_stopped = False
        self.every = None if every is None else whole("validate_every", every)
        self.batches = [] if validation is None else in_order(validation, self.inputs, batch_size)
        self.metrics = ({VALIDATION_LOSS: loss} if self.batches else {}) | _named(metrics)
        for name, metric in self.metrics.items():
            if metric.inputs not in (self.inputs, loss.inputs) or metric.outputs != 1:
                wires = f"{metric.inputs} -> {metric.outputs}"
                raise CheckError(
                    f"the metric {name!r} has {wires} wires, but needs {self.inputs} -> 1, as the loss"
                )

    def is_due(self, step: int, epoch: int | None) -> bool:
        return step % (self.every or epoch or _USUAL_INTERVAL) == 0

    def measured(self, params: Params, latest: Batch) -> dict[str, float]:
        """Means over the validation data, or without any over the latest batch."""
        batches = self.batches or [latest[: self.inputs]]
        weights = list(map(examples_in, batches))

        def mean(metric: Diagram) -> float:
            values = [metric(*(*batch, *self.extra)[: metric.inputs], params=params) for batch in batches]
            return float(np.average([np.mean(x, dtype=np.float64) for x in values], weights=weights))

        return {name: mean(metric) for name, metric in self.metrics.items()}

    def stops(self, progress: Progress) -> bool:
        """Calls the callback. Only True stops the run, so that one which returns what it logs does not."""
        answer = self.callback(progress) if self.callback else None
        progress._read = None
        self.has_stopped = answer is True or answer is np.True_
        return self.has_stopped


def _named(metrics: Metrics) -> dict[str, Diagram]:
    given = [metrics] if callable(metrics) else metrics
    if not isinstance(given, Iterable):
        raise CheckError(f"metrics is a dict of diagrams or functions by name, not {given!r:.80}")
    if isinstance(given, Mapping):
        pairs: Sequence[tuple[object, Diagram]] = [
            (name, as_body(f, "a metric")) for name, f in given.items()
        ]
    else:
        pairs = [(body.name, body) for body in (as_body(f, "a metric") for f in given)]
    names = [name for name, _ in pairs]
    for name in names:
        if not isinstance(name, str) or name in (STEP, VALIDATION_LOSS) or names.count(name) > 1:
            raise CheckError(f"a metric needs a name of its own, not {name!r}: give metrics= as a dict")
    return {str(name): body for name, body in pairs}
