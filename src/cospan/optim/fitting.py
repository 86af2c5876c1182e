"""Training on one machine: one native call for each batch."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cospan import CospanError, Diagram, Dim, RecordType, TensorType, Wire, i64
from cospan.api.derivatives import Differentiable, Paths
from cospan.api.tracing import as_body
from cospan.backends.llvm.lowering.weights import release_pages
from cospan.check.arguments import type_of
from cospan.dialects.ragged.values import for_any_lengths
from cospan.frontend.tracer import inline
from cospan.frontend.tracing import trace_graph
from cospan.frontend.wire import emit, lift
from cospan.optim.batches import Batch, Feed, feed
from cospan.optim.loop import train
from cospan.optim.optimizers import Optimizer, training_step
from cospan.optim.runs import FilePath, Run
from cospan.optim.watching import Callback, Metrics, Watcher
from cospan.support.settings import whole
from cospan.types.dims import Size
from cospan.types.tensors import UNKNOWN, Type, as_type, leaf_types


def fit(
    loss: Differentiable,
    data: Any,
    optimizer: Optimizer,
    *,
    params: Mapping[str, Any] | None = None,
    steps: int | None = None,
    epochs: int | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    pass_seed: bool = False,
    frozen: Paths = (),
    trainable: Paths | None = None,
    types: Sequence[Any] = (),
    validation: object = None,
    validate_every: int | None = None,
    metrics: Metrics = (),
    callback: Callback | None = None,
    checkpoint: FilePath | None = None,
    checkpoint_every: int = 1000,
    strict: bool = True,
    progress: bool = True,
) -> Run:
    """Trains the parameters of `loss`, which maps a batch to a scalar, from `params` or `loss.init(seed)`.

    `data` is a tuple of arrays, shuffled anew in each epoch; an iterable of batches; or a function from the
    step to its batch. With `pass_seed`, the last input of the loss is a fresh random seed at each step.
    `types` are the types of a batch, if more than its first axis varies. If the file `checkpoint` exists,
    the run goes on from there, exactly as if it had never stopped. Ctrl-C writes that file too.
    One of another loss or other data is refused, unless `strict` is False.

    Only what is under `trainable`, if given, and not under `frozen` is trained and put in checkpoints.

    After each epoch, or each `validate_every` steps, the loss and the `metrics` are measured on the data in
    `validation`. `callback` gets a `Progress` after each step, and stops the run by returning True.
    """
    loss, seed = as_body(loss, "fit"), whole("seed", seed, 0)
    step = training_step(loss, optimizer, frozen=frozen, seed=seed)
    types = (*types, i64[()]) if types and pass_seed else types
    watcher = Watcher(
        loss, validation, metrics, callback, validate_every, batch_size, (np.int64(0),) * bool(pass_seed)
    )

    def feed_from(start: int) -> Feed:
        inputs = loss.inputs - bool(pass_seed)
        source = feed(data, inputs, start, steps, epochs, batch_size, seed, checkpoint is not None)
        return source.with_seeds(seed, start) if pass_seed else source

    def trainer_from(start: Run) -> _Trainer:
        own = step if trainable is None else training_step(loss, optimizer, frozen=start.frozen, seed=seed)
        return _Trainer(own, start, types)

    run = train(
        loss,
        optimizer,
        feed_from,
        trainer_from,
        watcher,
        params=params,
        types=types,
        seed=seed,
        frozen=frozen,
        trainable=trainable,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
        strict=strict,
        progress=progress,
    )
    if steps is not None and run.steps < steps and not watcher.has_stopped:
        warnings.warn(f"the batches ran out after {run.steps} of {steps} steps", stacklevel=2)
    return run


class _Trainer:
    """The compiled step, which owns the parameters and the state. Batches of another type get another."""

    def __init__(self, step: Diagram, start: Run, types: Sequence[Any]) -> None:
        self.params, self.types = start.params, tuple(map(as_type, types))
        frozen = {path: _readable(start.params[path]) for path in start.frozen}
        self.start = {path: x for path, x in start.params.items() if path not in frozen}, start.state
        self.step = _beside_frozen(step, list(self.start[0]), list(frozen)) if frozen else step
        self.frozen = [frozen] if frozen else []
        self.programs: dict[tuple[Type, ...], Any] = {}
        self.current: Any = None
        self.layout: Any = None

    def _owned(self) -> tuple[Any, Any]:
        return self.start if self.current is None else tuple(self.current.state.values())

    def values(self) -> tuple[Any, Any]:
        trained, state = self._owned()
        return self.params | trained, state

    def __call__(self, batch: Batch) -> float:
        if (layout := self.types or tuple(map(type_of, batch))) != self.layout:
            self.layout, program = layout, self._program(layout)
            if program is not self.current:
                program.set_state(dict(enumerate(self._owned())))
                if self.current is not None:
                    self.current.reset_state()
                self.current = program
        return float(self.current(*batch, *self.frozen))

    def _program(self, types: tuple[Type, ...]) -> Any:
        if self.types:
            return self._compiled(types)
        names: dict[Dim, Dim] = {}
        types = tuple(for_any_lengths(type, names) for type in types)
        sizes = [leaf.shape[0] for type in types for leaf in leaf_types(type) if leaf.shape]
        general = tuple(_for_any_batch(type, sizes[0]) for type in types) if sizes else types
        if general not in self.programs:
            try:
                self._compiled(general)
            except CospanError:
                self.programs[general] = None  # The loss needs to know the size of its batch.
        return self.programs[general] or self._compiled(types)

    def _compiled(self, types: tuple[Type, ...]) -> Any:
        if self.programs.get(types) is None:
            self.programs[types] = self.step.compile(*self.start, *types, *self.frozen, state={0: 0, 1: 1})
        return self.programs[types]


def _readable(array: NDArray[Any]) -> NDArray[Any]:
    """Native code would copy a strided or misaligned array at each step, as a mapped file may hold."""
    ready: NDArray[Any] = np.require(array, array.dtype.newbyteorder("="), ["C", "A"])
    if ready is not array:
        release_pages(array)
    return ready


def _beside_frozen(step: Diagram, trained: Sequence[str], frozen: Sequence[str]) -> Diagram:
    """The step with the frozen parameters as its last input, so that it reads them where they are."""

    def narrow(params: Wire, state: Wire, *rest: Wire) -> list[Wire]:
        fields = {path: emit("field", params, name=path) for path in trained}
        fields |= {path: emit("field", rest[-1], name=path) for path in frozen}
        new, *results = inline(step.graph, [fields, state, *rest[:-1]])
        return [lift({path: emit("field", new, name=path) for path in trained}), *results]

    return Diagram(trace_graph(narrow, [UNKNOWN] * (step.inputs + 1), definition=True), step.name)


def _for_any_batch(type: Type, size: Size) -> Type:
    if isinstance(type, RecordType):
        return RecordType({name: _for_any_batch(part, size) for name, part in type.fields.items()})
    if isinstance(type, TensorType) and type.shape[:1] == (size,):
        return type.with_shape((Dim("b"), *type.shape[1:]))
    return type
